"""Finds the syntax errors that would make a model's load fail.

The code is compiled in a process of its own, as a thread would hold the interpreter's lock, and so
the event loop, for as long as a file takes.
"""

import asyncio
import json
import posixpath
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

from sidecar.storage.errors import refusal
from sidecar.storage.files import BLOCK_BYTES
from sidecar.storage.layouts import config, syntax_worker
from sidecar.storage.layouts.folder import Folder
from sidecar.storage.sources.store import Store
from sidecar.storage.threads import in_parallel, reading

_MAX_FILES = 200
_MAX_BYTES = 4 * 2**20
_COMPILING_S = 30.0
_LINE_BYTES = 400
# What later Pythons allow, by the first version that does. The server's may be one of those.
_NEWER = {
    (3, 12): rb"""^\s*type\s+\w+\s*[=\[] | \b(def|class)\s+\w+\s*\[
        | (?i:\b(fr?|rf))(?P<quote>["'])((?!(?P=quote))[^\\]|\\.)*\{[^}]*((?P=quote)|[\\\#]|$)
        | (?i:\b(fr?|rf))("{3}|'{3}).*\{""",
    (3, 13): rb"\b(def|class|type)\s+\w+\s*\[.*=",
    (3, 14): rb"""(?i:\b(tr?|rt))["'] | ^\s*except\*?\s+[\w.]+\s*,(?!.*\bas\b)""",
    (3, 15): rb"^\s*lazy\s+(import|from)\b | [\[({]\s*\*.*\bfor\b",
}


async def check(folders: Sequence[Folder], store: Store) -> list[str]:
    """Raises `SourceError` for a mistake, and returns warnings of what it cannot be sure of."""
    warnings = []
    for folder in folders:
        if entries := _entries(folder):
            warnings += await _check(folder, entries, store)
    return warnings


def _entries(folder: Folder) -> list[str]:
    """Lists the files that the server imports."""
    if folder.in_workers:
        named = folder.settings.document.get("implementation") or "" if folder.settings else ""
        names = [named.rpartition(".")[0].replace(".", "/") + ".py"]
    elif folder.config is None:
        names = [f"{version}/model.py" for version in sorted(folder.tree.versions())[-1:]]
    elif config.backend_of(folder.config) in ("python", ""):
        name = folder.config.default_model_filename or "model.py"
        versions = config.loaded_versions(folder.config, folder.tree.versions())
        names = [f"{version}/{name}" for version in versions]
    else:
        return []
    return [n for n in names if n.endswith(".py") and n in folder.tree.files and not folder.plain]


async def _check(folder: Folder, entries: list[str], store: Store) -> list[str]:
    names = await reading(lambda _: _nearest(folder, entries))
    contents = await in_parallel([folder.tree.files[name] for name in names], store.read)
    sources = dict(zip(names, contents, strict=True))
    found = await _compiled(sources, entries)
    unread = entries if found is None else [name for name in entries if name not in sources]
    warnings = [f"{folder.url}/{name} is too large to check its syntax" for name in unread]
    for name, number, message in found or ():
        where = f"{folder.url}/{name}" + (f", line {number}" if number else "")
        line = b"".join(sources[name].splitlines()[number - 1 : number])[:_LINE_BYTES]
        if not (version := _first_allowed_by(line)):
            raise refusal(f"{where} has a syntax error: {message}. Correct the file.")
        warnings.append(
            f"{where} is a syntax error unless the server has Python {version} or later"
        )
    return warnings


def _nearest(folder: Folder, entries: list[str]) -> list[str]:
    """Chooses the files to read. While an archive is inspected, its larger files are empty."""
    files, roots = folder.tree.files, tuple({posixpath.dirname(name) for name in entries})
    names = [n for n in files if n.endswith(".py") and n.startswith(roots)]
    names = [name for name in names if files[name].size_bytes <= BLOCK_BYTES]
    names = sorted(names, key=lambda n: (n not in entries, n.count("/"), n))[:_MAX_FILES]
    totals = accumulate(files[name].size_bytes for name in names)
    return [name for name, total in zip(names, totals, strict=True) if total <= _MAX_BYTES]


async def _compiled(
    sources: dict[str, bytes], entries: list[str]
) -> list[tuple[str, int, str]] | None:
    """Returns None if the compiler has run out of time or memory."""
    files = {name: content.decode("latin-1") for name, content in sources.items()}
    pipe, nowhere = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
    command = sys.executable, "-I", "-S", syntax_worker.__file__
    process = await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, stderr=nowhere
    )
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(_COMPILING_S):
                output, _ = await process.communicate(json.dumps([files, entries]).encode())
                return None if process.returncode else list(json.loads(output))
        return None
    finally:
        if process.returncode is None:
            process.kill()


def _first_allowed_by(line: bytes) -> str:
    """Returns the version of a later Python than this one whose syntax the line may be, or ""."""
    later = (version for version in _NEWER if version > sys.version_info[:2])
    version = next((each for each in later if re.search(_NEWER[each], line, re.VERBOSE)), ())
    return ".".join(map(str, version))
