"""The figures that one run of a node has yet to write, and how often it writes them."""

from collections import deque
from typing import NamedTuple

from mesh.consumption.lines import Amounts, Line, Sheet, enter

WRITE_EVERY_S = 5.0
FLEET_LINES_PER_S = 25_000  # Twenty minutes of history then take a quarter of etcd's quota.
BATCH_LINES = 2000


class Batch(NamedTuple):
    number: int  # A run counts its batches from 1.
    day: str
    sheet: Sheet


class Outbox:
    """While etcd is away, figures add up in place, so there is one line a day for each pair of a
    caller and a model."""

    def __init__(self) -> None:
        self.batches: deque[Batch] = deque()
        self.last_number = 0
        self._open: list[Batch] = []  # The present day's, for which no write has begun.

    def add(self, day: str, line: Line, amounts: Amounts) -> None:
        if self._open and self._open[0].day != day:
            self._open = []
        batch = next((each for each in self._open if line in each.sheet), None)
        if not batch and (not self._open or len(self._open[-1].sheet) >= BATCH_LINES):
            self.last_number += 1
            self._open.append(Batch(self.last_number, day, {}))
            self.batches.append(self._open[-1])
        enter((batch or self._open[-1]).sheet, line, amounts)

    def seal(self) -> Batch:
        """Returns the batch to write next. It takes no more figures, as a write that seems to have
        failed may have been made."""
        if self._open and self._open[0] is self.batches[0]:
            del self._open[0]
        return self.batches[0]

    def written(self) -> None:
        self.batches.popleft()


def pause_after_s(lines_written: int, nodes: int) -> float:
    """Returns the wait after a write. The nodes share the fleet's rate equally."""
    return max(WRITE_EVERY_S, lines_written * nodes / FLEET_LINES_PER_S)
