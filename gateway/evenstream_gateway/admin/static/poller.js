// Asks for /status no more often than is useful: the polls share the machine with the model.

import { call } from "./api.js";

export const BUSY_POLL_MS = 500;
const IDLE_POLL_MS = 1500;
const ANSWER_TIMEOUT_MS = 10_000;

export class Poller {
  #timer;
  #isAsking = false;

  constructor(onStatus, onFailure) {
    this.onStatus = onStatus;
    this.onFailure = onFailure;
    document.addEventListener("visibilitychange", () => this.pollSoon(0));
  }

  /** Cuts the present wait short, as when this page has just started or ended a request. */
  pollSoon(delayMs = 100) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#poll(), delayMs);
  }

  async #poll() {
    if (document.hidden || this.#isAsking) return;
    this.#isAsking = true;
    try {
      const status = await call("status", undefined, AbortSignal.timeout(ANSWER_TIMEOUT_MS));
      this.pollSoon(isBusy(status) ? BUSY_POLL_MS : IDLE_POLL_MS);
      this.onStatus(status);
    } catch (error) {
      if (error.code !== "invalid_api_key") this.pollSoon(IDLE_POLL_MS);
      this.onFailure(error);
    } finally {
      this.#isAsking = false;
    }
  }
}

const isBusy = (status) => status.num_requests > 0 || status.backends.some((backend) => backend.status?.num_calls > 0);
