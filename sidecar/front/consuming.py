"""Enters what this node's callers and copies consume in its outboxes and its metrics."""

import asyncio
import time
from collections.abc import Mapping

from mesh.consumption import lines, periods
from mesh.consumption.lines import Amounts, Line, Reservations
from mesh.consumption.outbox import Outboxes
from mesh.consumption.series import OwnerSeries
from mesh.fleet import Fleet, Slot
from mesh.state import Copy
from sidecar.base.concurrency import in_slices
from sidecar.front.counting import Party, RequestCounter

_EVERY_S = 0.5


class Consuming:
    def __init__(
        self, fleet: Fleet, counter: RequestCounter, held: Mapping[Slot, Copy], outboxes: Outboxes
    ) -> None:
        self._fleet, self._counter, self._held, self._outboxes = fleet, counter, held, outboxes
        self._reservations = Reservations(time.monotonic())
        self.series = OwnerSeries()
        self._settling = asyncio.Lock()
        counter.on_settled = self._enter_calls

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_S)
            await self.settle()

    async def settle(self) -> None:
        """When this returns, the outboxes have had every request that had ended before."""
        async with self._settling:
            await in_slices(self._counter.unsettled(), self._counter.settle)
            copies = list(self._held.values())
            accrued = self._reservations.accrue(self._fleet, copies, time.monotonic())
            await in_slices(accrued, lambda each: self._enter(*each))

    def _enter_calls(self, party: Party, counts: list[int]) -> None:
        answers, errors, input_tokens, output_tokens, *estimates = counts
        amounts = answers + errors, errors, input_tokens, output_tokens, 0, 0, *estimates
        self._enter(lines.of_calls(self._fleet, *party), amounts)

    def _enter(self, line: Line, amounts: Amounts) -> None:
        self._outboxes.add(str(periods.day_at(time.time())), line, amounts)
        self.series.add(line, amounts, time.monotonic())
