"""All that the request path may do to this node: use a copy, and report what it saw there.

The front cannot withdraw a copy. It hands over an error's text, and is told what Triton confirms.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, ExitStack
from types import TracebackType
from typing import Self

from grpc import StatusCode

from mesh.state import CopyState
from mesh.traffic import diagnosis
from mesh.traffic.diagnosis import Verdict
from mesh.traffic.sequences import Step
from sidecar.calls import requests
from sidecar.calls.call import Call
from sidecar.calls.errors import CallError, NotOpen
from sidecar.node.copy_manager import CopyManager
from sidecar.node.local_copy import LocalCopy
from sidecar.node.meter import Meter, UsageCounter

_READY = CopyState.READY
_NOT_USE = ("ModelReady", "ModelStatistics")  # Watching a model must not keep it loaded.
_DROPPED = (StatusCode.DEADLINE_EXCEEDED, StatusCode.CANCELLED)
_EXPIRED_IN_QUEUE = "Request timeout expired"


class CopyUse:
    """One request at one copy, for the length of a `with` block. The copy stays loaded so long."""

    __slots__ = ("_ahead", "_counter", "_local", "_sequence", "_starting", "name", "step")

    def __init__(self, local: LocalCopy, counter: UsageCounter | None, step: Step | None) -> None:
        self.name, self.step = local.name, step  # The name is the copy's in Triton.
        self._local, self._counter = local, counter

    @property
    def decoupled(self) -> bool:
        return self._local.decoupled

    def __enter__(self) -> Self:
        local = self._local
        self._ahead = local.in_flight.held + local.abandoned
        local.in_flight.take()
        if self._counter:
            self._counter.start()
        if self.step:
            self._sequence = ExitStack()
            self._starting = self._sequence.enter_context(local.sequences.running(self.step))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        at: TracebackType | None,
    ) -> None:
        local = self._local
        if error is None:
            local.abandoned = 0  # Those ahead of this request have left the queue.
        elif not isinstance(error, CallError) or error.code in _DROPPED:
            local.abandoned += 1
            local.checks.dropped += 1
        if self.step:
            self._sequence.__exit__(kind, error, at)
        if self._counter:
            self._counter.end()
        local.in_flight.give_back()

    async def take_turn(self, announce: Callable[[float], Awaitable[None]]) -> None:
        """For a step of a sequence. A start is announced, with the time after which a sequence
        goes idle, and the steps behind it wait for that."""
        starting: asyncio.Lock = self._starting
        async with starting:
            if self.step and self.step.start:
                await announce(self._local.sequences.idle_s)

    async def report(self, text: str, may_be_refusal: bool) -> Verdict:
        """Triton has answered the request with this error."""
        local = self._local
        local.checks.dropped += text.endswith(_EXPIRED_IN_QUEUE)
        if suspicion := diagnosis.suspicion_of(text, may_be_refusal):
            return await local.examine(suspicion, max(self._ahead, local.in_flight.held - 1))
        return Verdict.UNCONFIRMED


class Serving:
    def __init__(self, copies: CopyManager, meter: Meter) -> None:
        self._copies, self._meter = copies.local_copies, meter

    def use(self, call: Call, model: str, revision: str) -> CopyUse:
        """Raises `NotOpen` if the copy cannot take the call. Enter the result at once."""
        local = self._copies.get((model, revision))
        step = requests.step_of(call) if local and local.sequences.idle_s else None
        if local and step and not step.start:
            if local.copy.problem or step.sequence not in local.sequences:
                raise NotOpen(f"sequence {step.sequence!r} is not open on this copy")
        elif local is None or local.copy.state is not _READY:
            raise NotOpen(f"revision {revision} of {model} is not ready on this node")
        elif step:
            for other in self._copies.values():
                if other.copy.model == model and other is not local:
                    other.sequences.forget(step.sequence, age_s=0.0)
        counter = None if call.method in _NOT_USE else self._meter.counter(model)
        return CopyUse(local, counter, step)

    def forget_sequence(self, call: Call, model: str, revision: str, age_s: float) -> None:
        """The sequence of this call was started on another copy, `age_s` ago."""
        if (local := self._copies.get((model, revision))) and (step := requests.step_of(call)):
            local.sequences.forget(step.sequence, age_s)

    def note_demand(self, model: str) -> None:
        self._meter.asked_for(model)

    def waiting_for(self, model: str) -> AbstractContextManager[None]:
        """While this is entered, the planner is told that a caller waits for the model."""
        return self._meter.waiting(model)
