"""The grpcio server: inference as raw bytes, with health, reflection and the admin API."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from tritonclient.grpc import service_pb2

from sidecar.base import channels
from sidecar.base.concurrency import Pulse
from sidecar.calls import call as calls
from sidecar.calls import caller
from sidecar.calls.call import Call, CallError
from sidecar.front.service import Service
from sidecar.front.shutdown import GracefulShutdown

Context = grpc.aio.ServicerContext[Any, Any]

# gRPC refuses a message past its limit in its own words. Accepting larger ones than the mesh
# does lets the error name the flag.
_OVERSIZE_ACCEPTED = 4


def create(
    service: Service,
    health: "Health",
    shutdown: GracefulShutdown,
    max_message_bytes: int,
    connection_age_s: float,
    interceptors: Sequence[grpc.aio.ServerInterceptor],
) -> grpc.aio.Server:
    accepted = min(max_message_bytes * _OVERSIZE_ACCEPTED, channels.LARGEST_MESSAGE_BYTES)
    age_ms = int(connection_age_s * 1000)
    server = grpc.aio.server(
        interceptors=interceptors,
        options=[
            *([("grpc.max_connection_age_ms", age_ms)] if age_ms else []),
            ("grpc.max_receive_message_length", accepted),
            ("grpc.max_send_message_length", -1),
            ("grpc.max_concurrent_streams", 4096),
            # Past these, calls that Python has yet to pick up are cancelled without a reason.
            ("grpc.server.max_pending_requests", 16_384),
            ("grpc.server.max_pending_requests_hard_limit", 32_768),
            ("grpc.so_reuseport", 0),  # Or two sidecars would share a port without a word.
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.min_ping_interval_without_data_ms", 100),
            ("grpc.http2.max_ping_strikes", 0),
        ],
    )
    methods = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods
    handlers = {method.name: _unary(service, shutdown, method.name) for method in methods}
    handlers["ModelStreamInfer"] = _streaming(service)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(calls.SERVICE, handlers)])
    health_pb2_grpc.add_HealthServicer_to_server(health, server)
    names = (calls.SERVICE, "tritonmesh.v1.Admin", "grpc.health.v1.Health", reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    return server


def call_of(method: str, payload: bytes, context: Context) -> Call:
    envelope, remaining_s = (
        calls.envelope_of(context.invocation_metadata() or ()),
        context.time_remaining(),
    )
    deadline = None if remaining_s is None else time.monotonic() + remaining_s
    return Call(method, payload, *envelope, deadline, caller.of(context))


def _unary(
    service: Service, shutdown: GracefulShutdown, method: str
) -> "grpc.RpcMethodHandler[bytes, bytes]":
    async def handle(payload: bytes, context: Context) -> bytes:
        call = call_of(method, payload, context)
        call.when_sent = partial(_when_done, context)
        if not call.hop:
            shutdown.note_call()
        try:
            reply = await service.call(call)
        except CallError as error:
            _end_with(error, call, context)
            reply = b""
        if not call.hop:
            await shutdown.leave_to_reply()
        return reply

    return grpc.unary_unary_rpc_method_handler(handle)


def _streaming(service: Service) -> "grpc.RpcMethodHandler[bytes, bytes]":
    async def handle(_: object, context: Context) -> None:
        async def write(data: bytes) -> None:
            try:
                await context.write(data)
            except Exception:  # gRPC has no one type for a caller that has gone.
                raise CallError(grpc.StatusCode.CANCELLED, "the caller has gone") from None
            finally:
                del data  # A traceback may keep this frame until a collection.

        opening = call_of("ModelStreamInfer", b"", context)
        try:
            await service.stream(opening, partial(channels.read, context), write)
        except CallError as error:
            _end_with(error, opening, context)

    return grpc.stream_stream_rpc_method_handler(handle)


def _when_done(context: Any, then: Callable[[], None]) -> None:
    context.add_done_callback(lambda _: then())


def _end_with(error: CallError, call: Call, context: Context) -> None:
    # Not `abort`: its exception would keep the payload alive until a collection.
    context.set_code(error.code)
    context.set_details(error.brief())
    if call.hop:
        context.set_trailing_metadata(error.trailers())


class Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """gRPC health, for load balancers. It says what `/ready` says."""

    def __init__(self, why_not_ready: Callable[[], str]) -> None:
        self._why_not_ready = why_not_ready
        self._closed = False
        self._closing = Pulse()

    def close(self) -> None:
        """End the watches, which would hold up the server's exit."""
        self._closed = True
        self._closing.fire()

    async def Check(self, request: Any, context: Context) -> Any:
        if request.service not in ("", calls.SERVICE):
            await context.abort(grpc.StatusCode.NOT_FOUND, f"unknown service {request.service!r}")
        return self._answer()

    async def Watch(self, request: Any, context: Context) -> AsyncIterator[Any]:
        last = None
        while not self._closed:
            if (answer := self._answer()) != last:
                yield (last := answer)
            await self._closing.wait(0.1)

    def _answer(self) -> Any:
        status = "NOT_SERVING" if self._why_not_ready() else "SERVING"
        return health_pb2.HealthCheckResponse(status=status)
