// Cancelling a request: by its button, or by an id that is typed in.

import { call, explain } from "./api.js";
import { byId, element, onSubmit } from "./dom.js";

const SAME_SPOT_PX = 12;
const SAME_GESTURE_MS = 1000;
let lastClick = null;

export function cancelButton(requestId) {
  const button = element("button", "small", "Cancel");
  button.ariaLabel = `Cancel ${requestId}`;
  button.addEventListener("click", (click) => isRepeat(click) || cancel(requestId));
  return button;
}

/** By the second half of a double click, another request's button may have taken the place. A key has no `detail`. */
function isRepeat(click) {
  if (!click.detail) return false;
  const before = lastClick;
  lastClick = click;
  const isNear = before && Math.hypot(click.clientX - before.clientX, click.clientY - before.clientY) < SAME_SPOT_PX;
  return click.detail > 1 || (isNear && click.timeStamp - before.timeStamp < SAME_GESTURE_MS);
}

export function setUpCancelForm() {
  onSubmit(byId("cancel-form"), () => cancel(byId("cancel-id").value.trim()));
}

async function cancel(requestId) {
  const result = byId("cancel-result");
  try {
    await call("cancel", { request_id: requestId });
    result.className = "hint";
    result.textContent = `Cancelled ${requestId}.`;
  } catch (error) {
    result.className = "error";
    result.textContent = explain(error);
    result.scrollIntoView({ block: "nearest" });
  }
}
