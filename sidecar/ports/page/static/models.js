// The list of models, and the filters above it.

import {
  age, badge, el, keyed, latency, long, moment, number, progress, size, spaced,
} from "./dom.js";

export const LOOKS = { leaving: "to be replaced", lapsed: "node lost" };

const percent = ({ errors, requests }) => `${+((100 * errors) / requests).toPrecision(3)}%`;

export function drawModel(model, actions) {
  const { name, revisions, missing, reason, failing, downloads } = model;
  const unnamed = model.copy_count - model.copies.length;
  const retry = el("button", { className: "retry", ariaLabel: `Retry ${name}` }, "Retry");
  retry.onclick = (click) => actions.retry(name, model.retry_question, click);
  const inRollout = revisions.length > 1;
  const row = el("tr", { tabIndex: -1, className: missing.length ? "out-of-date" : "" },
    el("td", "", el("strong", "", name)),
    el("td", "badges", ...model.badges.map((label) => badge(label))),
    el("td", "", ...revisions.map(({ id, role }) =>
      el("div", "revision", el("code", "", id), ` ${role}`))),
    el("td", "",
      ...model.copies.map((copy) => drawCopy(copy, inRollout)),
      unnamed > 0 && el("div", "more", `and ${number(unnamed)} more`)),
    ...drawCalls(model.calls),
    drawChange(model),
    el("td", "reason",
      failing && el("p", "over", failing),
      missing.length > 0 && el("p", "caveat",
        `No answer from ${missing.join(", ")}. The figures have what was last heard from there.`),
      (reason || model.can_retry) &&
        el("div", "cause", long(reason, name, "row", actions), model.can_retry && retry),
      ...downloads.map(drawDownload)));
  row.dataset.model = name;
  return keyed(name, row);
}

// On a phone the columns have no heading above them, so each figure carries its `unit`.
function figure(column, value, unit, ...notes) {
  return el("td", `figure ${column}`,
    value ? el("b", "", value) : el("span", "none", "–"),
    value && el("span", "unit", ` ${unit}`),
    ...notes.map((note) => note && el("small", "", note)));
}

function drawCalls(calls) {
  const { requests, errors, mistakes, unserved, p95_s } = calls;
  return [
    figure("calls", requests && number(requests), requests === 1 ? "call" : "calls"),
    figure(errors > mistakes ? "errors over" : "errors", requests && number(errors),
      errors === 1 ? "error" : "errors",
      errors && percent(calls),
      mistakes && `${number(mistakes)} by callers`,
      unserved && `${number(unserved)} unserved`),
    figure("latency", p95_s && latency(p95_s), "p95"),
  ];
}

function drawChange({ changed_at, now }) {
  const cell = figure("changed", changed_at && `${age(now - changed_at)} ago`, "");
  if (changed_at) cell.title = moment(new Date(changed_at * 1000));
  return cell;
}

export function drawRevision(revision) {
  const { id, role, requests, errors, p95_s } = revision;
  return el("div", "revision",
    el("code", "", id), ` ${role}`,
    requests > 0 && el("div", { className: "figures", title: "In the last five minutes" },
      `${number(requests)} calls · `,
      el("span", errors ? "over" : "", `${percent(revision)} errors`),
      ` · p95 ${latency(p95_s)}`));
}

function drawCopy({ node, look, role, grown_bytes }, inRollout) {
  return el("div", `copy ${look}`, `${node} `,
    el("span", "more", LOOKS[look] ?? look, inRollout && role !== "serving" && `, ${role}`),
    grown_bytes && el("div", "caveat", `growing, at ${size(grown_bytes)}`));
}

function drawDownload({ node, peer, done_bytes, total_bytes, trouble }) {
  return el("div", "download",
    progress(done_bytes / total_bytes),
    `${node} has ${size(done_bytes)} of ${size(total_bytes)} from ${peer || "the source"}`,
    trouble && el("div", "trouble", `Trying again: ${trouble}`));
}

export function drawFilter({ state, count, chosen }, actions) {
  const properties = {
    className: `filter ${state}`,
    ariaPressed: String(chosen),
    onclick: () => actions.ask({ state: chosen ? "" : state, model_page: 0 }),
  };
  return keyed(state, el("button", properties, el("b", "", number(count)), ` ${spaced(state)}`));
}
