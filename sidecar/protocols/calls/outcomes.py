"""How a call's outcome comes back: to a callback, so that a request needs no task of its own.

A function that starts a call takes a `Receiver` and returns the `Work`. It either raises
`CallError` at once, or tells the receiver later, exactly once, unless the work is cancelled first.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, Protocol, TypeVar

from sidecar.base.log import log
from sidecar.protocols.calls.errors import CallError, SidecarFailed

T = TypeVar("T")
Pieces = Sequence[bytes | memoryview]
Trailers = Sequence[tuple[bytes, bytes]]


class Receiver(Protocol):
    def answered(
        self, reply: bytes, rest: Pieces = (), load: int | None = None, trailers: Trailers = (), /
    ) -> None:
        """A large reply comes as its beginning and the `rest`, so that it need not be copied.
        `load` is the number of other requests in the copy that answered, if that is known. The
        `trailers` are those that the model has set."""

    def failed(self, error: CallError) -> None: ...


class Work(Protocol):
    def cancel(self) -> None: ...


class InTask(Generic[T]):
    """Runs a step in a task, and passes its result to `then`. If either raises, `failed` gets the
    error."""

    def __init__(
        self,
        step: Coroutine[Any, Any, T],
        then: Callable[[T], object],
        failed: Callable[[CallError], object],
    ) -> None:
        self._step, self._over = step, False
        self._task = asyncio.create_task(self._run(then, failed))

    def cancel(self) -> None:
        if not self._over:
            self._over = True
            self._task.cancel()
            self._task.add_done_callback(lambda _: self._step.close())  # It may never have begun.

    async def _run(
        self, then: Callable[[T], object], failed: Callable[[CallError], object]
    ) -> None:
        try:
            result = await self._step
            if not self._over:
                then(result)
        except Exception as error:
            if not self._over:
                failed(as_call_error(error))
        finally:
            self._over = True
            del then, failed  # A traceback may keep this frame until a collection.


def as_call_error(error: BaseException) -> CallError:
    if isinstance(error, CallError):
        return error.with_traceback(None)  # Its frames hold the payload.
    log.error("a request has failed in the sidecar", exc_info=error)
    return SidecarFailed("the sidecar has failed; its log says why")


async def awaited(start: Callable[[Receiver], Work]) -> bytes:
    return b"".join(await awaited_in_pieces(start))


async def awaited_in_pieces(start: Callable[[Receiver], Work]) -> Pieces:
    outcome = _Outcome()
    work = start(outcome)
    try:
        return await outcome
    except asyncio.CancelledError:
        work.cancel()
        raise
    finally:
        del outcome, work, start  # An error would lead back here, in a cycle with the payload.


class _Outcome(asyncio.Future[Pieces]):
    def answered(self, reply: bytes, rest: Pieces = (), *_: object) -> None:
        if not self.done():
            self.set_result([reply, *rest])

    def failed(self, error: CallError) -> None:
        if not self.done():
            self.set_exception(error)
