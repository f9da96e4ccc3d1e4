"""Header coding. `hpack` does it; this keeps it from having to, for headers that repeat."""

from collections.abc import Iterable
from typing import cast

import hpack

from sidecar.http2.frames import Code, ProtocolError

Headers = tuple[tuple[bytes, bytes], ...]

TABLE_BYTES = 4096  # Until a setting says otherwise.
NO_TABLE = b"\x20"  # At the start of a block: this end's table is now of size zero.

_KNOWN_BLOCKS = 64
_KNOWN_BLOCK_BYTES = 1024
_KNOWN_HEADERS = 32
_encoder = hpack.Encoder()


def encode(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Nothing goes into the table, so a block is good on any connection, at any time."""
    return _encoder.encode([(name, value, True) for name, value in headers], huffman=False)


class Decoder:
    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._decoder = hpack.Decoder(limit_bytes)
        # A block means the same for as long as the table stands still.
        self.known: dict[bytes, Headers] = {}

    def decode(self, block: bytes) -> Headers:
        if len(block) > self._limit_bytes:  # Resizes take time, and `hpack` counts none of them.
            raise self.too_large()
        entries = self._decoder.header_table.dynamic_entries
        newest = entries[0] if entries else None
        try:
            headers = cast(Headers, tuple(self._decoder.decode(block, raw=True)))
        except hpack.OversizedHeaderListError:
            raise self.too_large() from None
        except (hpack.HPACKError, ValueError):  # The latter from hpack 4.1, for a huge index.
            raise ProtocolError("headers that cannot be decoded", Code.COMPRESSION_ERROR) from None
        # Each insertion makes a new first entry, or empties the table. A resize comes first.
        resized = block[:1] != b"" and block[0] >> 5 == 1
        if resized or (entries[0] if entries else None) is not newest:
            self.known.clear()
        elif len(block) <= _KNOWN_BLOCK_BYTES and len(headers) <= _KNOWN_HEADERS:
            if len(self.known) == _KNOWN_BLOCKS:
                self.known.clear()
            self.known[block] = headers
        return headers

    def too_large(self) -> ProtocolError:
        return ProtocolError(
            f"more than {self._limit_bytes} bytes of headers", Code.ENHANCE_YOUR_CALM
        )
