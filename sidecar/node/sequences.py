"""The sequences that are open on one copy."""

import asyncio
import time
from dataclasses import dataclass, field

from mesh.traffic.sequences import SequenceId, Step

_HUNG_AFTER_S = 600.0
_MARGIN_S = 1.0  # Triton is the one to expire a sequence; this only has to notice afterwards.


@dataclass(slots=True)
class OpenSequence:
    started_at: float
    active_at: float
    steps: int = 0
    answered: bool = False
    # Keeps later steps behind a start that is not yet on its way.
    starting: asyncio.Lock = field(default_factory=asyncio.Lock)


class OpenSequences:
    def __init__(self) -> None:
        self.idle_s = 0.0  # The model's limit; 0 if it keeps no state.
        self._open: dict[SequenceId, OpenSequence] = {}  # Least recently active first.

    def __contains__(self, sequence: SequenceId) -> bool:
        entry = self._open.get(sequence)
        return entry is not None and not self._expired(entry)

    def any(self) -> bool:
        """Whether any is open. Those that have gone idle are dropped on the way."""
        while self._open and self._expired(self._open[oldest := next(iter(self._open))]):
            del self._open[oldest]
        return bool(self._open)

    def any_in_a_slot(self) -> bool:
        return self.any() and any(entry.answered for entry in self._open.values())

    def forget(self, sequence: SequenceId, age_s: float) -> None:
        """It was started again elsewhere, `age_s` ago. A still later start here stands."""
        entry = self._open.get(sequence)
        if entry and entry.started_at <= time.monotonic() - age_s:
            del self._open[sequence]

    def begin(self, step: Step) -> OpenSequence:
        now = time.monotonic()
        entry = OpenSequence(now, now) if step.start else self._open[step.sequence]
        self._open.pop(step.sequence, None)
        self._open[step.sequence] = entry
        entry.steps, entry.active_at = entry.steps + 1, now
        return entry

    def finish(self, step: Step, entry: OpenSequence, answered: bool) -> None:
        entry.steps -= 1
        entry.answered |= answered
        entry.active_at = time.monotonic()
        if self._open.get(step.sequence) is entry:
            del self._open[step.sequence]
            if not (step.end and answered):  # A last step that Triton rejected has ended nothing.
                self._open[step.sequence] = entry
        self.any()

    def _expired(self, entry: OpenSequence) -> bool:
        allowed_s = self.idle_s + (_HUNG_AFTER_S if entry.steps else _MARGIN_S)
        return time.monotonic() > entry.active_at + allowed_s
