"""Unpacks tar and zip files. No entry lands, and no link leads, outside the target folder."""

import lzma
import os
import posixpath
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from mesh import humanize
from mesh.sources import azure_account
from sidecar.storage import impostors
from sidecar.storage.errors import SourceError, refusal
from sidecar.storage.files import (
    BLOCK_BYTES,
    MAX_DEPTH,
    MAX_FILES,
    START_BYTES,
    behind_link,
    has_clutter,
    leaves_folder,
    too_deep,
    too_many_files,
)
from sidecar.storage.layouts import classical_files, zips
from sidecar.storage.layouts.folder import BARE_SUFFIXES, bare_file_place
from sidecar.storage.threads import Stop

SUFFIXES = (
    *(".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tbz", ".tar.lzma", ".tlz"),
    *(".tar", ".zip"),
)
ALL_SUFFIXES = " ".join((*SUFFIXES, *BARE_SUFFIXES, ".joblib .pkl .json .ubj .bst .txt"))

_MAX_LINK_BYTES = 4096
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error)


def is_expected_at(source: str) -> bool:
    """Guesses from its name whether a source is an archive, as most web addresses must be."""
    path = source.lower()
    if path.startswith(("http://", "https://")) and not azure_account(source):
        path = path.partition("?")[0]
        return not (bare_file_place(path) or path.endswith(classical_files.SUFFIXES))
    return path.startswith("oci://") or path.endswith(SUFFIXES)


