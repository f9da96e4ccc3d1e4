"""Brings a survey's files into the cache. It downloads only what the cache and the peers lack."""

import posixpath
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from sidecar.storage.cache import Intake
from sidecar.storage.cache.manifest import Manifest, StoredFile
from sidecar.storage.files import UNPACKED, File, behind_link, hash_in
from sidecar.storage.layouts.folder import Folder
from sidecar.storage.sources.store import Store
from sidecar.storage.threads import SMALL_BYTES, Stop, batches, in_batches, reading, writing

# Tries to get the files of these origins from peers.
Borrow = Callable[[set[str]], Awaitable[None]]


async def collected(
    model: str,
    digest: str,
    folders: Sequence[Folder],
    store: Store,
    intake: Intake,
    borrow: Borrow | None = None,
) -> Manifest:
    files, links, made = await reading(lambda _: _listing(model, folders))
    in_store = ((n, f) for n, f in files.items() if f.content is None and f.tag != UNPACKED)
    origins = await reading(lambda _: {name: store.origin(file) for name, file in in_store})
    entries = await _at_hand(files, origins, intake)

    def identity(name: str) -> str:
        return origins.get(name) or files[name].path or name

    def sizes(_: Stop) -> tuple[dict[str, int], int]:
        """Returns the size of each file that has yet to come, by its origin, and the total."""
        every = {origin: files[name].size_bytes for name, origin in origins.items() if origin}
        lacking = {origins[n]: every[origins[n]] for n in origins.keys() - entries if origins[n]}
        return lacking, sum(every.values())

    lacking, total_bytes = await reading(sizes)
    await intake.expect(folders[0].url, lacking, total_bytes)
    if borrow and lacking:
        await borrow(set(lacking))
        entries = await _at_hand(files, origins, intake)
        await intake.expect(folders[0].url, *await reading(sizes))

    def plan(_: Stop) -> tuple[list[str], dict[str, Path]]:
        """Returns the small files to read, and a place for each other distinct file."""
        names = {identity(name): name for name in files if name not in entries}.values()
        small = {n: None for n in names if n in origins and 0 < files[n].size_bytes <= SMALL_BYTES}
        others = (name for name in names if name not in small)
        return list(small), {n: _place(files[n], intake.place(identity(n))) for n in others}

    small, targets = await writing(plan)
    hashes: dict[str, str] = {}  # The hash of each identity.
    for names in batches(small, lambda name: files[name].size_bytes):
        contents = await store.read_all([files[name] for name in names])
        added = await intake.add_contents(contents, [origins[name] for name in names])
        hashes.update(zip(map(identity, names), added, strict=True))

    async def add(names: list[str]) -> None:
        await store.download([(files[name], targets[name]) for name in names if name in origins])
        # An empty object can turn out to mark a folder.
        names = await reading(
            lambda _: [n for n in names if files[n].size_bytes or targets[n].is_file()]
        )
        added = await intake.add_all([(targets[name], origins.get(name, "")) for name in names])
        hashes.update(zip(map(identity, names), added, strict=True))

    def manifest(_: Stop) -> Manifest:
        for name, file in files.items():
            if name in entries:
                continue
            if sha256 := hashes.get(identity(name)):
                entries[name] = StoredFile(
                    sha256, file.size_bytes, file.executable, origins.get(name, "")
                )
            else:
                made.add(name)
        return Manifest(digest, entries, links, tuple(sorted(made)))

    await in_batches(targets, lambda name: files[name].size_bytes, add)
    return await reading(manifest)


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
        if not (folder.plain or folder.in_workers or tree.versions()):
            made.add(path("1"))  # Git and buckets lose an ensemble's empty version folder.
    return files, links, made


async def _at_hand(
    files: dict[str, File], origins: dict[str, str], intake: Intake
) -> dict[str, StoredFile]:
    def look_up(_: Stop) -> tuple[dict[str, StoredFile], dict[str, int]]:
        known = {}
        for name, origin in origins.items():
            file, entry = files[name], intake.known(origin)
            if sha256 := hash_in(origin) or (entry.sha256 if entry else ""):
                known[name] = StoredFile(sha256, file.size_bytes, file.executable, origin)
        return known, {entry.sha256: entry.size_bytes for entry in known.values()}

    known, sizes = await reading(look_up)
    missing = await intake.missing(sizes)
    return await reading(lambda _: {n: e for n, e in known.items() if e.sha256 not in missing})


def _place(file: File, spare: Path) -> Path:
    """Returns where the cache is to take a file from. A download has yet to write it there."""
    if file.content is not None:
        spare.write_bytes(file.content)
    return Path(file.path) if file.tag == UNPACKED else spare
