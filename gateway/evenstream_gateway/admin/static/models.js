// The chat's choice of model.

import { call } from "./api.js";
import { byId, setChildren } from "./dom.js";

const CHAT_TASKS = ["TASK_UNSPECIFIED", "TASK_GENERATE"];

export class ModelPicker {
  #select = byId("model");
  #contextByName = new Map();
  #listedFor = null;

  get name() {
    return this.#select.value || undefined;
  }

  get maxContext() {
    return this.#contextByName.get(this.name);
  }

  /** /v1/models also knows adapters and models that are not loaded. It is asked only when the backends change. */
  async follow(backends) {
    const loaded = backends.flatMap(({ ready, status }) => (ready && status ? [status] : []));
    const signature = JSON.stringify(loaded.map(({ model, limits }) => [model, limits.max_context]));
    if (signature === this.#listedFor) return;
    this.#listedFor = signature;
    const others = loaded.filter(({ model }) => !CHAT_TASKS.includes(model.task));
    const unfit = new Set(others.flatMap(({ model }) => [model.name, ...model.aliases]));
    try {
      const models = (await call("v1/models")).data.filter(({ id }) => !unfit.has(id));
      this.#contextByName = new Map(models.map((model) => [model.id, model.max_model_len]));
      setChildren(this.#select, this.#contextByName.keys(), (name) => new Option(name, name));
    } catch {
      this.#listedFor = null; // The next status tries again.
    }
  }
}
