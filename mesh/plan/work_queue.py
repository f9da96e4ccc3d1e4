"""Which model the planner looks at next: those with waiting callers, then drains, then the rest.
Each of the lower classes gets a share of the turns, so that none starves.

The order of a drain's models decides which of them find room, so nothing but `_rank` sets it.

No call costs by the size of the fleet, beyond copying a list of names: the models of a node
that has changed are looked up one node at a time, as the planner gets to them.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from mesh.fleet import Fleet, Touched
from mesh.plan.cold_starts import ColdStarts
from mesh.plan.draft import Plan
from mesh.plan.trickle import Trickle
from mesh.state import NO_MEMORY

_TIMERS_AT_ONCE = 256
_FAIR_SHARE = 8  # One turn in so many goes to ordinary changes, and one to the backlog.
_HAND_OFFS_IN_A_ROW = 128  # Before those shares begin, as other models could take a drain's room.
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.25, 10.0


class _HandOff(NamedTuple):
    rank: tuple[float, ...]
    model: str


class WorkQueue:
    def __init__(self, fleet: Fleet, backlog: Iterable[str] | None = None) -> None:
        """`backlog` has the models to look at even if they do not change. The default is all."""
        self._fleet = fleet
        self._queued: dict[str, float] = {}  # Each model's urgency.
        self._urgent = ColdStarts(fleet)
        self._changed: deque[str] = deque()
        self._backlog = deque(dict.fromkeys(fleet.models() if backlog is None else backlog))
        self._hand_offs: list[_HandOff] = []
        self._held_up: dict[str, _HandOff] = {}  # They get freed room before other models.
        self._held_up_due = False
        self._turns_owed = 0  # To other models, so that a stuck drain takes at most half of all.
        self._handing_off: set[str] = set()  # The models in `_hand_offs`.
        self._last_hand_off: _HandOff | None = None
        self._leaving: dict[str, None] = {}
        self._other_nodes: dict[str, None] = {}
        self._owners: dict[str, None] = {}  # All their models are to be planned again.
        self._timers: list[tuple[float, str]] = []
        self._wake_at: dict[str, float] = {}
        self._failures: dict[str, tuple[int, float]] = {}  # A count, and the next try's time.
        self._steady_between: dict[str, tuple[float, float]] = {}
        self._need_room: dict[str, None] = {}
        self._watchers: dict[
            str, dict[str, None]
        ] = {}  # Models, by the node that they watch or watched.
        self._may_have_room: deque[str] = deque()
        self._zones = set(fleet.zones)
        self._uneven = Trickle()  # The models that wait to spread over zones.
        self._need_node = Trickle()  # Those of them that no present node could ever take.
        self._room_freed = False
        self._backlogs_turn = False
        self._turn = self._in_a_row = 0
        self._popped_at = -math.inf
        self.notice(Touched(nodes=set(fleet.nodes)))
        self._other_nodes.clear()  # The backlog has their models.

    def notice(self, touched: Touched) -> None:
        self.add(sorted(touched.models - {m for m in touched.only_used if self._is_steady(m)}))
        for node_id in sorted(touched.nodes):
            node = self._fleet.nodes.get(node_id)
            (self._other_nodes if node and node.takes_copies else self._leaving)[node_id] = None
        self._owners.update(dict.fromkeys(sorted(touched.owners | touched.crossed)))
        self._room_freed |= touched.room_freed and bool(self._need_room)
        self._held_up_due |= touched.room_freed and bool(self._held_up)
        if touched.nodes or touched.owners or len(touched.models) > len(touched.only_used):
            self._uneven.changed()
        if touched.nodes or touched.owners:
            self._need_node.changed()
        if touched.nodes and self._zones != self._fleet.zones.keys():
            if self._fleet.has_zones and self._fleet.zones.keys() - self._zones:
                self._backlog = deque(dict.fromkeys((*self._backlog, *self._fleet.statuses)))
            self._zones = set(self._fleet.zones)

    def add(self, models: Iterable[str]) -> None:
        for model in models:
            urgency = self._fleet.demand(model).waiting
            if urgency > self._queued.get(model, -1.0):
                self._queued[model] = urgency
                if urgency:
                    self._urgent.push(model, urgency)
                else:
                    self._changed.append(model)

    def put_back(self, model: str) -> None:
        """Queues a model whose plan was not written. A drain's model keeps its place."""
        if self._last_hand_off and self._last_hand_off.model == model:
            self._hand_off(self._last_hand_off)
        self.add([model])

    def resync(self) -> None:
        """Queues every model again, in case a change has failed to wake one."""
        if not self._backlog:
            self._backlog.extend(dict.fromkeys(self._fleet.models()))

    def pop(self, now: float) -> str | None:
        if now < self._popped_at:
            self._step_back(self._popped_at - now)
        self._popped_at = now
        self._ring_timers(now)
        while model := self._pop_next() or self._uneven.pop(now) or self._need_node.pop(now):
            _, due_at = self._failures.get(model, (0, now))
            if due_at <= now:
                return model
            self._wake(model, due_at)
        return None

    def failed(self, model: str, now: float) -> None:
        """Backs a model off after its plan could not be made or written, even if it changes."""
        count, _ = self._failures.get(model, (0, now))
        due_at = now + min(_FIRST_BACKOFF_S * 2 ** min(count, 10), _LONGEST_BACKOFF_S)
        self._failures[model] = count + 1, due_at
        self._wake(model, due_at)

    def succeeded(self, model: str) -> None:
        self._failures.pop(model, None)

    def has_failed(self, model: str) -> bool:
        return model in self._failures

    def gives_way(self, plan: Plan) -> bool:
        """Whether the plan must be made again, after other owners' callers have had their turn."""
        ahead = self._urgent.before(plan)
        self.add(ahead)
        return bool(ahead)

    def planned(self, plan: Plan) -> None:
        self._urgent.planned(plan)
        if plan.needs_room:
            self._need_room[plan.model] = None
        else:
            self._need_room.pop(plan.model, None)
        if plan.held_up_on:
            self._held_up[plan.model] = self._rank(plan.model, plan.held_up_on)
        else:
            self._held_up.pop(plan.model, None)
        if plan.steady_between and not plan.writes:
            self._steady_between[plan.model] = plan.steady_between
        else:
            self._steady_between.pop(plan.model, None)
        self._uneven.note(plan.model, plan.is_uneven and not plan.needs_node)
        self._need_node.note(plan.model, plan.needs_node)
        if plan.watched_node:
            self._watchers.setdefault(plan.watched_node, {})[plan.model] = None
        self._wake(plan.model, plan.wake_at)

    def next_timer_at(self) -> float:
        trickles_at = min(self._uneven.next_at, self._need_node.next_at)
        return min(self._timers[0][0] if self._timers else math.inf, trickles_at)

    def _is_steady(self, model: str) -> bool:
        concurrency, waiting = self._fleet.demand(model)
        low, high = self._steady_between.get(model, (0.0, 0.0))
        return low < concurrency <= high and not waiting

    def _pop_next(self) -> str | None:
        while self._leaving:
            node_id = next(iter(self._leaving))
            if models := self._take_models(self._leaving):
                for leaver in models:
                    self._hand_off(self._rank(leaver, node_id))
                self.add(each for each in models if self._fleet.demand(each).waiting)
                break
        self._turns_owed -= 1
        if self._held_up_due and (self._turns_owed <= 0 or not (self._changed or self._hand_offs)):
            self._held_up_due, self._turns_owed = False, 2 * len(self._held_up)
            for entry in self._held_up.values():
                self._hand_off(entry)
        self._in_a_row = self._in_a_row + 1 if self._hand_offs else 0
        if 0 < self._in_a_row <= _HAND_OFFS_IN_A_ROW and not self._urgent:
            return self._pop_hand_off()
        self._turn = (self._turn + 1) % _FAIR_SHARE
        if self._turn == 0 and (model := self._pop_background()) and model not in self._handing_off:
            return model
        while self._urgent or self._hand_offs or self._changed:
            pressed = self._urgent or self._hand_offs
            if self._changed and (not pressed or self._turn == _FAIR_SHARE // 2):
                if (model := self._changed.popleft()) in self._handing_off:
                    continue
            elif self._urgent:
                model = self._urgent.pop()
            else:
                return self._pop_hand_off()
            if self._queued.pop(model, None) is not None:
                return model
        return self._pop_background()

    def _pop_hand_off(self) -> str:
        self._last_hand_off = heapq.heappop(self._hand_offs)
        self._handing_off.remove(model := self._last_hand_off.model)
        self._queued.pop(model, None)
        return model

    def _hand_off(self, entry: _HandOff) -> None:
        if entry.model not in self._handing_off:
            self._handing_off.add(entry.model)
            heapq.heappush(self._hand_offs, entry)

    def _rank(self, model: str, node_id: str) -> _HandOff:
        """Higher priority comes first, then a model with no other copy, the busier, the larger."""
        fleet = self._fleet
        spec, status = fleet.specs.get(model), fleet.statuses.get(model)
        orders = status.assignments if status else ()
        holders = (fleet.nodes.get(order.node) for order in orders if order.ready_at)
        sizes = (order.footprint for order in orders if order.node == node_id)
        size = next(sizes, NO_MEMORY)
        rank = (
            -fleet.priority_of(spec) if spec else 0,
            any(node and node.takes_copies for node in holders),
            -fleet.demand(model).concurrency,
            -sum(size.gpu_bytes),
            -size.host_bytes,
        )
        return _HandOff(rank, model)

    def _wake(self, model: str, at: float) -> None:
        if at < self._wake_at.get(model, math.inf):
            self._wake_at[model] = at
            heapq.heappush(self._timers, (at, model))

    def _step_back(self, step_s: float) -> None:
        """Shifts the timers after the clock has stepped back, so that none is delayed."""
        self._wake_at = {model: at - step_s for model, at in self._wake_at.items()}
        self._timers = sorted((at, model) for model, at in self._wake_at.items())
        self._failures = {model: (n, at - step_s) for model, (n, at) in self._failures.items()}

    def _ring_timers(self, now: float) -> None:
        rung = 0
        while self._timers and self._timers[0][0] <= now and rung < _TIMERS_AT_ONCE:
            at, model = heapq.heappop(self._timers)
            if self._wake_at.get(model) == at:
                del self._wake_at[model]
                self.add([model])
                self._held_up_due = bool(self._held_up)  # A copy may have become evictable.
                rung += 1

    def _pop_background(self) -> str | None:
        """The backlog and the models that wait for room take turns, so that neither starves."""
        if self._room_freed and not self._may_have_room:
            self._may_have_room.extend(self._need_room)
            self._room_freed = False
        while self._owners and not self._backlog:
            del self._owners[owner := next(iter(self._owners))]
            self._backlog.extend(self._fleet.models_of(owner))
        while self._other_nodes and not self._backlog:
            self._backlog.extend(self._take_models(self._other_nodes))
        self._backlogs_turn = not self._backlogs_turn
        if self._backlog and (self._backlogs_turn or not self._may_have_room):
            return self._backlog.popleft()
        return self._may_have_room.popleft() if self._may_have_room else None

    def _take_models(self, nodes: dict[str, None]) -> list[str]:
        node_id = next(iter(nodes))
        del nodes[node_id]
        self._backlog.extend(self._watchers.pop(node_id, ()))
        return sorted(self._fleet.ledger(node_id).models())
