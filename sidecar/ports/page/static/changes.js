// Drains, rollouts and the planner's decisions.

import { badge, counted, el, keyed, long, moment, number, progress } from "./dom.js";
import { drawRevision } from "./models.js";

const AFTER_HANDING_OFF = {
  lingering: "Traffic has moved. Waiting for load balancers to catch up.",
  unloading: "Its copies are finishing their work.",
  drained: "Safe to stop.",
};

const link = (model, actions) =>
  el("button", { className: "link", onclick: () => actions.find(model) }, model);

export function drawDrain(drain, actions) {
  const { node, phase, released, waiting } = drain;
  const total = released + waiting;
  const unnamed = waiting - drain.waiting_for.length;
  const stranded = phase === "drained" && waiting > 0;
  let summary = `${number(released)} of ${counted(total, "copy", "copies")} handed off`;
  if (stranded) summary = `Timed out, with ${counted(waiting, "copy", "copies")} not replaced`;
  else if (!waiting) summary = AFTER_HANDING_OFF[phase] ?? summary;
  return keyed(node, el("article", "",
    el("h3", "", el("span", "", `Drain of ${node}`), badge(stranded ? "stranded" : phase)),
    progress(total ? released / total : 1),
    el("p", "", summary),
    el("ul", "",
      ...drain.waiting_for.map(({ model, why }) => el("li", "", link(model, actions), ` ${why}`)),
      unnamed > 0 && el("li", "", `and ${number(unnamed)} more`))));
}

export function drawRollout(rollout, actions) {
  const { model, shown_as, percent, summary, reason, revisions } = rollout;
  return keyed(model, el("article", "",
    el("h3", "", el("span", "", "Rollout of ", link(model, actions)), badge(shown_as)),
    progress(percent / 100),
    el("p", "summary", summary),
    el("div", "sides", ...revisions.map(drawRevision)),
    shown_as !== "held" && el("p", "", long(reason, model, "rollout", actions))));
}

export function drawDecision({ at, model, act, reason }, actions) {
  const key = `${at} ${model} ${reason.slice(0, 80)}`;
  return keyed(key, el("li", `act-${act}`,
    el("time", "", moment(new Date(at * 1000))),
    el("p", "", model && link(model, actions), " ", long(reason, model, key, actions))));
}
