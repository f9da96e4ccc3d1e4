"""The running totals that a `Fleet` keeps for each node and each owner."""

import math
from collections.abc import Iterable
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


class Reserved(NamedTuple):
    """Memory as a quota counts it: on all hosts together, and on all GPUs together."""

    host_bytes: int = 0
    gpu_bytes: int = 0

    @classmethod
    def of(cls, footprint: Memory) -> "Reserved":
        return cls(footprint.host_bytes, sum(footprint.gpu_bytes))

    @classmethod
    def by(cls, orders: Iterable[Assignment]) -> "Reserved":
        """Sums the assignments, without those that are ordered to unload."""
        host_bytes = gpu_bytes = 0
        for order in orders:
            if order.intent is not Intent.UNLOAD:
                host_bytes += order.footprint.host_bytes
                gpu_bytes += sum(order.footprint.gpu_bytes)
        return cls(host_bytes, gpu_bytes)

    def plus(self, other: "Reserved") -> "Reserved":
        return Reserved(self.host_bytes + other.host_bytes, self.gpu_bytes + other.gpu_bytes)

    def minus(self, other: "Reserved") -> "Reserved":
        return Reserved(self.host_bytes - other.host_bytes, self.gpu_bytes - other.gpu_bytes)


NOTHING = Reserved()


class Standing(NamedTuple):
    """Which of its owner's other models a model could give way to. The lowest does so first."""

    is_pinned: bool  # It has no more copies than its `copies.min`.
    least_priority: float


class Holding(NamedTuple):
    """What one model's copies reserve."""

    reserved: Reserved
    overlap: Overlap
    standing: Standing

    @classmethod
    def of(cls, status: Status, spec: Spec | None, priority: int) -> "Holding | None":
        if (reserved := Reserved.by(status.assignments)) == NOTHING:
            return None
        min_copies = spec.min_copies if spec else 0
        if len(status.assignments) > max(min_copies, 1):
            standing = Standing(False, -math.inf)
        else:
            standing = Standing(True, priority + 1) if min_copies else Standing(False, priority)
        return cls(reserved, status.overlap or NO_OVERLAP, standing)


@dataclass(slots=True)
class OwnerLedger:
    """One owner's models, and what their assignments reserve."""

    models: dict[str, None] = field(default_factory=dict)
    holdings: dict[str, Holding] = field(default_factory=dict)  # Of the models that have any.
    by_standing: dict[Standing, dict[str, None]] = field(default_factory=dict)  # Oldest first.
    reserved: Reserved = NOTHING
    overlap: Overlap = NO_OVERLAP

    def detached(self) -> "OwnerLedger":
        other = OwnerLedger(*(shallow_copy(getattr(self, each.name)) for each in fields(self)))
        other.by_standing = {each: models.copy() for each, models in self.by_standing.items()}
        return other

    def enter(self, model: str, holding: Holding | None) -> None:
        if old := self.holdings.pop(model, None):
            self.reserved = self.reserved.minus(old.reserved)
            self.overlap -= old.overlap
            del self.by_standing[old.standing][model]
            if not self.by_standing[old.standing]:
                del self.by_standing[old.standing]
        if holding:
            self.holdings[model] = holding
            self.reserved = self.reserved.plus(holding.reserved)
            self.overlap += holding.overlap
            self.by_standing.setdefault(holding.standing, {})[model] = None

    def exceeds(self, record: Owner) -> bool:
        held = self.reserved.minus(Reserved(self.overlap.host_bytes, self.overlap.gpu_bytes))
        limits = zip(held, (record.memory_bytes, record.gpu_memory_bytes), strict=True)
        return any(limit is not None and size_bytes > limit for size_bytes, limit in limits)
