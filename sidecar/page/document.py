"""Everything that the page shows at one time. Its size does not grow with the fleet."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self, TypeVar

from mesh.state import ModelState, Phase
from sidecar.base.concurrency import in_slices
from sidecar.page import drains, models, nodes
from sidecar.page.model_index import ModelIndex
from sidecar.page.models import Json
from sidecar.records.events import Events
from sidecar.records.view import View
from sidecar.rest.errors import HttpError

T = TypeVar("T")
_MODELS_PER_PAGE = 50
_NODES_PER_PAGE = 8
_CHANGES = 5  # Of drains, and of rollouts.
_DECISIONS = 40
_WORDS = 8


@dataclass(frozen=True, slots=True)
class Query:
    model_words: list[str]
    state: ModelState | None
    model_page: int
    node_words: list[str]
    node_page: int

    @classmethod
    def parse(cls, given: Mapping[str, str]) -> Self:
        try:
            return cls(
                model_words=given.get("models", "").lower().split()[:_WORDS],
                state=ModelState(given["state"]) if given.get("state") else None,
                model_page=int(given.get("model_page", 0)),
                node_words=given.get("nodes", "").lower().split()[:_WORDS],
                node_page=int(given.get("node_page", 0)),
            )
        except ValueError:
            states = ", ".join(ModelState)
            raise HttpError(f"a page is a number, and a state is one of {states}") from None


async def document(view: View, index: ModelIndex, events: Events, query: Query) -> Json:
    parts: Json = {}
    for part in (_models, _rollouts, _nodes, _drains):
        await asyncio.sleep(0)  # Parts that are each too short to yield would add up.
        parts |= await part(view, index, query)
    return parts | {
        "decisions": await _decisions(events, query.model_words),
        "planner": view.election.node if view.election else "",
        "warning": _warning(view),
    }


async def _models(view: View, index: ModelIndex, query: Query) -> Json:
    found = await index.find(query.model_words, query.state)
    names, place = _page(found, query.model_page, _MODELS_PER_PAGE)
    rows = await in_slices(names, lambda name: models.row(view.fleet, name))
    return {
        "states": {state: len(names) for state, names in index.by_state.items()},
        "models": place | {"rows": list(filter(None, rows))},
    }


async def _rollouts(view: View, index: ModelIndex, _: Query) -> Json:
    rows = [models.rollout(view.fleet, name) for name in index.rolling_out[:_CHANGES]]
    return {"rollouts": {"total": len(index.rolling_out), "rows": list(filter(None, rows))}}


async def _nodes(view: View, _: ModelIndex, query: Query) -> Json:
    everyone = nodes.troubled_first(view.fleet)
    found = [node for node in everyone if nodes.matches(node, query.node_words)]
    shown, place = _page(found, query.node_page, _NODES_PER_PAGE)
    return {
        "node_count": len(everyone),
        "nodes": place | {"rows": [await nodes.row(view.fleet, node) for node in shown]},
    }


async def _drains(view: View, _: ModelIndex, __: Query) -> Json:
    leaving = [n for n in view.fleet.nodes.values() if n.phase not in (Phase.SERVING, Phase.GONE)]
    leaving.sort(key=lambda node: (node.phase is Phase.DRAINED, node.id))
    rows = [await drains.row(view.fleet, node) for node in leaving[:_CHANGES]]
    unfinished = sum(node.phase is not Phase.DRAINED for node in leaving)
    return {"drains": {"total": len(leaving), "unfinished": unfinished, "rows": rows}}


async def _decisions(events: Events, words: list[str]) -> list[Json]:
    recent = events.recent()
    texts = await in_slices(recent, lambda event: f"{event.model} {event.reason}".lower())
    found = (e for e, text in zip(recent, texts, strict=True) if all(w in text for w in words))
    return [
        {"at": e.at, "model": e.model, "act": e.act, "reason": models.clipped(e.reason)}
        for e in islice(found, _DECISIONS)
    ]


def _page(items: Sequence[T], asked: int, size: int) -> tuple[Sequence[T], Json]:
    """A page that is no longer there gives the last."""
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
