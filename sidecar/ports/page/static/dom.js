// Builds elements. Strings only ever become text, never markup.

export const byId = (id) => document.getElementById(id);

export function el(tag, properties, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  element.append(...children.filter(Boolean));
  return element;
}

export function say(element, text) {
  if (element.textContent !== text) element.textContent = text;
  element.hidden = !text;
}

export function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

// Makes the children of `parent` equal to `fresh`, changing them in place, so that focus and
// selection survive. If the focused element goes, the nearest one around it takes the focus.
export function fill(parent, fresh) {
  const around = [];
  for (let at = document.activeElement; parent.contains(at); at = at.parentElement) around.push(at);
  morphChildren(parent, fresh);
  const heir = around.find((element) => element.isConnected && element.matches("button, [tabindex]"));
  if (heir !== document.activeElement) heir?.focus({ preventScroll: true });
}

function morphChildren(parent, fresh) {
  const kind = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const unused = [...parent.childNodes];
  const kept = fresh.map((node) => {
    const index = unused.findIndex((old) => kind(old) === kind(node));
    return index < 0 ? node : morph(unused.splice(index, 1)[0], node);
  });
  for (const old of unused) old.remove();
  kept.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

function morph(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "style") old.style.width = fresh.style.width; // The policy forbids the attribute.
    else if (value === null) old.removeAttribute(name);
    else if (value !== old.getAttribute(name)) old.setAttribute(name, value);
  }
  old.onclick = fresh.onclick;
  morphChildren(old, [...fresh.childNodes]);
  return old;
}

const SHORT = 220;

// A long text is cut, with a button for the rest. `key` tells it from the model's other texts.
export function long(text, model, key, actions) {
  if (text.length <= SHORT) return el("span", "text", text);
  const open = actions.isOpen(model, key);
  const properties = { className: "link toggle", ariaExpanded: String(open) };
  const toggle = el("button", properties, open ? "Show less" : "Show all");
  toggle.onclick = () => (open ? actions.open("", "") : actions.open(model, key));
  return el("span", "text", open ? `${text} ` : `${text.slice(0, SHORT)}… `, toggle);
}

export function wide(element, share) {
  element.style.width = `${100 * share}%`;
  return element;
}

export const progress = (share) => el("div", "progress", wide(el("div", ""), share));
export const spaced = (label) => label.replaceAll("-", " ");
export const badge = (tone, words = spaced(tone)) => el("span", `badge ${tone}`, words);
export const link = (words, onclick) => el("button", { className: "link", onclick }, words);
export const number = (count) => count.toLocaleString("en");
export const counted = (count, one, many = `${one}s`) =>
  `${number(count)} ${count === 1 ? one : many}`;

export function size(bytes) {
  for (const [unit, power, digits] of [["TiB", 40, 1], ["GiB", 30, 1], ["MiB", 20, 0], ["KiB", 10, 0]]) {
    if (bytes >= 2 ** power) return `${(bytes / 2 ** power).toFixed(digits)} ${unit}`;
  }
  return `${bytes} B`;
}

export const latency = (seconds) =>
  seconds < 1 ? `${+(seconds * 1000).toPrecision(3)} ms` : `${+seconds.toPrecision(3)} s`;

export function age(seconds) {
  for (const [unit, length] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= length) return `${Math.floor(seconds / length)} ${unit}`;
  }
  return `${Math.max(Math.floor(seconds), 0)} s`;
}

// In UTC, like the times within reasons.
export const moment = (date) => `${date.toISOString().slice(0, 19).replace("T", " ")} UTC`;
