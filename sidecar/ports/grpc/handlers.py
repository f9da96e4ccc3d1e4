"""Handlers for grpcio that decide about a call before they read its message.

grpcio reads a unary request whole before it calls a unary handler. On the wire the kinds of call
do not differ, so every method here is registered as taking a stream.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from sidecar.base import channels
from sidecar.protocols.calls import requests
from sidecar.protocols.calls.errors import CallError

Context = grpc.aio.ServicerContext[Any, Any]
Screen = Callable[[str, Context], None]  # Takes a method's name, and may raise `CallError`.
Amend = Callable[[Any], None]  # Takes each reply, or the `CallError` of a call that got past that.


def of_service(
    service: Any, servicer: object, screen: Screen | None = None, amend: Amend = lambda _: None
) -> grpc.GenericRpcHandler:
    """Make the handlers from a service's descriptor, and a servicer with grpcio's usual methods.
    Those methods may raise `CallError`."""

    def handler(method: Any) -> "grpc.RpcMethodHandler[bytes, bytes]":
        serve, request_type = getattr(servicer, method.name), GetMessageClass(method.input_type)

        async def received(context: Context) -> AsyncIterator[Any]:
            while (message := await channels.read(context)) is not None:
                yield requests.parse(request_type, message)

        def encoded(reply: Any) -> bytes:
            amend(reply)
            return bytes(reply.SerializeToString())

        async def handle(_: object, context: Context) -> None:
            admitted = False
            try:
                if screen:
                    screen(method.name, context)
                admitted = True
                request: Any = received(context)
                if not method.client_streaming and (request := await anext(request, None)) is None:
                    raise CallError(grpc.StatusCode.INTERNAL, "the request has no message")
                if not method.server_streaming:
                    await _write(context, encoded(await serve(request, context)))
                    return
                async with aclosing(serve(request, context)) as replies:
                    async for reply in replies:
                        await _write(context, encoded(reply))
            except CallError as error:
                if admitted:
                    amend(error)
                # Not `abort`: its exception would keep the payload alive until a collection.
                context.set_code(error.code)
                context.set_details(error.brief())

        return grpc.stream_stream_rpc_method_handler(handle)

    methods = {method.name: handler(method) for method in service.methods}
    return grpc.method_handlers_generic_handler(service.full_name, methods)


async def _write(context: Context, data: bytes) -> None:
    try:
        await context.write(data)
    except Exception:  # gRPC has no one type for a caller that has gone.
        raise CallError(grpc.StatusCode.CANCELLED, "the caller has gone") from None
    finally:
        del data  # A traceback may keep this frame until a collection.
