"""Where a request goes: every copy that might answer it, best first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

from mesh.fleet import Fleet
from mesh.state import Copy, CopyState, Intent, Node, Part, Role

_CLEARLY_BUSIER = 2  # The hop costs about as much as this many requests ahead in the queue.


class Rank(IntEnum):
    READY = 0
    RELEASED = 1  # On a draining node, and replaced.
    STALLED = 2  # It has stopped answering, so it is tried only if no other copy can be.
    LAPSED = 3  # Its node has lost its lease, but may only be cut off from etcd.
    CLOSING = 4  # Takes nothing new, but finishes its sequences.


class Holder(NamedTuple):
    node: str
    address: str
    revision: str
    rank: Rank = Rank.READY
    versions: tuple[int, ...] = ()  # Empty if not known.

    def may_have(self, version: int) -> bool:
        return version in self.versions or not self.versions


@dataclass(frozen=True, slots=True)
class Route:
    """What the fleet says about reaching one model. Good until the model or a node changes."""

    holders: tuple[Holder, ...]  # By rank.
    target: str = ""
    target_percent: int = 0
    refusal: str = ""  # Why waiting for a copy is pointless.
    on_demand: bool = False
    unloaded: bool = False  # On request, and it stays so.
    stateful: bool = False  # It may be sent sequences.
    no_choice: bool = field(default=False, compare=False)  # Its one holder takes every request.
    decoupled: bool = False  # A request may get any number of replies.
    versions: tuple[int, ...] = ()  # Those that a load would bring. Empty if not known.
    mixed: bool = False  # Its holders differ in their versions.

    @property
    def ready(self) -> bool:
        """Whether a request would be answered, after a load if need be."""
        if any(holder.rank is not Rank.CLOSING for holder in self.holders):
            return True
        return self.on_demand and not self.refusal

    @property
    def cold(self) -> bool:
        """Whether a request would wait for a load."""
        serves = any(holder.rank is not Rank.CLOSING for holder in self.holders)
        return not (serves or self.unloaded or self.refusal)

    def to_version(self, version: int | None) -> "Route":
        """Only the copies that have this version. If none has, any copy can say so."""
        if version is None:
            return self
        having = tuple(holder for holder in self.holders if holder.may_have(version))
        found = any(holder.rank is not Rank.CLOSING for holder in having)
        return replace(self, holders=having) if found else self


def route(fleet: Fleet, model: str) -> Route | None:
    """None if there is no such model."""
    spec, status = fleet.specs.get(model), fleet.status(model)
    if spec is None:
        return None
    if spec.unloaded:
        return Route((), unloaded=True)
    if status is None:
        return Route((), on_demand=not spec.min_copies)

    revisions = [r for r in (status.target, status.serving, status.previous) if r]
    parts_of = {revision.id: revision.parts for revision in revisions}

    def holder(copy: Copy, node: Node, rank: Rank) -> Holder | None:
        order = status.assignment(copy.node, copy.revision)
        if not copy.served or copy.problem:
            return None
        if copy.state is not CopyState.READY or (order and order.intent is Intent.UNLOAD):
            rank = Rank.CLOSING
        elif order is None and status.revision(copy.revision) is None:
            return None
        elif copy.stalled_at:
            rank = max(rank, Rank.STALLED)
        elif order and order.intent is Intent.RELEASED:
            rank = max(rank, Rank.RELEASED)
        versions = _versions(copy.corrected) or _versions(parts_of.get(copy.revision, ()))
        return Holder(node.id, node.address, copy.revision, rank, versions)

    found = [holder(c, fleet.nodes[c.node], Rank.READY) for c in fleet.copies(model)]
    found += [holder(c, fleet.lapsed[c.node].node, Rank.LAPSED) for c in fleet.lapsed_copies(model)]
    holders = tuple(sorted(filter(None, found), key=lambda h: (h.rank, h.node, h.revision)))
    stateful = any(part.sequence_idle_s for r in revisions for part in r.parts)
    every_parts = [r.parts for r in (status.target, status.serving) if r]
    every_parts += [copy.corrected for copy in fleet.copies(model)]
    return Route(
        holders,
        target=status.target.id if status.target and (status.serving or status.proven) else "",
        target_percent=100 if status.proven else status.target_percent,
        refusal=status.refusal if status.generation == spec.generation else "",
        on_demand=not spec.min_copies,
        stateful=stateful,
        no_choice=len(holders) == 1 and holders[0].rank is not Rank.CLOSING and not stateful,
        decoupled=any(map(decoupled, every_parts)),
        versions=_versions(status.target.parts) if status.target else (),
        mixed=len({holder.versions for holder in holders}) > 1,
    )


def decoupled(parts: Sequence[Part]) -> bool:
    return any(part.decoupled and part.role is not Role.HELPER for part in parts)


def _versions(parts: Sequence[Part]) -> tuple[int, ...]:
    return parts[0].version_numbers if parts else ()


def choices(
    route: Route, here: str, busy: Callable[[Holder], float], draw: Callable[[], float]
) -> list[Holder]:
    """The copies to try in turn for a new request.

    `busy` gives the requests that this node has in flight at a copy, and `draw` a random number
    from [0, 1).
    """
    holders = [holder for holder in route.holders if holder.rank is not Rank.CLOSING]
    if len(holders) < 2:
        return holders
    wants_target = route.target_percent >= 100 or draw() * 100 < route.target_percent

    def order(holder: Holder) -> tuple[bool, bool, Rank]:
        other_revision = (holder.revision == route.target) != wants_target
        return holder.rank >= Rank.STALLED, other_revision, holder.rank

    holders.sort(key=order)
    best = [holder for holder in holders if order(holder) == order(holders[0])]
    first = _pick(best, here, busy, draw)
    return [first, *(holder for holder in holders if holder is not first)]


def _pick(
    equals: Sequence[Holder], here: str, busy: Callable[[Holder], float], draw: Callable[[], float]
) -> Holder:
    """The local copy unless it is clearly busier, else the less busy of two peers."""
    local = next((holder for holder in equals if holder.node == here), None)
    peers = [holder for holder in equals if holder is not local]
    if not peers:
        return equals[0]
    first = int(draw() * len(peers))
    second = (first + 1 + int(draw() * (len(peers) - 1))) % len(peers)
    peer = min(peers[first], peers[second], key=busy)
    if local and busy(local) < busy(peer) * 1.25 + _CLEARLY_BUSIER:
        return local
    return peer
