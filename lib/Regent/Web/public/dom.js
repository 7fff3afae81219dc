'use strict';

// Making nodes, and putting them into the page without disturbing the reader.

// The same filter as Regent::Util::Printable, since JSON carries the exact text.
function printable(text) {
  const spelled = (control) => `<U+${control.codePointAt(0).toString(16).toUpperCase().padStart(4, '0')}>`;
  return text.replace(/[\t\n\r]/g, ' ').replace(/[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}]/gu, spelled);
}

// Everything from the server goes into the page as text nodes, never as markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  const present = children.flat(Infinity).filter(Boolean);
  node.append(...present.map((child) => (typeof child === 'string' ? printable(child) : child)));
  return node;
}

function withAttributes(node, attributes) {
  Object.entries(attributes).forEach(([name, value]) => value && node.setAttribute(name, value));
  return node;
}

// A node with a key stays the same node when others come, go or change places.
const keyed = (key, node) => node && withAttributes(node, { 'data-key': key });
const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ''}`;

function patchAttributes(node, fresh) {
  // Whether an operation is unfolded is the reader's choice.
  const names = new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()]);
  names.delete('open');
  for (const name of [...names].filter((one) => node.getAttribute(one) !== fresh.getAttribute(one))) {
    if (!fresh.hasAttribute(name)) node.removeAttribute(name);
    else if (name === 'style') node.style.cssText = fresh.style.cssText;
    else node.setAttribute(name, fresh.getAttribute(name));
  }
}

// A figure that changes all the time stands still while it is selected. A judgement never does.
function isBeingCopied(text) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(text, true) && text.parentNode.classList.contains('moving');
}

function patch(node, fresh) {
  if (node.nodeType !== Node.TEXT_NODE) {
    patchAttributes(node, fresh);
    patchChildren(node, fresh);
  } else if (node.data !== fresh.data && !isBeingCopied(node)) {
    node.data = fresh.data;
  }
}

function patchChildren(parent, fresh) {
  const spare = [...parent.childNodes];
  const wanted = [...fresh.childNodes].map((child) => {
    const index = spare.findIndex((node) => identity(node) === identity(child));
    if (index < 0) return child;
    const [node] = spare.splice(index, 1);
    patch(node, child);
    return node;
  });
  spare.forEach((node) => node.remove());
  wanted.forEach((node, index) => parent.childNodes[index] === node || parent.insertBefore(node, parent.childNodes[index]));
}

function show(id, nodes) {
  const focused = document.activeElement;
  patchChildren(document.getElementById(id), element('div', '', nodes));
  if (focused.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
}