class Unpacker:
    """If `hollow`, large files get their size and their start, which is enough to inspect them."""

    def __init__(self, url: str, into: Path, limit_bytes: int, hollow: bool, stop: Stop) -> None:
        self._url, self._into, self._hollow, self._stop = url, into, hollow, stop
        self._limit_bytes = limit_bytes
        self._total_bytes = self._entries = 0
        self.links: dict[str, str] = {}  # The target of each link, by its name.
        self._folders: set[str] = set()

    def unpack(self, archive: Path, assumed: str = "") -> None:
        """A file that is no archive is kept if it is a model, or `assumed` is a format for one."""
        assumed = "" if self._url.lower().endswith(SUFFIXES) else assumed
        with archive.open("rb") as file, self._explained():
            start = file.peek()[:START_BYTES]
            # A tar is tried first, as one that ends in a zip, such as model.pt, passes for one.
            if tar := Tar.opened(file, start):
                self._tar(tar)
            elif zipfile.is_zipfile(file):
                self._zip(file)
            elif (kind := classical_files.kind_of("", start, assumed)) and kind.format:
                file.seek(0)
                self._file(kind.place, self._stop.blocks(file), archive.stat().st_size, 0)
            elif words := impostors.no_archive(start):
                raise refusal(f"{self._url} {words}")
            else:
                raise refusal(
                    f"{self._url} is damaged or no archive. Name a model's folder, or a whole "
                    f"file that ends in one of {ALL_SUFFIXES}"
                )
            self._make_links()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (FileExistsError, IsADirectoryError, NotADirectoryError):
            raise self._refusal("holds a file and a folder of the same name") from None
        except (*_DAMAGE, EOFError, NotImplementedError, OSError) as error:
            if isinstance(error, OSError) and error.errno:
                raise  # The disk has failed. The errors of gzip and bz2 have no number.
            raise self._refusal(f"is damaged or no archive ({error})") from None

    def _tar(self, tar: tarfile.TarFile) -> None:
        with tar:
            for entry in tar:
                name = self._admitted(entry.name, entry.size)
                if entry.isdir():
                    self._folder(name)
                elif entry.issym():
                    self._link(name, posixpath.dirname(name), entry.linkname)
                elif entry.islnk():
                    self._link(name, "", entry.linkname)
                elif content := entry.isreg() and tar.extractfile(entry):
                    self._file(name, self._stop.blocks(content), entry.size, entry.mode)
                    for _ in self._stop.blocks(content):
                        pass  # tarfile would skip what is left in one call that cannot be stopped.
                else:
                    raise self._refusal(f"holds {entry.name!r}, which is neither file nor folder")
            for rest in self._stop.blocks(cast(IO[bytes], tar.fileobj)):  # The checksum comes last.
                self._admitted("", len(rest) if len(rest) == BLOCK_BYTES else 0)

    def _zip(self, stream: IO[bytes]) -> None:
        with zipfile.ZipFile(stream) as archive:
            from_a_mac = any(name.startswith("__MACOSX/") for name in archive.namelist())
            for entry in archive.infolist():
                written = zips.name_of(entry, from_a_mac)
                name, mode = self._admitted(written, entry.file_size), entry.external_attr >> 16
                if entry.flag_bits & 1:
                    raise self._refusal("is encrypted")
                if entry.compress_type not in zips.METHODS:
                    raise self._refusal(
                        "is compressed with a method other than deflate, bzip2 and LZMA, "
                        "such as the Deflate64 that Windows uses for large files"
                    )
                blocks = zips.blocks(archive, entry, self._stop)
                if written.endswith("/"):
                    self._folder(name)
                elif stat.S_ISLNK(mode):
                    target = os.fsdecode(next(blocks, b"")[:_MAX_LINK_BYTES])
                    self._link(name, posixpath.dirname(name), target)
                else:
                    self._file(name, blocks, entry.file_size, mode)

    def _admitted(self, name: str, size_bytes: int) -> str:
        """Checks an entry against the limits, and returns its place, or "" if it is left out."""
        self._stop.check()
        name = "" if name == "/" else name  # Some sharing sites list the top folder so.
        if leaves_folder(name) or size_bytes < 0:
            raise self._refusal(f"holds {name!r}, which would land outside the model's folder")
        if name.count("/") > MAX_DEPTH:
            raise too_deep(self._url)
        self._entries += 1
        if self._entries > MAX_FILES:
            raise too_many_files(self._url)
        self._admitted_bytes(size_bytes)
        name = "/".join(part for part in name.split("/") if part not in ("", "."))
        # A link may lead into a clone's history, so that is left out only after the unpacking.
        return "" if has_clutter(name, keeps_history=True) else name

    def _admitted_bytes(self, size_bytes: int) -> None:
        self._total_bytes += size_bytes
        if self._total_bytes > self._limit_bytes:
            raise SourceError(
                f"{self._url} unpacks to more than {humanize.size(self._limit_bytes)}. "
                "Raise --max-model-size if that is meant."
            )

    def _folder(self, name: str) -> None:
        if name not in self._folders:
            (self._into / name).mkdir(parents=True, exist_ok=True)
            self._folders.add(name)

    def _file(self, name: str, blocks: Iterator[bytes], size_bytes: int, mode: int) -> None:
        if name:
            self._folder(posixpath.dirname(name))
            self.links.pop(name, None)
            with (self._into / name).open("wb") as out:
                if self._hollow and not name.endswith(".pbtxt") and size_bytes > BLOCK_BYTES:
                    out.write(next(blocks, b"")[:START_BYTES])
                    out.truncate(size_bytes)
                else:
                    out.writelines(blocks)
            if mode & stat.S_IXUSR:
                (self._into / name).chmod(0o755)

    def _link(self, name: str, base: str, target: str) -> None:
        if name:
            self.links[name] = posixpath.normpath(posixpath.join(base, target))

    def _make_links(self) -> None:
        """Makes the links after all files, so that nothing is ever written through a link."""
        links = self.links
        for name in links:
            self._folder(posixpath.dirname(name))
        for name, target in links.items():
            for _ in range(40):
                target = links.get(target, target)
            nested = behind_link(posixpath.dirname(name), links) or behind_link(target, links)
            if leaves_folder(target) or nested or not (self._into / target).exists():
                raise self._refusal(f"holds the link {name!r}, which leads to no file in it")
            self._admitted(name, (self._into / target).stat().st_size)  # It may be copied.
            (self._into / name).unlink(missing_ok=True)
            (self._into / name).symlink_to(
                posixpath.relpath(target, posixpath.dirname(name) or ".")
            )

    def _refusal(self, why: str) -> SourceError:
        return refusal(f"{self._url} {why}. Pack the model's folder again.")


class Tar(tarfile.TarFile):
    """A tar of any compression, whose headers cannot claim more than a bounded amount of memory."""

    def __init__(self, name: Any, mode: Any, fileobj: Any, **options: Any) -> None:
        super().__init__(name, mode, cast(IO[bytes], _SmallReads(fileobj)), **options)

    @classmethod
    def opened(cls, file: IO[bytes], start: bytes) -> "Tar | None":
        try:  # tarfile gives LZMA no limit on memory, so the header is first tried with one.
            lzma.LZMADecompressor(memlimit=zips.LZMA_MEMORY_BYTES).decompress(start, 1)
        except lzma.LZMAError as error:
            if "Memory usage" in str(error):
                raise
        try:
            return cls.open(fileobj=file, mode="r:*")
        except tarfile.ReadError:
            return None


class _SmallReads:
    """Refuses large reads, as tarfile reads a header whole, however long it claims to be."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.close = stream, stream.close
        self.seek, self.tell, self.seekable = stream.seek, stream.tell, stream.seekable

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 2 * BLOCK_BYTES:
            raise tarfile.TarError("a header is too long")
        return self._stream.read(size)
