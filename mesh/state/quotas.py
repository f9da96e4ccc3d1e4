"""What a status holds if the model's owner has a quota. See `mesh.plan.quota`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Overlap:
    """The memory that is reserved twice while copies are being replaced."""

    host_bytes: int = 0
    gpu_bytes: int = 0
    by_choice: int = 0  # How many of those replacements no failing node has forced.

    def __add__(self, other: Overlap) -> Overlap:
        return self._plus(other, 1)

    def __sub__(self, other: Overlap) -> Overlap:
        return self._plus(other, -1)

    def _plus(self, other: Overlap, sign: int) -> Overlap:
        if other is NO_OVERLAP:
            return self
        return Overlap(
            self.host_bytes + sign * other.host_bytes,
            self.gpu_bytes + sign * other.gpu_bytes,
            self.by_choice + sign * other.by_choice,
        )


NO_OVERLAP = Overlap()


@dataclass(frozen=True, slots=True)
class Grant:
    """The declared sizes that a revision's copies have, until the quota allows the spec's."""

    revision: str
    memory_bytes: int
    gpu_memory_bytes: int


@dataclass(frozen=True, slots=True)
class Cut:
    """The model has lost a copy because its owner was over its quota."""

    generation: int
    grown_bytes: int  # What that copy had added to the host memory of a fresh one.
