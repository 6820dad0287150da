// Changes a page into a fresh copy of itself, in place, so that focus, selection and scrolling survive.
// An element that can come, go or move needs a key: an id, or a form's action. The others are matched in order.
const MAX_HELD = 100;

const keyOf = (node) => node.id || node.getAttribute?.("action") || (node.nodeName === "OPTION" && `=${node.value}`);

// `isHeld(element)` says whether an element's children must keep their places.
export function patch(old, fresh, isHeld = () => false) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  patchAttributes(old, fresh);
  const pairs = pairChildren(old, fresh);
  for (const [child, freshChild] of pairs) if (child !== freshChild) patch(child, freshChild, isHeld);
  const children = [...pairs.keys()];
  arrange(old, isHeld(old) ? inPresentOrder(old, children) : children);
}

function patchAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    const isReadersChoice = name === "open" || name === "aria-disabled";
    if (isReadersChoice || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
}

// Maps each node to show, in the fresh order, to its fresh copy. A node that is new maps to itself.
function pairChildren(old, fresh) {
  const kindOf = (node) => `${node.nodeName} ${keyOf(node) || ""}`;
  const unused = Map.groupBy(old.childNodes, kindOf);
  return new Map([...fresh.childNodes].map((node) => [unused.get(kindOf(node))?.shift() ?? node, node]));
}

// What is new goes last. What has gone stays, dimmed, so that nothing below it moves up.
function inPresentOrder(parent, children) {
  const wanted = new Set(children);
  const present = [...parent.children].filter((child) => wanted.has(child) || keyOf(child));
  for (const child of present) if (!wanted.has(child)) child.classList.add("gone");
  const added = children.filter((child) => child.nodeType === Node.ELEMENT_NODE && child.parentNode !== parent);
  return [...present, ...added].slice(0, Math.max(MAX_HELD, present.length));
}

function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}
