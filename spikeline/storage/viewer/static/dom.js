// Helpers for DOM elements and canvases.

export const COLORS = { accent: "#ff8a3d", dim: "#a0a0a8", line: "#34343a", marker: "#00e5ff" };

// The elements of index.html, by their id in camel case.
export const ui = Object.fromEntries(
  [...document.querySelectorAll("[id]")].map((node) => [node.id.replace(/-./g, (text) => text[1].toUpperCase()), node]),
);

// Create an element. String children become text nodes, so they are never parsed as HTML.
export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const keysByParent = new WeakMap();

// Replace the children of `parent` by `createChildren()`, unless the JSON value `key` equals that of the last call.
// Replacing an element would interrupt a click on it.
export function updateChildren(parent, key, createChildren) {
  if (keysByParent.get(parent) === JSON.stringify(key)) return;
  keysByParent.set(parent, JSON.stringify(key));
  parent.replaceChildren(...createChildren());
}

// Set the options of `select` to `names`, and select `selectedName`.
export function setOptions(select, names, selectedName) {
  updateChildren(select, names, () => names.map((name) => new Option(name, name)));
  if (select.value !== selectedName) select.value = selectedName;
}

// Clear `canvas`, match it to the device's resolution, and return a context that measures in CSS pixels.
export function resetCanvas(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}
