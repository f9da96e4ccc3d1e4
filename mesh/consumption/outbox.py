"""The figures that one run of a node has yet to write, and how often it writes them."""

import math
from collections import deque
from typing import NamedTuple

from mesh.consumption.lines import Amounts, Line, Sheet, enter

# Each write stays in the history of an etcd that nobody compacts, so little is written rarely.
WRITE_EVERY_S = 5.0
FEW_CALLS_EVERY_S = 60.0
MEMORY_EVERY_S = 1800.0
MANY_REQUESTS, MANY_TOKENS = 1000, 100_000
FLEET_LINES_PER_S = 25_000  # Twenty minutes of history then take a quarter of etcd's quota.
BATCH_LINES = 2000


class Batch(NamedTuple):
    number: int  # An outbox counts its batches from 1.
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


class Outboxes:
    """A node's two outboxes, and when each is to be written."""

    def __init__(self, now: float) -> None:
        self.by_kind = {"calls": Outbox(), "memory": Outbox()}
        self._written_at = {"calls": -math.inf, "memory": now}
        self._pause_s, self._requests, self._tokens = WRITE_EVERY_S, 0, 0

    def add(self, day: str, line: Line, amounts: Amounts) -> None:
        self.by_kind["calls" if line[0] else "memory"].add(day, line, amounts)
        self._requests += amounts[0]
        self._tokens += sum(amounts[2:4]) + sum(amounts[6:])

    def due(self, now: float) -> list[str]:
        is_much = self._requests >= MANY_REQUESTS or self._tokens >= MANY_TOKENS
        calls_s = self._pause_s if is_much else max(self._pause_s, FEW_CALLS_EVERY_S)
        return [
            kind
            for kind, pause_s in (("calls", calls_s), ("memory", MEMORY_EVERY_S))
            if self.by_kind[kind].batches and now >= self._written_at[kind] + pause_s
        ]

    def wrote(self, kind: str, lines: int, nodes: int, now: float) -> None:
        self._written_at[kind] = now
        if kind == "calls":
            self._pause_s, self._requests, self._tokens = pause_after_s(lines, nodes), 0, 0


def pause_after_s(lines_written: int, nodes: int) -> float:
    """Returns the least wait after a write. The nodes share the fleet's rate equally."""
    return max(WRITE_EVERY_S, lines_written * nodes / FLEET_LINES_PER_S)
