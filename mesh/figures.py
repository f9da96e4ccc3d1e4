"""Keeps each model's calls of the last five minutes, so that they outlive the copy that ran them.

- A node enters its copies' requests in a `Book`, together with its clients' calls that failed
  before any copy answered. Each call is therefore in the book of one node.
- A node that leaves hands its books to a peer, so one book can reach a reader twice. The reader
  takes only the `newest` statement of each.
- Time is cut into slices at the same moments on every node. Nodes tell each other only how many
  slices ago a call was, so a wrong clock loses nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar
from weakref import WeakKeyDictionary

from mesh.tally import RECENT_S, History, Tally

SLICE_S = 10.0
UNSERVED = ""  # It stands for the revision of the calls that no copy answered.
LATEST_CALLS = 20
_SLICES = round(RECENT_S / SLICE_S)
_SLICES_HANDED_AS_ONE = 3


@dataclass(slots=True)
class SparseTally:
    """A `Tally` that stores only the buckets in use, and knows the callers' mistakes."""

    counts: dict[int, int] = field(default_factory=dict)
    errors: int = 0
    mistakes: int = 0  # They are among the errors. It is negative if an excuse was taken back.
    total_s: float = 0.0

    @property
    def requests(self) -> int:
        return sum(self.counts.values())

    def add(self, other: "SparseTally", sign: int = 1) -> None:
        for place, count in other.counts.items():
            if total := self.counts.pop(place, 0) + sign * count:
                self.counts[place] = total
        self.errors += sign * other.errors
        self.mistakes += sign * other.mistakes
        self.total_s += sign * other.total_s

    def tally(self) -> Tally:
        tally = Tally(self.errors, self.total_s)
        for place, count in self.counts.items():
            tally.counts[place] = count
        return tally


class Series(NamedTuple):
    """Which of a model's calls some figures are of."""

    revision: str
    shadow: bool = False  # The calls were copies of those that another revision answered.


class Portion(NamedTuple):
    series: Series
    ago: int  # In slices. If it spans several, this is the latest of them.
    figures: SparseTally


class _Window:
    """One series' figures by the number of their slice, and their sum."""

    __slots__ = ("slices", "total")

    def __init__(self) -> None:
        self.slices: dict[int, SparseTally] = {}
        self.total = SparseTally()


class Book:
    """The calls that one run of a sidecar has counted. `now` is the time since the Unix epoch."""

    def __init__(self) -> None:
        self.models: dict[str, dict[Series, _Window]] = {}
        self._read: WeakKeyDictionary[History, tuple[Tally, int]] = WeakKeyDictionary()

    def enter(self, model: str, portion: Portion, now: float) -> None:
        windows, number = self.models.setdefault(model, {}), _slice_at(now) - portion.ago
        window = windows[portion.series] = windows.get(portion.series) or _Window()
        window.slices.setdefault(number, SparseTally()).add(portion.figures)
        window.total.add(portion.figures)

    def read(self, model: str, series: Series, history: History, now: float) -> None:
        """Enters what a copy has counted since it was last read."""
        total, excused = history.total, history.excused
        before, excused_before = self._read.get(history, (_NOTHING, 0))
        if total.total_s != before.total_s or excused != excused_before:
            self._read[history] = Tally(total.errors, total.total_s, total.counts[:]), excused
            new = total - before
            counts = {place: count for place, count in enumerate(new.counts) if count}
            figures = SparseTally(counts, new.errors, excused - excused_before, new.total_s)
            self.enter(model, Portion(series, 0, figures), now)

    def expire(self, model: str, now: float) -> None:
        """Drops the slices that are too old, and those that a clock has since stepped back from."""
        windows, present = self.models.get(model, {}), _slice_at(now)
        for series, window in list(windows.items()):
            for number in [n for n in window.slices if not -1 <= present - n <= _SLICES]:
                window.total.add(window.slices.pop(number), -1)
            if not window.slices:
                del windows[series]
        if not windows:
            self.models.pop(model, None)

    def portions(self, model: str, now: float, for_heir: bool = False) -> Iterator[Portion]:
        """Lists a model's figures. The latest calls come slice by slice, for `Sums.latest`. The
        rest come as one, except for an heir, which must know when each expires."""
        self.expire(model, now)
        present = _slice_at(now)
        for series, window in self.models.get(model, {}).items():
            rest, calls = SparseTally(), 0
            rest.add(window.total)
            numbers = sorted(window.slices)
            while numbers and (calls < LATEST_CALLS or present - numbers[-1] <= 1):
                figures = window.slices[number := numbers.pop()]
                yield Portion(series, max(present - number, 0), figures)
                rest.add(figures, -1)
                calls += figures.requests - figures.mistakes
            if for_heir:
                groups: defaultdict[int, SparseTally] = defaultdict(SparseTally)
                for number in numbers:
                    latest = number - number % -_SLICES_HANDED_AS_ONE
                    groups[min(latest, numbers[-1])].add(window.slices[number])
                yield from (Portion(series, present - n, each) for n, each in groups.items())
            elif numbers:
                yield Portion(series, present - numbers[-1], rest)


