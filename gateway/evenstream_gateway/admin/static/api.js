// Calls to the gateway, and the API key that they carry.

const KEY_ITEM = "evenstream-api-key";

let key = withStorage((storage) => storage.getItem(KEY_ITEM));

export const getKey = () => key;

export function setKey(value) {
  key = value;
  withStorage((storage) => storage.setItem(KEY_ITEM, value));
}

/** A browser that blocks storage throws on any use of it. What is set then lasts until a reload. */
export function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

/** The server's own refusal, as opposed to a failure to reach it. */
export class ApiError extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

export const explain = (error) => (error instanceof ApiError ? error.message : "The connection to the server broke.");

/** GET, or with a `body` POST. Gives the reply's JSON. */
export async function call(path, body, signal) {
  return unlessError(await (await send(path, body, signal)).json());
}

/** Gives each server-sent event's JSON. */
export async function* stream(path, body, signal) {
  const response = await send(path, { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield unlessError(JSON.parse(line.slice("data: ".length)));
    }
  }
  throw new Error("The stream was cut off.");
}

async function send(path, body, signal) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { ...(key && { authorization: `Bearer ${key}` }), ...(body && { "content-type": "application/json" }) },
    body: JSON.stringify(body),
    cache: "no-store",
    signal,
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null); // A proxy's error page is not JSON.
  throw new ApiError(refusal?.error ?? { message: `The server answered with status ${response.status}.` });
}

/** A failure can also come after status 200: amid a stream, or in a plain reply that took long. */
function unlessError(reply) {
  if (reply.error) throw new ApiError(reply.error);
  return reply;
}
