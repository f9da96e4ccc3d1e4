"""Shares the planner's turns, and the room that comes free, between owners whose callers wait.

A load counts for the owner whose token the waiting call has, as a request does. A call with no
owner's token, and a load that no call waits for, count for the model's owner. A load that several
owners wait for takes the earliest of their turns. `mesh.node.load_shares` shares a node's slots.
"""

import heapq
from collections.abc import Iterable
from dataclasses import replace
from itertools import count

from mesh.fleet import Fleet
from mesh.plan.draft import Draft, Plan
from mesh.state import CALLERS_NAMED
from mesh.turns import Turns

_LOOKS_BEFORE_A_LOAD = 4


def callers_of(fleet: Fleet, model: str) -> tuple[str, ...]:
    """Returns the `Usage.callers` of all nodes together."""
    usages = fleet.usage(model) if fleet.demand(model).waiting else ()
    found = {name for usage in usages if usage.waiting for name in usage.callers or ("",)}
    return tuple(sorted(found)[:CALLERS_NAMED]) if any(found) else ()


def payers(fleet: Fleet, model: str, callers: Iterable[str]) -> list[str]:
    """Lists the owners for whom a load with these callers may count."""
    owner = spec.owner if (spec := fleet.specs.get(model)) else ""
    return [name or owner for name in callers] or [owner]


def tell_nodes(draft: Draft) -> None:
    """Names the waiting owners in each load that has yet to begin, as nodes read no usage."""
    if draft.fleet.demand(draft.name).waiting:
        callers = callers_of(draft.fleet, draft.name)
        for order in draft.live():
            if order.callers != callers and not order.ready_at and draft.unbegun(order):
                draft.put(replace(order, callers=callers))


class ColdStarts:
    """The models that callers wait for. Within an owner's, that of the most nodes comes first."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._numbers = fleet, count()
        self._plans, self._room = (Turns(lambda name: fleet.owner(name).share) for _ in range(2))
        self._queues: dict[str, list[tuple[float, str]]] = {}
        self._owners: list[tuple[float, int, str]] = []  # A heap of those that have a queue.
        self._first: list[str] = []
        self._short: dict[str, dict[str, None]] = {}  # The models that wait for room, by owner.
        self._short_for: dict[str, list[str]] = {}
        self._has_given_way: set[str] = set()  # Since room was last taken.

    def __bool__(self) -> bool:
        return bool(self._owners or self._first)

    def push(self, model: str, urgency: float) -> None:
        for owner in self._payers(model):
            if owner not in self._queues:
                self._list(owner)
            heapq.heappush(self._queues.setdefault(owner, []), (-urgency, model))

    def pop(self) -> str:
        if self._first:
            return self._first.pop()
        owner = heapq.heappop(self._owners)[2]
        _, model = heapq.heappop(self._queues[owner])
        self._plans.take(owner, 1)
        if self._queues[owner]:
            self._list(owner)
        else:
            del self._queues[owner]
        return model

    def planned(self, plan: Plan) -> None:
        for owner in self._short_for.pop(plan.model, ()):
            self._short[owner].pop(plan.model, None)
            if not self._short[owner]:
                del self._short[owner]
        waits = self._fleet.demand(plan.model).waiting
        if plan.reserves:
            self._has_given_way.clear()
            if waits:
                self._room.take(min(self._payers(plan.model), key=self._room.of), 1)
        elif waits and plan.needs_room:
            self._short_for[plan.model] = list(dict.fromkeys(self._payers(plan.model)))
            for owner in self._short_for[plan.model]:
                self._short.setdefault(owner, {})[plan.model] = None

    def before(self, plan: Plan) -> list[str]:
        """Lists the models that get a look at the room before this plan may take it, and pops them
        next. Otherwise it would go to whichever looked first, and so to the owner with the most."""
        status = plan.writes.get(plan.model)
        if not (self._short and plan.reserves and status and status.assignments):
            return []
        if plan.model not in self._fleet.specs or status.assignments[-1].replaces:
            return []
        own = self._payers(plan.model)
        payer = min(own, key=self._room.of)
        if payer in self._has_given_way:
            return []
        others = [owner for owner in self._short if owner not in own]
        if self._fleet.demand(plan.model).waiting:
            others = [owner for owner in others if self._room.of(owner) < self._room.of(payer)]
        longest = (next(iter(self._short[owner])) for owner in sorted(others, key=self._room.of))
        ahead = [model for model in longest if self._priority(model) >= self._priority(plan.model)]
        del ahead[_LOOKS_BEFORE_A_LOAD:]
        if ahead:
            self._has_given_way.add(payer)
            self._first += reversed(ahead)
        return ahead

    def _list(self, owner: str) -> None:
        heapq.heappush(self._owners, (self._plans.of(owner), next(self._numbers), owner))

    def _payers(self, model: str) -> list[str]:
        return payers(self._fleet, model, callers_of(self._fleet, model))

    def _priority(self, model: str) -> int:
        return self._fleet.priority_of(spec) if (spec := self._fleet.specs.get(model)) else 0
