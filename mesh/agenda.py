"""Which model the planner looks at next: those with waiting callers, then drains, then the rest."""

import heapq
import math
from collections import deque
from collections.abc import Iterable

from mesh.draft import Plan
from mesh.fleet import Fleet, Touched
from mesh.state import Phase


class Agenda:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._queued: dict[str, float] = {}  # Each model's urgency.
        self._urgent: list[tuple[float, str]] = []
        self._changed: deque[str] = deque()
        self._backlog = deque(fleet.models())  # Looked at when nothing else waits.
        self._timers: list[tuple[float, str]] = []
        self._wake_at: dict[str, float] = {}
        self._need_room: dict[str, None] = {}
        self.notice(Touched(nodes=set(fleet.nodes)))

    def notice(self, touched: Touched) -> None:
        self.add(sorted(touched.models))
        for node_id in sorted(touched.nodes):
            node, book = self._fleet.nodes.get(node_id), self._fleet.book(node_id)
            self._backlog.extend(book.inspections)
            placed = sorted({model for model, _ in (*book.orders, *book.copies)})
            if node is None or node.phase is not Phase.SERVING or not node.triton_up:
                self.add(placed, leaving=True)
            else:
                self._backlog.extend(placed)
        if touched.room_freed:
            self._backlog.extendleft(reversed(self._need_room))
            self._need_room.clear()

    def add(self, models: Iterable[str], leaving: bool = False) -> None:
        for model in models:
            urgency = float(leaving)
            for usage in self._fleet.usage(model):
                urgency += 1e6 * usage.waiting + leaving * usage.concurrency
            if urgency > self._queued.get(model, -1.0):
                self._queued[model] = urgency
                if urgency:
                    heapq.heappush(self._urgent, (-urgency, model))
                else:
                    self._changed.append(model)

    def pop(self, now: float) -> str | None:
        while self._timers and self._timers[0][0] <= now:
            at, model = heapq.heappop(self._timers)
            if self._wake_at.get(model) == at:
                del self._wake_at[model]
                self.add([model])
        while self._urgent or self._changed:
            model = heapq.heappop(self._urgent)[1] if self._urgent else self._changed.popleft()
            if self._queued.pop(model, None) is not None:
                return model
        return self._backlog.popleft() if self._backlog else None

    def planned(self, plan: Plan) -> None:
        if plan.needs_room:
            self._need_room[plan.model] = None
        if plan.wake_at < self._wake_at.get(plan.model, math.inf):
            self._wake_at[plan.model] = plan.wake_at
            heapq.heappush(self._timers, (plan.wake_at, plan.model))

    def next_timer_at(self) -> float:
        return self._timers[0][0] if self._timers else math.inf
