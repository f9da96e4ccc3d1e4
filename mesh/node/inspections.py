"""Queues the sources that the planner asks this node to read, and publishes what they hold.

The owners of the models take turns, by the time that their sources take to read.
"""

from collections import OrderedDict

from mesh.fleet import Key, Kind
from mesh.node import effects
from mesh.node.context import Context
from mesh.node.orders import SLOW_DOWNLOAD_S
from mesh.state import Finding, Inspection
from mesh.turns import Turns

_AT_ONCE = 4
_SLOW_AT_ONCE = 16  # Besides those, so that slow archives hold up no other model.
_LEAST_S = 0.01


class Inspections:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._asked: dict[str, Inspection] = {}
        self._owners: dict[str, str] = {}  # Of the models asked about.
        self._queues: dict[str, OrderedDict[str, None]] = {}  # By owner.
        self._turns = Turns(lambda name: context.fleet.owner(name).share)
        self._started_at: dict[str, float] = {}  # Of those that are running.

    def status_changed(self, model: str) -> bool:
        """Returns whether the planner has asked or withdrawn a question."""
        context = self._context
        asked = context.fleet.ledger(context.node.id).inspections.get(model)
        if changed := asked != self._asked.get(model):
            self._asked.pop(model, None)
            self._unqueue(model, self._owners.pop(model, ""))
            if self._started_at.pop(model, None) is not None:
                context.emit(effects.CancelInspection(model))
            context.emit(effects.Retract(Key(Kind.FINDING, model, context.node.id)))
            if asked:
                spec = context.fleet.specs.get(model)
                self._asked[model], self._owners[model] = asked, spec.owner if spec else ""
                self._queues.setdefault(self._owners[model], OrderedDict())[model] = None
        queue = self._queues.get(self._owners.get(model, ""))
        if queue and model in queue and context.fleet.statuses[model].wanted:
            queue.move_to_end(model, last=False)
        return changed

    def answered(self, asked: Inspection, finding: Finding) -> None:
        if self._asked.get(finding.model) is asked:
            now = self._context.now
            took_s = now - self._started_at.pop(finding.model, now)
            self._turns.charge(self._owners[finding.model], took_s)
            self._context.emit(effects.Publish(finding))

    def advance(self) -> None:
        now, running = self._context.now, self._started_at
        while self._queues:
            slow = sum(now >= at + SLOW_DOWNLOAD_S for at in running.values())
            owners = list(self._queues)
            if len(running) - slow >= _AT_ONCE:
                return
            if len(running) >= _AT_ONCE + _SLOW_AT_ONCE:  # They keep out no other owner.
                reading = {self._owners[model] for model in running}
                if not (owners := [owner for owner in owners if owner not in reading]):
                    return
            owner = min(owners, key=self._turns.of)
            self._unqueue(model := next(iter(self._queues[owner])), owner)
            self._turns.take(owner, _LEAST_S)
            running[model] = now
            self._context.emit(effects.Inspect(model, self._asked[model]))

    def _unqueue(self, model: str, owner: str) -> None:
        if queue := self._queues.get(owner):
            queue.pop(model, None)
            if not queue:
                del self._queues[owner]
