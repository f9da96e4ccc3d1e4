// Polls the sidecar for what the user has asked to see, and draws it.

import { call, callAsking } from "./api.js";
import { drawEvent, drawWork } from "./changes.js";
import { byId, counted, el, fill, number, say } from "./dom.js";
import { drawFilter, drawModel } from "./models.js";
import { drawNode } from "./nodes.js";
import { drawChoice, drawOwner } from "./owners.js";
import { drawAlarms, drawFailure, drawSilence } from "./pulse.js";

const EVERY_MS = 1000;
const OUTCOME_MS = 8000;
const DOUBLE_CLICK_MS = 600;
const AT_FIRST = {
  models: "", state: "", owner: "", sort: "", model_page: 0,
  nodes: "", node_page: 0, owners: "", owner_page: 0, whole: "",
};
const COLUMNS = document.querySelectorAll("th[data-sort]");

const query = { ...AT_FIRST, ...Object.fromEntries(new URLSearchParams(location.search)) };
let timer, outcomeTimer, openText;
let retrying = false, clickedAt = -Infinity;
let polling = false, askedSince = false, offeredToUnlock = false;

const actions = {
  ask(changes) {
    Object.assign(query, changes);
    const asked = Object.keys(AT_FIRST).filter((name) => query[name] && name !== "whole");
    const search = new URLSearchParams(asked.map((name) => [name, query[name]]));
    history.replaceState(null, "", asked.length ? `?${search}` : location.pathname);
    poll();
  },
  isOpen: (model, text) => query.whole === model && openText === text,
  open(model, text) {
    openText = text;
    actions.ask({ whole: model });
  },
  find(model, state = "") {
    byId("model-search").value = model;
    byId("model-section").scrollIntoView();
    actions.ask({ models: model, state, owner: "", model_page: 0 });
  },
  chooseOwner(owner, state = "") {
    byId("model-search").value = "";
    if (owner) byId("model-section").scrollIntoView();
    actions.ask({ owner, state, models: "", model_page: 0 });
  },
  showNodes() {
    byId("node-search").value = "";
    byId("node-section").scrollIntoView();
    actions.ask({ nodes: "", node_page: 0 });
  },
  async retry(model, question, click) {
    // A retried model leaves its place, so a second click may land on another's button.
    const again = click.detail > 1 || click.timeStamp < clickedAt + DOUBLE_CLICK_MS;
    if (retrying || again) return;
    [retrying, clickedAt] = [true, click.timeStamp];
    try {
      if (question && !(await confirmed(question))) {
        clickedAt = -Infinity;
      } else {
        const asked = question ? { model, sure: "" } : { model };
        tell((await callAsking("", "POST", "retry", asked)).message);
      }
    } catch (error) {
      tell(`Cannot retry ${model}: ${error.message}`);
    }
    retrying = false;
    poll();
  },
};

function confirmed(question) {
  const dialog = byId("retry-dialog");
  byId("retry-question").textContent = question;
  dialog.returnValue = "";
  byId("retry-cancel").onclick = () => dialog.close();
  byId("retry-sure").onclick = (click) => click.detail > 1 || dialog.close("sure");
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "sure")));
}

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
  const watchdog = setInterval(drawSilence, EVERY_MS / 4);
  try {
    draw(await call("GET", "state", query));
  } catch (error) {
    drawFailure(error);
    if (error.wantsToken && !offeredToUnlock) unlock();
  }
  clearInterval(watchdog);
  polling = false;
  if (askedSince || !document.hidden) timer = setTimeout(poll, askedSince ? 0 : EVERY_MS);
}

async function unlock() {
  offeredToUnlock = true;
  await callAsking("Enter the inference or admin token, or an owner's.", "GET", "state", query).then(poll, () => {});
}

async function signIn() {
  const question = "Enter an owner's token, or the admin's.";
  await callAsking(question, "GET", "state", { sign_in: "" }, true).then(poll, () => {});
}

function draw(state) {
  const { models, nodes, owners, work, events, now } = state;
  drawAlarms(state, actions);
  const signing = state.signed_in_as ? `Signed in as ${state.signed_in_as}` : "Sign in";
  say(byId("sign-in"), state.can_sign_in ? signing : "");
  say(byId("summary"), [
    counted(nodes.count, "node"),
    counted(models.count, "model"),
    work.drains && `${number(work.drains)} draining`,
    work.rollouts && `${number(work.rollouts)} rolling out`,
  ].filter(Boolean).join(" · "));

  list("nodes", nodes.rows, drawNode);
  drawPages("node", nodes);
  byId("owner-section").hidden = byId("owner-link").hidden = !owners.count;
  list("owners", owners.rows.map((row) => ({ ...row, chosen: row.name === owners.chosen })), drawOwner);
  drawPages("owner", owners);
  const choice = owners.chosen ? [drawChoice(owners.chosen, actions)] : [];
  fill(byId("states"), [...choice, ...models.filters.map((filter) => drawFilter(filter, actions))]);
  say(byId("ignored"), models.notes.join(" "));
  for (const column of COLUMNS) {
    const { sort } = column.dataset;
    column.ariaSort = { [sort]: "ascending", [`-${sort}`]: "descending" }[models.sort] ?? null;
  }
  list("models", models.rows.map((row) => ({ ...row, now })), drawModel);
  drawPages("model", models);
  fill(byId("work"), drawWork(work, actions));
  if (events.length) list("events", events, drawEvent);
  else fill(byId("events"), [el("li", "note", query.models || query.nodes ? "None match the search." : "None.")]);
}

function list(id, items, drawItem) {
  fill(byId(id), items.map((item) => drawItem(item, actions)));
}

function drawPages(noun, { count, total, page, size }) {
  const nav = byId(`${noun}-pages`);
  const [range, previous, next] = nav.children;
  const end = Math.min((page + 1) * size, total);
  const none = count ? `No ${noun} matches.` : `No ${noun}s.`;
  nav.hidden = total > 0 && total <= size;
  say(range, total ? `${number(page * size + 1)}–${number(end)} of ${number(total)}` : none);
  previous.hidden = next.hidden = !total;
  for (const [button, step, atEnd] of [[previous, -1, page === 0], [next, 1, end === total]]) {
    button.ariaDisabled = String(atEnd); // A disabled one would lose the focus.
    button.onclick = () => atEnd || actions.ask({ [`${noun}_page`]: page + step });
  }
}

for (const noun of ["model", "node", "owner"]) {
  byId(`${noun}-search`).value = query[`${noun}s`];
  byId(`${noun}-search`).oninput = ({ target }) =>
    actions.ask({ [`${noun}s`]: target.value.slice(0, 300), [`${noun}_page`]: 0 });
  byId(`${noun}-pages`).append(el("span", ""), el("button", "", "Previous"), el("button", "", "Next"));
}
// A column's button sorts by it, then reverses that, and then goes back to the worst first.
for (const column of COLUMNS) {
  const { sort } = column.dataset;
  const turns = sort === "name" ? [sort, `-${sort}`, ""] : [`-${sort}`, sort, ""];
  column.firstChild.onclick = () =>
    actions.ask({ sort: turns[(turns.indexOf(query.sort) + 1) % turns.length], model_page: 0 });
}
byId("unlock").onclick = unlock;
byId("sign-in").onclick = signIn;
document.onvisibilitychange = () => document.hidden || poll();
poll();
