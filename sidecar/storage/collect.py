"""Brings the files of a survey into the cache, and downloads only those that are nowhere nearer."""

import posixpath
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from sidecar.storage.cache import Intake
from sidecar.storage.files import BY_CONTENT, File, Store, behind_link
from sidecar.storage.layout import Folder
from sidecar.storage.manifest import Entry, Manifest
from sidecar.storage.threads import in_parallel, reading, writing

Borrow = Callable[
    [set[str]], Awaitable[None]
]  # Tries to get the files of these origins from peers.


async def collected(
    model: str,
    digest: str,
    folders: Sequence[Folder],
    store: Store,
    unpacked: Path | None,
    intake: Intake,
    borrow: Borrow | None,
) -> Manifest:
    """Files whose path is under `unpacked` have come out of an archive."""
    files, links, made = await reading(lambda _: _listing(model, folders))
    here = {n for n, f in files.items() if f.content is not None or _is_under(f, unpacked)}
    origins = {name: store.origin(file) for name, file in files.items() if name not in here}

    entries = await _at_hand(files, origins, intake)
    if borrow and (lacking := {o for name, o in origins.items() if o and name not in entries}):
        await borrow(lacking)
        entries = await _at_hand(files, origins, intake)

    # One name stands for all that have its content.
    first = {
        origins.get(name) or files[name].path or name: name for name in files if name not in entries
    }
    targets = {name: intake.folder / f"file-{number}" for number, name in enumerate(first.values())}
    await store.download([(files[name], at) for name, at in targets.items() if name not in here])
    hashes: dict[str, str] = {}

    async def add(name: str) -> None:
        file, target, origin = files[name], targets[name], origins.get(name, "")
        if name in here:
            await writing(lambda _: _place(file, target))
        if not target.is_dir():  # An empty object can turn out to mark a folder.
            checked = origin.removeprefix(BY_CONTENT) if origin.startswith(BY_CONTENT) else ""
            hashes[name] = await intake.add(target, checked)

    await in_parallel(targets, add)
    for name, file in files.items():
        if name not in entries:
            origin = origins.get(name, "")
            if sha256 := hashes.get(first[origin or file.path or name]):
                entries[name] = Entry(sha256, file.size_bytes, file.executable, origin)
            else:
                made.add(name)
    return Manifest(digest, entries, links, tuple(sorted(made)))


def _listing(
    model: str, folders: Sequence[Folder]
) -> tuple[dict[str, File], dict[str, str], set[str]]:
    files: dict[str, File] = {}
    links: dict[str, str] = {}
    made: set[str] = set()
    for folder in folders:
        top, tree = folder.name or model, folder.tree

        def path(name: str, top: str = top) -> str:
            return posixpath.normpath(f"{top}/{name}")

        files |= {path(n): f for n, f in tree.files.items() if not behind_link(n, tree.links)}
        links |= {path(name): path(target) for name, target in tree.links.items()}
        made |= {path(name) for name in tree.folders if not behind_link(name, tree.links)}
        if not (folder.plain or tree.versions()):
            made.add(path("1"))  # An ensemble's, which git and buckets lose.
    return files, links, made


async def _at_hand(
    files: dict[str, File], origins: dict[str, str], intake: Intake
) -> dict[str, Entry]:
    known = {}
    for name, origin in origins.items():
        file, entry = files[name], intake.known(origin)
        sha256 = origin.removeprefix(BY_CONTENT) if origin.startswith(BY_CONTENT) else ""
        if sha256 := sha256 or (entry.sha256 if entry else ""):
            known[name] = Entry(sha256, file.size_bytes, file.executable, origin)
    missing = await intake.missing({entry.sha256: entry.size_bytes for entry in known.values()})
    return {name: entry for name, entry in known.items() if entry.sha256 not in missing}


def _is_under(file: File, folder: Path | None) -> bool:
    return folder is not None and file.path.startswith(f"{folder}/")


def _place(file: File, target: Path) -> None:
    if file.content is not None:
        target.write_bytes(file.content)
    else:
        Path(file.path).rename(target)
