"""Runs a list of parts, and stops them in order."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from enum import Enum, auto
from inspect import isawaitable
from typing import Any, NamedTuple

from sidecar.base.concurrency import cancel_all


class Shutdown(Enum):
    """The order of shutdown. The parts of one stage stop together."""

    DUTIES = auto()  # The loops that follow etcd, manage copies, plan and so on.
    DRAIN = auto()  # Triton's pre-stop hook gets its answer, while the HTTP port is still open.
    GRPC_PORT = auto()
    HTTP_PORTS = auto()
    CLIENTS = auto()  # Connections to Triton, peers and etcd, and the templates' processes.
    TRACES = auto()


class AppPart(NamedTuple):
    run: Callable[[], Coroutine[Any, Any, None]]  # It is cancelled at its stage.
    stage: Shutdown = Shutdown.DUTIES


def closing(close: Callable[[], object], stage: Shutdown) -> AppPart:
    """A part whose only work is to call `close` at its stage, and to await it if it is async."""

    async def run() -> None:
        try:
            await asyncio.Future()
        finally:
            if isawaitable(result := close()):
                await result

    return AppPart(run, stage)


@asynccontextmanager
async def running(parts: Iterable[AppPart]) -> AsyncIterator[None]:
    """Runs the parts for the length of the block. If one fails, the block is cancelled and the
    error is raised in an `ExceptionGroup`."""
    async with asyncio.TaskGroup() as group:
        started = [(part.stage, group.create_task(part.run())) for part in parts]
        try:
            await asyncio.sleep(0)  # A task that is cancelled before it starts cannot clean up.
            yield
        finally:
            for stage in Shutdown:
                tasks = [task for its_stage, task in started if its_stage is stage]
                # A duty that is handling a failure as it is cancelled can miss the cancellation.
                await cancel_all(tasks, again_after_s=0.5 if stage is Shutdown.DUTIES else None)
