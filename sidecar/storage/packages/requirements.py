"""Reads a model's requirements. uv gets only what is understood here, and never the model's file.

A line could otherwise make the sidecar read its own files, call another host, or run a build.
"""

import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from packaging.requirements import InvalidRequirement, Requirement

from mesh import backends, humanize
from mesh.state import Part
from sidecar.storage.errors import redacted, refusal
from sidecar.storage.files import BLOCK_BYTES, leaves_folder
from sidecar.storage.layouts.config import ENVIRONMENT
from sidecar.storage.layouts.folder import Folder
from sidecar.storage.sources.store import Store
from sidecar.storage.threads import Stop, reading

FILE_NAME = "requirements.txt"

_MOST_FILES = 32
_QUOTED_LENGTH = 120
_INCLUDE = re.compile(r"(-r|-c|--requirement(?=[ =])|--constraint(?=[ =]))[ =]*(.+)")
_HASH = re.compile(r" --hash[ =](\w+:[0-9a-fA-F]+)")
_HOLDS_ANYWAY = re.compile(r"--prefer-binary|--require-hashes|--only-binary[ =][\w:,.-]+")
_ARCHIVE = re.compile(r"(?i)\.(whl|zip|tar|t[gblx]z|tbz2|tar\.\w+)$")
_UPLOAD = "Upload its wheel to the index, and list it by name."
_REFUSED = {
    r"-i|-f|--(index|extra-index|no-index|find-links|trusted-host)": (
        "chooses where packages come from, which only the node's --package-index may. Remove it."
    ),
    r"-e|--editable": f"is an editable install, which would run a build. {_UPLOAD}",
    r"--pre$": "would allow any pre-release. Name the one that you need, as in name==2.0rc1.",
    r"-": "is an option that a model cannot set. Remove it.",
    r".*\$\{": "names a variable of the node's environment. Write the value in its place.",
    r"[^;]*(://|@)": f"names a URL, and packages come only from the index. {_UPLOAD}",
    r"[.~]|[^;]*[/\\]": f"names a path, and packages come only from the index. {_UPLOAD}",
}


@dataclass(slots=True)
class Requirements:
    url: str  # For messages: the first of its files, or the revision that its pins are from.
    wanted: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    is_complete: bool = False  # It lists every package that is to be installed.
    way_out: str = "Correct the file, or add the wheel to the index and retry the model."


def places(part: Part) -> list[str]:
    """Returns the paths in a part's folder at which requirements are looked for."""
    return [FILE_NAME, *(f"{version}/{FILE_NAME}" for version in part.version_numbers)]


def takes_packages(part: Part) -> bool:
    """MLflow writes the file for every model, and pins what the server itself is made of."""
    return part.backend != "mlflow" if backends.of(part).in_workers else part.backend == "python"


async def of_parts(
    model: str, parts: Sequence[Part], folders: Sequence[Folder], store: Store
) -> dict[str, Requirements]:
    """Returns the requirements of each part that has any, with those of the code that it sees."""
    by_name, found = {folder.name or model: folder for folder in folders}, {}
    for part in filter(takes_packages, parts):
        own = by_name[part.name]
        if own.config is not None and ENVIRONMENT in own.config.parameters:
            continue
        files = [(own, name) for name in places(part)]
        files += [(by_name[name], FILE_NAME) for name in part.sees if _is_code(by_name[name])]
        if files := [(folder, name) for folder, name in files if name in folder.tree.files]:
            asked = Requirements(f"{files[0][0].url}/{files[0][1]}")
            for folder, name in files:
                await _read(folder, name, store, asked)
            if asked.wanted:
                found[part.name] = asked
    return found


def _is_code(folder: Folder) -> bool:
    files = folder.tree.files
    return folder.plain and FILE_NAME in files and any(name.endswith(".py") for name in files)


async def _read(folder: Folder, first: str, store: Store, into: Requirements) -> None:
    files = [(first, False)]  # Each with whether it only constrains. The list grows as it is read.

    def parse(name: str, constrains: bool, content: bytes, _: Stop) -> None:
        for number, line in _lines(content):
            try:
                if include := _INCLUDE.fullmatch(line):
                    other = _included(folder, name, include[2]), include[1].lstrip("-")[0] == "c"
                    files.extend([other] * (other not in files))
                elif not _HOLDS_ANYWAY.fullmatch(line):
                    (into.constraints if constrains else into.wanted).append(_requirement(line))
            except ValueError as error:
                quoted = humanize.shortened(redacted(line), _QUOTED_LENGTH)
                raise refusal(f"{folder.url}/{name}, line {number}: `{quoted}` {error}") from None

    for name, constrains in files:
        if folder.tree.files[name].size_bytes > BLOCK_BYTES or len(files) > _MOST_FILES:
            raise refusal(
                f"{folder.url}/{name} is over 1 MiB, or among more than {_MOST_FILES} files of "
                "requirements. List only what the model imports."
            )
        content = await store.read(folder.tree.files[name])
        await reading(partial(parse, name, constrains, content))


def _lines(content: bytes) -> Iterator[tuple[int, str]]:
    """Yields each line with its number, without comments and joined at its backslashes."""
    text = content.decode(json.detect_encoding(content), "replace")  # PowerShell writes UTF-16.
    words: list[str] = []
    first = 0
    for number, line in enumerate((*text.splitlines(), ""), 1):
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        first = first if words else number
        words += line.removesuffix("\\").split()
        if words and not line.endswith("\\"):
            yield first, " ".join(words)
            words = []


def _included(folder: Folder, by: str, path: str) -> str:
    name = posixpath.normpath(posixpath.join(posixpath.dirname(by), path.strip("\"'")))
    if leaves_folder(name) or "://" in path:
        raise ValueError("names a file outside the model's folder. Copy its lines here.")
    if name not in folder.tree.files:
        raise ValueError("names a file that is not in the model's folder. Add it.")
    return name


def _requirement(line: str) -> str:
    for pattern, why in _REFUSED.items():
        if re.match(pattern, line):
            raise ValueError(why)
    try:
        requirement = Requirement(_HASH.sub("", line))
    except InvalidRequirement:
        raise ValueError("is no requirement. Write it like name==1.2, one to a line.") from None
    if _ARCHIVE.search(requirement.name):
        raise ValueError(f"names a file, and packages come only from the index. {_UPLOAD}")
    return " --hash=".join((str(requirement), *_HASH.findall(line)))
