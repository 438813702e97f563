// Building elements. Strings only ever become text nodes, so nothing from a user is parsed.

export const $ = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child != null && child !== false && child !== ""));
  return element;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Changes only what differs, so that focus, selection and scrolling outlast a refresh.
export function show(parent, children) {
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
  children.forEach((fresh, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (old.isEqualNode(fresh)) return;
    else if (old.cloneNode().isEqualNode(fresh.cloneNode())) show(old, [...fresh.childNodes]);
    else old.replaceWith(fresh);
  });
}

// A screen reader repeats a live region whenever it is written to.
export function say(element, text) {
  if (element.textContent !== text) element.textContent = text;
}
