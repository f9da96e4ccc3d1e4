"""Threads that each run an event loop. Only the worker's own loop may use this module.

Threads are reused, because OpenMP starts a pool of its own for each thread that calls it.
"""

import asyncio
import threading
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_MOST_IDLE = 8
_idle: list["Thread"] = []


class Thread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._is_stopped = False
        threading.Thread(target=self._serve, daemon=True).start()

    @classmethod
    def borrow(cls) -> "Thread":
        return _idle.pop() if _idle else cls()

    def give_back(self) -> None:
        if len(_idle) < _MOST_IDLE:
            _idle.append(self)
        else:
            self.stop()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._end)

    async def run(self, work: Awaitable[T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_kept(work), self._loop))

    def _end(self) -> None:
        self._is_stopped = True
        self._loop.stop()

    def _serve(self) -> None:
        asyncio.set_event_loop(self._loop)
        while not self._is_stopped:
            with suppress(SystemExit, KeyboardInterrupt):  # From a task that a model has left.
                self._loop.run_forever()
        self._loop.close()


async def _kept(work: Awaitable[T]) -> T:
    """A model's `sys.exit`, or a panic in a library, must reach the worker as a plain error."""
    try:
        return await work
    except Exception:
        raise
    except BaseException as error:
        raise RuntimeError(f"the model has raised {error!r}") from error
