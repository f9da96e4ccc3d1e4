"""Calls to etcd: transactions, paged lists, leases and watches, on whichever endpoint answers."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import grpc

from sidecar import channels
from sidecar.pb import etcd_pb2 as pb
from sidecar.pb import etcd_pb2_grpc as rpc

MAX_OPERATIONS = 128  # In one transaction; etcd's default.
_PAGE = 250
_TIMEOUT_S = 5.0
_QUIET_S = 2.0
# Without this, a member that has lost its quorum keeps a watch open and says nothing.
_NEEDS_LEADER = (("hasleader", "true"),)


class EtcdError(Exception):
    """etcd did not answer, or refused. A write may have been made all the same."""


class Compacted(EtcdError):
    """The history asked for is gone: list again."""


class LeaseGone(EtcdError):
    pass


def parse_endpoint(url: str) -> str:
    parts = urlsplit(url if "://" in url else f"http://{url}")
    if parts.scheme != "http" or not parts.hostname or parts.username:
        raise ValueError("an etcd endpoint looks like http://HOST:PORT")
    return parts.netloc if parts.port else f"{parts.netloc}:2379"


class _Member:
    def __init__(self, address: str) -> None:
        self.address = address
        self.channel = channels.connect(address)
        self.kv: Any = rpc.KVStub(self.channel)  # type: ignore[no-untyped-call]
        self.watch: Any = rpc.WatchStub(self.channel)  # type: ignore[no-untyped-call]
        self.lease: Any = rpc.LeaseStub(self.channel)  # type: ignore[no-untyped-call]


class Etcd:
    """No call is repeated here. One that fails moves the next to another endpoint."""

    def __init__(self, endpoints: Sequence[str]) -> None:
        self._members = [_Member(parse_endpoint(url)) for url in endpoints]

    async def close(self) -> None:
        for member in self._members:
            await member.channel.close()

    async def get(self, key: bytes) -> pb.KeyValue | None:
        reply = await self._range(pb.RangeRequest(key=key))
        return reply.kvs[0] if reply.kvs else None

    async def pages(self, prefix: bytes) -> AsyncIterator[tuple[int, Sequence[pb.KeyValue]]]:
        """Everything under `prefix` as of one revision, which comes with each page."""
        request = pb.RangeRequest(key=prefix, range_end=_end_of(prefix), limit=_PAGE)
        while True:
            reply = await self._range(request)
            request.revision = request.revision or reply.header.revision
            yield request.revision, reply.kvs
            if not reply.more:
                return
            request.key = reply.kvs[-1].key + b"\0"

    async def commit(
        self,
        writes: Mapping[bytes, bytes | None],
        unchanged: Iterable[tuple[bytes, int]] = (),
        lease: int = 0,
    ) -> int | None:
        """Put or delete keys, if each of `unchanged` was last modified at the revision given
        (0 if absent). Returns the store's revision, or None if a comparison failed."""
        request = pb.TxnRequest()
        for key, revision in unchanged:
            request.compare.add(target=pb.Compare.MOD, key=key, mod_revision=revision)
        for key, value in writes.items():
            if value is None:
                request.success.add(request_delete_range=pb.DeleteRangeRequest(key=key))
            else:
                request.success.add(request_put=pb.PutRequest(key=key, value=value, lease=lease))
        with self._member() as member:
            reply: pb.TxnResponse = await member.kv.Txn(request, timeout=_TIMEOUT_S)
        return reply.header.revision if reply.succeeded else None

    async def grant(self, ttl_s: int) -> int:
        with self._member() as member:
            request = pb.LeaseGrantRequest(TTL=ttl_s)
            return int((await member.lease.LeaseGrant(request, timeout=_TIMEOUT_S)).ID)

    async def revoke(self, lease: int) -> None:
        with self._member() as member:
            await member.lease.LeaseRevoke(pb.LeaseRevokeRequest(ID=lease), timeout=_TIMEOUT_S)

    async def renew(self, lease: int, timeout_s: float) -> None:
        with self._member() as member:
            call = member.lease.LeaseKeepAlive(
                [pb.LeaseKeepAliveRequest(ID=lease)], timeout=timeout_s, metadata=_NEEDS_LEADER
            )
            replies = [reply async for reply in call]
        if not replies:
            raise EtcdError(f"etcd at {member.address} did not renew the lease")
        if replies[0].TTL <= 0:  # Renewing an expired lease "succeeds".
            raise LeaseGone("the lease has expired")

    async def watch(self, prefix: bytes, after: int) -> AsyncGenerator[Sequence[pb.Event], None]:
        """Changes under `prefix` since revision `after`, starting with an empty batch once the
        watch stands. It ends only by raising. Resume from the last event's revision."""
        create = pb.WatchCreateRequest(
            key=prefix, range_end=_end_of(prefix), start_revision=after + 1
        )
        with self._member() as member:
            call = member.watch.Watch(metadata=_NEEDS_LEADER)
            try:
                async with asyncio.timeout(_TIMEOUT_S):
                    await _write(call, pb.WatchRequest(create_request=create))
                while True:
                    reply = await _read_or_prod(call)
                    if reply is grpc.aio.EOF:
                        raise EtcdError(f"etcd at {member.address} ended the watch")
                    if reply.compact_revision:
                        raise Compacted(f"etcd has compacted past revision {after}")
                    if reply.canceled:
                        raise EtcdError(f"etcd refused the watch: {reply.cancel_reason}")
                    if reply.created and reply.header.revision < after:
                        raise Compacted(f"etcd has gone back before revision {after}")
                    if reply.created or reply.events:
                        yield reply.events
            finally:
                call.cancel()

    async def _range(self, request: pb.RangeRequest) -> pb.RangeResponse:
        with self._member() as member:
            reply: pb.RangeResponse = await member.kv.Range(request, timeout=_TIMEOUT_S)
        return reply

    @contextmanager
    def _member(self) -> Iterator[_Member]:
        member = self._members[0]
        try:
            yield member
        except (grpc.aio.AioRpcError, TimeoutError) as error:
            details = "no answer"
            if isinstance(error, grpc.aio.AioRpcError):
                details = channels.brief(error)
            if "lease not found" in details:
                raise LeaseGone("the lease has expired") from None
            if "compacted" in details:
                raise Compacted(details) from None
            if member is self._members[0]:
                self._members.append(self._members.pop(0))
            raise EtcdError(f"etcd at {member.address}: {details}") from None


async def _write(call: Any, request: pb.WatchRequest) -> None:
    try:
        await call.write(request)
    except asyncio.InvalidStateError:
        await call.read()  # The call is over; reading raises its status.


async def _read_or_prod(call: Any) -> Any:
    """A frozen member is as silent as a quiet one, so ask a quiet one for a sign of life."""
    read = asyncio.ensure_future(call.read())
    try:
        await asyncio.wait([read], timeout=_QUIET_S)
        async with asyncio.timeout(_TIMEOUT_S):
            if not read.done():
                await _write(call, pb.WatchRequest(progress_request=pb.WatchProgressRequest()))
            return await read
    finally:
        if not read.cancel() and not read.cancelled():
            read.exception()  # Seen, even if the write raised first.


def _end_of(prefix: bytes) -> bytes:
    return prefix[:-1] + bytes([prefix[-1] + 1])
