// The list of models, and the filters above it.

import { badge, el, number } from "./dom.js";

export function drawModel(model, actions) {
  const unnamed = model.copy_count - model.copies.length;
  const retry = el("button", { className: "retry", ariaLabel: `Retry ${model.name}` }, "Retry");
  retry.onclick = () => actions.retry(model.name, retry);
  const row = el("tr", "",
    el("td", "",
      el("strong", { title: model.revision && `revision ${model.revision}` }, model.name)),
    el("td", "", badge(model.state)),
    el("td", "",
      ...model.copies.map(({ node, look }) =>
        el("span", { className: `copy ${look}`, title: `${node}: ${look}` }, node)),
      unnamed > 0 && el("span", "more", `+${number(unnamed)}`)),
    el("td", "", el("div", "reason", el("span", "", model.reason), model.can_retry && retry)));
  row.dataset.model = model.name;
  return row;
}

export function drawFilter({ state, count, chosen }, actions) {
  const properties = {
    className: `filter ${state}`,
    ariaPressed: String(chosen),
    onclick: () => actions.ask({ state: chosen ? "" : state, model_page: 0 }),
  };
  return el("button", properties, el("b", "", number(count)), ` ${state}`);
}
