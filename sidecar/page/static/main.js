// Polls the sidecar for what the user has asked to see, and draws it.

import { Refusal, call, callAsking } from "./api.js";
import { drawDecision, drawDrain, drawRollout } from "./changes.js";
import { byId, clock, counted, el, fill, number, say } from "./dom.js";
import { drawFilter, drawModel } from "./models.js";
import { drawNode } from "./nodes.js";

const EVERY_MS = 1000;
const OUTCOME_MS = 8000;

const query = { models: "", state: "", model_page: 0, nodes: "", node_page: 0 };
let timer, outcomeTimer, lastSeen;
let polling = false, askedSince = false, offeredToUnlock = false;

const actions = {
  ask(changes) {
    Object.assign(query, changes);
    poll();
  },
  find(model) {
    byId("model-search").value = model;
    byId("model-search").scrollIntoView({ block: "nearest" });
    actions.ask({ models: model, state: "", model_page: 0 });
  },
  async retry(model, button) {
    button.disabled = true;
    try {
      tell((await callAsking("Enter the admin token.", "POST", "retry", { model })).message);
    } catch (error) {
      tell(`Cannot retry ${model}: ${error.message}`);
    }
    button.disabled = false;
    poll();
  },
};

function tell(text) {
  say(byId("outcome"), text);
  clearTimeout(outcomeTimer);
  outcomeTimer = setTimeout(() => say(byId("outcome"), ""), OUTCOME_MS);
}

// One request at a time, however fast the user types, and none from a tab that nobody sees.
async function poll() {
  askedSince = polling;
  if (polling) return;
  polling = true;
  clearTimeout(timer);
  try {
    draw(await call("GET", "state", query));
  } catch (error) {
    drawFailure(error);
  }
  polling = false;
  if (askedSince || !document.hidden) timer = setTimeout(poll, askedSince ? 0 : EVERY_MS);
}

async function unlock() {
  offeredToUnlock = true;
  await callAsking("Enter the inference or admin token.", "GET", "state", query).then(poll, () => {});
}

function draw(state) {
  const { models, nodes, drains, rollouts, decisions, planner } = state;
  const counts = Object.entries(state.states);
  const total = counts.reduce((sum, [, count]) => sum + count, 0);
  const troubled = state.states.failed + state.states.blocked + state.states.retrying;
  lastSeen = new Date();
  document.title = troubled ? `(${number(troubled)}) triton-mesh` : "triton-mesh";
  drawPulse(state.warning ? "degraded" : "live", state.warning, false);
  say(byId("summary"), [
    counted(state.node_count, "node"),
    counted(total, "model"),
    troubled && `${number(troubled)} in trouble`,
    drains.unfinished && `${number(drains.unfinished)} draining`,
    rollouts.total && `${number(rollouts.total)} rolling out`,
  ].filter(Boolean).join(" · "));

  list("nodes", nodes.rows.map((node) => ({ ...node, planner: node.id === planner })), drawNode);
  drawPages("node", nodes);
  const filters = counts.map(([name, count]) => ({ state: name, count, chosen: name === query.state }));
  list("states", filters.filter(({ count, chosen }) => count || chosen), drawFilter);
  list("models", models.rows, drawModel);
  drawPages("model", models);
  list("drains", withRest(drains, "drain"), drawDrain);
  list("rollouts", withRest(rollouts, "rollout"), drawRollout);
  byId("calm").hidden = drains.total + rollouts.total > 0;
  list("decisions", decisions.length ? decisions : ["None."], drawDecision);
}

// A string among the items is a note.
function list(id, items, drawItem) {
  fill(byId(id), items, (item) =>
    typeof item === "string" ? el("p", "note", item) : drawItem(item, actions));
}

function withRest({ total, rows }, noun) {
  return total > rows.length ? [...rows, counted(total - rows.length, `more ${noun}`)] : rows;
}

function drawPages(noun, { total, page, size }) {
  const nav = byId(`${noun}-pages`);
  const [range, previous, next] = nav.children;
  const end = Math.min((page + 1) * size, total);
  nav.hidden = total > 0 && total <= size;
  say(range, total ? `${number(page * size + 1)}–${number(end)} of ${number(total)}` : `No ${noun}s.`);
  previous.hidden = next.hidden = !total;
  previous.disabled = page === 0;
  next.disabled = end === total;
  previous.onclick = () => actions.ask({ [`${noun}_page`]: page - 1 });
  next.onclick = () => actions.ask({ [`${noun}_page`]: page + 1 });
}

function drawFailure(error) {
  let cause = error instanceof Refusal ? `${error.message}.` : "This node does not answer.";
  if (error.wantsToken) cause = "Reading this mesh needs a token.";
  const age = lastSeen ? ` Below is how things stood at ${clock(lastSeen)} UTC.` : "";
  drawPulse(error.wantsToken ? "locked" : "offline", cause + age, error.wantsToken);
  if (error.wantsToken && !offeredToUnlock) unlock();
}

function drawPulse(pulse, warning, locked) {
  document.body.dataset.pulse = pulse;
  say(byId("pulse"), pulse);
  say(byId("warning"), warning);
  byId("unlock").hidden = !locked;
}

for (const noun of ["model", "node"]) {
  byId(`${noun}-search`).oninput = ({ target }) =>
    actions.ask({ [`${noun}s`]: target.value.slice(0, 300), [`${noun}_page`]: 0 });
  byId(`${noun}-pages`).append(el("span", ""), el("button", "", "Previous"), el("button", "", "Next"));
}
byId("unlock").onclick = unlock;
document.onvisibilitychange = () => document.hidden || poll();
poll();
