"""Calls to etcd: transactions, paged lists, leases and watches, on whichever endpoint answers."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager
from typing import Any

import grpc

from sidecar.base import channels
from sidecar.base.concurrency import mark_seen
from sidecar.protocols.etcd.member import TIMEOUT_S, Credentials, Member
from sidecar.protocols.pb import etcd_pb2 as pb

MAX_OPERATIONS = 128  # In one transaction; etcd's default.
_PAGE = 250
_QUIET_S = 1.0
_LOGIN_STALE = ("invalid auth token", "revision of auth store is old", "user name is empty")


class EtcdError(Exception):
    """etcd did not answer, or refused. A write may have been made all the same."""


class Compacted(EtcdError):
    """The history asked for is gone: list again."""


class LeaseGone(EtcdError):
    pass


class Rewound(EtcdError):
    """The revision asked for lies in etcd's future."""


class NoSpace(EtcdError):
    """etcd is at its quota, and takes nothing new."""


class _LoggedOut(EtcdError):
    pass


_MEANINGS = (
    ("lease not found", LeaseGone),
    ("compacted", Compacted),
    ("future revision", Rewound),
    ("database space exceeded", NoSpace),
)


class Etcd:
    """The etcd client. A call that fails is not repeated, but the next goes to another endpoint."""

    def __init__(self, endpoints: Sequence[str], credentials: Credentials | None = None) -> None:
        self._members = [Member(url, credentials or Credentials()) for url in endpoints]

    async def close(self) -> None:
        for member in self._members:
            await member.channel.close()

    async def get(self, key: bytes, revision: int = 0) -> pb.KeyValue | None:
        request = pb.RangeRequest(key=key, revision=revision)
        reply = await self._unary(lambda member: member.kv.Range, request)
        return reply.kvs[0] if reply.kvs else None

    async def pages(
        self, prefix: bytes, end: bytes = b"", revision: int = 0, keys_only: bool = False
    ) -> AsyncGenerator[tuple[int, Sequence[pb.KeyValue]], None]:
        """Yields the keys under `prefix`, and before `end` if that is given, in pages. All pages
        are as of one revision, which comes with each. By default it is the latest."""
        request = pb.RangeRequest(key=prefix, range_end=end or _end_of(prefix), limit=_PAGE)
        request.revision, request.keys_only = revision, keys_only
        while True:
            reply = await self._unary(lambda member: member.kv.Range, request)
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
        """Puts or deletes keys, if each of `unchanged` was last modified at the revision given (0
        if absent). Returns the store's revision, or None if a comparison failed."""
        request = pb.TxnRequest()
        for key, revision in unchanged:
            request.compare.add(target=pb.Compare.MOD, key=key, mod_revision=revision)
        for key, value in writes.items():
            if value is None:
                request.success.add(request_delete_range=pb.DeleteRangeRequest(key=key))
            else:
                request.success.add(request_put=pb.PutRequest(key=key, value=value, lease=lease))
        reply: pb.TxnResponse = await self._unary(lambda member: member.kv.Txn, request)
        return reply.header.revision if reply.succeeded else None

    async def grant(self, ttl_s: int) -> int:
        request = pb.LeaseGrantRequest(TTL=ttl_s)
        return int((await self._unary(lambda member: member.lease.LeaseGrant, request)).ID)

    async def revoke(self, lease: int) -> None:
        await self._unary(lambda member: member.lease.LeaseRevoke, pb.LeaseRevokeRequest(ID=lease))

    async def renew(self, lease: int, timeout_s: float) -> None:
        async with self._member() as member:
            call = member.lease.LeaseKeepAlive(
                [pb.LeaseKeepAliveRequest(ID=lease)], timeout=timeout_s, metadata=member.metadata
            )
            replies = [reply async for reply in call]
        if not replies:
            raise EtcdError(f"etcd at {member.address} did not renew the lease")
        if replies[0].TTL <= 0:  # Renewing an expired lease "succeeds".
            raise LeaseGone("the lease has expired")

    async def watch(
        self, prefix: bytes, after: int, end: bytes = b"", confirm: Callable[[], None] | None = None
    ) -> AsyncGenerator[Sequence[pb.Event], None]:
        """Yields the changes under `prefix` since revision `after`, and first an empty batch once
        the watch is running. It ends only by raising. Resume from the last event's revision.

        `confirm` is called whenever the caller has taken all that etcd has sent, which on a quiet
        watch is once a second."""
        # From 3.5.22 and 3.6.2, a watch that starts in the future is sent no sign of life.
        create = pb.WatchCreateRequest(
            key=prefix, range_end=end or _end_of(prefix), start_revision=after
        )
        async with self._member() as member:
            call = member.watch.Watch(metadata=member.metadata)
            try:
                async with asyncio.timeout(TIMEOUT_S):
                    await _write(call, pb.WatchRequest(create_request=create))
                while True:
                    reply = await _read_or_prod(call)
                    if reply is grpc.aio.EOF:
                        raise EtcdError(f"etcd at {member.address} ended the watch")
                    if reply.compact_revision:
                        raise Compacted(f"etcd has compacted past revision {after}")
                    if reply.canceled:
                        member.log_out()  # An expired token is the likeliest cause.
                        raise EtcdError(f"etcd refused the watch: {reply.cancel_reason}")
                    events = [event for event in reply.events if event.kv.mod_revision > after]
                    if reply.created or events:
                        yield events
                    if confirm and not reply.created:  # What was missed comes after `created`.
                        confirm()
            finally:
                call.cancel()

    async def _unary(
        self, method: Callable[[Member], Callable[..., Awaitable[Any]]], request: Any
    ) -> Any:
        async def once() -> Any:
            async with self._member() as member:
                return await method(member)(request, timeout=TIMEOUT_S, metadata=member.metadata)

        try:
            return await once()
        except _LoggedOut:
            return await once()  # etcd refused it before running it, so repeating it is safe.

    @asynccontextmanager
    async def _member(self) -> AsyncIterator[Member]:
        member = self._members[0]
        try:
            await member.prepare()
            yield member
        except (grpc.aio.AioRpcError, TimeoutError) as error:
            details = "no answer"
            if isinstance(error, grpc.aio.AioRpcError):
                details = channels.brief(error)
            for words, kind in _MEANINGS:
                if words in details:
                    raise kind(details) from None
            if any(words in details for words in _LOGIN_STALE):
                member.log_out()
                raise _LoggedOut(f"etcd at {member.address}: {details} (--etcd-user)") from None
            if member is self._members[0]:
                self._members.append(self._members.pop(0))
            raise EtcdError(f"etcd at {member.address}: {details}") from None


async def _write(call: Any, request: pb.WatchRequest) -> None:
    try:
        await call.write(request)
    except asyncio.InvalidStateError:
        await call.read()  # The call is over; reading raises its status.


async def _read_or_prod(call: Any) -> Any:
    """Reads a watch's next reply. It asks a quiet member for progress, to detect a frozen one."""
    read = asyncio.ensure_future(call.read())
    try:
        await asyncio.wait([read], timeout=_QUIET_S)
        async with asyncio.timeout(TIMEOUT_S):
            if not read.done():
                await _write(call, pb.WatchRequest(progress_request=pb.WatchProgressRequest()))
            return await read
    finally:
        if not read.cancel():
            mark_seen(read)  # The write may have raised first.


def _end_of(prefix: bytes) -> bytes:
    return prefix[:-1] + bytes([prefix[-1] + 1])
