"""Decides what a node does about the planner's orders, given the copies that it really has.

The node trusts the planner on where copies go, but not on whether they fit: the planner's
picture may be stale, and an unload takes time.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from mesh import blame
from mesh.fleet import Fleet, Slot
from mesh.footprint import Sizing, revision_of
from mesh.node.load_shares import LoadShares, Place
from mesh.state import (
    NO_MEMORY,
    Assignment,
    Copy,
    CopyState,
    Intent,
    Memory,
    Node,
    Revision,
    clashing_helper,
)

# The life of a copy. It reserves memory in every state but FAILED, and is forgotten after
# UNLOADING or FAILED. A load that fails passes through UNLOADING, as Triton may hold a part of it.
TRANSITIONS: Mapping[CopyState, tuple[CopyState, ...]] = {
    CopyState.STAGING: (CopyState.LOADING, CopyState.UNLOADING),
    CopyState.LOADING: (CopyState.READY, CopyState.UNLOADING),
    CopyState.READY: (CopyState.UNLOADING,),
    CopyState.UNLOADING: (CopyState.FAILED,),
    CopyState.FAILED: (),
}
SLOW_DOWNLOAD_S = 2.0  # Then a download lets another load have its slot.
_SLOW_DOWNLOADS = 16  # Then no more begin, but for an owner that has none of them.


@dataclass(frozen=True, slots=True)
class Load:
    copy: Copy
    revision: Revision


@dataclass(frozen=True, slots=True)
class Unload:
    copy: Copy


@dataclass(frozen=True, slots=True)
class Amend:
    """Give a copy a new ticket, a new size, or a load slot again."""

    copy: Copy


@dataclass(frozen=True, slots=True)
class Renew:
    """Start a ready copy's processes anew, beside the old ones. It reserves room for both."""

    copy: Copy


@dataclass(frozen=True, slots=True)
class DropFailed:
    """Drop a failed copy, as the planner has seen its failure."""

    copy: Copy


Action = Load | Unload | Amend | Renew | DropFailed


def moved(copy: Copy, state: CopyState) -> Copy:
    if state not in TRANSITIONS[copy.state]:
        raise ValueError(f"a copy cannot go from {copy.state} to {state}")
    return replace(
        copy,
        state=state,
        served=copy.served or state is CopyState.READY,
        reserved=NO_MEMORY if state is CopyState.FAILED else copy.reserved,
        still_loading=(copy.state, state) == (CopyState.LOADING, CopyState.UNLOADING),
        stuck=False,
    )


def step(
    fleet: Fleet,
    node: Node,
    held: Mapping[Slot, Copy],
    max_loads: int,
    only: Iterable[Slot] | None = None,
    shares: LoadShares | None = None,
) -> list[Action]:
    """`only` are the slots to look at, if not all. They must include each whose copy or order has
    changed since the last step, and each that is `unsettled`. `shares` is told of each load."""
    orders = fleet.ledger(node.id).orders
    actions: list[Action] = []
    tended: dict[Slot, Copy] = {}
    pending = []
    for slot in {**held, **orders} if only is None else only:
        copy, order = held.get(slot), orders.get(slot)
        if copy:
            action = _tend(fleet, node, copy, order)
            actions += [action] if action else []
            tended[slot] = action.copy if action else copy
        elif order and order.intent is Intent.KEEP and order.boot == node.boot:
            pending.append((slot[0], order))

    fetched = [c for c in tended.values() if c.fetched and c.state is CopyState.STAGING]
    to_renew = [copy for slot, copy in tended.items() if _awaits_renewal(copy, orders.get(slot))]
    if not (fetched or pending or to_renew) or not node.triton_up:
        return actions
    present = [c for c in {**held, **tended}.values() if c.state is not CopyState.FAILED]
    shares = shares or LoadShares(fleet)
    slots = _LoadSlots(present, max_loads, shares)
    waiting = shares.in_order(pending) if node.takes_copies else []
    fetched.sort(key=shares.turn_of)
    if ahead := _ahead_of(fetched, waiting, orders, shares):
        actions += _loads(fleet, node, waiting[:ahead], present, slots)
    for copy in fetched:
        held_back = copy.alone and _endangers(fleet, copy.model, copy.revision, node, present)
        if not held_back and slots.take(copy.alone):
            actions.append(Amend(replace(copy, slow=False, fetched=False)))
    if not node.takes_copies:
        return actions
    for copy in to_renew:
        free = node.capacity - sum((each.reserved for each in present), NO_MEMORY)
        if (renewing := _renewing(fleet, node, copy, free)) and slots.take(alone=False):
            present[present.index(copy)] = renewing
            actions.append(Renew(renewing))
    actions += _loads(fleet, node, waiting[ahead:], present, slots)
    return actions


def _ahead_of(
    fetched: list[Copy],
    waiting: list[tuple[Place, Assignment]],
    orders: Mapping[Slot, Assignment],
    shares: LoadShares,
) -> int:
    """Counts the first of the waiting loads that go before the downloads which want their slots
    back. Those are the loads of other owners whose turn it is, unless a download has precedence."""
    owners = set(map(shares.owner_of, fetched))
    ordered = ((copy.model, orders.get((copy.model, copy.revision))) for copy in fetched)
    if not (places := [shares.place(model, order) for model, order in ordered if order]):
        return 0
    precedence, turn = min(place.precedence for place in places), shares.turn_of(fetched[0])
    for ahead, (place, _) in enumerate(waiting):
        if place.owner in owners or place.precedence > precedence or place.turn >= turn:
            return ahead
    return len(waiting)


