"""Drives each local copy's `FairQueue`. A mesh with no owners' tokens has none.

A request that waits here has not run, and is no evidence on the copy's hangs or Triton's deaths.
It is load, and its wait is a part of its revision's latency, as a wait inside Triton would be.
"""

import asyncio
from collections.abc import Callable
from time import monotonic
from weakref import WeakKeyDictionary

from grpc import StatusCode

from mesh import backends
from mesh.fleet import Fleet
from mesh.node.fair_queue import FairQueue, Overflow, Ticket
from mesh.node.local_copy import LocalCopy
from mesh.node.requests import Unanswered
from mesh.node.window import Window
from mesh.traffic.causes import Cause
from mesh.traffic.sequences import SequenceId
from sidecar.front.caller_counts import CallerCounts
from sidecar.node.serving import Serving, failure_of
from sidecar.protocols.calls import costs, requests
from sidecar.protocols.calls.call import Attempt, Call, Span
from sidecar.protocols.calls.errors import (
    EXPIRED_IN_QUEUE,
    CallError,
    Lost,
    NotOpen,
    code_of,
    no_room,
)
from sidecar.protocols.calls.outcomes import Work, as_call_error
from sidecar.protocols.calls.replies import Reply
from sidecar.protocols.calls.tensors import NeedsWhole


class Queues:
    def __init__(self, serving: Serving, fleet: Fleet, counts: CallerCounts) -> None:
        self.serving, self.fleet, self.counts = serving, fleet, counts
        self._lines: WeakKeyDictionary[LocalCopy, _Line] = WeakKeyDictionary()

    def join(
        self, attempt: Attempt, start: Callable[[], Work], failed: Callable[[CallError], None]
    ) -> "Place | None":
        """Returns an inference request's place at its copy, or None if it needs none. If the place
        `is_waiting`, it calls `start` or `failed` later. Raises `CallError`."""
        call = attempt.call
        local = self.serving.local_copy(call.model, attempt.holder.revision)
        if local is None or not _answers(local):
            return None
        if (line := self._lines.get(local)) is None:
            line = self._lines[local] = _Line(self.serving, local)
        if (call.envelope.shadow or call.arriving) and not line.queue.has_room(monotonic()):
            raise NeedsWhole if call.arriving else no_room("this copy is too busy for a shadow")
        return None if call.envelope.shadow else Place(self, line, local, call, start, failed)


def _answers(local: LocalCopy) -> bool:
    """A stalled copy gets only requests that have nowhere else to go, and must be tried by them."""
    return local.is_ready and not local.copy.stalled_at


class _Line:
    """One copy's queue, and the callback that moves it."""

    def __init__(self, serving: Serving, local: LocalCopy) -> None:
        window = Window.of(serving.sizing(local), local.queue_policy.keeps_order)
        generates = local.requests.decoupled and local.parts[0].takes_text
        by_tokens = generates or any(map(backends.engine_of, local.parts))
        self.queue: FairQueue[Place] = FairQueue(window, by_tokens)
        self.starts: dict[SequenceId, Place] = {}  # The waiting starts of sequences.
        self.has_broken = False  # The connection to the server has, since the last move.
        self._timer: asyncio.TimerHandle | None = None
        self._moves_soon = False

    def move_soon(self) -> None:
        """The move waits for the end of this turn of the loop. A stream that is cancelled would
        otherwise make room for its own next request."""
        if not self._moves_soon:
            self._moves_soon = True
            asyncio.get_running_loop().call_soon(self._move)

    def _move(self) -> None:
        queue, has_broken = self.queue, self.has_broken
        self._moves_soon = self.has_broken = False
        if self._timer:
            self._timer.cancel()
        if not queue.waiting:
            return
        if has_broken or not _answers(next(iter(queue.waiting)).request.local):
            for place in [ticket.request for ticket in queue.waiting]:
                place.refuse(NotOpen(f"this copy of {place.local.copy.model} has stopped serving"))
        while ticket := queue.next(now := monotonic()):
            ticket.request.begin()
        if queue.waiting:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(queue.due_at(now) - now, self.move_soon)


