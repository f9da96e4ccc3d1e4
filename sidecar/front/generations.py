"""Requests that an HTTP route makes of a model, and whose replies it reads in a task.

What such a request holds depends on the model's config or its chat template, and two revisions can
differ in both. Its message is therefore built for each copy that it is offered to.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, Self, TypeVar

from grpc import StatusCode
from tritonclient.grpc import service_pb2 as pb

from mesh.notices import StatusChanged
from mesh.traffic import arrival
from mesh.traffic.limits import SMALL_BYTES, Claim
from mesh.traffic.moves import Move
from mesh.traffic.routing import Holder
from sidecar.base.concurrency import Pulse
from sidecar.front import peer_service
from sidecar.front.entry import Admission
from sidecar.front.lanes import Lanes
from sidecar.front.router import Router
from sidecar.front.shutdown import GracefulShutdown, cut_off
from sidecar.front.streamed import ASK_FOR_EMPTY_FINAL, StreamedRequest
from sidecar.front.streams import BACKLOG_BYTES
from sidecar.protocols.calls.call import Attempt, Call, seconds_until
from sidecar.protocols.calls.chat import ChatSettings
from sidecar.protocols.calls.envelope import ENDS_ON_ERROR
from sidecar.protocols.calls.errors import Broken, CallError, Lost, Refused
from sidecar.protocols.calls.outcomes import InTask, Pieces, Receiver, Work, awaited
from sidecar.protocols.calls.tensors import Tensors
from sidecar.protocols.pb.peer_pb2 import TokenizeRequest
from sidecar.records.view import View

T = TypeVar("T")

_COMPARING_S = 5.0
_MODELS_KEPT = 256
_TOKENIZING_S = 30.0
_OF_THE_FILES = ("config", "chat")  # Topics that are the same for every copy of a revision.
_OF_THE_REVISION = (StatusCode.FAILED_PRECONDITION, StatusCode.INVALID_ARGUMENT)


class NumberedReply(NamedTuple):
    """A reply to a generation's request of that number. An empty reply means that the
    request is over."""

    number: int
    reply: bytes = b""
    error: CallError | None = None


class Interrupted(CallError):
    """The copy has failed under a request that may move. See `mesh.traffic.moves`."""

    def __init__(self, holder: Holder, cause: CallError) -> None:
        super().__init__(cause.code, cause.details, cause.cause)
        self.holder, self.broke = holder, isinstance(cause, Lost)


class Generations:
    def __init__(self, router: Router, view: View, shutdown: GracefulShutdown) -> None:
        self.router, self.shutdown, self.fleet = router, shutdown, view.fleet
        self._known: OrderedDict[str, dict[tuple[str, str, str], Any]] = OrderedDict()
        view.subscribe(StatusChanged, self._forget)

    def open(self, admission: Admission, model: str, version: str = "") -> "Generation":
        """Raises `CallError` for an unknown model, or one that has its share of the streams."""
        call = admission.received(b"", model)
        self.router.route(model)
        admission.hold_stream(model)
        return Generation(self, admission, call, version)

    def known_of(self, model: str) -> dict[tuple[str, str, str], Any]:
        """Returns this node's cache of what the model's copies have said, by revision, version and
        topic."""
        known = self._known[model] = self._known.pop(model, {})
        if len(self._known) > _MODELS_KEPT:
            self._known.popitem(last=False)
        return known

    def _forget(self, notice: StatusChanged) -> None:
        """What a revision's files say is kept, as its successor is judged by that when its copies
        have gone. What a backend said is kept only during a trial, whose status changes often."""
        known, status = self._known.pop(notice.model, None), self.fleet.status(notice.model)
        if known and status:
            ids = {revision.id for revision in (status.rival, status.target) if revision}
            self._known[notice.model] = {
                (revision, version, topic): found
                for (revision, version, topic), found in known.items()
                if revision in ids and (status.rival or topic in _OF_THE_FILES)
            }


class OfferedCopy:
    """The copy for which a message is being built, and the questions that can be put to it."""

    def __init__(self, generation: "Generation", holder: Holder) -> None:
        self._generation, self._holder, self.model = generation, holder, generation.model
        self.node, self.revision = holder.node, holder.revision

    @property
    def takes_http(self) -> bool:
        fleet = self._generation.generations.fleet
        return arrival.takes_http(fleet, self.model, self._holder.revision)

    async def config(self) -> Any:
        generation = self._generation

        async def ask() -> Any:
            question = pb.ModelConfigRequest(name=self.model, version=generation.version)
            call = replace(
                generation.call, method="ModelConfig", payload=question.SerializeToString()
            )
            reply = await generation.router.ask(call, self._holder)
            return pb.ModelConfigResponse.FromString(reply).config

        return await self._cached("config", ask)

    async def chat_settings(self) -> ChatSettings:
        router, holder, model = self._generation.router, self._holder, self.model

        async def ask() -> ChatSettings:
            if holder.node == router.node_id:
                reply = await router.serving.chat_settings(model, holder.revision)
            else:
                timeout_s = seconds_until(self._generation.call.deadline)
                reply = await peer_service.chat_settings(router.peers, holder, model, timeout_s)
            return ChatSettings.from_peer(reply)

        return await self._cached("chat", ask)

    async def tokenize(
        self, task: TokenizeRequest.Task, given: bytes, add_special_tokens: bool = False
    ) -> bytes:
        """Run the revision's tokenizer on this copy's node. If that cannot, as when the copy has
        gone since its answer, another holder is asked. Raises `CallError`."""
        router, first = self._generation.router, self._holder
        job = TokenizeRequest(
            model=self.model, task=task, given=given, add_special_tokens=add_special_tokens
        )

        async def ask(holder: Holder) -> bytes:
            if holder.node == router.node_id:
                return await router.serving.tokenize(holder.revision, job)
            return await peer_service.tokenize(router.peers, holder, job, _TOKENIZING_S)

        try:
            return await ask(first)
        except CallError as error:
            route = router.routes.get(self.model)
            if error.code in _OF_THE_REVISION or not route:
                raise
            for holder in route.holders:
                if holder.revision == first.revision and holder.node != first.node:
                    return await ask(holder)
            raise

    async def remembered(self, topic: str, find_out: Callable[[], Awaitable[T]]) -> T:
        """Cache what `find_out` returns for this revision. A generation's choices ask only once."""
        async with self._generation.finding_out:
            return await self._cached(topic, find_out)

    async def run(self, request_id: str, message: bytes) -> list[bytes]:
        """Send this copy a request of the mesh's own, and return its replies. Raises
        `CallError`."""
        generation, model, router = self._generation, self.model, self._generation.router
        replies: list[bytes] = []

        def send(receiver: Receiver) -> Work:
            claim = Claim(router.limits.in_flight, model, len(message), generation.call.caller)
            call, lanes = (
                generation.call.with_payload(message + ASK_FOR_EMPTY_FINAL),
                generation.lanes,
            )
            sent = StreamedRequest(
                router,
                generation.admission,
                call,
                claim,
                receiver,
                lanes,
                replies.append,
                request_id,
            )
            return sent.send_to(self._holder)

        await awaited(send)
        return replies

    async def _cached(self, topic: str, find_out: Callable[[], Awaitable[T]]) -> T:
        key = self._holder.revision, self._generation.version, topic
        known = self._generation.generations.known_of(self.model)
        if key not in known:
            known[key] = await find_out()
        found: T = known[key]
        return found


