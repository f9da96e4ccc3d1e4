"""The requests that wait at one saturated copy, in a queue for each caller.

The rule is the virtual token counter (VTC). Each caller has a count of its use, divided by its
share, and the next request to enter the server is that of the waiting caller with the lowest count.
A caller that returns is raised to one request below that count, so idleness saves nothing up.

    Event     What happens
    arrive    The request enters if the `Window` has room and nobody waits. Otherwise it waits.
    next      Returns a request that has now entered. Call it after any event, and at `due_at`.
    replied   A language model's tokens are charged as they come.
    leave     The request is over, or has stopped waiting. Any other model's time is charged.
    abandon   Its caller has gone. If the server goes on with it, it keeps its room and is charged.

A request pays what its caller's usually cost as it enters, and the difference later. Otherwise one
caller would take every place that comes free before its first request ends.

A request's time is read from the gaps between replies, so a reply that is seen late moves time from
the next request to its own. A request is therefore charged its caller's median time. The
differences add up, and are charged once they pass what lateness could explain.

Two rules stand beside that:

- A caller that waits for each answer has nothing queued just as its place comes free. If it is
  owed a turn, the place is kept for it for a moment, while the server has other work.
- If nothing has entered for a while, one request enters anyway. Requests that are hung, slow or
  not being read may fill the window and leave the server idle, which its answer then shows.
"""

import heapq
import math
import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from mesh.node.window import Visit, Window

T = TypeVar("T")

INPUT_TOKEN, OUTPUT_TOKEN = 1, 2
_MOMENT_S, _QUIET_S = 0.05, 1.0
_MOST_DOUBLINGS = 6
_FIRST_COST_S = 0.001
_TIMES_KEPT, _LATE_S = 9, 0.25


class Level(NamedTuple):
    """What a model's config says of the requests of one priority."""

    most: int = 0  # `max_queue_size`, or 0.
    timeout_s: float = 0.0  # After which a request is rejected, or 0.
    may_shorten: bool = False  # `allow_timeout_override`

    def timeout_for(self, asked_s: float) -> float:
        """As in Triton, a request can only shorten the model's timeout."""
        return asked_s if self.may_shorten and 0 < asked_s < self.timeout_s else self.timeout_s


@dataclass(frozen=True, slots=True)
class QueuePolicy:
    """What a model's config says of its queue. It holds for the requests that wait here too."""

    most_rows: int = 1  # Above 1 if a request's first dimension is its part of a batch.
    priorities: int = 0
    default_priority: int = 0
    usual: Level = field(default_factory=Level)
    levels: Mapping[int, Level] = field(default_factory=dict)
    caches: bool = False

    @property
    def keeps_order(self) -> bool:
        return self.priorities < 2 and not self.caches

    @property
    def reads_parameters(self) -> bool:
        return self.priorities > 0 or self.usual.may_shorten

    def priority_for(self, asked: int) -> int:
        return asked if 0 < asked <= self.priorities else self.default_priority

    def level(self, priority: int) -> Level:
        return self.levels.get(priority, self.usual)


class Overflow(Exception):
    """The copy has all that `max_queue_size` allows, and the caller has its share of that."""

    def __init__(self, own: int, total: int) -> None:
        super().__init__()
        self.own, self.total = own, total


@dataclass(slots=True, eq=False)
class _Account(Generic[T]):
    share: float
    cost: float  # What a row of its requests usually costs.
    use: float = 0.0  # It never falls, which lets the heap of accounts be mended lazily.
    credit: float = 0.0  # What it has paid too much, to be set against its next charges.
    held: int = 0  # Its requests, waiting or inside.
    waiting: dict[int, dict["Ticket[T]", None]] = field(default_factory=dict)  # By priority.
    is_listed: bool = False  # It is in the heap.
    times_s: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMES_KEPT))
    doubt: float = 0.0  # What its requests seem to have used, beyond what they were charged.
    abandoned: int = 0  # Its requests that are inside with no caller.
    doublings: int = 0  # Of the time that those are given, since it last had an answer.

    def cost_of(self, worked_s: float, rows: int, most_doubt: float) -> float:
        """Returns what to charge for an answered request that seems to have taken this long."""
        self.times_s.append(worked_s)
        cost = statistics.median(self.times_s) * rows
        doubt = self.doubt + worked_s * rows - cost
        self.doubt = min(max(doubt, -most_doubt), most_doubt)
        return max(cost + doubt - self.doubt, 0.0)

    def charge(self, cost: float) -> None:
        self.credit -= cost
        if self.credit < 0:
            self.use, self.credit = self.use - self.credit / self.share, 0.0


@dataclass(slots=True, eq=False)
class Ticket(Generic[T]):
    """One request. Its `rows` are 0 if it takes no room."""

    request: T
    rows: int = 1
    priority: int = 0  # Among its caller's requests, the lowest number goes first.
    input_tokens: int = 0
    visit: Visit | None = None  # It is set once the request has entered.
    _account: _Account[T] = field(init=False)
    _room: float = math.inf  # With this many inside, Triton would refuse it.
    _paid: float = 0.0
    _cost: float = 0.0
    _doublings: int = 0  # Its caller's, as it entered.


