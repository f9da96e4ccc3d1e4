"""Reads what a server and its models have printed, if its output goes to a file."""

import os
import re
from contextlib import suppress
from pathlib import Path

_TAIL_BYTES = 512 * 1024
_SEARCHED = 2000
_COPY = re.compile(r"(?<![\w.-])([\w.-]+?)__[0-9a-f]{8}")


def tail(path: Path) -> list[str]:
    """Returns the last lines of the file, after those of PATH.1 if it has just been rotated. It
    blocks, and may raise `OSError`."""
    text = _end_of(path, _TAIL_BYTES)
    with suppress(OSError):
        text = _end_of(path.with_name(f"{path.name}.1"), _TAIL_BYTES - len(text)) + text
    lines = text.decode(errors="replace").splitlines()
    return lines[1:] if len(text) == _TAIL_BYTES else lines


def _end_of(path: Path, size_bytes: int) -> bytes:
    """A model's code may be able to replace the file, so a link could lead to the sidecar's
    secrets. Only the links in /proc are followed."""
    flags = os.O_NONBLOCK | (0 if path.is_relative_to("/proc") else os.O_NOFOLLOW)
    if not path.is_file():
        raise OSError("to read a pipe would take lines from whoever it leads to")
    with open(path, "rb", opener=lambda name, usual: os.open(name, usual | flags)) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - size_bytes, 0))
        return file.read(size_bytes)


def models_in(line: str) -> list[str]:
    """Returns the models whose copies the line names."""
    return _COPY.findall(line[:_SEARCHED])