Build = Callable[[OfferedCopy], Awaitable[Pieces]]


class Generation:
    """The requests that one HTTP request makes of a model. Leaving its `with` block cancels those
    that are not over."""

    def __init__(
        self, generations: Generations, admission: Admission, call: Call, version: str
    ) -> None:
        self.generations, self.router, self.admission = generations, generations.router, admission
        self.model, self.version = call.model, version
        # With that header, Triton drops the replies that it has yet to send after an error.
        metadata = tuple(pair for pair in call.envelope.metadata if pair[0] != ENDS_ON_ERROR)
        self.call = replace(call, envelope=replace(call.envelope, metadata=metadata))
        self.lanes = Lanes(metadata, call.deadline, self.router.host.triton, self.router.peers)
        self.running: dict[int, StreamedRequest] = {}
        self.finding_out = asyncio.Lock()  # So that many choices put a question once.
        self.may_move = (
            False  # A request whose copy fails ends as `Interrupted`, and is not resent.
        )
        self._events: list[NumberedReply] = []
        self._backlog_bytes, self._outline = 0, b""
        self._changed = Pulse()
        self._failure: Exception | None = None

    def __enter__(self) -> Self:
        self.generations.shutdown.streams.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.generations.shutdown.streams.discard(self)
        self._cancel()
        self._events.clear()
        self._failure = None

    def start(
        self, number: int, outline: Any, size_bytes: int, build: Build, move: Move | None = None
    ) -> None:
        """Start a request. `outline` has only what routing reads: the id, the sequence and the
        start of the prompt. If `build` raises, `events` raises the same error. With a `move`, the
        request takes the place of one that was `Interrupted`."""
        if self._failure:
            raise self._failure
        given_id, outline.id = outline.id, ""
        outline.model_name, outline.model_version = self.model, self.version
        if (payload := outline.SerializeToString()) != self._outline:
            self._outline = payload  # The choices of one prompt share it.
        call = self.call.with_payload(self._outline)
        claim = Claim(self.router.limits.in_flight, self.model, size_bytes, call.caller)
        self.running[number] = _BuiltRequest(self, number, call, given_id, claim, build, move)
        self.running[number].start()

    async def any_copy(self, held_bytes: int) -> OfferedCopy:
        """Return a copy to put questions to. That may wait for a load, so the caller's body counts
        against the model meanwhile. Raises `CallError`."""
        question = pb.ModelConfigRequest(name=self.model).SerializeToString()
        call = replace(self.call, method="ModelConfig", payload=question, held_bytes=held_bytes)
        await self.admission.answer(call)
        assert self.admission.holder
        return OfferedCopy(self, self.admission.holder)

    def default_affinity(self, key: str | None) -> None:
        """Route by this key, unless a header gives one."""
        if self.call.envelope.affinity is None:
            self.call = replace(self.call, envelope=replace(self.call.envelope, affinity=key))

    async def events(self) -> list[NumberedReply]:
        """Wait for an event, and return all that have come. The list is empty once every request is
        over."""
        if self.lanes.paused and not self._events:
            self.lanes.pause(False)
        while self.running and not self._events:
            await self._changed.wait()
        if self._failure and not self._events:
            raise self._failure
        events, self._events, self._backlog_bytes = self._events, [], 0
        return events

    def add(self, event: NumberedReply) -> None:
        if not event.reply:
            self.running.pop(event.number, None)
        self._events.append(event)
        self._backlog_bytes += len(event.reply)
        if self._backlog_bytes > BACKLOG_BYTES and not self.lanes.paused:
            self.lanes.pause(True)
        self._changed.fire()

    def fail(self, error: Exception) -> None:
        self._failure = error
        self._cancel()
        self._changed.fire()

    def end(self) -> None:
        """Do nothing: a node that is exiting lets a generation finish."""

    def cut(self, node: str) -> None:
        self.fail(cut_off(node, [self.model]))

    def _cancel(self) -> None:
        self.lanes.close()
        while self.running:
            self.running.popitem()[1].cancel()


