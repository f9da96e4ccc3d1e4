"""A made-up server behind the real `FairQueue`, and callers that each wait for their answer."""

import heapq
import math
import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from functools import partial
from itertools import count

from mesh.node.fair_queue import FairQueue, Ticket

TRIP_S = 0.0005


@dataclass
class Callers:
    name: str
    at_once: int
    work_s: object  # A time, or a function of a random source. For each token, if it has any.
    share: float = 1
    tokens: int = 0
    rows: int = 1
    from_s: float = 0
    patience_s: float = math.inf  # It then gives up, but the server runs what it has been sent.


class Server:
    """It has `seats` instances, each of which takes up to `batch` rows at a time. The
    sidecar stands still for about `late_s` in each `4 * late_s`, as on a busy machine."""

    def __init__(self, window, seats, batch=1, by_tokens=False, seed=0, late_s=0.0):
        self._late_s, self._stops_at, self._wakes_at, self._open = late_s, 0.0, 0.0, set()
        self.queue, self.free, self.batch = FairQueue(window, by_tokens), seats, batch
        self.now, self.random = 0.0, random.Random(seed)
        self.waits_s, self.use, self.most_waiting = defaultdict(list), Counter(), 0
        self._events, self._numbers, self._inside, self._due_at = [], count(), deque(), 0.0

    def run(self, *all_callers, for_s, warm_s=0.0):
        for callers in all_callers:
            for _ in range(callers.at_once):
                self._after(callers.from_s + self.random.random() / 100, self._send, callers)
        self._after(warm_s, lambda: (self.waits_s.clear(), self.use.clear()))
        ends_at = self.now + warm_s + for_s
        while self._events[0][0] < ends_at:
            self.now, _, event = heapq.heappop(self._events)
            event()
            if self._is_late():
                continue
            while ticket := self.queue.next(self.now):
                self._after(TRIP_S, self._receive, ticket)
            self.most_waiting = max(self.most_waiting, len(self.queue.waiting))
            due_at = self.queue.due_at(self.now)
            if self.queue.waiting and not self.now < self._due_at <= due_at:
                self._due_at = due_at
                self._after(due_at - self.now + 1e-9, int)
        return self

    def p95_s(self, name):
        return sorted(waits_s := self.waits_s[name])[len(waits_s) * 95 // 100]

    def _after(self, delay_s, event, *arguments):
        entry = self.now + delay_s, next(self._numbers), partial(event, *arguments)
        heapq.heappush(self._events, entry)

    def _is_late(self):
        while self._late_s and self.now >= self._wakes_at:
            self._stops_at = self._wakes_at + self.random.expovariate(1 / (3 * self._late_s))
            self._wakes_at = self._stops_at + self.random.expovariate(1 / self._late_s)
            self._after(max(self._wakes_at - self.now, 0) + 1e-9, int)
        return self._stops_at <= self.now < self._wakes_at

    def _is_put_off(self, event, *arguments):
        if is_late := self._is_late():
            self._after(self._wakes_at - self.now + 1e-9, event, *arguments)
        return is_late

    def _send(self, callers):
        if self._is_put_off(self._send, callers):
            return
        self._open.add(ticket := Ticket((callers, self.now), callers.rows))
        if callers.patience_s < math.inf:
            self._after(callers.patience_s, self._give_up, ticket)
        if self.queue.arrive(ticket, callers.name, callers.share, 0, self.now):
            self._after(TRIP_S, self._receive, ticket)

    def _receive(self, ticket):
        self._inside.append(ticket)
        self._after(TRIP_S / 10, self._start)

    def _start(self):
        while self.free and self._inside:
            batch, self.free = [self._inside.popleft()], self.free - 1
            while self._inside and sum(t.rows for t in (*batch, self._inside[0])) <= self.batch:
                batch.append(self._inside.popleft())
            callers = batch[0].request[0]
            work_s = callers.work_s(self.random) if callable(callers.work_s) else callers.work_s
            for token in range(1, callers.tokens + 1):
                self._after(token * work_s + TRIP_S, self._stream, batch[0])
            work_s *= callers.tokens or 1
            self._after(work_s, self._finish, batch, work_s)

    def _stream(self, ticket):
        self.queue.replied(ticket, 1, self.now)

    def _finish(self, batch, work_s):
        self.free += 1
        self._start()
        for ticket in batch:
            self.use[ticket.request[0].name] += work_s * ticket.rows / self.batch
            self._after(TRIP_S * 1.01, self._answer, ticket)

    def _give_up(self, ticket):
        if ticket in self._open:
            self._open.remove(ticket)
            self.queue.abandon(ticket, self.now)
            self._after(2 * TRIP_S, self._send, ticket.request[0])

    def _answer(self, ticket):
        if ticket not in self._open or self._is_put_off(self._answer, ticket):
            return
        self._open.remove(ticket)
        callers, sent_at = ticket.request
        self.queue.leave(ticket, True, self.now)
        self.waits_s[callers.name].append(self.now - sent_at)
        self._after(2 * TRIP_S, self._send, callers)
