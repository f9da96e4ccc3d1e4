"""Reads bodies within the entry's limits, and converts or compresses large ones in threads."""

import asyncio
import io
import re
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError
from grpc import StatusCode

from mesh import humanize
from mesh.traffic.causes import Cause
from mesh.traffic.limits import SMALL_BYTES
from sidecar.front.entry import STALL_S, Admission
from sidecar.ports.rest.errors import HttpError, Unsupported
from sidecar.protocols.calls.compression import ENCODINGS
from sidecar.protocols.calls.errors import CallError

T = TypeVar("T")

INLINE_BYTES = 16 * 1024  # Converting less takes no longer than handing it to a thread.
_QUICK_BYTES = 2**20  # Converting less takes some tens of milliseconds at most.

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_ACCEPTED = re.compile(r"(gzip|deflate|identity)(?:\s*;\s*q=([01](?:\.[0-9]*)?))?")


class Bodies:
    def __init__(self) -> None:
        # Threads are few, as they share the interpreter's lock with the event loop. Ordinary bodies
        # have their own threads, so they never queue behind one that takes seconds.
        self._for_quick = ThreadPoolExecutor(2, thread_name_prefix="rest")
        self._for_slow = ThreadPoolExecutor(2, thread_name_prefix="rest-large")

    async def close(self, _: web.Application) -> None:
        for threads in (self._for_quick, self._for_slow):
            threads.shutdown(wait=False, cancel_futures=True)

    async def convert(self, size_bytes: int, work: Callable[[], T]) -> T:
        if size_bytes <= INLINE_BYTES:
            return work()
        threads = self._for_quick if size_bytes <= _QUICK_BYTES else self._for_slow
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    async def read(self, request: web.Request, admission: Admission) -> bytes:
        encoding = request.headers.get("Content-Encoding", "").lower() or "identity"
        if encoding != "identity" and encoding not in ENCODINGS:
            raise Unsupported("Unsupported compression type")
        admission.expect(request.content_length or 0, "the request's body")
        received = io.BytesIO()  # It grows in place, and its value is not copied at the end.
        try:
            while not request.content.at_eof():
                async with asyncio.timeout(STALL_S):
                    received.write(await request.content.readany())
                size_bytes = received.tell()
                admission.expect(size_bytes, "the request's body")
                if size_bytes > SMALL_BYTES or not request.content.at_eof():
                    admission.receive(size_bytes)
            body = received.getvalue()
        except (web.RequestPayloadError, HttpProcessingError):
            raise HttpError("the request's body is cut short or badly chunked") from None
        except TimeoutError:
            details = f"no more of the request's body came for {humanize.duration(STALL_S)}"
            raise CallError(StatusCode.DEADLINE_EXCEEDED, details, Cause.CALLER) from None
        finally:
            received.close()  # An error's traceback may keep this frame until a collection.
        return body if encoding == "identity" else await admission.inflate(body)

    async def compress(self, request: web.Request, body: bytes) -> tuple[bytes, dict[str, str]]:
        """Return the body in the encoding that the client prefers, and the headers that say so."""
        encoding = _preferred(request.headers.get("Accept-Encoding", ""))
        if encoding == "identity":
            return body, {}
        bits = _WINDOW_BITS[encoding]
        body = await self.convert(len(body), lambda: zlib.compress(body, zlib.Z_BEST_SPEED, bits))
        return body, {"Content-Encoding": encoding}


def _preferred(accept_encoding: str) -> str:
    """Return the first of the encodings that have the highest weight."""
    best, best_weight = "identity", 0.0
    for entry in accept_encoding.lower().split(","):
        if match := _ACCEPTED.fullmatch(entry.strip()):
            if (weight := float(match[2] or 1)) > best_weight:
                best, best_weight = match[1], weight
    return best
