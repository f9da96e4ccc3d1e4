"""How batches are folded into the totals of their day and their month, and by which node."""

import zlib
from bisect import bisect_left
from collections.abc import Collection, Generator, Mapping, Sequence

from mesh.consumption.lines import OTHER, Amounts, Line, Sheet, enter
from mesh.consumption.periods import month_of

FOLD_EVERY_S = 30.0
FOLD_FROM = 250  # A fold rewrites whole totals, so it waits for so many batches.
SHARDS = 32  # Stored totals depend on this number and on `_shard_of`, so neither may change.
SHARD_LINES = 4000

Place = tuple[str, int]  # A day or a month, and a shard of its total.


class Folding:
    """Sums batches, and says what each total lacks of them."""

    def __init__(self, marks: Mapping[Place, int]) -> None:
        """`marks` has the revision of the last batch in each total."""
        self._marks, self._steps = marks, sorted({0, *marks.values()})
        self._sums: dict[tuple[str, int], Sheet] = {}  # By day, and by the last mark before them.

    def take(self, day: str, revision: float, sheet: Sheet) -> None:
        mark_before = self._steps[bisect_left(self._steps, revision) - 1]
        sums = self._sums.setdefault((day, mark_before), {})
        for line, amounts in sheet.items():
            enter(sums, line, amounts)

    def lacking(self, periods: Collection[str]) -> Generator[None, None, dict[Place, Sheet]]:
        """Works in small steps, and returns what is to be added to those periods' totals."""
        found: dict[Place, Sheet] = {}
        for (day, mark_before), sums in self._sums.items():
            wanted = [period for period in (day, month_of(day)) if period in periods]
            for line, amounts in sums.items():
                for place in [(period, _shard_of(line)) for period in wanted]:
                    if self._marks.get(place, 0) <= mark_before:
                        enter(found.setdefault(place, {}), line, amounts)
                yield
        return found


def add_to(total: Sheet, line: Line, amounts: Amounts) -> None:
    """A full shard gives up the names of further models. At twice that size it also gives up
    whose models were called, but never a sum that an owner is charged."""
    if len(total) >= SHARD_LINES and line not in total:
        caller, _, owner, is_private = line
        line = caller, OTHER, owner, is_private
        if caller and len(total) >= 2 * SHARD_LINES and line not in total:
            line = caller, OTHER, "", is_private
    enter(total, line, amounts)


def whose_turn(nodes: Sequence[str], now: float) -> str:
    """Returns the node that folds at this time. Two that fold at once only waste work. The turns
    are shuffled, so that nodes which do not take theirs cause no long gap."""
    turn = zlib.crc32(b"%d" % (now // FOLD_EVERY_S))
    return nodes[turn % len(nodes)] if nodes else ""


def _shard_of(line: Line) -> int:
    return zlib.crc32(f"{line[0]}/{line[1]}".encode()) % SHARDS
