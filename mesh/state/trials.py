"""What the planner writes about a revision that it judges by a rollout's limits."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

from mesh.spec import RolloutLimits
from mesh.state.copies import (
    Outcomes,
)


@dataclass(frozen=True, slots=True)
class Figures:
    """The requests that a revision is judged on, which leave out its callers' mistakes."""

    revision: str
    requests: int = 0
    errors: int = 0
    slow: int = 0  # Requests that took longer than `rollout.max_latency`.
    p95_s: float = 0.0  # Of its slowest copy.

    @property
    def error_percent(self) -> float:
        return 100 * self.errors / max(self.requests, 1)

    @property
    def slow_percent(self) -> float:
        return 100 * self.slow / max(self.requests, 1)


class TrialResult(StrEnum):
    PENDING = "pending"
    PASSED = "passed"
    FAILED = "failed"
    EXPIRED = "expired"  # The watch after its takeover ended before it had passed or failed.
    UNJUDGED = "unjudged"  # There is nothing to judge. This is reported, and never stored.


@dataclass(frozen=True, slots=True)
class Counted:
    """What a trial knows of one copy, also after it has gone. See `mesh.plan.counts`."""

    ticket: int
    revision: str
    outcomes: tuple[Outcomes, ...] = ()
    gone_at: float = 0.0
    died: bool = False  # It died or hung by its own fault.


@dataclass(frozen=True, slots=True)
class Trial:
    """The planner's verdict on the target, for one generation of the spec. See `mesh.verdict`."""

    generation: int
    limits: RolloutLimits
    result: TrialResult
    new: Figures
    old: Figures  # They stay when the old revision's copies have gone.
    at: float  # When the figures were taken.
    sound_since: float = 0.0  # Since when it has had enough requests, all within the limits.
    copies: tuple[Counted, ...] = ()  # Those of both revisions.
    old_slow_unknown: bool = False  # The old requests were timed against another `max_latency`.


@dataclass(frozen=True, slots=True)
class Rejected:
    """A revision that the planner has rolled back. See `mesh.rejections`."""

    fingerprint: str
    revision: str
    source: str
    cause: str
    at: float
    files_served: bool = False  # It was a reload of the files that were serving.
    new: Figures | None = None  # What it was judged on,
    old: Figures | None = None  # and compared with.
