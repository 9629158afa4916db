// Small helpers for building the page. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/** A copy of a template: its `root`, and each element under its `data-part` name. */
export function fromTemplate(id) {
  const root = byId(id).content.firstElementChild.cloneNode(true);
  const parts = [...root.querySelectorAll("[data-part]")].map((part) => [part.dataset.part, part]);
  return { root, ...Object.fromEntries(parts) };
}

/** Leaves unchanged text alone, which keeps a selection and spares a screen reader the repeat. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

export function setBadge(badge, text, isGood) {
  setText(badge, text);
  badge.classList.toggle("good", isGood);
}

/** Gives `parent` one child for each key. A child whose key remains is kept. One that goes leaves the focus nearby. */
export function setChildren(parent, keys, build) {
  const wanted = new Set(keys);
  for (const child of [...parent.children]) {
    if (wanted.delete(child.dataset.key)) continue;
    if (child.contains(document.activeElement)) parent.closest("[tabindex]")?.focus({ preventScroll: true });
    child.remove();
  }
  for (const key of wanted) {
    parent.appendChild(build(key)).dataset.key = key;
  }
}

export function onSubmit(form, handle) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    handle();
  });
}

const WHOLE_NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export const whole = (number) => WHOLE_NUMBER.format(number);
export const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
