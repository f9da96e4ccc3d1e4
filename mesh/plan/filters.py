"""Rules out the nodes that cannot take one more copy of a revision, and keeps each one's reason."""

import zlib
from collections.abc import Iterator
from enum import IntEnum, auto
from itertools import chain
from typing import NamedTuple

from mesh import blame, files, formats, gpus, killers, packages
from mesh.fleet import Fleet
from mesh.plan import retry
from mesh.plan.draft import Draft
from mesh.state import Intent, Memory, Node, Phase, Revision

_STUCK_LOADS = 2  # Of one revision, so that its retries cannot take a load slot on every node.


class Obstacle(IntEnum):
    """Why a node will not take a copy. Of several nodes, the one with the highest came closest."""

    AWAY = auto()  # The node takes no copies, and is too small or is handing this one off.
    LABELS = auto()
    FORMAT = auto()
    RELEASE = auto()  # The node's sidecar is too old for the revision.
    PYTHON = auto()  # The revision's packages were installed for another Python than the node's.
    GPUS = auto()
    ABSENT = auto()  # The node would do, but it is draining or gone, or its Triton is down.
    HOLDS_IT = auto()
    NEEDS_RESTART = auto()
    TOO_SMALL = auto()
    UNREADABLE = auto()
    STUCK = auto()  # This Triton, or too many others, is stuck in a load of the revision.
    SUSPECT = auto()  # The revision may kill Triton, and the node holds a model's last ready copy.
    BLAMED = auto()  # The revision's requests kill Triton, and the node holds another model.
    HELPER = auto()  # The node has other files under the name of one of the revision's helpers.
    QUOTA = auto()  # The owner's quota has no room for what the copy would take there.
    FULL = auto()
    UNTRIED = auto()  # The revision has never loaded, and could kill all copies of another model.
    REPLACING = auto()  # The quota will have room once other copies have been replaced.
    QUOTA_SOON = auto()  # The quota will have room once other copies can be evicted.
    SOON = auto()  # The node will have room in a while.


class Unfit(NamedTuple):
    """A node that will not take a copy, and why."""

    obstacle: Obstacle
    node: Node | None  # None if the mesh has no node.
    endangered: str = ""  # For SUSPECT, BLAMED and UNTRIED: the model that the copy could kill.

    @property
    def temporary(self) -> bool:
        return self.obstacle in (Obstacle.ABSENT, Obstacle.AWAY) or self.obstacle > Obstacle.FULL


class NodeKind(NamedTuple):
    """What a revision asks of a node that depends on which nodes the fleet has."""

    gpu_count: int
    format: str = ""


def around(fleet: Fleet, seed: str, zone: str | None = None) -> Iterator[Node]:
    """Yields every node, or those of one zone, starting from one that depends on the seed."""
    ids = fleet.node_ids if zone is None else fleet.zones[zone]
    start = zlib.crc32(seed.encode())
    for step in range(len(ids)):
        yield fleet.nodes[ids[(start + step) % len(ids)]]


def survey(
    draft: Draft, revision: Revision, seed: str, zone: str | None = None
) -> Iterator[tuple[Node, Memory, Unfit | None]]:
    """Yields each node, a copy's footprint there and the result of `check`. The nodes that may
    still have the revision's files come first."""
    needs: dict[object, Memory] = {}
    kind, choosing = kind_needed(draft, revision), gpus.to_choose(revision)
    had_it = filter(None, map(draft.fleet.nodes.get, revision.kept_on))
    kept_on = [node for node in had_it if zone is None or node.zone == zone]
    rest = (node for node in around(draft.fleet, seed, zone) if node.id not in revision.kept_on)
    nodes: Iterator[Node] = chain(kept_on, rest)
    if draft.spreads_to is not None:
        nodes = (draft.fleet.nodes[node] for node in draft.spreads_to)
    for node in nodes:
        sizes = node.capacity.gpu_bytes, node.withheld.gpu_bytes, node.processes
        if sizes not in needs or (choosing and node.capacity.gpu_bytes):
            needs[sizes] = draft.footprint(revision, node)
        yield node, needs[sizes], check(draft, revision, node, needs[sizes], kind)


