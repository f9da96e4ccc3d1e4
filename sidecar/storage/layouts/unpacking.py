"""Finds the model's own folder, its steps and the files that they name in an archive."""

import os
import posixpath
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from mesh.spec import Recipe
from mesh.state import Role
from sidecar.storage.cache import Intake
from sidecar.storage.cache.room import require_room
from sidecar.storage.errors import SourceError
from sidecar.storage.files import UNPACKED, File, Layered, Tree, digest_of, has_clutter, is_version
from sidecar.storage.layouts import checkpoints, classical, classical_choice, config, formats
from sidecar.storage.layouts.archives import Unpacker
from sidecar.storage.layouts.classical_files import kind_of
from sidecar.storage.layouts.folder import Folder, bare_file_place
from sidecar.storage.layouts.layers import LayerUnpacker
from sidecar.storage.layouts.survey import named_by, opened, with_steps
from sidecar.storage.sources import local
from sidecar.storage.sources.store import Store
from sidecar.storage.threads import Stop, reading, temporary_folder, writing


@dataclass(slots=True)
class Unpacking:
    store: Store
    archive: File
    root: Path  # The real path of the empty folder that the archive is unpacked into.
    config_name: str
    recipe: Recipe
    _has_links: bool = False

    async def unpack(
        self, model: str, limit_bytes: int, hollow: bool, intake: Intake | None
    ) -> Path:
        """Downloads and unpacks the archive, and returns the model's own folder. With an `intake`,
        the download outlasts a try that fails."""
        archive, url = self.archive, self._url(self.root)
        blobs = (
            [each.blob for each in archive.layers] if isinstance(archive, Layered) else [archive]
        )
        pieces = {self.store.origin(blob): blob for blob in blobs}

        def unpack(stop: Stop) -> None:
            unpacker: Unpacker
            if isinstance(archive, Layered):
                unpacker = LayerUnpacker(url, self.root, limit_bytes, hollow, stop)
                unpacker.unpack_layers(archive, {blob.tag: at for blob, at in packed})
            else:
                unpacker = Unpacker(url, self.root, limit_bytes, hollow, stop)
                unpacker.unpack(packed[0][1], self.recipe.format)
            self._has_links = bool(unpacker.links)

        async with temporary_folder(self.root.parent) as spare:
            sizes = {origin: blob.size_bytes for origin, blob in pieces.items()}
            total_bytes = sum(sizes.values())
            if intake:
                await intake.expect(url, sizes, total_bytes, is_archive=True)
            else:
                await writing(lambda _: require_room(spare, url, {"to fetch it": total_bytes}, 0))
            packed = [
                (blob, intake.place(origin) if intake else spare / digest_of([origin]))
                for origin, blob in pieces.items()
            ]
            await self.store.download(packed)
            await writing(unpack)
        find = partial(_main_folder, self.root, url, model)
        main = await reading(lambda _: find(self.recipe.format))
        if await reading(lambda _: _may_be_classical(main, self.recipe.format)):
            tree = await reading(partial(self._walk, main)) or Tree({})
            folder = Folder("", Role.MAIN, self._url(main), tree, "")
            if not await classical.arranged(folder, self.recipe, self.store):
                return await reading(lambda _: find(formats.ANY_OF_TRITONS))
        return main

    async def folders(self, main: Path, beside: tuple[Folder, ...]) -> tuple[Folder, ...]:
        """Returns the archive's folders, together with those that lie `beside` the archive."""

        async def model(name: str, role: Role) -> Folder:
            there = main.parent / name if name else main
            if name and main == self.root:
                return await opened(self.store, name, role, self._url(main / name), None)
            tree = await reading(partial(self._walk, there)) or (None if name else Tree({}))
            url, recipe = self._url(there), None if name else self.recipe
            folder = await opened(self.store, name, role, url, tree, self.config_name, recipe)
            return replace(folder, digest=digest_of((self.archive.tag, name)))

        async def plain(name: str) -> Folder | None:
            there, digest = main.parent / name, digest_of((self.archive.tag, name))
            if main == self.root or not (tree := await reading(partial(self._plain, there))):
                return None
            return Folder(name, Role.HELPER, self._url(there), tree, digest, plain=True)

        folders = await with_steps(await model("", Role.MAIN), model, beside)
        return (*folders, *await named_by(folders, plain))

    def _plain(self, path: Path, stop: Stop) -> Tree | None:
        if path.is_file():
            return Tree({"": _real(File(str(path), path.stat().st_size, UNPACKED))})
        return self._walk(path, stop)

    def _walk(self, folder: Path, stop: Stop) -> Tree | None:
        tree = local.walk(folder, lambda *_: UNPACKED, stop)
        if tree is None or not self._has_links:
            return tree
        return replace(tree, files={name: _real(file) for name, file in tree.files.items()})

    def _url(self, path: Path) -> str:
        url = self.store.url(self.archive.path)
        return url if path == self.root else f"{url}/{path.relative_to(self.root)}"


def _real(file: File) -> File:
    """Resolves links, so that a file with several names is moved into the cache only once."""
    return replace(file, path=os.path.realpath(file.path))


def _main_folder(root: Path, url: str, model: str, wanted: str) -> Path:
    """Returns the model's folder in an unpacked archive, below any folders that only wrap it."""
    while not (root / config.FILE_NAME).is_file():
        folders = {p.name: p for p in root.iterdir() if p.is_dir() and not p.name.startswith(".")}
        versions = [p for name, p in folders.items() if is_version(name)]
        if not folders or any(not (p / config.FILE_NAME).is_file() for p in versions):
            break
        if _holds_loose_model(root) or _may_be_classical(root, wanted):
            break
        stem = re.sub(r"(?i)(\.tar)?\.\w+$", "", posixpath.basename(url))
        choices = list(folders) if len(folders) == 1 else [stem, model]
        marked = [
            n for n, p in folders.items() if any((p / m).is_file() for m in classical.MARKERS)
        ]
        choices += (
            marked if len(marked) == 1 and marked != ["metadata"] else []
        )  # That is MLflow's.
        if not (chosen := next((name for name in choices if name in folders), "")):
            raise SourceError(
                f"{url} holds several folders ({', '.join(sorted(folders)[:5])}). "
                "Name the archive or the model after the one to serve."
            )
        root = folders[chosen]
    return root


def _may_be_classical(folder: Path, wanted: str) -> bool:
    """Tells whether a folder has more than wrapping: such a model's file, or a module for one."""
    files = [p for p in folder.iterdir() if p.is_file() and not p.name.startswith(".")]

    def counts(path: Path) -> bool:
        kind = kind_of(path.name, classical_choice.start_of(path))
        return path.name in classical.MARKERS or path.suffix == ".py" or bool(kind and kind.format)

    if not (classical.is_open_to(wanted) and any(map(counts, files))):
        return False
    inner = (path.name for path in folder.glob("*/**/*"))
    is_marked = any(path.name in classical.MARKERS for path in files)
    tritons = {config.FILE_NAME} if is_marked else {config.FILE_NAME, "model.py"}
    return tritons.isdisjoint(inner)


def _holds_loose_model(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir() if path.is_file() and path.suffix != ".py"]
    has_model = any(name == "saved_model.pb" or bare_file_place(name) for name in names)
    if not (has_model or checkpoints.is_among(names)):
        return False
    inner = (path.relative_to(folder) for path in folder.rglob("*"))
    kept = (path.name for path in inner if not has_clutter(str(path)))
    return not any(name == config.FILE_NAME or is_version(name) for name in kept)
