"""Blocking file work, off the event loop and stopped when its caller is cancelled."""

import asyncio
import shutil
import tempfile
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

from sidecar.base.concurrency import mark_seen

T = TypeVar("T")

# Not the loop's own pool, where a few long hashes would hold up name lookups.
_POOL = ThreadPoolExecutor(32, thread_name_prefix="storage")
_LANES = 4


class Stop(threading.Event):
    """Long work calls `check` between blocks."""

    def check(self) -> None:
        if self.is_set():
            raise asyncio.CancelledError


async def reading(work: Callable[[Stop], T]) -> T:
    """If cancelled, returns at once: the thread may be stuck on a dead mount."""
    stop = Stop()
    try:
        return await asyncio.get_running_loop().run_in_executor(_POOL, work, stop)
    finally:
        stop.set()


async def writing(work: Callable[[Stop], T]) -> T:
    """If cancelled, however often, returns only once the thread has stopped."""
    stop = Stop()
    future = asyncio.get_running_loop().run_in_executor(_POOL, work, stop)
    try:
        await asyncio.wait([future])
    finally:
        stop.set()
        await _outlast(future)
    return future.result()


async def in_parallel(items: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
    """A few at a time. The first failure stops the rest, and is raised once they have ended."""
    queue = iter(items)

    async def lane() -> None:
        for item in queue:
            await work(item)

    lanes = [asyncio.create_task(lane()) for _ in range(_LANES)]
    try:
        await asyncio.gather(*lanes)
    finally:
        # Not a TaskGroup, which drops a cancellation that arrives together with a failure.
        for task in lanes:
            task.cancel()
        await _outlast(asyncio.gather(*lanes, return_exceptions=True))


async def _outlast(future: asyncio.Future[Any]) -> None:
    """Waits for the future to end. A cancellation meanwhile is raised afterwards."""
    cancelled = False
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            cancelled = True
    mark_seen(future)
    if cancelled:
        raise asyncio.CancelledError


@asynccontextmanager
async def temporary_folder(parent: Path) -> AsyncIterator[Path]:
    made: list[Path] = []

    def make(_: Stop) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        made.append(Path(tempfile.mkdtemp(prefix=".", dir=parent)))

    try:
        await writing(make)
        yield made[0]
    finally:
        if made:
            await writing(lambda _: shutil.rmtree(made[0], ignore_errors=True))
