// The images that will go with the next message: pasted, or chosen as files.

import { byId, element } from "./dom.js";

export class Pictures {
  #tray = byId("pictures");

  constructor() {
    const chooser = byId("picture-files");
    byId("attach").addEventListener("click", () => chooser.click());
    chooser.addEventListener("change", () => {
      this.#read([...chooser.files]);
      chooser.value = ""; // Or the same file could not be chosen twice.
    });
    byId("message").addEventListener("paste", (event) => {
      // A spreadsheet's cells come as a picture too, but the text is what was meant.
      if (event.clipboardData.getData("text/html") && event.clipboardData.getData("text/plain")) return;
      const files = [...event.clipboardData.files].filter((file) => file.type.startsWith("image/"));
      if (files.length) event.preventDefault();
      this.#read(files);
    });
  }

  /** Their data URLs. */
  get urls() {
    return [...this.#tray.querySelectorAll("img")].map((image) => image.src);
  }

  set urls(urls) {
    this.#tray.replaceChildren(...urls.map(removable));
  }

  async #read(files) {
    for (const file of files) {
      const reader = new FileReader();
      await new Promise((resolve) => Object.assign(reader, { onloadend: resolve }).readAsDataURL(file));
      if (reader.result) this.#tray.append(removable(reader.result));
    }
  }
}

export const thumbnail = (url) => Object.assign(element("img", "thumbnail"), { src: url, alt: "An attached image" });

function removable(url) {
  const button = Object.assign(element("button", "", thumbnail(url), "×"), { type: "button", ariaLabel: "Remove the image" });
  button.addEventListener("click", () => {
    button.remove();
    byId("message").focus();
  });
  return button;
}
