"""A made-up server behind the real `FairQueue`, and callers that each wait for their answer."""

import heapq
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


class Server:
    """It has `seats` instances, each of which takes up to `batch` rows at a time."""

    def __init__(self, window, seats, batch=1, by_tokens=False, seed=0):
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

    def _send(self, callers):
        ticket = Ticket((callers, self.now), callers.rows)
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

    def _answer(self, ticket):
        callers, sent_at = ticket.request
        self.queue.leave(ticket, True, self.now)
        self.waits_s[callers.name].append(self.now - sent_at)
        self._after(2 * TRIP_S, self._send, callers)
