"""Connections that carry raw requests: one to the local Triton, one to each peer."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from typing import Any

import grpc
from grpc import ChannelConnectivity, StatusCode

from mesh import humanize
from sidecar.base import channels
from sidecar.base.tls import Certificates
from sidecar.calls.call import SERVICE
from sidecar.calls.envelope import HOLDERS, HOP, OUTCOME, Metadata
from sidecar.calls.errors import CallError, Lost, Refused, from_peer

_CONNECT_S = 1.5
_HEADROOM_BYTES = 64 * 1024
_IDLE_S = 60.0
NOTICED_S = 0.1  # gRPC may fail a call an instant before its connection is seen to end.
# Pings find a frozen or unreachable peer within 2 s. Triton would hang up on them.
_PEER_OPTIONS = (
    ("grpc.keepalive_time_ms", 300),
    ("grpc.keepalive_timeout_ms", 1200),
    ("grpc.http2.ping_timeout_ms", 1200),
    ("grpc.http2.max_pings_without_data", 0),
)


def _cancelled() -> bool:
    """Whether this task is being cancelled. gRPC raises the same error for a cancelled call."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


class GrpcStream:
    def __init__(self, call: Any) -> None:
        self._call = call

    async def write(self, payload: bytes) -> None:
        # If the call is over, reading says why.
        try:
            await self._call.write(payload)
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError, asyncio.CancelledError):
            if _cancelled():
                raise

    async def read(self) -> bytes | None:
        return await channels.read(self._call)


class Link:
    def __init__(
        self, address: str, max_message_bytes: int, peer: bool, tls: Certificates | None = None
    ) -> None:
        self._tls = tls
        self.address, self.peer = address, peer
        self.in_flight = 0
        self.used_at = time.monotonic()
        self._max_message_bytes = max_message_bytes
        self._limit_bytes = max_message_bytes + _HEADROOM_BYTES
        self._silent = False
        self._connects = 0
        self._open()

    async def close(self) -> None:
        await self._channel.close()

    async def sever(self) -> None:
        """Give up on every call in flight, as if the connection had broken."""
        old = self._channel
        self._connects += 1
        self._open()
        await old.close()

    async def unary(
        self,
        method: str,
        payload: bytes,
        metadata: Metadata,
        timeout_s: float | None,
        suffix: bytes = b"",
    ) -> bytes:
        """The request is `payload + suffix`."""
        async with self._calling() as channel:
            send = channel.unary_unary(f"/{SERVICE}/{method}")
            reply: bytes = await send(payload + suffix, metadata=metadata, timeout=timeout_s)
            return reply

    @asynccontextmanager
    async def stream(
        self, metadata: Metadata, timeout_s: float | None
    ) -> AsyncIterator[GrpcStream]:
        async with self._calling() as channel:
            begin = channel.stream_stream(f"/{SERVICE}/ModelStreamInfer")
            call = begin(metadata=metadata, timeout=timeout_s)
            try:
                yield GrpcStream(call)
            finally:
                call.cancel()

    def _open(self) -> None:
        options = _PEER_OPTIONS if self.peer else ()
        self._channel = channels.connect(self.address, self._limit_bytes, options, self._tls)
        self._pems = self._tls.current() if self._tls else None

    @asynccontextmanager
    async def _calling(self) -> AsyncIterator[Any]:
        self.in_flight += 1
        try:
            if self._channel.get_state() is not ChannelConnectivity.READY:
                await self._connect()
            connects = self._connects
            yield self._channel
        except grpc.aio.AioRpcError as error:
            raise await self._explain(error, connects) from None
        except asyncio.CancelledError:
            if _cancelled():
                raise
            raise Lost(f"{self.address} has stopped answering") from None  # By `sever`.
        finally:
            self.in_flight -= 1
            self.used_at = time.monotonic()

    async def _connect(self) -> None:
        """Connecting before sending is what tells a request that never left from a lost one."""
        self._connects += 1
        if self._tls and self._tls.current() != self._pems:
            self._open()  # The old channel closes when its last call lets go of it.
        try:
            async with asyncio.timeout(self._connect_s()):
                while (state := self._channel.get_state(True)) is not ChannelConnectivity.READY:
                    if state is ChannelConnectivity.TRANSIENT_FAILURE:
                        raise Refused(f"cannot connect to {self.address}")
                    await asyncio.sleep(0.002)
        except TimeoutError:
            raise self._unanswered() from None
        self._silent = False

    def _connect_s(self) -> float:
        """Only the first request waits for an address that has gone silent."""
        return 0.05 if self._silent else _CONNECT_S

    async def _explain(self, error: grpc.aio.AioRpcError, connects: int) -> CallError:
        """grpcio gives its own errors and a server's in one form, and a model can use its words.
        They are believed only if the channel has lost its connection too."""
        code, details = error.code(), error.details() or ""
        trailers = {key: str(value) for key, value in error.trailing_metadata() or ()}
        if OUTCOME in trailers:
            return self._error_of(code, details, trailers)
        if code is StatusCode.RESOURCE_EXHAUSTED and "message larger than max" in details:
            return self._too_large()
        if channels.means_broken(code, details) and (self.peer or await self._broke(connects)):
            if "failed to connect" in details:
                return Refused(f"cannot connect to {self.address}")
            return self._lost(details)
        return self._error_of(code, details, trailers)

    async def _broke(self, connects: int) -> bool:
        """Whether the connection of that number is gone."""
        until = time.monotonic() + NOTICED_S
        while self._connects == connects and self._channel.get_state() is ChannelConnectivity.READY:
            if time.monotonic() > until:
                return False
            await asyncio.sleep(0.002)
        return True

    def _error_of(self, code: StatusCode, details: str, trailers: Mapping[str, str]) -> CallError:
        """For a status that the other end has sent."""
        if not self.peer:
            return CallError(code, details)
        if outcome := trailers.get(OUTCOME):
            return from_peer(code, details, outcome, trailers.get(HOLDERS, ""))
        # A sidecar marks every error of its own, so any other is the connection's.
        late = code is StatusCode.DEADLINE_EXCEEDED
        return CallError(code, details) if late else self._lost(details)

    def _unanswered(self) -> Refused:
        self._silent = True
        return Refused(f"{self.address} does not answer")

    def _lost(self, cause: str) -> Lost:
        self._silent = self.peer
        return Lost(f"the connection to {self.address} broke: {cause}")

    def _too_large(self) -> CallError:
        details = f"the reply is larger than {humanize.size(self._max_message_bytes)}"
        return CallError(StatusCode.RESOURCE_EXHAUSTED, f"{details} (--max-message-size)")


class Peers:
    def __init__(self, link_to: Callable[[str], Link], token: str) -> None:
        self._link_to = link_to
        self._credentials = (("authorization", f"Bearer {token}"),) if token else ()
        self._links: dict[str, Link] = {}

    def metadata(self, revision: str) -> Metadata:
        """What every forwarded request carries."""
        return ((HOP, revision), *self._credentials)

    def link(self, address: str) -> Link:
        link = self._links.get(address)
        if link is None:
            link = self._links[address] = self._link_to(address)
        return link

    async def run(self, members: Callable[[], Collection[str]]) -> None:
        """Close the links to addresses that have left the mesh."""
        try:
            while True:
                await asyncio.sleep(_IDLE_S)
                current = members()
                for link in list(self._links.values()):
                    idle = not link.in_flight and time.monotonic() - link.used_at > _IDLE_S
                    if idle and link.address not in current:
                        await self._links.pop(link.address).close()
        finally:
            for link in list(self._links.values()):
                await link.close()