class Place:
    """One request's place in a queue, and then in the server, until `leave` is called."""

    def __init__(
        self,
        queues: Queues,
        line: _Line,
        local: LocalCopy,
        call: Call,
        start: Callable[[], Work],
        failed: Callable[[CallError], None],
    ) -> None:
        self._queues, self._line, self.local, self._call = queues, line, local, call
        self._start, self._failed = start, failed
        self.arrived_at = now = monotonic()
        self.is_waiting = False
        self.after_wait: Callable[[], object] | None = None
        self._work: Work | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._span: Span | None = None

        queue, policy, caller = line.queue, local.queue_policy, call.caller
        head = requests.head(call.payload) if policy.reads_parameters else None
        priority = policy.priority_for(costs.number_in(head, "priority"))
        ticket = Ticket(self, costs.rows_in(call.payload, policy.most_rows), priority)
        if queue.by_tokens:
            ticket.input_tokens = costs.input_tokens_in(call)
        self._step = step = requests.step_of(call) if local.requests.sequences.idle_s else None
        if step and (its_start := line.starts.get(step.sequence)):
            its_start.hurry()
        if step and not step.start:
            ticket.rows = 0  # Its sequence has a slot, for which the starts inside may be waiting.
        level, share = policy.level(priority), queues.fleet.owner(caller.owner).share
        try:
            has_entered = queue.arrive(ticket, caller.name, share, level.most, now)
        except Overflow as full:
            raise no_room(
                f"this copy of {call.model} has {full.total} requests, and no more room for "
                f"{caller.name}, which has {full.own} of them (max_queue_size: {level.most})"
            ) from None
        self._ticket: Ticket[Place] | None = ticket
        if not has_entered:
            self._wait(level.timeout_for(costs.number_in(head, "timeout") / 1e6))

    def hurry(self) -> None:
        """Start a waiting request out of turn, as another that refers to it has come."""
        assert self._ticket
        self._line.queue.hurry(self._ticket, monotonic())
        self.begin()

    def begin(self) -> None:
        """The request has waited, and its ticket has now entered."""
        deadline = self._call.deadline
        if deadline is not None and monotonic() >= deadline:
            self.refuse(CallError(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded"))
            return
        self._end_wait(None)
        failed = self._failed
        try:
            self.entered()
        except Exception as error:
            failed(as_call_error(error))

    def entered(self) -> Work:
        """Start the request, which has room in the server. Raises `CallError`."""
        try:
            self._work = self._start()
        except Exception as error:
            self.leave(error)
            raise
        return self

    def refuse(self, error: CallError) -> None:
        if self.is_waiting:  # Another request's failure can cancel it.
            failed = self._failed
            self.leave(error)
            failed(error)

    def cancel(self) -> None:
        if self._work:
            self._work.cancel()
        self.leave(asyncio.CancelledError())

    def replied(self, reply: Reply | None, is_last: bool = False) -> None:
        """Charge a reply on a stream. One that was passed on unparsed is taken for one token."""
        queue = self._line.queue
        if self._ticket:
            tokens = costs.output_tokens_in(reply) if reply and queue.by_tokens else 1
            queue.replied(self._ticket, tokens, monotonic(), is_last)

    def leave(self, error: BaseException | None) -> None:
        if (ticket := self._ticket) is None:
            return
        line = self._line
        if self.is_waiting:
            self._end_wait(error)
        if self._work and error and failure_of(error) is Unanswered.DROPPED:
            line.queue.abandon(ticket, monotonic())
        else:
            line.queue.leave(ticket, error is None, monotonic())
        self._ticket = self._work = self._expiry = None
        del self._start, self._failed  # They lead back here, and the cycle would keep the payload.
        if line.queue.waiting:
            line.has_broken |= isinstance(error, Lost)
            line.move_soon()

    def _wait(self, timeout_s: float) -> None:
        call, self.is_waiting = self._call, True
        self._queues.serving.note_queued(self.local, True)
        self._queues.counts.of(call.caller).queued += 1
        if self._step:
            self._line.starts[self._step.sequence] = self
        if timeout_s:
            expired = CallError(StatusCode.UNAVAILABLE, EXPIRED_IN_QUEUE, Cause.COPY)
            self._expiry = asyncio.get_running_loop().call_later(timeout_s, self.refuse, expired)
        if call.span:
            self._span = call.span.child("queue")
        self._line.move_soon()

    def _end_wait(self, error: BaseException | None) -> None:
        call, serving, self.is_waiting = self._call, self._queues.serving, False
        serving.note_queued(self.local, False)
        counts = self._queues.counts.of(call.caller)
        counts.queued -= 1
        counts.waits.observe(monotonic() - self.arrived_at)
        if self._step:
            del self._line.starts[self._step.sequence]
        if self._expiry:
            self._expiry.cancel()
        if self.after_wait:
            self.after_wait()
            self.after_wait = None
        code = code_of(error, call.deadline)
        if self._span:
            self._span.end(call.model, code, error)
        has_expired = isinstance(error, CallError) and error.cause is Cause.COPY
        if error and (has_expired or code == "DEADLINE_EXCEEDED"):
            serving.referee.note_failure(self.local, call, error, self.arrived_at)
