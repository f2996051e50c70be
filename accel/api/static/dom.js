// Builds elements. Whatever the API said enters the page through here, and only as text.
"use strict";

const $ = (id) => document.getElementById(id);

// Control and direction characters would hide or reorder what stands beside them.
const printable = (text) =>
  String(text).replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (c) => {
    const code = c.codePointAt(0).toString(16);
    return code.length > 2 ? `\\u${code.padStart(4, "0")}` : `\\x${code.padStart(2, "0")}`;
  });

const counted = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

// Every time is shown in the viewer's zone, and names it.
const CLOCK = { hour: "numeric", minute: "2-digit", second: "2-digit", timeZoneName: "short" };
const formatClock = (time) => new Date(time).toLocaleTimeString(undefined, CLOCK);
const formatTime = (time) => new Date(time).toLocaleString(undefined, { year: "numeric", month: "short", day: "numeric", ...CLOCK });

// Some of the API's sentences quote a time, in UTC.
const withLocalTimes = (text) =>
  text.replace(/(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d(?::\d\d)?)(?:\.\d+)?(?:Z|\+00:00| UTC)/g, (quoted, day, clock) => {
    const time = Date.parse(`${day}T${clock}Z`);
    return time ? formatTime(time) : quoted;
  });

// el("p.faint", {title: "…"}, "text", child). Children that are false or null are left out.
function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    const { key, ...properties } = children.shift();
    if (key) node.dataset.key = key;
    for (const text of ["title", "ariaLabel"]) {
      if (properties[text]) properties[text] = printable(properties[text]);
    }
    Object.assign(node, properties);
  }
  const present = children.flat().filter((child) => child !== false && child != null);
  node.append(...present.map((child) => (child instanceof Node ? child : printable(child))));
  return node;
}

const mono = (text) => text && el("code", text);

// A sentence of the API's, in which backticks enclose code.
const prose = (text) => withLocalTimes(text).split(/`([^`]+)`/).map((piece, n) => (n % 2 ? el("code", piece) : piece));

// A button says what it does in `data-key`; main.js acts on it.
const keyOf = (...words) => JSON.stringify(words);
const byKey = (key, within = document) => within.querySelector(`[data-key="${CSS.escape(key)}"]`);

// A refresh must not take away the focus or a selection, so only children that differ are replaced.
function setChildren(parent, children) {
  const focused = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  children.forEach((child, n) => {
    const old = parent.children[n];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
  if (focused) byKey(focused, parent)?.focus({ preventScroll: true });
}

function setText(id, text) {
  $(id).hidden = !text;
  if ($(id).textContent !== printable(text)) $(id).textContent = printable(text);
}
