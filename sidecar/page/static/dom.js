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

const drawnFrom = new WeakMap();

// One child for each item. Those whose item is unchanged stay, with their focus and selection.
export function fill(parent, items, draw) {
  const keys = items.map((item) => JSON.stringify(item));
  for (const child of [...parent.children]) {
    if (!keys.includes(drawnFrom.get(child))) child.remove();
  }
  keys.forEach((key, index) => {
    const rest = [...parent.children].slice(index);
    const child = rest.find((other) => drawnFrom.get(other) === key) ?? draw(items[index]);
    drawnFrom.set(child, key);
    if (child !== rest[0]) parent.insertBefore(child, rest[0] ?? null);
  });
  while (parent.children.length > items.length) parent.lastElementChild.remove();
}

export function wide(element, share) {
  element.style.width = `${100 * share}%`;
  return element;
}

export const badge = (state) => el("span", `badge ${state}`, state.replace("-", " "));
export const number = (count) => count.toLocaleString("en");
export const counted = (count, one, many = `${one}s`) =>
  `${number(count)} ${count === 1 ? one : many}`;

export function size(bytes) {
  for (const [unit, power, digits] of [["TiB", 40, 1], ["GiB", 30, 1], ["MiB", 20, 0], ["KiB", 10, 0]]) {
    if (bytes >= 2 ** power) return `${(bytes / 2 ** power).toFixed(digits)} ${unit}`;
  }
  return `${bytes} B`;
}

// In UTC, like the times within reasons.
export const clock = (date) => date.toISOString().slice(11, 19);
