"""Fails the requests that a decoupled model's process has left behind by dying.

Triton forgets such a request once the model's `execute` has returned, so no error ever comes for
it. The node learns of the death from a later request's error, or from the processes that it
measures. If the copy has other instances, nothing shows which one had the request, so only a stream
that stays silent for `hung_after_s` is failed here. `mesh.stalls` finds the rest.
"""

from mesh.memory.account import Reading
from mesh.node import effects
from mesh.node.context import Context
from mesh.node.local_copy import LocalCopy, Stage
from mesh.node.memory_watch import MemoryWatch
from mesh.node.requests import Use
from mesh.stalls import Pending
from mesh.traffic import diagnosis
from mesh.traffic.diagnosis import Verdict

_LAST_WORDS_S = 1.5  # For replies on their way, and for Triton's own error if it has one.


class Orphans:
    def __init__(self, context: Context, memory: MemoryWatch) -> None:
        self._context, self._memory = context, memory
        self._reading: Reading | None = None
        self._running: set[tuple[LocalCopy, str]] = set()  # The parts that were seen to have any.
        # For each copy that has lost a process: whether it has others, and its requests.
        self._bereft: dict[LocalCopy, tuple[bool, dict[Use, Pending]]] = {}

    def process_died(self, local: LocalCopy, was_the_last: bool = False) -> None:
        if not local.requests.decoupled or (local in self._bereft and not was_the_last):
            return
        sizing, now = self._context.sizing(local), self._context.now
        has_others = sum(sizing.instances(part).total for part in local.parts) > 1
        waits = {use: Pending(now, use.replies) for use in local.requests.inside}
        self._bereft[local] = has_others and not was_the_last, waits

    def advance(self) -> None:
        if (reading := self._memory.account.reading) is not self._reading:
            self._take_in(reading)
        for local, (has_others, waits) in list(self._bereft.items()):
            for use, wait in list(waits.items()):
                if use not in local.requests.inside or self._gives_up(local, use, wait, has_others):
                    del waits[use]
            if not waits:
                del self._bereft[local]

    def _gives_up(self, local: LocalCopy, use: Use, wait: Pending, has_others: bool) -> bool:
        context, copy = self._context, local.copy
        # An error that is being examined will end its request, perhaps as a refusal.
        excused = use.held_back or use.erred or (has_others and not use.replies)
        wait.observe(context.now, use.replies, excused, copy_answered=False, overtaken=False)
        allowed_s = context.settings.hung_after_s if has_others else _LAST_WORDS_S
        if context.now < wait.since + allowed_s:
            return False
        details = f"{copy.model} on {copy.node}: the model's process has died under this request."
        context.emit(effects.GiveUp(use, details))
        return True

    def _take_in(self, reading: Reading) -> None:
        before, self._running, self._reading = self._running, set(), reading
        for local in self._context.resident if reading.triton_bytes else ():
            if not (local.requests.decoupled and local.copy.served and local.stage < Stage.UNLOAD):
                continue
            for name in local.names.values():
                if any(reading.instances.get(name, ())):  # A process that has died has no memory.
                    self._running.add((local, name))
                elif (local, name) in before:
                    self.process_died(local, was_the_last=True)
                    if problem := diagnosis.withdrawal(Verdict.BROKEN, local.parts):
                        self._context.withdraw(local, problem)
