// Swagger UI, behind the same key as the live page.

import { call, explain, getKey, setKey } from "../page/api.js";
import { byId, onSubmit, setText } from "../page/dom.js";

async function show() {
  try {
    const spec = { ...(await call("openapi.json")), servers: [{ url: new URL(".", location).href.slice(0, -1) }] };
    byId("key-form").hidden = true;
    setText(byId("problem"), "");
    const onComplete = () => getKey() && ui.preauthorizeApiKey("key", getKey());
    const ui = SwaggerUIBundle({ spec, domNode: byId("docs"), validatorUrl: null, deepLinking: true, onComplete });
  } catch (error) {
    const isLocked = error.code === "invalid_api_key";
    byId("key-form").hidden = !isLocked;
    setText(byId("problem"), isLocked && !getKey() ? "" : explain(error));
    byId("key").focus();
  }
}

onSubmit(byId("key-form"), () => {
  setKey(byId("key").value.trim());
  byId("key").value = "";
  show();
});
show();
