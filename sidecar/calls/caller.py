"""The address that a call came from, which decides admin rights where there is no token.

Behind the relay, every call reaches grpcio from loopback. The relay then stamps the true address
on the call, beside a secret that no one outside this process knows.
"""

import hmac
import secrets
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import grpc

HEADER = "triton-mesh-caller"
_SECRET = secrets.token_hex(16)


def address(host: str | None, port: int = 0) -> str:
    """As gRPC writes it."""
    return f"ipv6:[{host}]:{port}" if ":" in (host or "") else f"ipv4:{host}:{port}"


def stamp(peer: str) -> str:
    return f"{_SECRET} {peer or 'unknown'}"


def of(context: "grpc.aio.ServicerContext[Any, Any]") -> str:
    return _stamped(context.invocation_metadata() or ()) or context.peer()


class RelayOnly(grpc.aio.ServerInterceptor):
    """The inner port has no TLS. To any caller but the relay, it has no methods either."""

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        if _stamped(handler_call_details.invocation_metadata):
            return await continuation(handler_call_details)
        return None


def _stamped(metadata: Iterable[tuple[str, str | bytes]]) -> str:
    for key, value in metadata:
        if key == HEADER:
            secret, _, peer = str(value).partition(" ")
            if hmac.compare_digest(secret.encode(errors="replace"), _SECRET.encode()):
                return peer
    return ""
