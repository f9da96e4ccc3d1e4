"""What a status holds if the model's owner has a quota. See `mesh.plan.quota`.

Every `Memory` here is pooled.
"""

from __future__ import annotations

from dataclasses import dataclass

from mesh.state.memory import NO_MEMORY, Memory


@dataclass(frozen=True, slots=True)
class Overlap:
    """What the replacements under way reserve beyond what a quota counts."""

    shared: Memory = NO_MEMORY
    coming: Memory = NO_MEMORY  # Renewals will reserve this once their nodes begin them.
    by_choice: int = 0  # How many of the replacements no failing node has forced.

    def __add__(self, other: Overlap) -> Overlap:
        if other is NO_OVERLAP:
            return self
        return Overlap(
            self.shared + other.shared, self.coming + other.coming, self.by_choice + other.by_choice
        )

    def __sub__(self, other: Overlap) -> Overlap:
        if other is NO_OVERLAP:
            return self
        return Overlap(
            self.shared - other.shared, self.coming - other.coming, self.by_choice - other.by_choice
        )


NO_OVERLAP = Overlap()


@dataclass(frozen=True, slots=True)
class Grant:
    """The declared sizes that a revision's copies have, until the quota allows the spec's."""

    revision: str
    memory_bytes: int
    gpu_memory_bytes: int
    generation: int  # The status's. A planner of 0.1.0 leaves this behind, which voids the grant.


@dataclass(frozen=True, slots=True)
class Allowance:
    """What a model may keep while its owner is over its quota. See `mesh.plan.allowances`."""

    owner: str
    size: Memory
    passed_at: float = 0.0  # Since when the model has held more.


@dataclass(frozen=True, slots=True)
class Cut:
    """The model has lost a copy because its owner was over its quota."""

    generation: int
    grown: Memory = NO_MEMORY  # What that copy had added to the size of a fresh one.
