"""Takes an image from a `data:` URL. The mesh reads only its header, and fetches no other URL."""

import binascii
import re
import string
from contextlib import suppress
from struct import error as StructError
from struct import unpack_from
from typing import NamedTuple

MOST_IMAGES = 64
MOST_PIXELS = 100_000_000  # In a chat. The backend holds three bytes for each, whatever the file.

_START = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_BASE64 = (string.ascii_letters + string.digits + "+/=").encode()
_HEADER_CHARACTERS = 2**20
_JPEG_SEGMENTS = 256
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


class Image(NamedTuple):
    base64: bytes
    pixels: int


def of_url(url: object) -> Image:
    """Raises ValueError, with words that follow the field's name."""
    if not isinstance(url, str) or not (start := _START.match(url)):
        raise ValueError("must be a data: URL in base64, as the mesh fetches no URL")
    encoded = url[start.end() :].encode().translate(None, b"\r\n")
    if len(encoded) % 4 or encoded.translate(None, _BASE64):
        raise ValueError("is not in base64")
    with suppress(binascii.Error, StructError, IndexError):
        width, height = _size_of(binascii.a2b_base64(encoded[:_HEADER_CHARACTERS]))
        if width and height:
            return Image(encoded, width * height)
    raise ValueError("is not a PNG, JPEG, WebP or GIF image")


def _size_of(file: bytes) -> tuple[int, ...]:
    """Returns the two sides, in either order. They are 0 for a file of another format."""
    if file.startswith(b"\x89PNG\r\n\x1a\n"):
        return unpack_from(">II", file, 16)
    if file.startswith((b"GIF87a", b"GIF89a")):
        return unpack_from("<HH", file, 6)
    if file.startswith(b"\xff\xd8\xff"):
        at = 2
        for _ in range(_JPEG_SEGMENTS):
            if file[at + 1] in _JPEG_FRAMES:
                return unpack_from(">HH", file, at + 5)
            at += 1 if file[at + 1] == 0xFF else 2 + unpack_from(">H", file, at + 2)[0]
    match file[:4], file[8:16]:
        case b"RIFF", b"WEBPVP8 ":
            return tuple(side & 0x3FFF for side in unpack_from("<HH", file, 26))
        case b"RIFF", b"WEBPVP8L":
            [bits] = unpack_from("<I", file, 21)
            return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        case b"RIFF", b"WEBPVP8X":
            return tuple(int.from_bytes(file[at : at + 3], "little") + 1 for at in (24, 27))
    return 0, 0
