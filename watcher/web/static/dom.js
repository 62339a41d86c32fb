// Creation and patching of DOM elements. Strings become text nodes, so a run name or a metric key
// is never parsed as markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

// Cached, because calling `getSelection()` forces a layout.
let textSelectionAnchor = null;
document.addEventListener("selectionchange", () => {
  textSelectionAnchor = getSelection().isCollapsed ? null : getSelection().anchorNode;
});

export const $ = (selector) => document.querySelector(selector);

export const createElement = (tag, attributes, ...children) =>
  initializeElement(document.createElement(tag), attributes, children);
export const createSvgElement = (tag, attributes, ...children) =>
  initializeElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);

export const createBadge = (text, statusClass) =>
  createElement("span", { class: `badge ${statusClass}` }, text);
export const createMutedText = (...children) => createElement("span", { class: "muted" }, children);
export const createButton = (attributes, ...children) =>
  createElement("button", { type: "button", ...attributes }, children);
export const createRemoveButton = (label, onclick) =>
  createButton({ class: "icon-button", "aria-label": label, onclick }, "✕");
export const createSwatch = (color) =>
  createElement("span", { class: "swatch", style: `--run-color: ${color}` });

/** Return child nodes for `text` that wrap only after a slash, an underscore or a hyphen. */
export const insertWordBreaks = (text) =>
  text
    .split(/(?<=[/_])/)
    .flatMap((part, index) => [index && createElement("wbr", { "aria-hidden": true }), part]);

/** Create `<option>` elements from `[value, text]` pairs. */
export const createOptions = (entries, selectedValue) =>
  entries.map(([value, text]) =>
    createElement("option", { key: value, value, selected: value === selectedValue }, text),
  );

/**
 * Create a dropdown that calls `onSelect(item)`.
 *
 * Keyboard navigation in a closed `<select>` fires `change` for every item that it passes, so such
 * an item must be confirmed with Enter or the Add button.
 */
export function createPicker(id, title, items, onSelect) {
  const confirmItem = () => {
    const { value } = $(`#${id}`);
    $(`#${id}`).value = "";
    if (value) onSelect(value);
  };
  const onkeydown = ({ key, target }) => {
    if (key === "Enter") return;
    target.isKeyboardNavigation = true;
    setTimeout(() => {
      target.isKeyboardNavigation = false;
    });
  };
  const onkeypress = (event) => {
    if (event.key !== "Enter" || !event.target.value) return onkeydown(event);
    event.preventDefault();
    confirmItem();
  };
  const onchange = ({ target }) => target.isKeyboardNavigation || confirmItem();
  return createElement(
    "span",
    { class: "picker", key: id },
    createElement(
      "select",
      { id, required: true, "aria-label": title, onkeydown, onkeypress, onchange },
      createOptions([["", `${title}…`], ...items.map((item) => [item, item])]),
    ),
    createButton({ onclick: confirmItem }, "Add"),
  );
}

/**
 * Set the attributes and children of `element`, and return it. Falsy children are omitted.
 *
 * Special attributes: `key` identifies the element among its siblings across renders, `on…` are
 * event handlers, and `skipChildPatching` leaves its children to a separate `patchChildren` call.
 */
function initializeElement(element, { key, skipChildPatching, ...attributes } = {}, children = []) {
  Object.assign(element, { key, skipChildPatching, handlers: {} });
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) {
      element[name] = value;
      element.handlers[name] = value;
    } else if (value !== undefined && value !== false) {
      element.setAttribute(name, value);
    }
  }
  element.append(...flattenChildren(children));
  return element;
}

const flattenChildren = (children) => children.flat(Infinity).filter(Boolean);

/**
 * Update the children of `parent` to match `children`.
 *
 * Existing nodes are reused, so a render preserves the focus, the text selection and a click in
 * progress.
 */
export function patchChildren(parent, ...children) {
  const oldNodes = new Map(assignNodeIds([...parent.childNodes]));
  const newNodes = flattenChildren(children).map((child) =>
    typeof child === "string" ? new Text(child) : child,
  );
  const nodes = assignNodeIds(newNodes).map(([nodeId, newNode]) => {
    const oldNode = oldNodes.get(nodeId);
    oldNodes.delete(nodeId);
    return oldNode ? patchNode(oldNode, newNode) : newNode;
  });
  for (const node of oldNodes.values()) node.remove();
  let nextNode = parent.firstChild;
  for (const node of nodes) {
    // Moving the active child would clear its focus or text selection, so its siblings move.
    if (node === nextNode || node === findActiveChild(parent)) nextNode = node.nextSibling;
    else parent.insertBefore(node, nextNode);
  }
}

/** Return `[nodeId, node]` pairs. An ID consists of the tag, the key and the occurrence number. */
function assignNodeIds(nodes) {
  const occurrenceCounts = new Map();
  return nodes.map((node) => {
    const prefix = `${node.nodeName} ${node.key}`;
    occurrenceCounts.set(prefix, (occurrenceCounts.get(prefix) ?? 0) + 1);
    return [`${prefix} ${occurrenceCounts.get(prefix)}`, node];
  });
}

/** Return the child of `parent` that contains the text selection or else the focus, if any. */
function findActiveChild(parent) {
  let node = parent.contains(textSelectionAnchor) ? textSelectionAnchor : document.activeElement;
  while (node && node.parentNode !== parent) node = node.parentNode;
  return node;
}

/** Update `node` to match `newNode`, and return `node`. */
function patchNode(node, newNode) {
  if (node instanceof Text) {
    if (node.data !== newNode.data) node.data = newNode.data;
    return node;
  }
  for (const name of node.getAttributeNames()) {
    if (!newNode.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of newNode.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  Object.assign(node, newNode.handlers);
  // After user input, a control's state no longer reflects its attributes, so set the properties.
  const selectedValue =
    newNode.localName === "select" && newNode.querySelector("[selected]")?.value;
  if (newNode.type === "checkbox") node.checked = newNode.checked;
  if (!newNode.skipChildPatching) patchChildren(node, [...newNode.childNodes]);
  if (typeof selectedValue === "string" && node.value !== selectedValue) node.value = selectedValue;
  return node;
}
