"""Installs a revision's packages into the cache: once from its requirements, and again from its
pins if no node has kept the files."""

import os
import stat
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import Distribution
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from mesh import packages
from mesh.packages import Python
from mesh.state import Part, Revision
from sidecar.storage import deadline
from sidecar.storage.cache import Intake
from sidecar.storage.cache.manifest import Manifest, StoredFile
from sidecar.storage.cache.room import require_room
from sidecar.storage.errors import refusal
from sidecar.storage.files import MAX_FILES, START_BYTES, digest_of
from sidecar.storage.packages.index import Index, Interpreter, check_size
from sidecar.storage.packages.requirements import Requirements
from sidecar.storage.threads import Stop, in_batches, reading, temporary_folder, writing


class _OfPart(NamedTuple):
    pins: tuple[str, ...]
    files: Mapping[str, StoredFile]  # By their paths in the manifest.
    digest: str


@dataclass(frozen=True, slots=True)
class Installed:
    python: Python
    by_part: Mapping[str, _OfPart]  # It leaves out a part that has turned out to need nothing.

    def added_to(self, source: Revision) -> Revision:
        """Returns the revision with its new digest and parts. Its id is left to the caller."""

        def with_own(part: Part) -> Part:
            if (own := self.by_part.get(part.name)) is None:
                return part
            sees = (*part.sees, packages.folder_of(part.name))
            context = digest_of((part.context, own.digest))
            return replace(part, packages=own.pins, sees=sees, context=context)

        installed = digest_of(sorted(own.digest for own in self.by_part.values()))
        digest = packages.digest_with(source.digest, self.python, installed)
        return replace(source, digest=digest, parts=tuple(map(with_own, source.parts)))

    def manifest(self, source: Manifest, digest: str) -> Manifest:
        files = {name: file for own in self.by_part.values() for name, file in own.files.items()}
        return replace(source, digest=digest, files={**source.files, **files})


@dataclass(frozen=True, slots=True)
class Installer:
    """Its methods raise `SourceError`, or `OSError` if the disk fails."""

    index: Index
    limit_bytes: int = 100 * 2**30  # For a revision's own files and its packages together.
    timeout_s: float = 900

    async def install(
        self,
        parts: Sequence[Part],
        asked: Mapping[str, Requirements],
        interpreter: Interpreter,
        intake: Intake,
    ) -> Installed:
        by_part, left_bytes = {}, self.limit_bytes - sum(part.size_bytes for part in parts)
        for name, its in asked.items():
            async with (
                deadline.limited(f"the packages of {its.url}", self.timeout_s),
                temporary_folder(intake.folder) as work,
            ):
                run = partial(self.index.install, its, interpreter, work, left_bytes)
                folder = await writing(run)
                pins, found = await reading(partial(_contents, folder, its, interpreter))
                size_bytes = sum(status.st_size for status in found.values())
                check_size(its, size_bytes, left_bytes)
                left_bytes -= size_bytes
                if pins:
                    by_part[name] = await _stored(name, pins, folder, found, intake)
        if by_part and intake.is_for_load:
            copy_bytes = sum(f.size_bytes for own in by_part.values() for f in own.files.values())
            await writing(lambda _: require_room(intake.folder, "its packages", {}, copy_bytes))
        return Installed(interpreter.python, by_part)

    async def install_again(self, model: str, revision: Revision, intake: Intake) -> Installed:
        """Installs the versions that a revision had, and refuses any files but those it had."""
        python, parts = packages.python_in(revision.digest), revision.parts
        assert python
        lost = f"revision {revision.id}, which no node has kept,"
        afresh = f"To install them afresh, run: triton-mesh reload {model}"
        asked = {
            part.name: Requirements(lost, list(part.packages), is_complete=True, way_out=afresh)
            for part in filter(packages.has_own, parts)
        }
        if not all(each.wanted for each in asked.values()):
            raise refusal(f"the packages of {lost} were not recorded by an older planner. {afresh}")
        found = await self.install(parts, asked, Interpreter(python), intake)
        if found.added_to(packages.as_at_source(revision)).digest != revision.digest:
            raise refusal(f"the packages of {lost} now have other files at the index. {afresh}")
        return found


def _contents(
    folder: Path, asked: Requirements, interpreter: Interpreter, stop: Stop
) -> tuple[tuple[str, ...], dict[str, os.stat_result]]:
    """Returns the pins of what uv has installed, and the files to keep, by their paths."""
    pins, left_out = [], {".lock"}
    for record in sorted(folder.glob("*.dist-info")):
        package = Distribution.at(record)
        if (name := canonicalize_name(package.name)) in interpreter.shared:
            left_out.add(record.name)
            continue
        pins.append(f"{name}=={package.version}")
        if interpreter.shared:
            _require_separable(package, asked)
    found = {}
    for parent, _, names in os.walk(folder):
        stop.check()
        for path in (Path(parent, name) for name in names):
            inside, status = path.relative_to(folder), path.lstat()
            if inside.parts[0] not in left_out and stat.S_ISREG(status.st_mode):
                if inside.parts[0] != "bin" or not _starts_this_python(path):
                    found[str(inside)] = status
        if len(found) > MAX_FILES:
            raise refusal(f"the packages of {asked.url} have over {MAX_FILES:,} files. List fewer.")
    return tuple(pins), found


def _starts_this_python(script: Path) -> bool:
    """uv points a package's commands at the sidecar's Python, which the server does not have."""
    with script.open("rb") as file:
        start = file.read(START_BYTES)
    return start.startswith(b"#!") and os.fsencode(Path(sys.executable).parent) in start


def _require_separable(package: Distribution, asked: Requirements) -> None:
    for file in package.files or ():
        is_compiled = ".so" in file.suffixes
        if is_compiled or (file.suffix == ".pth" and len(file.parts) == 1):
            has = "compiled code" if is_compiled else "a .pth file"
            raise refusal(
                f"{asked.url} needs {package.name}, which has {has} ({file.name}). All models of "
                "this server share one process, where only plain Python can be kept apart. Install "
                "it on the server and reload the model, or serve it as a Python model on Triton."
            )


async def _stored(
    part: str,
    pins: tuple[str, ...],
    folder: Path,
    found: Mapping[str, os.stat_result],
    intake: Intake,
) -> _OfPart:
    top, files = packages.folder_of(part), dict[str, StoredFile]()

    async def add(names: list[str]) -> None:
        hashes = await intake.add_all([(folder / name, "") for name in names])
        for name, sha256 in zip(names, hashes, strict=True):
            runs = bool(found[name].st_mode & stat.S_IXUSR)
            files[f"{top}/{name}"] = StoredFile(sha256, found[name].st_size, runs)

    def digest(_: Stop) -> str:
        # A RECORD also lists the commands that were left out, which differ between sidecars.
        kept = (name for name in sorted(files) if not name.endswith(".dist-info/RECORD"))
        return digest_of(f"{name}\0{files[name].sha256}" for name in kept)

    await in_batches(found, lambda name: found[name].st_size, add)
    return _OfPart(pins, files, await reading(digest))
