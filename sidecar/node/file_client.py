"""Fetches files from one peer, on a connection of its own, and checks each against its hash."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from mesh.fleet import Slot
from mesh.state import Node
from sidecar.base import channels
from sidecar.base.concurrency import mark_seen
from sidecar.base.log import log
from sidecar.base.tls import Certificates
from sidecar.node.file_server import CHUNK_BYTES, SERVICE
from sidecar.protocols.calls.envelope import KEY
from sidecar.protocols.pb import files_pb2 as pb
from sidecar.storage import deadline
from sidecar.storage.cache import Intake
from sidecar.storage.cache.manifest import Manifest
from sidecar.storage.threads import SMALL_BYTES, Stop, batches, in_parallel, reading, writing

_MAX_MANIFEST_BYTES = 128 * 2**20
_SMALL_FILES_ASKED = 400  # In one message, which may have 16 KiB.
_SILENT_S = 10.0
# Without these gRPC widens its window for as long as the network outruns the disk.
_OPTIONS = (("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 4 * CHUNK_BYTES))


class PeerFailed(Exception):
    pass


class Peer:
    """A client of one peer's Files service. Any failure of the peer or the network raises
    `PeerFailed`."""

    def __init__(self, node: Node, channel: grpc.aio.Channel, intake: Intake) -> None:
        self._node, self._intake = node, intake
        self._read: Any = channel.unary_stream(f"/{SERVICE.full_name}/Read")
        self._read_small: Any = channel.stream_stream(f"/{SERVICE.full_name}/ReadSmall")
        self._metadata = ((KEY, node.transfer_key),)

    async def manifest(self, slot: Slot, digest: str) -> Manifest:
        data = bytearray()
        async with aclosing(self._chunks(slot)) as chunks:
            async for chunk in chunks:
                data += chunk
                if len(data) > _MAX_MANIFEST_BYTES:
                    raise PeerFailed("its manifest is too large")
        try:
            manifest = await reading(lambda _: Manifest.decoded(bytes(data)))
        except ValueError as error:
            raise PeerFailed(str(error)) from None
        if manifest.digest != digest:
            raise PeerFailed("its manifest is that of other files")
        await self._intake.learn(manifest)
        return manifest

    async def fetch(self, slot: Slot, blobs: dict[str, int]) -> None:
        """Fetch these blobs. Those that arrive whole are kept, even if others fail."""
        failures: list[PeerFailed] = []

        async def one(sha256: str) -> None:
            try:
                if not failures or isinstance(failures[-1], _Lacks):
                    await self._blob(slot, sha256, blobs[sha256])
            except PeerFailed as error:
                failures.append(error)

        missing = await self._intake.missing(blobs)
        await self._small_blobs(slot, missing)
        # Another copy that is on its way here may have stored some of them meanwhile.
        rest = {sha256: missing[sha256] for sha256 in missing.keys() - self._intake.stored}
        await in_parallel(await self._intake.missing(rest), one)
        if failures:
            raise failures[-1]

    async def _small_blobs(self, slot: Slot, sizes: dict[str, int]) -> None:
        """Takes the small files as one stream. Any that it does not bring are asked for singly.

        That holds however the stream fails, because its status cannot be trusted: if a peer refuses
        it while a request is being written, grpcio reports INTERNAL in place of the peer's answer.
        """
        while True:
            stored = self._intake.stored
            small = [sha for sha, n in sizes.items() if n <= SMALL_BYTES and sha not in stored]
            stored_before = len(stored)
            try:
                return await self._stream(slot, small, sizes) if small else None
            except PeerFailed:
                if len(stored) == stored_before:  # Else the connection may only have been cut.
                    return None

    async def _stream(self, slot: Slot, hashes: list[str], sizes: dict[str, int]) -> None:
        groups = partial(batches, hashes, sizes.__getitem__, _SMALL_FILES_ASKED, CHUNK_BYTES)
        requests = (
            pb.SmallFilesRequest(
                model=slot[0], revision=slot[1], sha256=map(bytes.fromhex, group)
            ).SerializeToString()
            for group in groups()
        )
        asked = groups()
        async with aclosing(
            _messages(self._read_small(requests, metadata=self._metadata))
        ) as replies:
            async for reply in replies:
                if contents := pb.SmallFiles.FromString(reply).contents:
                    given = zip(next(asked, ()), contents, strict=False)
                    await self._intake.add_contents(await reading(partial(_genuine, given)))

    async def _blob(self, slot: Slot, sha256: str, size_bytes: int) -> None:
        path = self._intake.place(sha256)  # It may hold what another peer has sent of the file.
        for verify in (False, True):
            if await self._arrives_whole(slot, sha256, size_bytes, path, verify):
                await self._intake.add(path, sha256)
                return
            log.warning("a peer has sent a corrupt file", peer=self._node.id, model=slot[0])
            path.unlink()
        raise _Lacks("it sends a corrupt file")

    async def _arrives_whole(
        self, slot: Slot, sha256: str, size_bytes: int, path: Path, verify: bool
    ) -> bool:
        digest = hashlib.sha256()

        def catch_up(stop: Stop) -> None:
            file.seek(0)
            while block := file.read(CHUNK_BYTES):
                stop.check(len(block))
                digest.update(block)

        async def append(data: bytes) -> None:
            await in_parallel(
                (digest.update, file.write), lambda take: writing(partial(_give, take, data))
            )
            self._intake.progress.note(path, file.tell())

        with path.open("a+b") as file:
            await writing(catch_up)
            while (offset := file.tell()) < size_bytes:
                try:
                    async with aclosing(self._chunks(slot, sha256, offset, verify)) as chunks:
                        async for data in chunks:
                            if file.tell() + len(data) > size_bytes:
                                return False
                            await append(data)
                    break
                except PeerFailed:
                    if file.tell() == offset:  # Else the connection may only have been cut.
                        raise
        return digest.hexdigest() == sha256

    async def _chunks(
        self, slot: Slot, sha256: str = "", offset: int = 0, verify: bool = False
    ) -> AsyncGenerator[bytes, None]:
        model, revision = slot
        request = pb.ReadRequest(
            model=model, revision=revision, sha256=sha256, offset=offset, verify=verify
        )
        call = self._read(request.SerializeToString(), metadata=self._metadata)
        async with aclosing(_messages(call)) as messages:
            async for message in messages:
                yield pb.Chunk.FromString(message).data


class _Lacks(PeerFailed):
    """The peer lacks one file, and may still be able to give the other files."""


@asynccontextmanager
async def connected(node: Node, tls: Certificates | None, intake: Intake) -> AsyncIterator[Peer]:
    async with channels.connect(node.address, 2 * CHUNK_BYTES, _OPTIONS, tls) as channel:
        yield Peer(node, channel, intake)


async def _messages(call: Any) -> AsyncGenerator[bytes, None]:
    coming = _read_ahead(call)
    try:
        while (message := await asyncio.wait_for(coming, _SILENT_S)) is not None:
            coming = _read_ahead(call)  # While this one is written.
            if due := deadline.current.get():
                due.extend(len(message))
            yield message
    except TimeoutError:
        raise PeerFailed("it has stopped sending") from None
    except grpc.aio.AioRpcError as error:
        lacks = error.code() is grpc.StatusCode.NOT_FOUND
        raise (_Lacks if lacks else PeerFailed)(channels.brief(error)) from None
    finally:
        coming.cancel()
        call.cancel()


def _read_ahead(call: Any) -> asyncio.Future[bytes | None]:
    coming = asyncio.ensure_future(channels.read(call))
    coming.add_done_callback(mark_seen)
    return coming


def _genuine(given: Iterable[tuple[str, bytes]], _: Stop) -> list[bytes]:
    return [content for sha256, content in given if hashlib.sha256(content).hexdigest() == sha256]


def _give(take: Callable[[bytes], object], data: bytes, _: Stop) -> None:
    take(data)