class FairQueue(Generic[T]):
    def __init__(self, window: Window, by_tokens: bool) -> None:
        self.window, self.by_tokens = window, by_tokens
        self.waiting: dict[Ticket[T], None] = {}  # In the order that they came.
        self.held = 0  # With those that are inside.
        self._accounts: dict[str, _Account[T]] = {}
        self._heap: list[tuple[float, int, _Account[T]]] = []
        self._abandoned: dict[Visit, tuple[_Account[T], float, int]] = {}  # Paid, and doublings.
        self._suspect: _Account[T] | None = None  # Its abandoned request may still be running.
        self._suspected_until = 0.0
        self._numbers = count()
        self._served_use = self._shares = 0.0  # The shares are those of callers that hold any.
        self._cost = OUTPUT_TOKEN if by_tokens else _FIRST_COST_S
        self._kept: dict[_Account[T], int] = {}
        self._kept_rows, self._kept_until = 0, 0.0
        self._entered_at = self._looked_at = 0.0

    def has_room(self, now: float) -> bool:
        self._end_abandoned(now)
        return not self.waiting and self.window.has_room(now)

    def arrive(self, ticket: Ticket[T], caller: str, share: float, most: int, now: float) -> bool:
        """Returns whether the request has entered. `most` is the model's `max_queue_size`, or 0.
        Raises `Overflow`."""
        account = self._accounts.get(caller)
        if account is None:
            account = self._accounts[caller] = _Account(share, self._cost)
        shares = self._shares + share - (account.share if account.held else 0)
        room = math.inf
        if most and ticket.rows:
            room = most + math.ceil(self.window.most_running / ticket.rows)
        if self.held >= room and account.held >= room * share / shares:
            raise Overflow(account.held, self.held)
        ticket._account, ticket._room, account.share, self._shares = account, room, share, shares
        account.held += 1
        self.held += 1
        if not account.waiting:
            self._lift(account)
        if not ticket.rows:
            self._enter(ticket, now)
        elif self.held - len(self.waiting) > room:
            self._wait(ticket)
        elif self.has_room(now):
            self._served_use = account.use
            self._enter(ticket, now)
        elif not account.waiting and self._takes_kept(account, ticket.rows):
            self._enter(ticket, now)
        else:
            self._wait(ticket)
        return ticket.visit is not None

    def next(self, now: float) -> Ticket[T] | None:
        self._end_abandoned(now)
        if self._kept and (now >= self._kept_until or not self.waiting):
            self._kept, self._kept_rows = {}, 0
        if (account := self._least_served()) is None:
            return None
        if self.window.has_room(now, self._kept_rows):
            self._served_use = max(self._served_use, account.use)
        elif (account := self._to_try(account, now)) is None:
            return None
        ticket = next(iter(account.waiting[min(account.waiting)]))
        if self.held - len(self.waiting) >= ticket._room:
            return None
        self.hurry(ticket, now)
        return ticket

    def due_at(self, now: float) -> float:
        """When to call `next` if no event comes first."""
        return min(self._kept_until if self._kept else now + 2 * _MOMENT_S, self.window.next_end_at)

    def hurry(self, ticket: Ticket[T], now: float) -> None:
        """Let a waiting request enter, whether or not it has its turn."""
        self._stop_waiting(ticket)
        self._enter(ticket, now)

    def replied(self, ticket: Ticket[T], tokens: int, now: float, is_last: bool = False) -> None:
        assert ticket.visit
        if ticket.visit.replied_at is None and not is_last:
            self.window.replied(ticket.visit, now)
        if self.by_tokens:
            self._add_cost(ticket, tokens * OUTPUT_TOKEN)

    def leave(self, ticket: Ticket[T], answered: bool, now: float) -> None:
        account, visit, window = ticket._account, ticket.visit, self.window
        self._let_go(account)
        if visit is None:
            self._stop_waiting(ticket)
            return
        self._end_abandoned(now)
        for earlier in window.passed_by(visit) if answered and ticket.rows else ():
            self._charge_abandoned(earlier, now)
        rows, worked_s = max(ticket.rows, 1), window.leave(visit, answered, now)
        if answered and self._suspect and visit.entered_at < self._suspected_until:
            # Its time cannot be told from that of the abandoned requests ahead of it.
            ticket._cost, more_s = ticket._paid, max(worked_s - account.cost, 0.0)
            self._suspect.charge(more_s * rows)
            self._suspect.cost += more_s / 4
        elif not self.by_tokens:
            cost = worked_s * rows
            if answered and window.is_as_configured:
                cost = account.cost_of(worked_s, rows, _LATE_S * window.parallel)
            self._add_cost(ticket, cost)
        if answered:
            account.doublings, self._suspect = 0, None
            self._cost = account.cost = (3 * account.cost + ticket._cost / rows) / 4
        # A generation that is dropped before its only reply has used tokens that nobody saw.
        if answered or ticket._cost or not self.by_tokens:
            account.credit += ticket._paid - ticket._cost
        if answered and not account.waiting:
            self._keep_place(account, ticket.rows, now)

    def abandon(self, ticket: Ticket[T], now: float) -> None:
        """An ordinary model runs a request that it has, so a flood with short deadlines would pass
        straight into the server if this made room. Nobody sees how long such requests take. Those
        of a caller that gets no answers are therefore given more time in each round."""
        account, visit, window = ticket._account, ticket.visit, self.window
        if visit is None or not ticket.rows or self.by_tokens:
            self.leave(ticket, False, now)
            return
        self._let_go(account)
        self._end_abandoned(now)
        account.abandoned += 1
        self._abandoned[visit] = account, ticket._paid, ticket._doublings
        if window.has_threads:  # A decoupled model can stop when it is cancelled.
            self._charge_abandoned(visit, now)
            return
        work_s = max(account.cost, window.ran_s(visit, now))
        more_s = min(work_s * (2**account.doublings - 1), max(_QUIET_S, window.usual_s))
        window.abandon(visit, work_s + more_s)

    def _let_go(self, account: _Account[T]) -> None:
        account.held -= 1
        self.held -= 1
        if not account.held:
            self._shares -= account.share

    def _end_abandoned(self, now: float) -> None:
        for visit, at in self.window.ended(now):
            account, _, doublings = self._abandoned[visit]
            account.doublings = max(account.doublings, min(doublings + 1, 2 * _MOST_DOUBLINGS))
            if doublings:
                self.window.unsure_until = at + _QUIET_S
            self._charge_abandoned(visit, at)

    def _charge_abandoned(self, visit: Visit, now: float) -> None:
        account, paid, _ = self._abandoned.pop(visit)
        account.abandoned -= 1
        if not self.window.has_threads:
            self._suspect, self._suspected_until = account, now + _QUIET_S
        account.charge(max(self.window.leave(visit, False, now) * visit.rows - paid, 0))

    def _to_try(self, least_served: _Account[T], now: float) -> _Account[T] | None:
        """Returns the caller whose request enters a full window, if one is due. A caller that has
        none inside goes first. Other tries come ever more rarely, so a backlog stays here."""
        window, quiet_s = self.window, now - self._entered_at
        if quiet_s < max(_MOMENT_S, window.usual_s) or now < self._looked_at + _MOMENT_S:
            return None
        self._looked_at = now
        if shut_out := [account for _, _, account in self._heap if _is_shut_out(account)]:
            return min(shut_out, key=lambda account: account.use)
        tries = min(max(window.inside - window.size, 0), _MOST_DOUBLINGS)
        return least_served if quiet_s >= max(_QUIET_S, window.usual_s) * 2**tries else None

    def _lift(self, account: _Account[T]) -> None:
        least = self._served_use
        if rival := self._least_served():
            least = max(least, rival.use - rival.cost / rival.share)
        if account.use < least:
            account.use, account.credit = least, 0.0

    def _wait(self, ticket: Ticket[T]) -> None:
        account = ticket._account
        self.waiting[ticket] = account.waiting.setdefault(ticket.priority, {})[ticket] = None
        if not account.is_listed:
            account.is_listed = True
            heapq.heappush(self._heap, (account.use, next(self._numbers), account))

    def _stop_waiting(self, ticket: Ticket[T]) -> None:
        own = ticket._account.waiting
        del self.waiting[ticket], own[ticket.priority][ticket]
        if not own[ticket.priority]:
            del own[ticket.priority]

    def _least_served(self) -> _Account[T] | None:
        heap = self._heap
        while heap:
            use, _, account = heap[0]
            if not account.waiting:
                heapq.heappop(heap)
                account.is_listed = False
            elif use < account.use:
                heapq.heapreplace(heap, (account.use, next(self._numbers), account))
            else:
                return account
        return None

    def _enter(self, ticket: Ticket[T], now: float) -> None:
        account = ticket._account
        ticket.visit, ticket._paid = self.window.enter(ticket.rows, now), account.cost * ticket.rows
        ticket._doublings = account.doublings
        account.charge(ticket._paid + ticket.input_tokens * INPUT_TOKEN)
        if ticket.rows:
            self._entered_at = now

    def _add_cost(self, ticket: Ticket[T], cost: float) -> None:
        ticket._cost += cost
        if ticket._cost > ticket._paid:
            ticket._account.charge(ticket._cost - ticket._paid)
            ticket._paid = ticket._cost

    def _keep_place(self, account: _Account[T], rows: int, now: float) -> None:
        rival, window = self._least_served(), self.window
        if rival and account.use <= rival.use and window.inside >= window.parallel:
            if not self._kept:
                self._kept_until = now + min(window.quickest_s / 2, _MOMENT_S)
            self._kept[account] = self._kept.get(account, 0) + rows
            self._kept_rows += rows

    def _takes_kept(self, account: _Account[T], rows: int) -> bool:
        if taken := min(self._kept.get(account, 0), rows):
            self._kept[account] -= taken
            self._kept_rows -= taken
        return taken > 0


def _is_shut_out(account: _Account[T]) -> bool:
    return not account.abandoned and 0 < account.held == sum(map(len, account.waiting.values()))