def unsettled(copy: Copy | None, order: Assignment | None) -> bool:
    """Whether the slot waits for room or a load slot, which another model's change may free."""
    if copy is None:
        return order is not None
    return copy.state is CopyState.STAGING or _awaits_renewal(copy, order)


def _awaits_renewal(copy: Copy, order: Assignment | None) -> bool:
    growth, leak = copy.growth, order.leak if order else None
    if not (growth and leak and leak.renew and leak.since == growth.since):
        return False
    return copy.state is CopyState.READY and growth.renewable and not growth.renewing


def _renewing(fleet: Fleet, node: Node, copy: Copy, free: Memory) -> Copy | None:
    """Returns the copy with room reserved for a fresh one beside it, if that much is `free`."""
    spec, revision = fleet.specs.get(copy.model), fleet.statuses[copy.model].revision(copy.revision)
    if not (spec and revision and copy.growth):
        return None
    spec = fleet.statuses[copy.model].spec_of(spec, revision.id)
    fresh = Sizing.of_copy(spec, revision, node, copy)._replace(grown_bytes=0).memory()
    reserved = copy.reserved + fresh
    growth = replace(copy.growth, reserved_bytes=reserved.host_bytes, renewing=True)
    return replace(copy, reserved=reserved, growth=growth) if fresh.fits(free) else None


class _LoadSlots:
    """A load holds a slot from its download until Triton has finished it, unless that download is
    slow. A load that must be alone takes every slot, except those of stuck loads."""

    def __init__(self, present: Sequence[Copy], max_loads: int, shares: LoadShares) -> None:
        staging = [copy for copy in present if copy.state is CopyState.STAGING]
        slow = [shares.owner_of(copy) for copy in staging if copy.slow and not copy.fetched]
        taken = [copy for copy in staging if not copy.slow]
        taken += [c for c in present if c.state is CopyState.LOADING or c.still_loading]
        taken += [copy for copy in present if copy.growth and copy.growth.renewing]
        under_way = [copy for copy in taken if not copy.stuck]
        self._busy = bool(under_way)
        self._free = 0 if any(copy.alone for copy in under_way) else max_loads - len(taken)
        self.shares = shares
        self.may_not_download = set(slow if len(slow) >= _SLOW_DOWNLOADS else ())  # Owners.

    def take(self, alone: bool) -> bool:
        """A load that must be alone also stops those behind it, or its turn might never come."""
        granted = self._free > 0 and not (alone and self._busy)
        self._free = 0 if alone else self._free - granted
        self._busy |= granted
        return granted


def _loads(
    fleet: Fleet,
    node: Node,
    waiting: list[tuple[Place, Assignment]],
    present: list[Copy],
    slots: _LoadSlots,
) -> Iterator[Load]:
    free = node.capacity - sum((copy.reserved for copy in present), NO_MEMORY)
    for (_, _, _, model, owner), order in waiting:
        if owner in slots.may_not_download:
            continue
        revision = fleet.statuses[model].revision(order.revision)
        if revision is None or not order.footprint.fits(free):
            continue
        if order.helpers and any(clashing_helper(order.helpers, c.helpers) for c in present):
            continue
        held_back = order.alone and _endangers(fleet, model, order.revision, node, present)
        if held_back or not slots.take(order.alone):
            continue
        copy = Copy(
            model,
            order.revision,
            node.id,
            CopyState.STAGING,
            order.ticket,
            order.footprint,
            order.helpers,
            alone=order.alone,
            gpus=order.gpus,
        )
        present.append(copy)
        free -= order.footprint
        slots.shares.begin(copy, owner)
        yield Load(copy, revision)


def _endangers(fleet: Fleet, model: str, revision: str, node: Node, present: list[Copy]) -> bool:
    """Whether a suspect's load here would risk another model's last copy. The planner has checked
    this too, but another node may have been lost since, or a copy here may have become ready."""
    status = fleet.statuses.get(model)
    if status is None or revision not in status.suspects:
        return False
    ready = (copy for copy in present if copy.state is CopyState.READY)
    in_view = (fleet.ledger(node.id).copies.get((copy.model, copy.revision)) for copy in ready)
    if not all(copy and copy.state is CopyState.READY for copy in in_view):
        return True  # The node's own report has yet to come back from etcd.
    return blame.at_risk(fleet, status, revision, node.id) != ""


def _tend(fleet: Fleet, node: Node, copy: Copy, order: Assignment | None) -> Action | None:
    if copy.state is CopyState.FAILED:
        noted = order is None or order.intent is Intent.UNLOAD or order.ticket != copy.ticket
        return DropFailed(copy) if noted else None
    if order is None or copy.state is CopyState.UNLOADING:
        return None
    if order.intent is Intent.UNLOAD:
        return Unload(moved(copy, CopyState.UNLOADING))
    reserved = order.footprint
    if copy.corrected or copy.growth or copy.gpus != order.gpus or copy.extra != NO_MEMORY:
        # The planner may not yet have seen what the node has.
        revision = revision_of(copy, fleet.statuses[copy.model])
        if revision and (spec := fleet.specs.get(copy.model)):
            spec = fleet.statuses[copy.model].spec_of(spec, revision.id)
            reserved = Sizing.of_copy(spec, revision, node, copy).memory()
        else:
            reserved = reserved.at_least(copy.taken)
    if (order.ticket, reserved) == (copy.ticket, copy.reserved):
        return None
    return Amend(replace(copy, ticket=order.ticket, reserved=reserved))
