// One streamed reply: its text, how it ended, and the gaps between its pieces as this browser saw them.

import { explain, stream } from "./api.js";
import { counted, fromTemplate, setText, whole } from "./dom.js";

/** The longest wait between calls of `tick`. */
export class GapMeter {
  worstMs = 0;
  numTicks = 0;

  constructor(lastTickAt = null) {
    this.lastTickAt = lastTickAt;
  }

  tick(now) {
    this.worstMs = Math.max(this.worstMs, now - (this.lastTickAt ?? now));
    this.lastTickAt = now;
    this.numTicks += 1;
  }
}

/** Fires "piece" for each piece of text, and "end" once. */
export class Reply extends EventTarget {
  gaps = new GapMeter();
  isRunning = true;
  hasFailed = false;
  #view = fromTemplate("reply");
  #answer = this.#view.answer.appendChild(new Text());
  #reasoning = this.#view.reasoning.appendChild(new Text());
  #hangUp = new AbortController();
  #facts = [];
  root = this.#view.root;

  get answer() {
    return this.#answer.data;
  }

  stop() {
    this.#hangUp.abort();
  }

  async run(request) {
    try {
      const body = { ...request, stream_options: { include_usage: true } };
      for await (const chunk of stream("v1/chat/completions", body, this.#hangUp.signal)) this.#take(chunk);
    } catch (error) {
      if (this.#hangUp.signal.aborted) this.#facts.push("stopped");
      else this.#fail(explain(error));
    }
    this.#end();
  }

  #fail(message) {
    this.hasFailed = true;
    this.#view.error.append(message);
  }

  #take({ choices: [choice], usage }) {
    if (usage) {
      const cached = `${whole(usage.prompt_tokens_details.cached_tokens)} of ${whole(usage.prompt_tokens)} cached`;
      this.#facts.push(counted(usage.completion_tokens, "token"), cached);
    }
    if (choice?.finish_reason === "length") this.#facts.push("out of tokens");
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    if (!content && !reasoning) return;
    this.#answer.appendData(content ?? "");
    this.#reasoning.appendData(reasoning ?? "");
    this.#view.thinking.hidden = !this.#reasoning.length;
    this.gaps.tick(performance.now());
    this.#showNote(["writing"]);
    this.dispatchEvent(new Event("piece"));
  }

  #end() {
    this.isRunning = false;
    this.root.ariaBusy = "false";
    this.#showNote(this.#facts);
    this.dispatchEvent(new Event("end"));
  }

  #showNote(facts) {
    const gap = this.gaps.numTicks > 1 ? [`worst gap ${whole(this.gaps.worstMs)} ms`] : [];
    setText(this.#view.note, [...facts, ...gap].join(" · "));
  }
}
