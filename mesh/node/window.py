"""How many requests a copy's server needs inside it to stay busy. Any more wait in a `FairQueue`.

A config shows only the least that a server runs at once. An engine's cache, a model's own threads
and the time of a round trip are not in it, so the rest is measured from the replies, in rounds:

    Evidence                                              The server runs at once
    requests that are streaming their replies             at least those
    a request is answered ahead of earlier ones           at least those
    the rate of replies, and the time that one takes      their product (Little's law)
    replies that keep coming in bunches                   a batch of its own

The window is that number, with some more that are ready to follow. It grows while all that it
lets in run at once, and shrinks only if requests are seen to queue inside the server.

Little's law needs the time of a request that has not queued. As in TCP's BBR, a window that stays
full therefore *dips* now and then, until one request has found the server half empty.

A request whose caller has given up is still in the server, which does not say when it is done with
it. It keeps its room for the time that it is expected to take, or until a later one is answered.

Everything is counted in rows, as a request that brings a batch fills that much of one.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count, takewhile
from typing import NamedTuple, Self

from mesh import backends
from mesh.footprint import Sizing

_INSTANT_S = 0.004  # Events this close may have changed places, or be one turn of the event loop.
_ROUND_REPLIES, _ROUND_S = 8, 0.05
_DIP_EVERY, _FRESH = 32, 4  # Multiples of a request's usual time.
_UNKNOWN = 128  # The first window of a decoupled model, whose config says nothing of its threads.


@dataclass(slots=True, eq=False)
class Visit:
    """One request's time inside the server."""

    rows: int
    entered_at: float
    found: int  # The rows that were inside as it entered.
    number: int  # Its place in the order of entry.
    ahead: int  # All the rows that had ever entered clearly before it.
    replied_at: float | None = None  # When the first of several replies came.


@dataclass(slots=True)
class _Round:
    began_at: float
    streaming: int  # The most rows that streamed at once.
    was_full: bool = False
    most_overtaken: int = 0
    overtaken: list[int] = field(default_factory=list)
    # These two are by whether the first reply was also the last, which takes far longer.
    waits: list[tuple[bool, int, float]] = field(default_factory=list)  # With the rows.
    unqueued_s: dict[bool, float] = field(default_factory=dict)
    bunches: list[int] = field(default_factory=list)


class _Need(NamedTuple):
    size: int
    parallel: int  # The rows that are known to run at once. Little's law is too rough for costs.
    half_empty: int  # A request that finds no more rows inside does not queue.


