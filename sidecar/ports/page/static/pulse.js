// The header, which says whether callers are being served and whether the page can be believed.

import { Refusal } from "./api.js";
import { age, byId, el, fill, keyed, link, moment, say } from "./dom.js";

const STALE_AFTER_MS = 3000;

let lastSeen;

export function drawAlarms({ pulse, alarms }, actions) {
  lastSeen = new Date();
  draw(pulse, alarms.map(({ text, severe, ailment, about_nodes }) => ({
    text: `${ailment ? text : text[0].toUpperCase() + text.slice(1)}.`, // A model's name keeps its case.
    severe,
    show: ailment ? () => actions.find("", ailment) : about_nodes && actions.showNodes,
  })));
}

// Call this often while a poll is unanswered. A frozen node refuses nothing, it only stays silent.
export function drawSilence() {
  const silentMs = Date.now() - lastSeen;
  if (silentMs > STALE_AFTER_MS && !["offline", "locked"].includes(document.body.dataset.pulse)) {
    draw("stale", [{ text: `This node is not answering.${howOld()}` }], age(silentMs / 1000));
  }
}

export function drawFailure(error) {
  let cause = error instanceof Refusal ? `${error.message}.` : "This node does not answer.";
  if (error.wantsToken) cause = "Reading this mesh needs a token.";
  draw(error.wantsToken ? "locked" : "offline", [{ text: cause + howOld(), severe: !error.wantsToken }]);
}

const howOld = () => (lastSeen ? ` Below is how things stood at ${moment(lastSeen)}.` : "");

function draw(pulse, alarms, silentFor = "") {
  const words = alarms.map(({ text }) => text).join(" ");
  document.body.dataset.pulse = pulse;
  document.title = words ? `⚠ ${words} · triton-mesh` : "triton-mesh";
  say(byId("pulse"), pulse);
  byId("pulse").dataset.for = silentFor && ` for ${silentFor}`; // Not read aloud every second.
  byId("unlock").hidden = pulse !== "locked";
  byId("warning").hidden = !alarms.length;
  fill(byId("warning"), alarms.map(({ text, severe, show }) =>
    keyed(text, el("li", severe ? "severe" : "", show ? link(text, show) : text))));
}