def check(
    draft: Draft, revision: Revision, node: Node, need: Memory, kind: NodeKind
) -> Unfit | None:
    """Runs every filter on one node, apart from those that an eviction could satisfy."""
    fleet, status = draft.fleet, draft.status
    if not node.takes_copies:
        return Unfit(_why_not_taking(draft, revision, node, kind), node)
    if held := status.assignment(node.id, revision.id):
        if held.intent is not Intent.UNLOAD and not draft.why_leaving(held):
            return Unfit(Obstacle.HOLDS_IT, node)
    if obstacle := wrong_kind(draft, revision, node, kind):
        return Unfit(obstacle, node)
    if not need.fits(node.capacity):
        return Unfit(Obstacle.TOO_SMALL, node)
    if revision is status.target and (entry := draft.unreadable(node.id)):
        from_a_peer = files.pinned_since(fleet, status) > entry.at
        if draft.now < retry.reads_again_at(entry, draft.spec.retry) and not from_a_peer:
            return Unfit(Obstacle.UNREADABLE, node)
    if held and held.intent is not Intent.UNLOAD:
        return Unfit(Obstacle.HOLDS_IT, node)
    stuck = stuck_on(draft, revision)
    if node.id in stuck or len(stuck) >= _STUCK_LOADS:
        return Unfit(Obstacle.STUCK, node)
    if node.stuck and fleet.ledger(node.id).stuck_with_other(revision.helpers):
        return Unfit(Obstacle.HELPER, node)
    if status.charges and killers.is_blamed(status, revision.id):
        if model := killers.neighbour(fleet, draft.name, node.id):
            return Unfit(Obstacle.BLAMED, node, model)
    if held:
        return Unfit(Obstacle.SOON, node)
    if model := blame.at_risk(fleet, status, revision.id, node.id):
        return Unfit(Obstacle.SUSPECT, node, model)
    if status.assignments and not blame.has_loaded(status, revision.id):
        loading = [a.node for a in draft.live(revision.id)]
        if model := blame.spans(fleet, draft.name, node.id, loading):
            return Unfit(Obstacle.UNTRIED, node, model)
    if draft.affords and not draft.affords(need):
        return Unfit(Obstacle.QUOTA, node)
    return None


def wrong_kind(draft: Draft, revision: Revision, node: Node, kind: NodeKind) -> Obstacle | None:
    if not draft.fleet.may_run(draft.spec_of(revision.id), node):
        return Obstacle.LABELS
    if format_lacking(draft, revision, node, kind):
        return Obstacle.FORMAT
    if not node.sets_up_engines and formats.needs_set_up(revision):
        return Obstacle.RELEASE
    if packages.is_too_old(node, revision):
        return Obstacle.RELEASE
    if packages.has_other_python(node, revision):
        return Obstacle.PYTHON
    return Obstacle.GPUS if len(node.capacity.gpu_bytes) < kind.gpu_count else None


def unsuited(draft: Draft, revision: Revision, node: Node, kind: NodeKind) -> Obstacle | None:
    """Returns why the node could not take a copy even if it were new and empty."""
    if obstacle := wrong_kind(draft, revision, node, kind):
        return obstacle
    fits = draft.sizing(revision, node, node.whole).memory().fits(node.whole)
    return None if fits else Obstacle.TOO_SMALL


def format_lacking(draft: Draft, revision: Revision, node: Node, kind: NodeKind) -> str:
    if kind.format and kind.format not in node.formats:
        return kind.format
    return formats.lacking(draft.status, revision, node)


def kind_needed(draft: Draft, revision: Revision) -> NodeKind:
    """A model that is meant for a GPU, or for one image, waits for such a node, unless the fleet
    has none to wait for."""
    kind = NodeKind(gpus.required(revision))
    if name := formats.hinted(revision):
        if _fleet_has(draft, revision, kind._replace(format=name)):
            kind = kind._replace(format=name)
    preferred = gpus.preferred(draft.spec_of(revision.id), revision)
    if preferred > kind.gpu_count and _fleet_has(draft, revision, kind._replace(gpu_count=1)):
        return kind._replace(gpu_count=preferred)
    return kind


def _fleet_has(draft: Draft, revision: Revision, kind: NodeKind) -> bool:
    fleet = draft.fleet
    nodes = chain(fleet.nodes.values(), (lapse.node for lapse in fleet.lapsed.values()))
    found = any(not wrong_kind(draft, revision, node, kind) for node in nodes)
    draft.needs_room |= not found  # The answer changes when the first such node joins.
    return found


def _why_not_taking(draft: Draft, revision: Revision, node: Node, kind: NodeKind) -> Obstacle:
    if node.phase is not Phase.SERVING and (held := draft.assignment(node.id, revision.id)):
        if held.intent is not Intent.UNLOAD and draft.serves(held):
            return Obstacle.AWAY
    for_good = node.phase is Phase.SERVING and node.triton_up and not node.restarting
    if obstacle := unsuited(draft, revision, node, kind):
        return Obstacle.AWAY if obstacle is Obstacle.TOO_SMALL and not for_good else obstacle
    return Obstacle.NEEDS_RESTART if for_good else Obstacle.ABSENT


def stuck_on(draft: Draft, revision: Revision) -> list[str]:
    return sorted(copy.node for copy in draft.stuck_loads if copy.revision == revision.id)
