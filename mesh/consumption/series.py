"""Which owners and models have series of their own in a node's metrics, and what those show.

The rules serve PromQL's `increase`, which sees only the growth between two samples of a series:

- A series is 0 in its first scrape, and has all that it has counted from the second on.
- Where there is no room, a model is counted as its owner's `OTHER`, or else as nobody's.
- A series that is dropped hands what it has not shown yet to those.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from mesh.consumption.lines import OTHER, Amounts, Line

MOST_SERIES = 1500
QUIET_S = 900.0  # A series that has not grown for so long makes room for others.
_OF_MODELS = 0.8  # The rest of the room is for owners' sums.


class Measure(StrEnum):
    REQUESTS = "requests"  # Those that were answered, and those that failed.
    TOKENS = "tokens"  # Input and output.
    ESTIMATES = "estimates"  # The same, of tokens that nobody has counted.
    MEMORY = "memory"  # Byte-seconds on the host and on GPUs.


class Labels(NamedTuple):
    measure: Measure
    owner: str = OTHER
    model: str = OTHER


@dataclass(slots=True)
class _Pair:
    """The two series of one measure."""

    counted: tuple[int, int] = (0, 0)
    shown: tuple[int, int] | None = None
    grew_at: float = 0.0


LEAST_SERIES = 2 * len(Measure)


class OwnerSeries:
    def __init__(self) -> None:
        self._pairs = {Labels(measure): _Pair() for measure in Measure}
        self._room = MOST_SERIES // 2  # In pairs.

    def add(self, line: Line, amounts: Amounts, now: float) -> None:
        caller, model, owner, _ = line
        requests, failures, input_tokens, output_tokens, host, gpu, *estimates = amounts
        for measure, first, second in (
            (Measure.REQUESTS, requests - failures, failures),
            (Measure.TOKENS, input_tokens, output_tokens),
            (Measure.ESTIMATES, estimates[0], estimates[1]),
            (Measure.MEMORY, host * 1024, gpu * 1024),
        ):
            if first or second:
                self._count(Labels(measure, caller or owner, model), first, second, now)

    def scraped(self, room: int, now: float) -> dict[Labels, tuple[int, int]]:
        """Returns the values for a scrape that has `room` for so many series."""
        self._room = max(min(room, MOST_SERIES), LEAST_SERIES) // 2
        for labels, pair in list(self._pairs.items())[len(Measure) :]:
            if pair.shown == pair.counted and now > pair.grew_at + QUIET_S:
                del self._pairs[labels]
        while len(self._pairs) > self._room:
            labels, pair = self._pairs.popitem()
            (first, second), shown = pair.counted, pair.shown or (0, 0)
            self._count(labels, first - shown[0], second - shown[1], now)
        values = {labels: p.counted if p.shown else (0, 0) for labels, p in self._pairs.items()}
        for labels, pair in self._pairs.items():
            pair.shown = values[labels]
        return values

    def _count(self, labels: Labels, first: int, second: int, now: float) -> None:
        pairs = self._pairs
        if labels not in pairs and len(pairs) >= self._room * _OF_MODELS:
            labels = Labels(labels.measure, labels.owner)
            if labels not in pairs and len(pairs) >= self._room:
                labels = Labels(labels.measure)
        pair = pairs.get(labels) or pairs.setdefault(labels, _Pair())
        pair.counted, pair.grew_at = (pair.counted[0] + first, pair.counted[1] + second), now
