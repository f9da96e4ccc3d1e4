"""Adds one revision's files to the cache as they arrive."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from sidecar.storage.cache.blobs import hash_of
from sidecar.storage.cache.holdings import Holdings, by_origin
from sidecar.storage.cache.limit import DiskLimit
from sidecar.storage.cache.manifest import Manifest, StoredFile
from sidecar.storage.cache.room import require_room
from sidecar.storage.cache.unfinished import Unfinished, stored_bytes
from sidecar.storage.files import BY_CONTENT, digest_of, hash_in
from sidecar.storage.progress import Progress
from sidecar.storage.threads import SMALL_BYTES, Stop, reading, writing


class Intake:
    """It keeps the files from eviction until it is closed."""

    def __init__(
        self,
        holdings: Holdings,
        folder: Path,
        unfinished: Unfinished | None,
        progress: Progress,
        under_way: Sequence[Progress],
        limit: DiskLimit,
    ) -> None:
        self._holdings, self._unfinished, self._limit = holdings, unfinished, limit
        self.progress, self._under_way = progress, under_way
        self.folder = folder  # It is removed at the end, with whatever it holds.
        self.is_for_load = True  # Whether a copy's folder will be made from the files.
        self.held: set[str] = set()
        self.stored: set[str] = set()  # The files that it has added, and hashed as they came.
        self._learnt: dict[str, StoredFile] = {}
        self._origins: dict[str, str] = {}  # The reverse of that.
        self._claimed: set[str] | None = None  # Its partial files, once a download has begun.

    async def learn(self, manifest: Manifest) -> None:
        """Notes the origins of a peer's files, in case the rest must come from the source."""
        learnt = await reading(lambda _: by_origin(manifest.files.values()))
        self._learnt |= learnt
        self._origins |= await reading(lambda _: {e.sha256: e.origin for e in learnt.values()})

    def known(self, origin: str) -> StoredFile | None:
        return self._learnt.get(origin) or self._holdings.by_origin.get(origin)

    async def missing(self, blobs: Mapping[str, int]) -> dict[str, int]:
        """Keeps these files from eviction, and returns those that the cache lacks."""
        self._hold(blobs)
        return await self._holdings.absent(blobs)

    async def expect(
        self,
        source: str,
        lacking: Mapping[str, int],
        total_bytes: int,
        peer: str = "",
        is_archive: bool = False,
    ) -> None:
        """Begins a download, or raises `DiskFull`. `lacking` has each file's size, under a key that
        stands for its content. Whatever earlier tries have left that is neither among those nor
        held by `missing` is dropped."""
        lacking_bytes = sum(lacking.values())
        if not lacking_bytes:
            return
        large = [key for key, size_bytes in lacking.items() if size_bytes > SMALL_BYTES]
        if self._unfinished:
            names = {digest_of([key]) for key in large}
            self._claimed = await self._unfinished.begin(self, names, self.held)
            await self._holdings.remove_unused()
        found = await reading(lambda _: {at: stored_bytes(at) for at in map(self.place, large)})
        others = (each for each in self._under_way if each is not self.progress)
        needs = {
            "to fetch it": lacking_bytes - sum(found.values()),
            "for other downloads": sum(each.total_bytes - each.done_bytes for each in others),
            "or more to unpack it": total_bytes if self.is_for_load and is_archive else 0,
        }
        copy_bytes = total_bytes if self.is_for_load and not is_archive else 0
        self.progress.begin(peer, total_bytes, total_bytes - lacking_bytes, found)
        await writing(lambda _: require_room(self.folder, source, needs, copy_bytes))
        await self._limit.require(source, {**needs, "for the copy that is loaded": copy_bytes})

    def place(self, key: str) -> Path:
        """Returns where an expected file arrives. It may hold what an earlier try has brought."""
        name = digest_of([key])
        if self._unfinished and name in (self._claimed or ()):
            return self._unfinished.folder / name
        return self.folder / name

    async def add(self, file: Path, sha256: str = "") -> str:
        """Moves a file into the cache, and returns its hash."""
        return (await self.add_all([(file, sha256 and BY_CONTENT + sha256)]))[0]

    async def add_all(self, files: Sequence[tuple[Path, str]]) -> list[str]:
        """Moves files into the cache, each with its origin if any, and returns their hashes."""

        def entry(file: Path, origin: str, stop: Stop) -> StoredFile:
            return self._entry(hash_in(origin) or hash_of(file, stop), file.stat().st_size, origin)

        hashes = await self._record(await reading(lambda stop: [entry(*f, stop) for f in files]))

        def add(stop: Stop) -> list[str]:
            stop.check()
            blobs, paired = self._holdings.blobs, zip(files, hashes, strict=True)
            return [sha256 for (file, _), sha256 in paired if blobs.add(file, sha256)]

        self._note_stored(await writing(add))
        return hashes

    async def add_contents(
        self, contents: Sequence[bytes], origins: Sequence[str] = ()
    ) -> list[str]:
        """Stores the contents of small files, and returns their hashes."""

        def entries(_: Stop) -> list[StoredFile]:
            named = zip(contents, origins or [""] * len(contents), strict=True)
            return [self._entry(hashlib.sha256(c).hexdigest(), len(c), o) for c, o in named]

        def is_stored(sha256: str, content: bytes, stop: Stop) -> bool:
            stop.check()
            try:
                self._holdings.blobs.write(sha256, content)
            except FileExistsError:  # It may be spoilt, or another intake may be writing it.
                (self.folder / "small").write_bytes(content)
                return self._holdings.blobs.add(self.folder / "small", sha256)
            return True

        hashes = await self._record(await reading(entries))
        paired = zip(hashes, contents, strict=True)
        self._note_stored(
            await writing(lambda stop: [s for s, c in paired if is_stored(s, c, stop)])
        )
        self.progress.add(sum(map(len, contents)))
        return hashes

    def _entry(self, sha256: str, size_bytes: int, origin: str) -> StoredFile:
        if not origin or hash_in(origin):
            origin = self._origins.get(sha256, "")
        return StoredFile(sha256, size_bytes, False, origin)

    async def _record(self, entries: Sequence[StoredFile]) -> list[str]:
        """Notes files before they are stored, so that a crash in between loses none."""
        hashes = [entry.sha256 for entry in entries]
        self._hold(hashes)
        if entries and self._unfinished and self._claimed is not None:
            await self._unfinished.record(entries)
        return hashes

    def _note_stored(self, hashes: Sequence[str]) -> None:
        self.stored.update(hashes)
        own = 1 if self._claimed is None else 2  # Its unfinished download is a user too.
        self._holdings.note_rewritten(sha for sha in hashes if self._holdings.users[sha] > own)

    def _hold(self, hashes: Iterable[str]) -> None:
        new = set(hashes) - self.held
        self.held |= new
        self._holdings.users.update(new)
