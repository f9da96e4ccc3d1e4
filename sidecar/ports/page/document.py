"""Builds the JSON document that the page polls. Its size does not grow with the fleet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self, TypeVar

from mesh.state import ModelState, Phase
from sidecar.base.concurrency import in_slices
from sidecar.ports.page import drains, models, nodes, problems
from sidecar.ports.page.figures import Figures
from sidecar.ports.page.model_index import ModelIndex
from sidecar.ports.page.models import Json
from sidecar.ports.rest.errors import HttpError
from sidecar.records.view import View

T = TypeVar("T")
_MODELS_PER_PAGE = 50
_NODES_PER_PAGE = 8
_CHANGES = 5  # At most this many drains are shown, and this many rollouts.
_DECISIONS = 40
_SEARCHED = 1000  # The latest events, among which those are found.
_WORDS = 8


@dataclass(frozen=True, slots=True)
class Query:
    model_words: list[str]
    state: ModelState | None
    model_page: int
    node_words: list[str]
    node_page: int
    whole: str  # The model whose texts are not to be cut.

    @classmethod
    def parse(cls, given: Mapping[str, str]) -> Self:
        try:
            return cls(
                model_words=given.get("models", "").lower().split()[:_WORDS],
                state=ModelState(given["state"]) if given.get("state") else None,
                model_page=int(given.get("model_page", 0)),
                node_words=given.get("nodes", "").lower().split()[:_WORDS],
                node_page=int(given.get("node_page", 0)),
                whole=given.get("whole", ""),
            )
        except ValueError:
            states = ", ".join(ModelState)
            raise HttpError(f"a page is a number, and a state is one of {states}") from None


async def document(view: View, index: ModelIndex, figures: Figures, query: Query) -> Json:
    fleet, found = view.fleet, await index.find(query.model_words, query.state)
    names, place = _page(found, query.model_page, _MODELS_PER_PAGE)
    rolling = index.rolling_out[:_CHANGES]
    tallies, downloads = await figures.of([*names, *rolling])
    rows = await in_slices(
        names, lambda m: models.row(fleet, m, tallies, downloads, m == query.whole)
    )
    rollouts = [models.rollout(fleet, m, tallies, m == query.whole) for m in rolling]
    return {
        "states": {state: len(names) for state, names in index.by_state.items()},
        "models": place | {"rows": list(filter(None, rows))},
        "rollouts": {"total": len(index.rolling_out), "rows": list(filter(None, rollouts))},
        **await _nodes(view, query),
        **await _drains(view),
        "decisions": await _decisions(view, query),
        "planner": view.election.node if view.election else "",
        "warning": _warning(view),
        "problems": list(problems.of(fleet, index)),
    }


async def _nodes(view: View, query: Query) -> Json:
    everyone = nodes.troubled_first(view.fleet)
    found = [node for node in everyone if nodes.matches(node, query.node_words)]
    shown, place = _page(found, query.node_page, _NODES_PER_PAGE)
    return {
        "node_count": len(everyone),
        "nodes": place | {"rows": [await nodes.row(view.fleet, node) for node in shown]},
    }


async def _drains(view: View) -> Json:
    leaving = [n for n in view.fleet.nodes.values() if n.phase not in (Phase.SERVING, Phase.GONE)]
    leaving.sort(key=lambda node: (node.phase is Phase.DRAINED, node.id))
    rows = [await drains.row(view.fleet, node) for node in leaving[:_CHANGES]]
    unfinished = sum(node.phase is not Phase.DRAINED for node in leaving)
    return {"drains": {"total": len(leaving), "unfinished": unfinished, "rows": rows}}


async def _decisions(view: View, query: Query) -> list[Json]:
    recent, words = view.events.select(limit=_SEARCHED)[::-1], query.model_words
    texts = await in_slices(recent, lambda event: f"{event.model} {event.reason}".lower())
    found = (e for e, text in zip(recent, texts, strict=True) if all(w in text for w in words))
    return [
        {
            "at": e.at,
            "model": e.model,
            "act": e.act,
            "reason": e.reason if e.model == query.whole else models.clipped(e.reason),
        }
        for e in islice(found, _DECISIONS)
    ]


def _page(items: Sequence[T], asked: int, size: int) -> tuple[Sequence[T], Json]:
    """Returns one page of the items and its position. A page past the end gives the last one."""
    page = max(0, min(asked, (len(items) - 1) // size))
    return items[page * size : (page + 1) * size], {"total": len(items), "page": page, "size": size}


def _warning(view: View) -> str:
    if not view.synced:
        return "This node has yet to read the mesh from etcd."
    if view.loss:
        return "etcd has lost the mesh's records. The nodes are writing them back."
    if not view.current:
        return "This node is cut off from etcd. It serves from its last view, which is shown here."
    return "" if view.election else "No node is the planner. Loaded models go on serving."
