// Brings the page up to date in place, so that a selection and the keyboard's focus stay where they are.

import { byId } from "./dom.js";

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

// For a notice, which must be true even while it is selected. Only the end that differs is replaced.
export function announce(id, text) {
  const node = byId(id).firstChild ?? byId(id).appendChild(new Text());
  let same = 0;
  while (same < text.length && node.data[same] === text[same]) same++;
  if (node.data !== text) node.replaceData(same, node.length - same, text.slice(same));
}

export const say = (id, text) => patchChildren(byId(id), [new Text(text)]);

// Children that have a `data-key` are matched by it, and the others by their place.
export const fill = (id, children) => patchChildren(byId(id), children);

// For a list whose rows are soon pushed out. It stands still rather than drop one that is in use.
export function fillUnlessInUse(id, children) {
  const keys = new Set(children.map((child) => child.dataset.key));
  const leaving = [...byId(id).children].filter((child) => !keys.has(child.dataset.key));
  const isHeld = leaving.some((child) => isSelected(child) || child.querySelector(":focus-visible"));
  if (!isHeld) fill(id, children);
  return !isHeld;
}

function patchChildren(parent, children) {
  const keyOf = (node, place) => `${node.nodeName} ${node.dataset?.key ?? place}`;
  const old = new Map([...parent.childNodes].map((node, place) => [keyOf(node, place), node]));
  const pairs = children.map((fresh, place) => [old.get(keyOf(fresh, place)) ?? fresh, fresh]);
  const kept = new Set(pairs.map(([node]) => node));
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let isHeld = false;
  pairs.forEach(([node, fresh], place) => {
    if (parent.childNodes[place] !== node) parent.insertBefore(node, parent.childNodes[place] ?? null);
    if (node === fresh) return;
    if (node instanceof Element) patchElement(node, fresh);
    else if (node.data !== fresh.data && isSelected(node)) isHeld = true;
    else if (node.data !== fresh.data) node.data = fresh.data;
  });
  parent.toggleAttribute("data-held", isHeld);
}

function patchElement(node, fresh) {
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    // The page's security policy lets a style be set only in this way.
    if (name === "style") node.style.cssText = fresh.style.cssText;
    else if (value === null) node.removeAttribute(name);
    else if (value !== node.getAttribute(name)) node.setAttribute(name, value);
  }
  node.onclick = fresh.onclick;
  patchChildren(node, [...fresh.childNodes]);
}
