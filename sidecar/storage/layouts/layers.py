"""Unpacks the layers of an OCI artifact or image on top of each other, the lowest first."""

import posixpath
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

import zstandard

from sidecar.storage.errors import SourceError, refusal
from sidecar.storage.files import START_BYTES, Layer, Layered, leaves_folder, with_parents
from sidecar.storage.layouts.archives import Tar, Unpacker

_ZSTD = b"\x28\xb5\x2f\xfd"
_WHITEOUT = ".wh."  # The rest of such a name is removed from the layers below.
_OPAQUE = ".wh..wh..opq"  # Everything in its folder is removed from the layers below.


class LayerUnpacker(Unpacker):
    """Of an image, only the model's folder is written, and only that counts towards the limits."""

    def unpack_layers(self, layered: Layered, blobs: dict[str, Path]) -> None:
        """`blobs` has each layer's file, by its digest."""
        self._top = layered.top
        with self._explained():
            for layer in layered.layers:
                self._in_layer: set[str] = set()  # A whiteout spares its own layer's entries.
                with blobs[layer.blob.tag].open("rb") as blob:
                    if layer.is_tar:
                        self._layer(layer, blob)
                    elif name := self._placed(layer.path, layer.blob.size_bytes):
                        self._file(name, self._stop.blocks(blob), layer.blob.size_bytes, 0)
            if self._top and not any(self._into.iterdir()):
                raise refusal(
                    f"{self._url} is an image with no files in /{self._top}. Copy the model there."
                )
            self._make_links()

    def _layer(self, layer: Layer, blob: IO[bytes]) -> None:
        with self._opened(blob) as tar:
            while entry := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # An image may have millions.
                self._stop.check()
                content = tar.extractfile(entry) if entry.isreg() else None
                blocks = self._stop.blocks(content) if content else iter(())
                self._entry(layer, entry, blocks)
                for _ in blocks:
                    pass  # tarfile would skip what is left in one call that cannot be stopped.

    @contextmanager
    def _opened(self, blob: IO[bytes]) -> Iterator[tarfile.TarFile]:
        start = blob.read(START_BYTES)
        blob.seek(0)
        try:
            if start.startswith(_ZSTD):
                stream = zstandard.ZstdDecompressor().stream_reader(blob, read_across_frames=True)
                tar: Tar | None = Tar(None, "r", cast(IO[bytes], stream))
            else:
                tar = Tar.opened(blob, start)
            if tar is None:
                raise tarfile.TarError("a layer is no tar")
            with tar:
                yield tar
        except zstandard.ZstdError as error:
            raise tarfile.TarError(error) from None

    def _entry(self, layer: Layer, entry: tarfile.TarInfo, blocks: Iterator[bytes]) -> None:
        path = _path_in(layer, entry.name)
        folder, last = posixpath.split(path)
        if self._top and last.startswith(_WHITEOUT):
            hidden = folder if last == _OPAQUE else posixpath.join(folder, last[len(_WHITEOUT) :])
            name = "" if last == _OPAQUE and not folder else self._below_top(hidden)
            if name is not None and not {".", ".."} & set(name.split("/")):
                self._remove(name)
        elif (name := self._below_top(path)) == "" and not entry.isdir():
            raise self._refusal(f"has a link or a file in place of the folder /{self._top}")
        elif name and (name := self._placed(name, entry.size, entry.isdir())):
            if entry.isdir():
                self._folder(name)
            elif entry.isreg():
                self._file(name, blocks, entry.size, entry.mode)
            elif entry.issym():
                self._symbolic_link(name, posixpath.join("/", folder, entry.linkname))
            elif entry.islnk():
                self._hard_link(name, _path_in(layer, entry.linkname))
            else:
                raise self._refusal(f"holds {entry.name!r}, which is neither file nor folder")

    def _below_top(self, path: str) -> str | None:
        """Returns None for a path that is no part of the model."""
        if not self._top:
            return path
        top, _, below = path.partition("/")
        return below if top == self._top else None

    def _placed(self, path: str, size_bytes: int, is_folder: bool = False) -> str:
        """Clears an entry's place, and returns its name, or "" if it is left out."""
        if name := self._admitted(path, 0):
            if not (was_folder := (self._into / name).is_dir()):
                self._in_layer.discard(name)
            if not (is_folder and was_folder):
                self._remove(name)
            self._admitted_bytes(size_bytes)
            self._in_layer.update(with_parents(name))
        return name

    def _remove(self, name: str) -> None:
        path, is_kept = self._into / name, not name or name in self._in_layer
        if path.is_dir():
            for inner in list(path.iterdir()):
                self._stop.check()
                self._remove(posixpath.join(name, inner.name))
            if not is_kept:
                path.rmdir()
                self._folders.discard(name)
        elif path.exists() and not is_kept:
            self._total_bytes -= path.stat().st_size
            self.links.pop(name, None)
            path.unlink()

    def _symbolic_link(self, name: str, target: str) -> None:
        """An empty file holds the link's place, so that a later layer can remove it."""
        inside = self._below_top(posixpath.normpath(target).lstrip("/"))
        self._file(name, iter(()), 0, 0)
        self.links[name] = target if inside is None else inside or "."

    def _hard_link(self, name: str, target: str) -> None:
        """It keeps the content, also if a later layer removes or replaces the first name."""
        inside = self._below_top(target)
        if not inside or leaves_folder(inside) or not (first := self._into / inside).is_file():
            raise self._refusal(f"holds the link {name!r}, which leads to no file in it")
        self._admitted_bytes(first.stat().st_size)
        self._folder(posixpath.dirname(name))
        (self._into / name).hardlink_to(first)
        if inside in self.links:
            self.links[name] = self.links[inside]

    def _refusal(self, why: str) -> SourceError:
        where = f"{self._url}, under /{self._top}," if self._top else self._url
        return refusal(f"{where} {why}. Build and push it again.")


def _path_in(layer: Layer, entry: str) -> str:
    """Returns an entry's path. Some tools pack a file without the folders of its layer's path."""
    path = "/".join(name for name in entry.split("/") if name not in ("", "."))
    folder, last = posixpath.split(layer.path)
    is_short = path.partition("/")[0] == last != layer.path.partition("/")[0]
    return f"{folder}/{path}" if is_short else path
