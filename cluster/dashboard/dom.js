// Building elements. Everything from the server goes in as a text node, never as markup.

export function el(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter((child) => child !== null && child !== false));
  return element;
}

export function svgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const fromTemplate = (selector) => document.querySelector(selector).content.firstElementChild.cloneNode(true);

export function styled(element, properties) {
  for (const [name, value] of Object.entries(properties)) element.style.setProperty(name, value);
  return element;
}

// Leaves equal text alone, so that a selection survives and a screen reader does not repeat it.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Buttons are greyed out with `aria-disabled`, because a `disabled` one would drop the keyboard's focus.
export const isGreyedOut = (button) => button.ariaDisabled === "true";

export function onPress(button, handler) {
  button.onclick = () => {
    if (!isGreyedOut(button)) handler();
  };
}

// Shows or hides an element. If it has the focus when it goes, `heir` takes that.
export function setShown(element, shown, heir) {
  if (!shown && element.contains(document.activeElement)) heir.focus({ preventScroll: true });
  element.hidden = !shown;
}

// Opens a new dialog, which is thrown away when it closes. So a late answer cannot land in a later one.
export function openDialog(template, title) {
  const dialog = fromTemplate(template);
  setText(dialog.querySelector("h2"), title);
  dialog.ariaLabel = title;
  dialog.querySelector("[name=close]").onclick = () => dialog.close();
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

const HUES = [215, 160, 30, 285, 345, 190, 75, 250];
const hues = new Map();

// A model has one colour wherever it appears.
export function coloured(element, model) {
  if (!hues.has(model)) hues.set(model, HUES[hues.size % HUES.length]);
  return styled(element, { "--hue": hues.get(model) });
}
