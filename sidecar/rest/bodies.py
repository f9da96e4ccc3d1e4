"""Reads, compresses and converts bodies: within the size limit, and big ones off the loop."""

import asyncio
import re
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError

from mesh import humanize
from sidecar.rest.errors import HttpError, TooLarge, Unsupported

T = TypeVar("T")

INLINE_BYTES = 16 * 1024  # Converting less takes no longer than handing it to a thread.

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_EITHER_HEADER = 32 + zlib.MAX_WBITS
_ACCEPTED = re.compile(r"(gzip|deflate|identity)(?:\s*;\s*q=([01](?:\.[0-9]*)?))?")


class Bodies:
    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        # Few, as parsed JSON takes many times the memory of its text.
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="rest")

    async def close(self, _: web.Application) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def convert(self, size_bytes: int, work: Callable[[], T]) -> T:
        if size_bytes <= INLINE_BYTES:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def check(self, size_bytes: int, what: str) -> None:
        if size_bytes > self._limit_bytes:
            limit = humanize.size(self._limit_bytes)
            raise TooLarge(f"{what} is more than the limit of {limit} (--max-message-size)")

    async def read(self, request: web.Request) -> bytes:
        encoding = request.headers.get("Content-Encoding", "").lower() or "identity"
        if encoding != "identity" and encoding not in _WINDOW_BITS:
            raise Unsupported("Unsupported compression type")
        self.check(request.content_length or 0, "the request's body")
        chunks, size_bytes = [], 0
        try:
            async for chunk in request.content.iter_any():
                size_bytes += len(chunk)
                self.check(size_bytes, "the request's body")
                chunks.append(chunk)
        except (web.RequestPayloadError, HttpProcessingError):
            raise HttpError("the request's body is cut short or badly chunked") from None
        if encoding == "identity":
            return await self.convert(size_bytes // 64, lambda: b"".join(chunks))
        # However small it is now, it may inflate to the limit.
        return await self.convert(INLINE_BYTES + 1, lambda: self._inflate(b"".join(chunks)))

    async def compress(self, request: web.Request, body: bytes) -> tuple[bytes, dict[str, str]]:
        """The body in the encoding that the client prefers, and the headers that say so."""
        encoding = _preferred(request.headers.get("Accept-Encoding", ""))
        if encoding == "identity":
            return body, {}
        bits = _WINDOW_BITS[encoding]
        body = await self.convert(len(body), lambda: zlib.compress(body, zlib.Z_BEST_SPEED, bits))
        return body, {"Content-Encoding": encoding}

    def _inflate(self, compressed: bytes) -> bytes:
        inflater = zlib.decompressobj(_EITHER_HEADER)
        try:
            body = inflater.decompress(compressed, self._limit_bytes + 1)
        except zlib.error as error:
            raise HttpError(f"the body does not match its Content-Encoding: {error}") from None
        self.check(len(body), "the request's body, decompressed,")
        if not inflater.eof or inflater.unused_data:
            raise HttpError("the body is not one whole compressed stream")
        return body


def _preferred(accept_encoding: str) -> str:
    """Of those with the highest weight, the first."""
    best, best_weight = "identity", 0.0
    for entry in accept_encoding.lower().split(","):
        if match := _ACCEPTED.fullmatch(entry.strip()):
            if (weight := float(match[2] or 1)) > best_weight:
                best, best_weight = match[1], weight
    return best
