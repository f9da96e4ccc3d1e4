"""The running totals that a `Fleet` keeps for each node and each owner."""

import math
from copy import copy as shallow_copy
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from mesh.owners import Owner
from mesh.spec import Spec
from mesh.state import (
    NO_MEMORY,
    NO_OVERLAP,
    Assignment,
    Copy,
    Inspection,
    Intent,
    Memory,
    Overlap,
    Status,
    clashing_helper,
    pooled,
)

Slot = tuple[str, str]  # A model and a revision: one copy, seen from its node.


@dataclass(slots=True)
class NodeLedger:
    """What is asked of one node and what it reports, with running totals."""

    orders: dict[Slot, Assignment] = field(default_factory=dict)
    spare: dict[Slot, Assignment] = field(default_factory=dict)  # Their models exceed copies.min.
    with_helpers: dict[Slot, Assignment] = field(default_factory=dict)
    priorities: dict[Slot, int] = field(default_factory=dict)  # Of their models, unless 0.
    inspections: dict[str, Inspection] = field(default_factory=dict)
    copies: dict[Slot, Copy] = field(default_factory=dict)
    kept: Memory = NO_MEMORY
    pinned: Memory = NO_MEMORY  # The part of `kept` that is not spare.
    unloading: Memory = NO_MEMORY
    loading: int = 0
    loading_alone: int = 0

    def detached(self) -> "NodeLedger":
        return NodeLedger(*(shallow_copy(getattr(self, each.name)) for each in fields(self)))

    def models(self) -> set[str]:
        return {model for model, _ in (*self.orders, *self.copies)} | self.inspections.keys()

    def holds_below(self, priority: int) -> bool:
        """Whether a model of lower priority has an order here."""
        if priority > 0 and len(self.orders) > len(self.priorities):
            return True
        return min(self.priorities.values(), default=priority) < priority

    def enter(self, model: str, order: Assignment, spare: bool, priority: int) -> None:
        self.orders[model, order.revision] = order
        if priority:
            self.priorities[model, order.revision] = priority
        if order.intent is Intent.UNLOAD:
            self.unloading += order.footprint
            return
        self.kept += order.footprint
        self.loading += not order.ready_at
        self.loading_alone += order.alone and not order.ready_at
        if order.helpers:
            self.with_helpers[model, order.revision] = order
        if spare:
            self.spare[model, order.revision] = order
        else:
            self.pinned += order.footprint

    def strike(self, model: str, order: Assignment) -> None:
        del self.orders[model, order.revision]
        self.priorities.pop((model, order.revision), None)
        if order.intent is Intent.UNLOAD:
            self.unloading -= order.footprint
            return
        self.kept -= order.footprint
        self.loading -= not order.ready_at
        self.loading_alone -= order.alone and not order.ready_at
        if self.spare.pop((model, order.revision), None) is None:
            self.pinned -= order.footprint
        self.with_helpers.pop((model, order.revision), None)

    def clashes_with(self, order: Assignment) -> list[str]:
        """Lists the models here that have a helper of the same name but with other files."""
        others = self.with_helpers.items() if order.helpers else ()
        return [slot[0] for slot, other in others if clashing_helper(order.helpers, other.helpers)]

    def stuck_with_other(self, helpers: tuple[str, ...]) -> bool:
        """Whether a stuck load has a helper of one of these names, but with other files."""
        copies = self.copies.values() if helpers else ()
        return any(copy.stuck and clashing_helper(helpers, copy.helpers) for copy in copies)


NOTHING = NO_MEMORY.pooled()
_NO_LIMIT = 2**80


def quota_of(record: Owner) -> Memory | None:
    """Returns the owner's limits as one pooled size, or None if it has neither."""
    if not record.has_quota:
        return None
    limits = record.memory_bytes, record.gpu_memory_bytes
    host_bytes, gpu_bytes = (_NO_LIMIT if limit is None else limit for limit in limits)
    return Memory(host_bytes, (gpu_bytes,))


class Standing(NamedTuple):
    """Which of its owner's other models a model could give way to. The lowest does so first."""

    is_pinned: bool  # It has no more copies than its `copies.min`.
    least_priority: float


class Holding(NamedTuple):
    """What one model's copies reserve, pooled."""

    reserved: Memory
    overlap: Overlap
    standing: Standing
    overgrowth: Memory | None  # What it holds beyond its allowance.

    @classmethod
    def of(cls, status: Status, spec: Spec | None, priority: int) -> "Holding | None":
        if (reserved := pooled(status.assignments)) == NOTHING:
            return None
        min_copies = spec.min_copies if spec else 0
        if len(status.assignments) > max(min_copies, 1):
            standing = Standing(False, -math.inf)
        else:
            standing = Standing(True, priority + 1) if min_copies else Standing(False, priority)
        overlap, allowance, overgrowth = status.overlap or NO_OVERLAP, status.allowance, None
        if allowance and allowance.passed_at and spec and allowance.owner == spec.owner:
            overgrowth = (reserved - overlap.shared - allowance.size).at_least(NOTHING)
        return cls(reserved, overlap, standing, overgrowth)


@dataclass(slots=True)
class OwnerLedger:
    """One owner's models, and what their assignments reserve."""

    models: dict[str, None] = field(default_factory=dict)
    holdings: dict[str, Holding] = field(default_factory=dict)  # Of the models that have any.
    by_standing: dict[Standing, dict[str, None]] = field(default_factory=dict)  # Oldest first.
    overgrown: dict[str, Memory] = field(default_factory=dict)
    reserved: Memory = NOTHING
    overlap: Overlap = NO_OVERLAP
    overgrowth: Memory = NOTHING

    def detached(self) -> "OwnerLedger":
        other = OwnerLedger(*(shallow_copy(getattr(self, each.name)) for each in fields(self)))
        other.by_standing = {each: models.copy() for each, models in self.by_standing.items()}
        return other

    def enter(self, model: str, holding: Holding | None) -> None:
        if old := self.holdings.pop(model, None):
            self.reserved -= old.reserved
            if old.overgrowth:
                self.overgrowth -= self.overgrown.pop(model)
            self.overlap -= old.overlap
            del self.by_standing[old.standing][model]
            if not self.by_standing[old.standing]:
                del self.by_standing[old.standing]
        if holding:
            self.holdings[model] = holding
            self.reserved += holding.reserved
            if holding.overgrowth:
                self.overgrown[model] = holding.overgrowth
                self.overgrowth += holding.overgrowth
            self.overlap += holding.overlap
            self.by_standing.setdefault(holding.standing, {})[model] = None

    @property
    def held(self) -> Memory:
        """What a quota counts: all that stays reserved once the replacements under way are over."""
        return self.reserved - self.overlap.shared

    def fit(self, quota: Memory) -> tuple[bool, bool]:
        """Whether the owner is within the quota, and whether it would be without overgrowth."""
        return self.held.fits(quota), (self.held - self.overgrowth).fits(quota)
