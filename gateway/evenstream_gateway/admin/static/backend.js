// One backend's card: its figures, its timeline, who waits and what last happened.

import { cancelButton } from "./cancel.js";
import { counted, element, fromTemplate, setBadge, setChildren, setText, whole } from "./dom.js";
import { History, WINDOW_MS, phaseOf } from "./history.js";
import { Lane } from "./lane.js";

const UNKNOWN = "–";
const MAX_ROOMY_LANES = 12;
const UNREACHABLE = /^The backend cannot be reached:.*/s;
const UNREACHABLE_WORDS = "The backend does not answer. It may be loading or restarting.";
const NUM_LISTED_EVENTS = 4;
const EVENT_WORDS = { cancel: "Cancelled", resume: "Resumed", restart: "The backend restarted" };

export class BackendCard {
  #view = fromTemplate("backend");
  #history = new History();
  #queueLane = new Lane("Queue");
  #slotLanes = [];

  constructor(address) {
    this.address = address;
    this.root = this.#view.root;
    setText(this.#view.name, address);
    setText(this.#view.window, `${WINDOW_MS / 1000} s ago`);
  }

  /** Takes an entry of /status's `backends`. The name and the timeline outlast a backend that is down. */
  show(backend, now) {
    const { asleep, model, problem, status } = backend;
    const view = this.#view;
    this.#history.record(status, now, asleep);
    setBadge(view.state, ...stateOf(backend));
    view.problem.title = (!asleep && problem) || "";
    setText(view.problem, view.problem.title.replace(UNREACHABLE, UNREACHABLE_WORDS));
    if (status || model) setText(view.name, status?.model.name ?? model);
    if (status) setText(view.facts, `${this.address} · context ${whole(status.limits.max_context)}`);
    if (status) setText(view.engine, engineOf(status));
    const gapMs = Math.max(status?.worst_gap_ms ?? 0, this.#history.stallMs(now));
    const figures = { ...(status && figuresOf(status, this.#history)), gap: gapMs ? `${whole(gapMs)} ms` : null };
    for (const part of ["written", "read", "gap", "queue", "busy", "hits"]) setText(view[part], figures[part] ?? UNKNOWN);
    this.#showLanes(status, now);
    setChildren(view.waiters, status?.waiting_request_ids ?? [], waiter);
    const lines = this.#history.events.slice(-NUM_LISTED_EVENTS).map(eventLine);
    setChildren(view.events, lines, (line) => element("li", "", line));
  }

  #showLanes(status, now) {
    const history = this.#history;
    if (this.#slotLanes.length !== history.slots.length) {
      this.#slotLanes = history.slots.map((_, index) => new Lane(`Slot ${index}`));
      this.#view.lanes.replaceChildren(...this.#slotLanes.map((lane) => lane.root), this.#queueLane.root);
      this.root.classList.toggle("crowded", history.slots.length > MAX_ROOMY_LANES);
    }
    const marked = history.events.filter((event) => event.requestId && event.at > now - WINDOW_MS);
    const eventsByLane = Map.groupBy(marked, (event) => history.laneOf(event));
    const draw = (lane, spans) => lane.draw(spans, eventsByLane.get(spans) ?? [], now);

    for (const [index, lane] of this.#slotLanes.entries()) {
      const slot = status?.slots[index];
      draw(lane, history.slots[index]);
      lane.describe(slot ? doing(slot) : UNKNOWN, slot?.request_id);
    }
    draw(this.#queueLane, history.queue);
    this.#queueLane.describe(status ? `${whole(status.num_waiting)} waiting` : UNKNOWN);
  }
}

/** Its word, and whether all is well. */
function stateOf({ ready, asleep, loading, retiring, status }) {
  if (loading) return ["Loading", true];
  if (retiring) return ["Finishing its streams", true];
  if (asleep) return ["Asleep until asked for", true];
  if (status?.draining) return ["Draining", false];
  return ready ? ["Ready", true] : ["Not ready", false];
}

function engineOf({ model, limits }) {
  const pool = limits.kv_pool_tokens && `KV pool: ${whole(limits.kv_pool_used_tokens)} of ${whole(limits.kv_pool_tokens)} tokens in use`;
  return [pool, model.kernels && `Kernels: ${model.kernels}`].filter(Boolean).join(" · ");
}

function figuresOf({ slots, totals, num_waiting }, history) {
  const [written, read] = [history.perSecond("completion_tokens"), history.perSecond("prompt_tokens")];
  const numPromptTokens = totals.cached_tokens + totals.prompt_tokens;
  return {
    written: written === null ? null : written.toFixed(written > 0 && written < 10 ? 1 : 0),
    read: read === null ? null : `and ${whole(read)} read`,
    queue: whole(num_waiting),
    busy: `${slots.filter((slot) => phaseOf(slot) !== "idle").length} of ${counted(slots.length, "slot")} busy`,
    hits: numPromptTokens ? `${whole((100 * totals.cached_tokens) / numPromptTokens)}%` : null,
  };
}

function doing(slot) {
  const phase = phaseOf(slot);
  if (phase === "idle") return slot.held_tokens ? `idle, ${whole(slot.held_tokens)} cached` : "idle";
  if (!slot.request_id) return `${phase} for another key`;
  if (phase === "encoding") return "encoding an image";
  if (phase !== "reading") return `${phase}, ${counted(slot.completion_tokens, "token")}`;
  // A resumed request also reads back what it had written.
  return `reading ${whole(slot.held_tokens)} of ${whole(slot.prompt_tokens + slot.completion_tokens)}`;
}

function waiter(requestId) {
  return element("li", "", "Waiting", element("code", "", requestId), cancelButton(requestId));
}

function eventLine({ kind, requestId, at }) {
  return `${new Date(at).toLocaleTimeString()} · ${EVENT_WORDS[kind] ?? kind} ${requestId}`;
}