class _Receiver(NamedTuple):
    generation: Generation
    number: int

    def write(self, reply: bytes) -> None:
        self.generation.add(NumberedReply(self.number, reply))

    def answered(self, *_: object) -> None:
        self.generation.add(NumberedReply(self.number))

    def failed(self, error: CallError) -> None:
        self.generation.add(NumberedReply(self.number, error=error))


class _BuiltRequest(StreamedRequest):
    """A request whose message is built anew for each copy that it is offered to."""

    names_revision = False  # The HTTP reply has a header for that.

    def __init__(
        self,
        generation: Generation,
        number: int,
        call: Call,
        given_id: str,
        claim: Claim,
        build: Build,
        move: Move | None,
    ) -> None:
        router, receiver = generation.router, _Receiver(generation, number)
        admission, lanes = generation.admission, generation.lanes
        super().__init__(router, admission, call, claim, receiver, lanes, receiver.write, given_id)
        self._generation, self._build, self._move = generation, build, move

    def start(self) -> None:
        if self._move is None:
            super().start()
            return
        self._resent = self._move.is_suspect
        if self._move.revision:  # Its first token has been timed.
            self._times, self._replied_at = self.router.counter.token_times(self.model), monotonic()
        self.route(self.router.moved_request(self.call, self._move))

    def failed(self, error: CallError) -> None:
        kinds = (Lost, Broken, Refused) if self._replies else (Lost, Broken)
        if self._generation.may_move and self.holder and isinstance(error, kinds):
            self._fail(Interrupted(self.holder, error))
        else:
            super().failed(error)

    def _offer(self, attempt: Attempt) -> Work:
        return InTask(self._message_for(attempt.holder), partial(self._send, attempt), self.failed)

    async def _message_for(self, holder: Holder) -> Pieces:
        copy = OfferedCopy(self._generation, holder)
        rival = arrival.serving_rival(self.router.routes.get(self.model), holder)
        try:
            self.decoupled = (await copy.config()).model_transaction_policy.decoupled
            message = await self._build(copy)
        except (Refused, Lost) as error:
            if self._move and isinstance(error, Lost):  # The copy has not had its prompt.
                raise Refused(error.details) from None
            raise
        except Exception as error:
            if rival and await self._can_build_for(rival):
                self.router.serving.note_message(self.model, holder.revision, built=False)
            if isinstance(error, CallError):
                raise
            self._generation.fail(error)
            raise asyncio.CancelledError from None
        if rival:
            self.router.serving.note_message(self.model, holder.revision, built=True)
        return message

    async def _can_build_for(self, holder: Holder) -> bool:
        """Whether the message can be built for this other copy. If it can, the request is sound,
        and its failure counts against the new revision."""
        with suppress(Exception):
            async with asyncio.timeout(_COMPARING_S):
                await self._build(OfferedCopy(self._generation, holder))
            return True
        return False

    def _send(self, attempt: Attempt, message: Pieces) -> None:
        """Large tensors go on in their pieces, so that many choices share one prompt's memory."""
        head, *rest = message
        tensors = Tensors(sum(map(len, rest)))
        what = "the request, with its tensors in binary form,"
        self._admission.expect(len(head) + tensors.size_bytes, what)
        self._admission.work = self
        if tensors.size_bytes <= SMALL_BYTES:
            call = attempt.call.with_payload(b"".join((*message, ASK_FOR_EMPTY_FINAL)))
        else:
            for piece in rest:
                tensors.add(piece)
            call = replace(attempt.call, payload=bytes(head) + ASK_FOR_EMPTY_FINAL, tensors=tensors)
        self._work = super()._offer(replace(attempt, call=call))
