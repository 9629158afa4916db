// The chat box: the conversation so far, and the controls around it.

import { sendLongPromptBeside } from "./beside.js";
import { byId, element, onSubmit } from "./dom.js";
import { Pictures, thumbnail } from "./pictures.js";
import { Reply } from "./reply.js";

const LONG_QUESTION = "Write a long story about a lighthouse keeper, in ten chapters.";
const FOLLOW_SLACK_PX = 8;

export class Chat {
  #messages = [];
  #reply = null;
  /** The AbortController of the long prompt, while there is one. */
  #beside = null;
  #transcript = byId("transcript");
  #pictures = new Pictures();
  #isFollowing = true;
  #scrollTop = 0;

  /** `onTraffic` is called whenever the chat has given the server something new to show. */
  constructor(models, onTraffic) {
    this.models = models;
    this.onTraffic = onTraffic;
    onSubmit(byId("chat-form"), () => this.#send(byId("message").value.trim()));
    byId("stop").addEventListener("click", () => this.#stop());
    byId("clear").addEventListener("click", () => this.#clear());
    byId("beside").addEventListener("click", () => this.#sendBeside());
    byId("schema").addEventListener("input", ({ target }) => target.setCustomValidity(""));
    byId("message").addEventListener("keydown", (event) => this.#onKey(event));
    this.#transcript.addEventListener("scroll", () => this.#onScroll());
  }

  /** Takes /status's `backends`, to say why a reply stands still. */
  follow(backends) {
    const own = backends.filter(({ model }) => model === this.#reply?.model);
    if (!this.#reply || !own.length || own.some(({ ready }) => ready)) return;
    const isAsleep = own.some(({ asleep }) => asleep);
    this.#reply.explainPause(isAsleep ? "The model is loading." : "The backend is restarting. The reply will go on from here.");
  }

  #onKey(event) {
    if (event.key === "Escape") this.#stop();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("chat-form").requestSubmit();
  }

  /** Only a scroll upwards stops the following: a resize or a burst of text also leaves the end out of sight. */
  #onScroll() {
    const { scrollTop, scrollHeight, clientHeight } = this.#transcript;
    const isAtEnd = scrollHeight - scrollTop - clientHeight < FOLLOW_SLACK_PX;
    this.#isFollowing = isAtEnd || (this.#isFollowing && scrollTop >= this.#scrollTop);
    this.#scrollTop = scrollTop;
  }

  async #send(text) {
    const urls = this.#pictures.urls;
    const options = (text || urls.length) && !this.#reply && readOptions();
    if (!options) return;
    const parts = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
    const [messages, question] = [this.#messages, { role: "user", content: urls.length ? parts : text }];
    const reply = (this.#reply = new Reply());
    byId("message").value = "";
    this.#pictures.urls = [];
    this.#transcript.append(element("p", "turn user", ...urls.map(thumbnail), text), reply.root);
    this.#isFollowing = true;
    reply.addEventListener("piece", () => this.#showEnd());
    this.#refresh();

    await reply.run({ model: this.models.name, messages: [...messages, question], ...options });
    if (reply.hasFailed) {
      byId("message").value ||= text; // Ready to be sent again.
      this.#pictures.urls = [...urls, ...this.#pictures.urls];
    } else if (reply.answer) {
      messages.push(question, { role: "assistant", content: reply.answer });
    }
    this.#reply = null;
    this.#refresh();
  }

  async #sendBeside() {
    this.#send(byId("message").value.trim() || LONG_QUESTION);
    if (!this.#reply) return;
    this.#beside = new AbortController();
    this.#refresh();
    await sendLongPromptBeside(this.#reply, this.#beside.signal);
    this.#beside = null;
    this.#refresh();
  }

  #stop() {
    this.#reply?.stop();
    this.#beside?.abort();
  }

  #clear() {
    this.#stop();
    this.#messages = [];
    this.#transcript.replaceChildren();
    byId("beside-result").replaceChildren();
  }

  #refresh() {
    const focused = document.activeElement;
    byId("send").disabled = Boolean(this.#reply);
    byId("beside").disabled = Boolean(this.#beside);
    byId("stop").disabled = !this.#reply && !this.#beside;
    if (focused.disabled) byId(byId("stop").disabled ? "message" : "stop").focus({ preventScroll: true });
    this.#showEnd();
    this.onTraffic();
  }

  #showEnd() {
    if (this.#isFollowing) this.#transcript.scrollTop = this.#transcript.scrollHeight;
  }
}

/** Null if the schema is not JSON at all, which is then said at its field. All other faults are the server's to name. */
function readOptions() {
  const [field, length] = [byId("schema"), byId("max-tokens").value.trim()];
  const options = length ? { max_tokens: Number.isFinite(Number(length)) ? Number(length) : length } : {};
  if (!field.value.trim()) return options;
  try {
    const schema = JSON.parse(field.value);
    return { ...options, response_format: { type: "json_schema", json_schema: { name: "answer", schema } } };
  } catch (error) {
    byId("options").open = true;
    field.setCustomValidity(`The schema is not JSON: ${error.message}`);
    field.reportValidity();
    return null;
  }
}
