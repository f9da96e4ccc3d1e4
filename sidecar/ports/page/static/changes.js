// Drains, rollouts and events.

import { badge, counted, el, keyed, link, long, moment, number, progress, spaced } from "./dom.js";
import { drawRevision } from "./models.js";

const AFTER_HANDING_OFF = {
  lingering: "Traffic has moved. Waiting for load balancers to catch up.",
  unloading: "Its copies are finishing their work.",
};

const modelLink = (model, actions) => link(model, () => actions.find(model));

export function drawWork({ rows, drains, rollouts }, actions) {
  const drainsShown = rows.filter((row) => row.node).length;
  const more = (count, noun, onclick) =>
    count > 0 && el("p", "note", link(counted(count, `more ${noun}`), onclick));
  return [
    ...rows.map((row) => (row.node ? drawDrain : drawRollout)(row, actions)),
    more(drains - drainsShown, "drain", () => actions.showNodes()),
    more(rollouts - rows.length + drainsShown, "rollout", () => actions.find("", "rolling-out")),
    !rows.length && el("p", "note", "No drains or rollouts."),
  ].filter(Boolean);
}

function drawDrain(drain, actions) {
  const { node, phase, stuck, released, waiting } = drain;
  const total = released + waiting;
  const unnamed = waiting - drain.waiting_for.length;
  const stranded = phase === "drained";
  let summary = `${number(released)} of ${counted(total, "copy", "copies")} handed off`;
  if (stranded) summary = `Timed out, with ${counted(waiting, "copy", "copies")} not replaced`;
  else if (!waiting) summary = AFTER_HANDING_OFF[phase] ?? summary;
  return keyed(`drain ${node}`, el("article", "drain",
    el("h3", "", el("span", "", `Drain of ${node}`), badge(stranded ? "stranded" : stuck ? "stuck" : phase)),
    progress(total ? released / total : 1),
    el("p", "", summary),
    el("ul", "",
      ...drain.waiting_for.map(({ model, why, hindered }) =>
        el("li", hindered ? "over" : "", modelLink(model, actions), ` ${why}`)),
      unnamed > 0 && el("li", "", `and ${number(unnamed)} more`))));
}

function drawRollout(rollout, actions) {
  const { model, badges, percent, summary, failing, verdict, reason, revisions } = rollout;
  return keyed(model, el("article", "rollout",
    el("h3", "",
      el("span", "", "Rollout of ", modelLink(model, actions)),
      el("span", "badges", ...badges.map((label) => badge(label)))),
    progress(percent / 100),
    failing && el("p", "over", failing),
    el("p", "summary", summary),
    verdict && el("p", "verdict", badge(verdict.result, `verdict: ${verdict.result}`), ` ${verdict.reason}`),
    el("div", "sides", ...revisions.map(drawRevision)),
    !badges.includes("held") && el("p", "", long(reason, model, "rollout", actions))));
}

export function drawEvent({ at, model, act, reason }, actions) {
  const key = `${at} ${model} ${reason.slice(0, 80)}`;
  return keyed(key, el("li", `act-${act}`,
    el("time", "", moment(new Date(at * 1000))),
    badge("act", spaced(act)),
    el("p", "", model && modelLink(model, actions), " ", long(reason, model, key, actions))));
}
