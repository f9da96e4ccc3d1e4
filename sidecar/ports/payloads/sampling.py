"""Chooses the calls to log, and keeps their payloads. Nothing is copied or parsed here."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from mesh.traffic.payloads import LARGEST_BYTES, Origin
from sidecar.front.entry import Admission
from sidecar.front.http_delivery import HttpDelivery
from sidecar.protocols.calls import passed_http
from sidecar.protocols.calls.call import Call
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.calls.outcomes import Pieces, Receiver, Trailers, Work
from sidecar.protocols.calls.requests import INFERENCE

_UNARY = ("ModelInfer", passed_http.INFER)


class Form(Enum):
    JSON = auto()
    EVENTS = auto()  # Server-sent events.
    REQUEST = auto()  # A ModelInferRequest,
    RESPONSE = auto()  # a ModelInferResponse,
    STREAM_RESPONSE = auto()  # a ModelStreamInferResponse,
    HTTP_RESPONSE = auto()  # or the HttpResponse of a server that has answered HTTP itself.


class Payload:
    def __init__(self, form: Form, pieces: Pieces = ()) -> None:
        self.form, self.size_bytes = form, 0
        self.pieces: list[bytes | memoryview] = []  # Empty once it is too large.
        self.add(pieces)

    @property
    def is_too_large(self) -> bool:
        return self.size_bytes > LARGEST_BYTES

    @property
    def kept_bytes(self) -> int:
        return 0 if self.is_too_large else self.size_bytes

    def add(self, pieces: Pieces) -> None:
        self.size_bytes += sum(map(len, pieces))
        self.pieces += pieces
        if self.is_too_large:
            self.pieces.clear()


@dataclass(frozen=True, slots=True)
class Sample:
    model: str
    revision: str  # The one that answered, if any did.
    given_id: str  # The caller's own id for the events.
    began_at: float
    ended_at: float
    request: Payload
    reply: Payload | None


class Outlet(Protocol):
    def submit(self, sample: Sample) -> None: ...

    def resize(self, origin: Origin, held_bytes: int, size_bytes: int) -> bool:
        """Changes the room of a call that is still open. If there is too little, the call loses
        what it held, and its events count as dropped."""


class SampledAdmission(Admission):
    """An admission on a node with a sink. It draws once, as soon as it knows the model, and hands
    its sample over when it closes. Resends and shadows happen below it, and so are not seen."""

    def __init__(self, outlet: Outlet, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._outlet, self._origin, self._held_bytes = outlet, Origin(""), 0
        self.keeps_payloads = self.envelope.method in INFERENCE and not self.envelope.hop
        self._has_drawn = self._has_failed = False
        self._call: Call | None = None
        self._body: Payload | None = None
        self._reply: Payload | None = None
        self._revision = ""

    def received(self, *arguments: Any, **options: Any) -> Call:
        call = super().received(*arguments, **options)
        if self.keeps_payloads and not self._has_drawn:
            spec, self._has_drawn = self._entry.specs.get(self._model), True
            self.keeps_payloads = bool(spec and random.random() * 100 < spec.payload_percent)
            if spec and self.keeps_payloads:
                self._origin = Origin(spec.name, spec.owner)
        if not self.keeps_payloads:
            self._body = None
        elif call.payload:  # A question about the model's config begins with an empty message.
            self._call = call
        return call

    def begin(self, call: Call, receiver: Receiver) -> Work:
        if self.keeps_payloads and call.method in _UNARY:
            receiver = _Tap(self._answered, receiver)
        return super().begin(call, receiver)

    def keep_body(self, body: bytes) -> None:
        self._body = Payload(Form.JSON, [body])

    def keep_reply(self, piece: bytes, is_streamed: bool) -> None:
        if self.envelope.method in _UNARY:  # Its reply has been kept before it was rendered.
            return
        if self._body is None:  # Of the replies on a gRPC stream, only the first can be the only.
            self._reply = self._reply or Payload(Form.STREAM_RESPONSE, [piece])
        else:
            self._reply = self._reply or Payload(Form.EVENTS if is_streamed else Form.JSON)
            self._reply.add([piece])
        self._note_revision()
        if is_streamed:  # The call may stay open for long.
            self._hold(sum(each.kept_bytes for each in (self._body, self._reply) if each))

    def count(self, error: BaseException | None = None) -> None:
        self._has_failed |= error is not None and not self._counted
        super().count(error)

    def close(self, error: BaseException | None = None) -> None:
        was_open, call, request, reply = self.is_open, self._call, self._body, self._reply
        super().close(error)
        self._call = self._body = self._reply = None
        self._hold(0)
        if not (was_open and self.keeps_payloads and self._has_drawn):
            return
        if request is None and call and not call.arriving:
            request = Payload(Form.REQUEST, call.pieces)
        if request:
            # All requests of a gRPC stream share its headers, and would share an id.
            is_alone = request.form is Form.JSON or self.envelope.method in _UNARY
            given_id = str(dict(self.envelope.metadata).get("ce-id", "")) if is_alone else ""
            now, reply = time.time(), None if self._has_failed else reply
            began_at = now - (time.monotonic() - self.started_at)
            self._outlet.submit(
                Sample(self._model, self._revision, given_id, began_at, now, request, reply)
            )

    def _hold(self, size_bytes: int) -> None:
        if size_bytes == self._held_bytes:
            return
        if self._outlet.resize(self._origin, self._held_bytes, size_bytes):
            self._held_bytes = size_bytes
        else:
            self.keeps_payloads, self._held_bytes = False, 0
            self._call = self._body = self._reply = None

    def _answered(self, reply: Pieces) -> None:
        is_http = isinstance(self.work, HttpDelivery) and self.work.method == passed_http.INFER
        self._reply = Payload(Form.HTTP_RESPONSE if is_http else Form.RESPONSE, reply)
        self._note_revision()

    def _note_revision(self) -> None:
        if holder := self.holder:
            self._revision = holder.revision


class _Tap:
    def __init__(self, keep: Callable[[Pieces], None], receiver: Receiver) -> None:
        self._keep, self._receiver = keep, receiver

    def answered(
        self, reply: bytes, rest: Pieces = (), load: int | None = None, trailers: Trailers = ()
    ) -> None:
        self._keep((reply, *rest))
        self._receiver.answered(reply, rest, load, trailers)

    def failed(self, error: CallError) -> None:
        self._receiver.failed(error)
