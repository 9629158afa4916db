// Cancelling a request: by its button, or by an id that is typed in.

import { call, explain } from "./api.js";
import { byId, element, onSubmit } from "./dom.js";

export function cancelButton(requestId) {
  const button = element("button", "small", "Cancel");
  button.ariaLabel = `Cancel ${requestId}`;
  button.addEventListener("click", () => cancel(requestId));
  return button;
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
