"""Adds up counters that share one series because their labels may not be shown.

A plain sum would fall when one of its parts is dropped, and would leap when an owner turns private.
Prometheus would take either for a burst of requests. Only each part's growth is therefore added.
"""

from collections import OrderedDict
from collections.abc import Hashable

_REMEMBERED = 20_000  # Twice the series of a scrape, as one can be left out and then return.


class FoldedCounters:
    """The counters of one reader."""

    def __init__(self) -> None:
        self._last: OrderedDict[Hashable, float] = OrderedDict()
        self._totals: dict[Hashable, float] = {}

    def growth(self, series: Hashable, value: float) -> float:
        """Takes a reading of a series, folded or not, and returns what it has gained."""
        last = self._last.pop(series, 0.0)
        self._last[series] = value
        if len(self._last) > _REMEMBERED:
            self._last.popitem(last=False)
        return value - last if value >= last else value

    def add(self, folded: Hashable, growth: float) -> float:
        """Returns the folded series' new value."""
        total = self._totals[folded] = self._totals.get(folded, 0.0) + growth
        return total
