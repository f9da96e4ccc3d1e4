"""A node's step: what to do about its assignments, given the copies that it really has.

The node trusts the planner on where copies go, but not on whether they fit: the planner's
picture may be stale, and an unload takes time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mesh import humanize
from mesh.fleet import Fleet, Slot
from mesh.footprint import footprint
from mesh.state import (
    NO_MEMORY,
    Assignment,
    Copy,
    CopyState,
    Intent,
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
_COMING = (CopyState.STAGING, CopyState.LOADING)
_TRITON_LOADS = 4  # At a time, by default. Those behind them wait, however long.


@dataclass(frozen=True, slots=True)
class Load:
    copy: Copy
    revision: Revision


@dataclass(frozen=True, slots=True)
class Unload:
    copy: Copy


@dataclass(frozen=True, slots=True)
class Amend:
    """The same copy, under a new ticket or with a new size."""

    copy: Copy


@dataclass(frozen=True, slots=True)
class Forget:
    """The planner has taken note of this failure."""

    copy: Copy


Action = Load | Unload | Amend | Forget


def moved(copy: Copy, state: CopyState) -> Copy:
    if state not in TRANSITIONS[copy.state]:
        raise ValueError(f"a copy cannot go from {copy.state} to {state}")
    return replace(
        copy,
        state=state,
        served=copy.served or state is CopyState.READY,
        reserved=NO_MEMORY if state is CopyState.FAILED else copy.reserved,
        still_loading=(copy.state, state) == (CopyState.LOADING, CopyState.UNLOADING),
    )


def step(fleet: Fleet, node: Node, held: Mapping[Slot, Copy], max_loads: int) -> list[Action]:
    orders = fleet.ledger(node.id).orders
    actions: list[Action] = []
    present: list[Copy] = []
    for slot, copy in held.items():
        if action := _tend(fleet, node, copy, orders.get(slot)):
            actions.append(action)
            copy = action.copy
        if copy.state is not CopyState.FAILED:
            present.append(copy)
    if not node.takes_copies:
        return actions

    pending = [
        (slot[0], order)
        for slot, order in orders.items()
        if slot not in held and order.intent is Intent.KEEP and order.boot == node.boot
    ]
    if not pending:
        return actions
    free = node.capacity - sum((copy.reserved for copy in present), NO_MEMORY)
    slots = max_loads - sum(copy.state in _COMING or copy.still_loading for copy in present)
    for model, order in sorted(pending, key=lambda p: (-p[1].priority, p[1].assigned_at, p[0])):
        revision = fleet.statuses[model].revision(order.revision)
        if slots <= 0 or revision is None or not order.footprint.fits(free):
            continue
        if order.helpers and any(clashing_helper(order.helpers, c.helpers) for c in present):
            continue
        copy = Copy(
            model,
            order.revision,
            node.id,
            CopyState.STAGING,
            order.ticket,
            order.footprint,
            order.helpers,
        )
        actions.append(Load(copy, revision))
        present.append(copy)
        free -= order.footprint
        slots -= 1
    return actions


def needs_restart(hung: Sequence[str], max_loads: int) -> str:
    """Why a node can load nothing more, given the models whose loads are past their timeout."""
    if len(hung) < min(max_loads, _TRITON_LOADS):
        return ""
    names = ", ".join(sorted(set(hung))[:_TRITON_LOADS])
    return f"Triton is stuck in {humanize.count(len(hung), 'load')} ({names})"


def _tend(fleet: Fleet, node: Node, copy: Copy, order: Assignment | None) -> Action | None:
    if copy.state is CopyState.FAILED:
        noted = order is None or order.intent is Intent.UNLOAD or order.ticket != copy.ticket
        return Forget(copy) if noted else None
    if order is None or copy.state is CopyState.UNLOADING:
        return None
    if order.intent is Intent.UNLOAD:
        return Unload(moved(copy, CopyState.UNLOADING))
    reserved = order.footprint
    if copy.corrected and (spec := fleet.specs.get(copy.model)):
        reserved = footprint(spec, copy.corrected, len(node.capacity.gpu_bytes))
    if (order.ticket, reserved) == (copy.ticket, copy.reserved):
        return None
    return Amend(replace(copy, ticket=order.ticket, reserved=reserved))
