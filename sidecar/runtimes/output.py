"""Reads what a server and its models have printed, if its output goes to a file."""

import os
import re
from pathlib import Path

_TAIL_BYTES = 512 * 1024
_SEARCHED = 2000
_COPY = re.compile(r"(?<![\w.-])([\w.-]+?)__[0-9a-f]{8}")


def tail(path: Path) -> list[str]:
    """Returns the file's last lines. It blocks, and may raise `OSError`."""
    if not path.is_file():
        raise OSError("to read a pipe would take lines from whoever it leads to")
    with path.open("rb") as file:
        start = file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        lines = file.read(_TAIL_BYTES).decode(errors="replace").splitlines()
    return lines[1:] if start else lines


def models_in(line: str) -> list[str]:
    """Returns the models whose copies the line names."""
    return _COPY.findall(line[:_SEARCHED])
