"""Inspects sources and fetches their files."""

import posixpath
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from mesh import humanize
from mesh.spec import Recipe
from mesh.state import Part, Revision, Role
from sidecar.storage import archives, deadline, local
from sidecar.storage.clients import Clients
from sidecar.storage.errors import SourceError, changed, explained
from sidecar.storage.fence import Fenced
from sidecar.storage.files import File, Store, Tree, digest_of, is_version
from sidecar.storage.layout import Folder, described
from sidecar.storage.sources import child_source, located
from sidecar.storage.survey import Survey, opened, survey, with_steps
from sidecar.storage.threads import Stop, in_parallel, reading, temporary_folder, writing
from sidecar.triton import config


@dataclass(frozen=True, slots=True)
class Inspected:
    digest: str
    parts: tuple[Part, ...]  # The main one, then steps and helpers, each after its own steps.


class Storage:
    """Every method raises `SourceError` and nothing else, and leaves `scratch` as it found it."""

    def __init__(
        self,
        scratch: Path,
        *,
        config_dir: Path | None = None,
        stall_timeout_s: float = 60,
        max_unpacked_bytes: int = 100 * 2**30,
        allowed: Sequence[str] = (),
        timeout_s: float = 900,
    ) -> None:
        self._allowed, self._timeout_s = allowed, timeout_s
        self._scratch = scratch
        self._limit_bytes = max_unpacked_bytes
        self._local = local.LocalStore(local.Hashes(), stall_timeout_s)
        self._clients = Clients(config_dir, stall_timeout_s, max_unpacked_bytes)

    async def permit(self, revision: Revision) -> None:
        """Files that are still on disk from an earlier load must pass the fence too."""
        if self._allowed:
            recipe = revision.recipe
            async with self._reading(recipe.source):
                store, path = await self._open(recipe.source, recipe.storage_key)
                assert isinstance(store, Fenced)
                await store.check(path)
                for helper in recipe.helpers:
                    await store.check(posixpath.join(posixpath.dirname(path), helper))

    async def probe(self, recipe: Recipe) -> None:
        """Check that a source can be reached, without reading its files."""
        async with self._reading(recipe.source):
            store, path = await self._open(recipe.source, recipe.storage_key)
            if not await store.file(path) and not any(await store.children(path)):
                raise store.missing(path)

    async def digest(self, recipe: Recipe) -> str:
        """Files that `inspect` would refuse have a digest too, so their repair can be seen."""
        async with self._reading(recipe.source):
            store, path = await self._open(recipe.source, recipe.storage_key)
            return (await survey(store, path, recipe.helpers)).digest

    async def inspect(self, model: str, recipe: Recipe, known_digest: str = "") -> Inspected:
        """Downloads only configs and archives. Has no parts if the digest is `known_digest`."""
        async with self._reading(recipe.source):
            store, path = await self._open(recipe.source, recipe.storage_key)
            found = await survey(store, path, recipe.helpers)
            if found.digest == known_digest:
                return Inspected(known_digest, ())
            self._check_size(store.url(path), found)
            async with self._folders(model, store, found, self._scratch, hollow=True) as (every, _):
                parts = await reading(lambda _: _parts(every, model))
            return Inspected(found.digest, parts)

    async def fetch(self, model: str, revision: Revision, into: Path) -> None:
        """Writes `into/<part>/` for every part. After a failure the caller removes `into`."""
        recipe = revision.recipe
        async with self._reading(recipe.source):
            store, path = await self._open(recipe.source, recipe.storage_key)
            found = await survey(store, path, recipe.helpers)
            if found.digest != revision.digest:
                raise changed(store.url(path))
            self._check_size(store.url(path), found)
            async with self._folders(model, store, found, into, hollow=False) as (every, unpacked):
                files = await writing(lambda stop: _lay_out(model, every, unpacked, into, stop))
            await store.download(files)
            # Each file was checked as it came. This sees the ones that were added meanwhile.
            if (await survey(store, path, recipe.helpers)).digest != revision.digest:
                raise changed(store.url(path))

    async def list_models(self, repository: str, storage_key: str = "") -> list[tuple[str, str]]:
        """The name and source of each folder that has a config or a version."""
        async with self._reading(repository):
            store, path = await self._open(repository, storage_key)
            folders, files = await store.children(path)
            if not folders and not files:
                raise store.missing(path)
            if config.FILE_NAME in files:
                raise SourceError(
                    f"{store.url(path)} is one model, not a repository. Name the folder above it."
                )
            models = []

            async def look(name: str) -> None:
                inner, files = await store.children(posixpath.join(path, name))
                if config.FILE_NAME in files or any(map(is_version, inner)):
                    models.append((name, child_source(repository, name)))

            names = (name for name in folders if name[0] != "." and name != "lost+found")
            await in_parallel(names, look)
            return sorted(models)

    @asynccontextmanager
    async def _reading(self, source: str) -> AsyncIterator[None]:
        with explained(source):
            async with deadline.limited(source, self._timeout_s):
                yield

    async def _open(self, source: str, storage_key: str) -> tuple[Store, str]:
        try:
            location = located(source, storage_key)
        except ValueError as error:
            raise SourceError(str(error)) from None
        store: Store = self._local
        path = location.path
        if location.scheme != "file":
            store, path = await reading(lambda _: self._clients.open(location, storage_key))
        return (Fenced(store, self._allowed) if self._allowed else store), path

    def _check_size(self, url: str, found: Survey) -> None:
        if found.size_bytes > self._limit_bytes:
            raise SourceError(
                f"{url} holds {humanize.size(found.size_bytes)}, over the limit of "
                f"{humanize.size(self._limit_bytes)}. Raise --max-model-size if that is meant."
            )

    @asynccontextmanager
    async def _folders(
        self, model: str, store: Store, found: Survey, parent: Path, *, hollow: bool
    ) -> AsyncIterator[tuple[tuple[Folder, ...], bool]]:
        """Every folder, and whether the main one and its steps lie unpacked below `parent`."""
        if (archive := found.archive) is None:
            yield found.folders, False
            return
        url = store.url(archive.path)
        async with temporary_folder(parent) as root:
            async with temporary_folder(self._scratch) as packed:
                await store.download([(archive, packed / "archive")])

                def unpack(stop: Stop) -> Path:
                    unpacker = archives.Unpacker(url, root, self._limit_bytes, hollow, stop)
                    unpacker.unpack(packed / "archive")
                    return archives.main_folder(root, url, model)

                main = await writing(unpack)

            async def inside(name: str, role: Role) -> Folder:
                if name and main == root:
                    return await opened(name, role, f"{url}/{name}", None, _read_unpacked)
                there = main.parent / name if name else main
                tree = await reading(lambda stop: local.walk(there, lambda *_: "", stop))
                shown = url if there == root else f"{url}/{there.relative_to(root)}"
                tree = tree if name else tree or Tree({})
                folder = await opened(name, role, shown, tree, _read_unpacked)
                return replace(folder, digest=digest_of((archive.tag, name)))

            yield await with_steps(await inside("", Role.MAIN), inside, found.folders), True


def _parts(folders: tuple[Folder, ...], model: str) -> tuple[Part, ...]:
    try:
        return tuple(described(folder, model) for folder in folders)
    except SourceError as flaw:
        raise SourceError(str(flaw), lasting=True) from None


async def _read_unpacked(file: File) -> bytes:
    return await reading(lambda _: Path(file.path).read_bytes())


def _lay_out(
    model: str, folders: tuple[Folder, ...], unpacked: bool, into: Path, stop: Stop
) -> list[tuple[File, Path]]:
    """Makes every folder and moves unpacked files into place. Returns what is still to come."""
    wanted = []
    for folder in folders:
        root = into / described(folder, model).name
        inner = {*folder.tree.folders, *map(posixpath.dirname, folder.tree.files)}
        for name in inner if folder.tree.versions() else {*inner, "1"}:
            stop.check()
            (root / name).mkdir(parents=True, exist_ok=True)
        for name, file in folder.tree.files.items():
            stop.check()
            if unpacked and folder.role is not Role.HELPER:
                Path(file.path).rename(root / name)
            else:
                wanted.append((file, root / name))
    return wanted
