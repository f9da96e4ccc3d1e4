"""Gives a model the labels that the page shows, filters and searches it by."""

from typing import NamedTuple

from mesh import health
from mesh.changes import TROUBLE, canary_held, in_play, role_of, state_of
from mesh.fleet import Fleet
from mesh.health import Ailment
from mesh.plan.draft import Act
from mesh.state import Copy, CopyState, Intent, ModelState, Phase
from sidecar.ports.page.traffic import FleetTraffic
from sidecar.records.view import View

ROLLING_OUT = "rolling-out"
LIMITED = "limited"  # Its owner's quota or `node_labels` block it.
# The labels that a row shows, the worst first.
BADGES: tuple[str, ...] = (
    *(Ailment.FAILING, Ailment.NO_COPY, Ailment.STRANDED, Ailment.HUNG, Ailment.CANARY_FAILING),
    *(ModelState.FAILED, ModelState.BLOCKED, ModelState.RETRYING, "stalled", "rolled-back"),
    Ailment.GROWING,
    *("held", ModelState.UPDATING, ModelState.LOADING, ModelState.READY, ModelState.IDLE),
)
LABELS = tuple(dict.fromkeys((*BADGES, *Ailment, ROLLING_OUT, LIMITED)))
FIRST_UNTROUBLED = BADGES.index("held")
_LEAVING = "to be replaced"  # The words that the page has for that look.
_RANKS = {label: rank for rank, label in enumerate(BADGES)}


class Labelled(NamedTuple):
    name: str
    labels: tuple[str, ...]  # The first is its state as the page shows it.
    rank: int  # That of its worst label.
    changed_at: float  # When its spec was written, or its rollout last took a step.
    text: str  # All that a search can find it by.
    owner: str

    @property
    def badges(self) -> list[str]:
        return [label for label in self.labels if label in _RANKS]


def of(view: View, name: str, traffic: FleetTraffic) -> Labelled:
    fleet = view.fleet
    spec, status, (state, reason) = fleet.specs[name], fleet.status(name), state_of(fleet, name)
    labels = [shown_as(fleet, name), *health.ailments(fleet, name)]
    if (failing := traffic.failing.get(name)) and Ailment.NO_COPY not in labels:
        labels.insert(1, failing.ailment)
    badges = [label for label in labels if label in _RANKS]
    # An idle model's new revision waits for a call, so nothing is under way.
    if status and status.rival and state is not ModelState.IDLE:
        labels.append(ROLLING_OUT)
    if status and status.is_limited and state is ModelState.BLOCKED:
        labels.append(LIMITED)
    words = [name, state, *badges, reason, spec.owner, *spec.labels]
    for revision in in_play(fleet, name):
        words += revision.id, role_of(fleet, name, revision.id)
    for copy in fleet.copies(name):
        words += copy.node, look(fleet, copy).replace("leaving", _LEAVING)
    steps = [event.at for event in status.events if event.act == Act.ROLLOUT] if status else []
    changed_at = max([view.stored.written_at.get(name, 0.0), *steps])
    rank = min(_RANKS[badge] for badge in badges)
    return Labelled(name, tuple(labels), rank, changed_at, " ".join(words).lower(), spec.owner)


def shown_as(fleet: Fleet, name: str) -> str:
    state, status = state_of(fleet, name)[0], fleet.status(name)
    if status and status.rolled_back and state is ModelState.FAILED:
        return "rolled-back"
    if status and status.serving and state in TROUBLE and ready(fleet, name, status.serving.id):
        return "stalled"
    return "held" if canary_held(fleet, name) else state


def ready(fleet: Fleet, name: str, revision: str) -> int:
    return sum(c.revision == revision and c.state is CopyState.READY for c in fleet.copies(name))


def look(fleet: Fleet, copy: Copy) -> str:
    """How a copy is drawn: ready, loading, leaving, released, hung, failed or lapsed."""
    node = fleet.nodes.get(copy.node)
    if node is None:
        return "lapsed"
    if copy.state is CopyState.FAILED or copy.problem:
        return "failed"
    if copy.shown == "hung":
        return "hung"
    if copy.state in (CopyState.STAGING, CopyState.LOADING):
        return "loading"
    order = fleet.ledger(copy.node).orders.get((copy.model, copy.revision))
    intent = order.intent if order else Intent.KEEP
    if copy.state is CopyState.UNLOADING or intent in (Intent.RELEASED, Intent.UNLOAD):
        return "released"
    return "ready" if intent is Intent.KEEP and node.phase is Phase.SERVING else "leaving"
