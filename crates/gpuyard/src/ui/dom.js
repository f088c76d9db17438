// Makes elements and puts them on the page. Names come from the cluster's users, so they only ever become text nodes.

/** @typedef {Record<string, string | number | undefined>} Fields */

/** @template {Element} E @param {E} element @param {Fields} attributes @param {(Node | string)[]} children */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) if (value != null) element.setAttribute(name, `${value}`);
  element.append(...children);
  return element;
}

/** @param {string} tag @param {Fields} attributes @param {(Node | string)[]} children */
export const make = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
/** @param {string} tag @param {Fields} attributes @param {(Node | string)[]} children */
export const draw = (tag, attributes, ...children) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** The view is the URL's query, so that it can be sent to others. @param {string} name */
export const view = (name) => new URLSearchParams(location.search).get(name) ?? "";

/** The URL of this view with changes. @param {Fields} changes */
export function urlWith(changes) {
  const query = new URLSearchParams(location.search);
  for (const [name, value] of Object.entries(changes)) {
    if (value) query.set(name, `${value}`);
    else query.delete(name);
  }
  return `?${query}`;
}

/** @param {Fields} changes @param {(Node | string)[]} children */
export const link = (changes, ...children) => make("a", { href: urlWith(changes) }, ...children);

/** One page of the items, and links to the others. @template T @param {string} name @param {T[]} items @param {number} count */
export function paged(name, items, count) {
  const pages = Math.max(1, Math.ceil(items.length / count));
  const page = Math.max(1, Math.min(parseInt(view(name)) || 1, pages));
  /** @param {string} text @param {number} to */
  const turn = (text, to) => make("a", { href: urlWith({ [name]: Math.max(1, Math.min(to, pages)) }), "aria-disabled": `${to < 1 || to > pages}` }, text);
  const links = make("nav", { "aria-label": `Pages of ${name}` }, turn("Previous", page - 1), make("span", {}, `Page ${page} of ${pages}`), turn("Next", page + 1));
  return { shown: items.slice((page - 1) * count, page * count), links: pages > 1 ? [links] : [] };
}

/** @param {Node} node @param {number} at */
const keyOf = (node, at) => `${node.nodeName} ${(node instanceof Element && node.getAttribute("data-key")) || at}`;
/** @param {Node} node */
const isInUse = (node) => node.contains(document.activeElement) || node.contains(getSelection()?.anchorNode ?? null);

/** @param {Node} old @param {Node} wanted */
function update(old, wanted) {
  if (old.isEqualNode(wanted)) return;
  if (!(old instanceof Element && wanted instanceof Element)) {
    old.nodeValue = wanted.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of wanted.attributes) {
    // The page's policy forbids setting that attribute.
    if (name === "style" && old instanceof HTMLElement) old.style.cssText = value;
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patch(old, [...wanted.childNodes]);
}

/** Changes only what differs, so that focus, selection and scrolling stay. @param {Element} parent @param {Node[]} children */
export function patch(parent, children) {
  /** @type {Map<string, Node>} */
  const existing = new Map([...parent.childNodes].map((node, at) => [keyOf(node, at), node]));
  const nodes = children.map((wanted, at) => {
    const old = existing.get(keyOf(wanted, at));
    existing.delete(keyOf(wanted, at));
    if (old) update(old, wanted);
    return old ?? wanted;
  });
  nodes.forEach((node, at) => {
    // A node that moves loses both, so the others move around it.
    if (isInUse(node)) while (parent.childNodes[at] !== node) parent.childNodes[at].remove();
    else if (parent.childNodes[at] !== node) parent.insertBefore(node, parent.childNodes[at] ?? null);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild?.remove();
}
