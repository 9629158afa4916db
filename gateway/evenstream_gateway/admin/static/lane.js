// One row of the timeline: a slot, or the queue.

import { cancelButton } from "./cancel.js";
import { element, fromTemplate, setChildren, setText } from "./dom.js";
import { WINDOW_MS } from "./history.js";

export class Lane {
  #view = fromTemplate("lane");
  #doing = element("span", "");
  #requestId = element("code", "");

  constructor(label) {
    this.root = this.#view.root;
    this.#view.label.append(label);
    this.#view.doing.append(this.#doing, this.#requestId);
  }

  draw(spans, events, now) {
    const percent = (time) => Math.max(0, 100 - (100 * (now - time)) / WINDOW_MS);
    const bars = spans.map(({ phase, requestId, from, to }) =>
      placed(`span ${phase}`, `${phase} ${requestId}`, { left: `${percent(from)}%`, right: `${100 - percent(to)}%` }),
    );
    const marks = events.map(({ kind, requestId, at }) =>
      placed(`mark ${kind}`, `${kind} ${requestId}`, { left: `min(${percent(at)}%, 100% - 0.6rem)` }),
    );
    this.#view.track.replaceChildren(...bars, ...marks);
  }

  describe(doing, requestId = "") {
    setText(this.#doing, doing);
    setText(this.#requestId, requestId);
    // Each request gets a new button, so a key press meant for one cannot cancel the next in its slot.
    setChildren(this.#view.action, requestId ? [requestId] : [], cancelButton);
  }
}

function placed(className, title, position) {
  const made = element("i", className);
  made.title = title;
  Object.assign(made.style, position);
  return made;
}
