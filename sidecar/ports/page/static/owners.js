// An owner, with what its copies reserve as bars against its quota.

import { badge, counted, el, keyed, number, size, wide } from "./dom.js";

export function drawOwner(owner, actions) {
  const { name, chosen, limited } = owner;
  const choose = el("button", {
    className: "link",
    ariaPressed: String(chosen),
    title: chosen ? "Show all models" : "Show its models",
    onclick: () => actions.chooseOwner(chosen ? "" : name),
  }, el("strong", "", name));
  const blocked = el("button", {
    className: "filter blocked",
    onclick: () => actions.chooseOwner(name, "limited"),
  }, el("b", "", number(limited)), " blocked by a limit");
  const facts = [counted(owner.models, "model"), `share ${owner.share}`,
    `${counted(owner.requests, "call")} in 5 min`];
  return keyed(name, el("div", chosen ? "owner chosen" : "owner",
    el("div", "",
      el("div", "name", choose, owner.private && badge("private"), limited > 0 && blocked),
      el("div", "facts", facts.join(" · "))),
    el("div", "bars", ...owner.bars.flatMap((bar) => drawBar(name, bar)))));
}

function drawBar(owner, { name, reserved_bytes, quota_bytes }) {
  if (quota_bytes === null) {
    return [el("span", "", name), el("span", "", "no quota"), el("span", "amount", size(reserved_bytes))];
  }
  const over = reserved_bytes > quota_bytes;
  const share = reserved_bytes / Math.max(quota_bytes, reserved_bytes, 1);
  const amount = `${size(reserved_bytes)} / ${size(quota_bytes)}`;
  const properties = {
    className: "bar",
    role: "meter",
    ariaLabel: `${name} memory of ${owner}`,
    ariaValueNow: String(Math.round(100 * share)),
    ariaValueText: amount,
  };
  return [
    el("span", "", name),
    el("div", properties, wide(el("div", over ? "used failed" : "used ready"), share)),
    el("span", over ? "amount over" : "amount", amount, over && " (over)"),
  ];
}

// This stands among the models' filters, as the chosen owner's row may be out of sight.
export function drawChoice(name, actions) {
  const properties = {
    className: "filter choice",
    ariaPressed: "true",
    title: "Show all models",
    onclick: () => actions.chooseOwner(""),
  };
  return keyed("owner", el("button", properties, "owner ", el("b", "", name), " ×"));
}
