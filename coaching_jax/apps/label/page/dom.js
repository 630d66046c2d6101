// Names of files and classes are only ever set as text.

export const byId = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Unchanged text is left alone, or a screen reader would read it out again.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// The element is hidden while its text is blank.
export function showText(element, text) {
  element.hidden = !text;
  setText(element, text);
}

export const percent = (share) => `${Math.round(100 * share)}%`;
export const count = (number) => number.toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
