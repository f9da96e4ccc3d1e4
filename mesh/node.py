"""A node's step: what to do about its assignments, given the copies that it really has.

The node trusts the planner on where copies go, but not on whether they fit: the planner's
picture may be stale, and an unload takes time.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from mesh import blame, humanize
from mesh.fleet import Fleet, Slot
from mesh.footprint import Sizing, revision_of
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
_TRITON_LOADS = 4  # At a time, by default. Those behind them wait, however long.
SLOW_DOWNLOAD_S = 2.0  # Then a download lets another load have its slot.
_SLOW_DOWNLOADS = 16  # Then no more begin.
_STUCK_SHARE = 0.5  # Of a node's memory. Past that, a new Triton is worth a hand-off.
_LEAKED_SHARE = 0.25  # Likewise. A leak, unlike a stuck load, never ends by itself.


@dataclass(frozen=True, slots=True)
class Load:
    copy: Copy
    revision: Revision


@dataclass(frozen=True, slots=True)
class Unload:
    copy: Copy


@dataclass(frozen=True, slots=True)
class Amend:
    """The same copy, under a new ticket, with a new size, or with a load slot again."""

    copy: Copy


@dataclass(frozen=True, slots=True)
class Forget:
    """The planner has taken note of this failure."""

    copy: Copy


Action = Load | Unload | Amend | Forget


@dataclass(frozen=True, slots=True)
class Stuck:
    """A load or an unload that is past its deadline. Triton can abandon neither."""

    model: str
    memory: Memory
    loading: bool = False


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
) -> list[Action]:
    """`only` are the slots to look at, if not all. They must include each whose copy or order has
    changed since the last step, and each that is `unsettled`."""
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
    if not (fetched or pending) or not node.triton_up:
        return actions
    present = [c for c in {**held, **tended}.values() if c.state is not CopyState.FAILED]
    slots = _LoadSlots(present, max_loads)
    for copy in fetched:
        held_back = copy.alone and _endangers(fleet, copy.model, copy.revision, node)
        if not held_back and slots.take(copy.alone):
            actions.append(Amend(replace(copy, slow=False, fetched=False)))
    if node.takes_copies:
        actions += _loads(fleet, node, pending, present, slots)
    return actions


def unsettled(copy: Copy | None, order: Assignment | None) -> bool:
    """Whether a change to another model can bring a step for this slot: it waits for its turn."""
    return copy.state is CopyState.STAGING if copy else order is not None


def burdened(
    node: Node,
    capacity: Memory,
    stuck: Sequence[Stuck],
    max_loads: int,
    unaccounted: Memory = NO_MEMORY,
    leaked: Memory = NO_MEMORY,
) -> Node:
    """The node as it is to describe itself, given its whole capacity and what Triton keeps of it.

    Stuck and `unaccounted` memory come off the capacity, so the planner places elsewhere what it
    had promised them to. `leaked` is the part of the latter that a new Triton would give back.
    """
    withheld = sum((each.memory for each in stuck), NO_MEMORY)
    why = needs_restart([each.model for each in stuck if each.loading], max_loads)
    models = tuple(sorted({each.model for each in stuck})[:_TRITON_LOADS])
    if not why and withheld.share_of(capacity) > _STUCK_SHARE:
        share = min(withheld.share_of(capacity), 1)
        why = f"Triton cannot free {share:.0%} of the memory ({', '.join(models)})"
    if not why and leaked.share_of(capacity) > _LEAKED_SHARE:
        where = "the" if leaked.host_bytes > capacity.host_bytes * _LEAKED_SHARE else "a GPU's"
        why = f"over {_LEAKED_SHARE:.0%} of {where} memory is in use, and no copy accounts for it"
    left = (capacity - withheld - unaccounted).at_least(NO_MEMORY)
    left = replace(left, gpu_bytes=left.gpu_bytes[: len(capacity.gpu_bytes)])
    withheld = NO_MEMORY if left == capacity else capacity - left
    return replace(node, capacity=left, withheld=withheld, needs_restart=why, stuck=models)


def needs_restart(hung: Sequence[str], max_loads: int) -> str:
    """Why a node can load nothing more, given the models whose loads are past their timeout."""
    if len(hung) < min(max_loads, _TRITON_LOADS):
        return ""
    names = ", ".join(sorted(set(hung))[:_TRITON_LOADS])
    return f"Triton is stuck in {humanize.count(len(hung), 'load')} ({names})"


class _LoadSlots:
    """A load holds one from its download until Triton has finished it, unless that download is
    slow. One that loads alone takes all that there are, but for those of stuck loads."""

    def __init__(self, present: Sequence[Copy], max_loads: int) -> None:
        staging = [copy for copy in present if copy.state is CopyState.STAGING]
        slow = sum(copy.slow and not copy.fetched for copy in staging)
        taken = [copy for copy in staging if not copy.slow]
        taken += [c for c in present if c.state is CopyState.LOADING or c.still_loading]
        under_way = [copy for copy in taken if not copy.stuck]
        self._busy = bool(under_way)
        self._free = 0 if any(copy.alone for copy in under_way) else max_loads - len(taken)
        self.may_download = slow < _SLOW_DOWNLOADS

    def take(self, alone: bool) -> bool:
        """One that is to load alone also stops those behind it, or its turn might never come."""
        granted = self._free > 0 and not (alone and self._busy)
        self._free = 0 if alone else self._free - granted
        self._busy |= granted
        return granted


def _loads(
    fleet: Fleet,
    node: Node,
    pending: list[tuple[str, Assignment]],
    present: list[Copy],
    slots: _LoadSlots,
) -> Iterator[Load]:
    def urgency(item: tuple[str, Assignment]) -> tuple[float, int, float, str]:
        model, order = item
        spec = fleet.specs.get(model)
        return -order.priority, -spec.priority if spec else 0, order.assigned_at, model

    free = node.capacity - sum((copy.reserved for copy in present), NO_MEMORY)
    for model, order in sorted(pending, key=urgency) if slots.may_download else ():
        revision = fleet.statuses[model].revision(order.revision)
        if revision is None or not order.footprint.fits(free):
            continue
        if order.helpers and any(clashing_helper(order.helpers, c.helpers) for c in present):
            continue
        held_back = order.alone and _endangers(fleet, model, order.revision, node)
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
        yield Load(copy, revision)


def _endangers(fleet: Fleet, model: str, revision: str, node: Node) -> bool:
    """The planner has checked this too, but another node may have been lost since."""
    status = fleet.statuses.get(model)
    return status is not None and blame.at_risk(fleet, status, revision, node.id) != ""


def _tend(fleet: Fleet, node: Node, copy: Copy, order: Assignment | None) -> Action | None:
    if copy.state is CopyState.FAILED:
        noted = order is None or order.intent is Intent.UNLOAD or order.ticket != copy.ticket
        return Forget(copy) if noted else None
    if order is None or copy.state is CopyState.UNLOADING:
        return None
    if order.intent is Intent.UNLOAD:
        return Unload(moved(copy, CopyState.UNLOADING))
    reserved = order.footprint
    if copy.corrected or copy.gpus != order.gpus or copy.extra != NO_MEMORY:
        # The planner may not yet have seen what the node has.
        revision = revision_of(copy, fleet.statuses[copy.model])
        if revision and (spec := fleet.specs.get(copy.model)):
            reserved = Sizing.of_copy(spec, revision, node, copy).memory()
        else:
            reserved = reserved.at_least(copy.reserved)
    if (order.ticket, reserved) == (copy.ticket, copy.reserved):
        return None
    return Amend(replace(copy, ticket=order.ticket, reserved=reserved))