class Statement(Protocol):
    """What a book held at one moment."""

    @property
    def origin(self) -> str:
        """The `boot` of the sidecar that counted the calls."""

    @property
    def taken_at(self) -> float:
        """The moment, by that sidecar's own clock."""


S = TypeVar("S", bound=Statement)


def newest(statements: Iterable[S]) -> list[S]:
    in_order = sorted(statements, key=lambda statement: statement.taken_at)
    return list({statement.origin: statement for statement in in_order}.values())


class Latest(NamedTuple):
    """A model's latest calls, without its callers' mistakes."""

    calls: int = 0
    failures: int = 0


class Sums:
    """One model's figures from every book."""

    __slots__ = ("_by_age", "_by_series")

    def __init__(self) -> None:
        self._by_series: defaultdict[Series, SparseTally] = defaultdict(SparseTally)
        self._by_age: list[tuple[int, Series, int, int]] = []

    def add(self, portion: Portion) -> None:
        series, ago, figures = portion
        self._by_series[series].add(figures)
        calls, failures = figures.requests - figures.mistakes, figures.errors - figures.mistakes
        self._by_age.append((max(ago, 1), series, calls, failures))  # Slice 0 has only just begun.

    def add_undated(self, portion: Portion) -> None:
        """Adds figures of 0.1.0, which tell neither when an error was nor whose. `latest` leaves
        their errors out, and takes their successes for the oldest calls."""
        series, _, figures = portion
        self._by_series[series].add(figures)
        self._by_age.append((_SLICES + 1, series, figures.requests - figures.errors, 0))

    @property
    def revisions(self) -> set[str]:
        return {series.revision for series in self._by_series}

    def of(self, revisions: Collection[str], with_shadows: bool = True) -> SparseTally:
        total = SparseTally()
        for series, figures in self._by_series.items():
            if series.revision in revisions and (with_shadows or not series.shadow):
                total.add(figures)
        return total

    def latest(self, revisions: Collection[str]) -> Latest:
        """Counts the callers' calls of the last two slices. If those are few, it goes back until
        it has `LATEST_CALLS`, taking the oldest slice in proportion."""
        by_age: dict[int, tuple[int, int]] = {}
        for ago, series, more_calls, more_failures in self._by_age:
            if series.revision in revisions and not series.shadow:
                calls, failures = by_age.get(ago, (0, 0))
                by_age[ago] = calls + more_calls, failures + more_failures
        calls, failures = by_age.pop(1, (0, 0))
        for _, (more_calls, more_failures) in sorted(by_age.items()):
            if (lacking := LATEST_CALLS - calls) <= 0:
                break
            share = lacking / max(more_calls, lacking)
            calls += round(share * more_calls)
            failures += round(share * more_failures)
        return Latest(calls, min(failures, calls))


_NOTHING = Tally()


def _slice_at(now: float) -> int:
    return int(now // SLICE_S)