class Window:
    def __init__(self, parallel: int, least: int, first: int, keeps_order: bool = True) -> None:
        """The config shows that `parallel` rows run at once, and that `least` keep them coming.
        A server with priorities or a cache of responses does not `keep_order`."""
        self._configured, self._least, self._keeps_order = parallel, least, keeps_order
        self.size, self.has_threads = max(first, least), first > 0
        self.parallel = max(parallel, self.size // 2)
        self.is_as_configured = not self.has_threads  # It has never run more than `parallel`.
        self.inside = self._entered = self._left = self._streaming = self._running_rows = 0
        self.usual_s = 0.0  # A request's time inside.
        self._running: dict[Visit, float] = {}  # With when the server is thought to have begun.
        self._behind: dict[Visit, None] = {}  # Those that are thought to queue in the server.
        self._abandoned: dict[Visit, float] = {}  # With how long each is expected to run.
        self._ends: list[tuple[float, int, Visit]] = []  # A heap of those that have begun.
        self._numbers = count()
        self.unsure_until = 0.0  # The server may have more of them than are counted.
        self._half_empty = self.parallel // 2
        self._unqueued_s: dict[bool, deque[float]] = {}  # The two latest measurements.
        self._round: _Round | None = None
        self._entries = -math.inf, 0  # When the latest bunch began, and the rows before it.
        self._bunch_at = -math.inf
        self._measured_at = self._dipped_at = self._dip_until = 0.0

    @classmethod
    def of(cls, sizing: Sizing, keeps_order: bool) -> Self:
        """Each step of an ensemble has a batch running, and the largest has another ready."""
        counts = [(p, n) for p, n in sizing.counts() if p.backend != "ensemble"]
        if engines := [n * e.batch for part, n in counts if (e := backends.engine_of(part))]:
            return cls(1, 2, 2 * sum(engines))  # Its cache may be full long before its batch.
        batches = [max(n, 1) * part.batch for part, n in counts] or [1]
        first = _UNKNOWN if any(part.decoupled for part in sizing.parts) else 0
        window = cls(sum(batches), sum(batches) + max(batches), first, keeps_order)
        if any(backends.of(part).in_workers for part in sizing.parts):
            window.is_as_configured = False  # A worker may finish several before it answers any.
        return window

    @property
    def quickest_s(self) -> float:
        """How soon a request that does not queue has a reply. It is 0 until that is known."""
        return min(map(min, self._unqueued_s.values()), default=0.0)

    @property
    def most_running(self) -> int:
        """The rows that can be inside and not in Triton's queue. A decoupled model may take all."""
        return self.size if self.has_threads else self.parallel

    def has_room(self, now: float, kept: int = 0) -> bool:
        """`kept` rows of the window are promised to others."""
        if now < self._dip_until:
            return self.inside <= self._half_empty
        if self.inside + kept < self.size:
            return True
        if self._round:
            self._round.was_full = True
        return False

    def enter(self, rows: int, now: float) -> Visit:
        if now > self._entries[0] + _INSTANT_S:
            self._entries = now, self._entered
        found = self.size if now < self.unsure_until else self.inside
        visit = Visit(rows, now, found, next(self._numbers), self._entries[1])
        if self._round is None:
            self._round = _Round(now, 0)
        if self.inside <= self._half_empty:
            self._dip_until = 0.0
        self.inside += rows
        self._entered += rows
        self._behind[visit] = None
        self._start_next(now)
        return visit

    def replied(self, visit: Visit, now: float) -> None:
        """Note a request's first reply, if more are to follow."""
        visit.replied_at = now
        self._streaming += visit.rows
        if self._round:
            self._round.streaming = max(self._round.streaming, self._streaming)
        self.size = max(self.size, self._streaming + max(self._streaming // 4, 1))
        self._sample(visit, False, now)

    def leave(self, visit: Visit, answered: bool, now: float) -> float:
        """Returns the time that the server is thought to have worked on the request."""
        inside_s = now - visit.entered_at
        if answered and visit.rows:  # An error or a cancellation can skip the server's queue.
            self.usual_s += (inside_s - self.usual_s) / (8 if self.usual_s else 1)
            if visit.replied_at is None or now < visit.replied_at + _INSTANT_S:
                self._note_bunch(visit.rows, now)
            if visit.replied_at is None:
                self._sample(visit, True, now)
        self.inside -= visit.rows
        self._left += visit.rows
        if visit.replied_at is not None:
            self._streaming -= visit.rows
        if visit in self._running:
            self._running_rows -= visit.rows
        self._behind.pop(visit, None)
        self._abandoned.pop(visit, None)
        began_at = self._running.pop(visit, None)
        self._start_next(now)
        if began_at is not None and self.is_as_configured:
            return max(now - began_at, 0.0)
        # The start is a guess, as the server may run more at once than has been seen.
        worked_s = 0.0 if began_at is None else now - began_at
        return max(worked_s, min(self.quickest_s / 2, inside_s))

    def ran_s(self, visit: Visit, now: float) -> float:
        return now - self._running.get(visit, now)

    def abandon(self, visit: Visit, work_s: float) -> None:
        """Its caller has gone. Call `leave` once it is `ended` or `passed_by` another."""
        self._abandoned[visit] = work_s
        if visit in self._running:
            heapq.heappush(self._ends, (self._running[visit] + work_s, visit.number, visit))

    @property
    def next_end_at(self) -> float:
        return self._ends[0][0] if self._ends else math.inf

    def ended(self, now: float) -> Iterator[tuple[Visit, float]]:
        """Yields each abandoned request that has had its time, and when that ran out."""
        while self.next_end_at <= now:
            at, _, visit = heapq.heappop(self._ends)
            if visit in self._abandoned:
                yield visit, at

    def passed_by(self, answered: Visit) -> list[Visit]:
        """The abandoned requests that entered before this one, and so have left the queue."""
        inside = chain(self._running, self._behind) if self._abandoned else ()
        before = takewhile(lambda visit: visit.number < answered.number, inside)
        return [visit for visit in before if visit in self._abandoned]

    def _start_next(self, now: float) -> None:
        while self._behind and self._running_rows < self.parallel:
            del self._behind[visit := next(iter(self._behind))]
            self._running[visit] = max(now, visit.entered_at)
            self._running_rows += visit.rows
            if visit in self._abandoned:
                self.abandon(visit, self._abandoned[visit])

    def _note_bunch(self, rows: int, now: float) -> None:
        assert self._round
        bunches = self._round.bunches
        if not bunches or now > self._bunch_at + max(_INSTANT_S, self.quickest_s / 8):
            self._bunch_at = now
            bunches.append(0)
        bunches[-1] += rows

    def _sample(self, visit: Visit, is_last: bool, now: float) -> None:
        this, wait_s = self._round, now - visit.entered_at
        assert this
        overtaken = max(visit.ahead - self._left, 0) if self._keeps_order else 0
        self.size = max(self.size, overtaken + visit.rows + 1)
        this.overtaken.append(overtaken)
        this.waits.append((is_last, visit.rows, wait_s))
        this.most_overtaken = max(this.most_overtaken, overtaken)
        if visit.found <= self._half_empty or is_last not in self._unqueued_s:
            this.unqueued_s[is_last] = min(this.unqueued_s.get(is_last, math.inf), wait_s)
        if len(this.waits) >= max(_ROUND_REPLIES, this.most_overtaken / 2):
            known = self._unqueued_s.get(is_last)
            unqueued_s = known[-1] if known else this.unqueued_s[is_last]
            if now >= this.began_at + max(2 * unqueued_s, _ROUND_S):
                self._conclude(this, now)
                self._round = _Round(now, self._streaming)

    def _conclude(self, this: _Round, now: float) -> None:
        """A round can have requests of unusual cost. So the window grows by a low reading of the
        evidence, and shrinks by a high one, with a new measurement in it."""
        for kind, wait_s in this.unqueued_s.items():
            self._unqueued_s.setdefault(kind, deque(maxlen=2)).append(wait_s)
            self._measured_at = now
        usually_overtaken = sorted(this.overtaken)[-1 - len(this.overtaken) // 8]
        if usually_overtaken >= self._configured or this.most_overtaken > self._configured:
            self.is_as_configured = False
        low = self._needed(this, usually_overtaken, min, now)
        high = self._needed(this, this.most_overtaken, max, now)
        kind, _, wait_s = this.waits[-1]
        queues_inside = high.size < min(self.size, self.inside)
        queues_inside &= wait_s > 1.5 * min(self._unqueued_s[kind])
        self._half_empty, self.parallel = low.half_empty, low.parallel
        self._rethink_starts()
        # An old measurement of a costly request would make cheap ones seem to run side by side.
        if low.size >= self.size and (this.unqueued_s or not self.is_as_configured):
            self.size = low.size
        elif queues_inside and now <= self._measured_at + _FRESH * self.usual_s:
            self.size = high.size
        is_urgent = low.size > self.size or (queues_inside and high.size < self.size * 3 / 4)
        after_s = _FRESH * self.usual_s if is_urgent else max(_DIP_EVERY * self.usual_s, 1)
        if (is_urgent or this.was_full) and now > max(self._measured_at, self._dipped_at) + after_s:
            self._dipped_at, self._dip_until = now, now + 2 * self.usual_s

    def _needed(
        self, this: _Round, overtaken: int, pick: Callable[[deque[float]], float], now: float
    ) -> _Need:
        unqueued_s = {kind: pick(each) for kind, each in self._unqueued_s.items()}
        work_s = sum(
            rows * max(min(unqueued_s[kind], wait_s), _INSTANT_S)
            for kind, rows, wait_s in this.waits
        )
        silent = work_s / (now - this.began_at)  # The rows that run, and have yet to reply.
        seen = max(overtaken, this.streaming)
        size = seen + silent + max(0.6 * silent, (seen + silent) / 4, 1)
        parallel = max(overtaken + 1, this.streaming, self._configured)
        if overtaken >= self._configured and not self.has_threads:
            parallel = max(parallel, int(seen + silent))  # Few of its threads overtake at once.
        bunch = sum(rows**2 for rows in this.bunches) / max(sum(this.bunches), 1)
        if bunch >= 1.75 * self._configured:
            size = max(size, 2 * bunch + 1)  # With only two batches inside, neither could grow.
            # In an ordinary model, they are cheap requests behind a costly one, or were seen late.
            if not self.is_as_configured:
                parallel = max(parallel, int(bunch))
        return _Need(
            max(round(size), self._least),
            parallel,
            max(seen + int(silent / 2), self._configured // 2),
        )

    def _rethink_starts(self) -> None:
        """If fewer run at once than was thought, the newest have not begun, and cost nothing."""
        not_begun = []
        for visit in reversed(list(self._running)):
            if self._running_rows - visit.rows < self.parallel:
                break
            del self._running[visit]
            self._running_rows -= visit.rows
            not_begun.append(visit)
        if not_begun:
            self._behind = dict.fromkeys((*reversed(not_begun), *self._behind))
