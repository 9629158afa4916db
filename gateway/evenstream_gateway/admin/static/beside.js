// Shows the main promise: a long prompt is read while the chat's reply keeps its pace.

import { call, explain } from "./api.js";
import { byId, counted, setText, whole } from "./dom.js";
import { contextOf } from "./models.js";
import { GapMeter } from "./reply.js";

/** Half of a large context would keep a CPU busy for many minutes. */
const MAX_PROMPT_TOKENS = 4096;

/** Sends a long prompt once `reply` flows, and reports that reply's worst gap while the prompt was under way. */
export async function sendLongPromptBeside(reply, signal) {
  const result = byId("beside-result");
  const say = (text) => setText(result, text);
  say("Waiting for the reply to start.");
  try {
    const model = reply.model;
    const [prompt] = await Promise.all([longPrompt(model, signal), flowing(reply)]);
    signal.throwIfAborted();
    if (!reply.isRunning) return say("The reply ended before the long prompt could start. Ask for a longer one.");

    const size = counted(prompt.length, "token");
    const gaps = new GapMeter(reply.gaps.lastTickAt);
    const measure = () => {
      gaps.tick(reply.gaps.lastTickAt);
      say(`A prompt of ${size} is under way. The reply's worst gap meanwhile: ${whole(gaps.worstMs)} ms.`);
    };
    say(`A prompt of ${size} is under way.`);
    const startedAt = performance.now();
    reply.addEventListener("piece", measure);
    result.ariaBusy = "true";
    try {
      await call("v1/completions", { model, prompt, max_tokens: 1 }, signal);
    } finally {
      reply.removeEventListener("piece", measure);
      result.ariaBusy = "false";
    }
    const seconds = ((performance.now() - startedAt) / 1000).toFixed(1);
    say(`A prompt of ${size} took ${seconds} s. ${meanwhile(reply, gaps)}`);
  } catch (error) {
    say(signal.aborted ? "The long prompt was stopped." : explain(error));
  }
}

function meanwhile(reply, gaps) {
  const numPieces = gaps.numTicks;
  if (reply.isRunning) gaps.tick(performance.now()); // A reply that is stalled right now must not look even.
  if (!gaps.numTicks) return "The reply had ended by then.";
  const lead = reply.isRunning ? "Meanwhile" : "Until it ended,";
  return `${lead} the reply got ${counted(numPieces, "piece")}, with a worst gap of ${whole(gaps.worstMs)} ms.`;
}

/** Token ids fit any tokenizer exactly. The numbers are random, so that no cache holds the prompt. */
async function longPrompt(model, signal) {
  const tokenize = (prompt) => call("tokenize", { model, prompt, add_special: true }, signal);
  await tokenize("Wake up."); // Only a loaded model has a context size.
  const numTokens = Math.min(MAX_PROMPT_TOKENS, Math.floor(((await contextOf(model, signal)) || MAX_PROMPT_TOKENS) / 2));
  const text = Array.from({ length: numTokens }, () => Math.floor(Math.random() * 1000)).join(" ");
  return (await tokenize(text)).tokens.slice(0, numTokens);
}

function flowing(reply) {
  return new Promise((resolve) => {
    if (reply.gaps.numTicks) resolve();
    for (const event of ["piece", "end"]) reply.addEventListener(event, resolve, { once: true });
  });
}
