"""The questions that the node puts to MLServer about one copy."""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

from mesh.node.examiner import Executions
from mesh.node.local_copy import LocalCopy
from mesh.traffic.diagnosis import Evidence
from sidecar.runtimes.control import Control
from sidecar.runtimes.errors import ServerAway, ServerError
from sidecar.runtimes.interface import ANSWER_S, Checks
from sidecar.runtimes.mlserver.workers import Workers


class Counts(NamedTuple):
    """The calls of a model's `predict` in all workers. A batch is one call."""

    answered: int
    answered_ns: int
    failed: int
    failed_ns: int
    last_at: float


async def counts_of(workers: Workers, name: str) -> Counts:
    answers = await workers.ask_about(name)
    if not all("state" in answer for answer in answers):
        raise ServerError(f"Model {name} not found")
    sums = {key: sum(answer[key] for answer in answers) for key in Counts._fields[:-1]}
    return Counts(**sums, last_at=max(answer["last_at"] for answer in answers))


class MLServerChecks(Checks):
    def __init__(self, control: Control, workers: Workers, local: LocalCopy) -> None:
        self._control, self._workers, self._part = control, workers, local.revision.parts[0]
        self._name = local.names[self._part.name]

    async def serving(self) -> Evidence:
        with suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_S):
                try:
                    answers = await self._workers.ask_about(self._name)
                    in_workers = all(answer.get("state") == "READY" for answer in answers)
                    return Evidence(loaded=in_workers and await self._control.ready(self._name))
                except ServerAway as error:
                    return Evidence(live=error.timed_out)
                except ServerError:  # That is how ModelReady says that it has no such model.
                    return Evidence(loaded=False)
        return Evidence()

    async def executions(self) -> Executions:
        counts = await counts_of(self._workers, self._name)
        return Executions(
            time.monotonic() - (time.time() - counts.last_at),
            counts.answered_ns / max(counts.answered, 1) / 1e9,
            0 if self._part.batch > 1 else counts.answered + counts.failed,
        )
