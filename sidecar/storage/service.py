"""Inspects sources and fetches their files.

Release 0.1.0 read a source differently in two ways: it kept a clone's `.git`, and it decoded a web
address before sending it. A revision's digest does not say which way was used, so a source that
does not match a digest is read again `as_before`.
"""

import posixpath
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from mesh import engine_arguments, owner_limits, packages
from mesh.owners import Owner
from mesh.sources import PINNED_SCHEMES, Location, azure_account, is_in_mlflow, located
from mesh.spec import WORKER_FORMATS, Recipe
from mesh.state import Part, Revision
from sidecar.storage import deadline
from sidecar.storage.cache import Intake
from sidecar.storage.cache.manifest import Manifest
from sidecar.storage.collect import Borrow, collected
from sidecar.storage.errors import (
    Interrupted,
    LinkLeadsOutside,
    OverLimit,
    SourceError,
    changed,
    explained,
    refusal,
    too_large,
)
from sidecar.storage.files import BLOCK_BYTES, MAX_DEPTH, too_deep
from sidecar.storage.layouts import archives, formats, repositories, syntax, weights
from sidecar.storage.layouts.folder import Folder, check_templates
from sidecar.storage.layouts.parts import parts_of, with_schema
from sidecar.storage.layouts.survey import Survey, survey
from sidecar.storage.layouts.unpacking import Unpacking
from sidecar.storage.packages import requirements
from sidecar.storage.packages.requirements import Requirements
from sidecar.storage.sources.clients import Clients
from sidecar.storage.sources.keys import claim_of
from sidecar.storage.sources.local import Hashes, LocalStore
from sidecar.storage.sources.remote import FetchLimits
from sidecar.storage.sources.secrets import Secrets
from sidecar.storage.sources.store import Store
from sidecar.storage.threads import Stop, reading, temporary_folder


@dataclass(frozen=True, slots=True)
class Inspected:
    digest: str
    parts: tuple[Part, ...]  # The main part is first. A step or helper follows its own steps.
    manifest: Manifest | None = None  # It is set if the files were put into the cache.
    requirements: Mapping[str, Requirements] = field(default_factory=dict)  # By part.
    config: ModelConfig | None = None  # The main part's, if it has one.
    warnings: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class _Source:
    store: Store
    path: str
    as_before: bool = False

    @property
    def url(self) -> str:
        return self.store.url(self.path)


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
        claims_dir: Path = Path("/pvc_mounts"),
        secrets: Secrets | None = None,
        reads_requirements: bool = False,
    ) -> None:
        self._reads_requirements = reads_requirements
        self.config_name = ""  # Triton's --model-config-name.
        self._allowed = allowed = _mounted(allowed, claims_dir)
        self._owner: Owner | None = None
        self._scratch, self._claims_dir, self._timeout_s = scratch, claims_dir, timeout_s
        self._limit_bytes, self._config_dir = max_unpacked_bytes, config_dir
        secrets = secrets or Secrets()
        if config_dir:
            secrets = replace(secrets, key_folders=(*secrets.key_folders, config_dir))
        self._local = LocalStore(Hashes(), stall_timeout_s, secrets, allowed)
        self._clients = Clients(
            config_dir, FetchLimits(stall_timeout_s, max_unpacked_bytes, allowed)
        )
        self._unrestricted = replace(self._local, hashes=Hashes(), allowed=())  # For digests only.

    def within(self, owner: Owner | None) -> "Storage":
        """Returns a view that also keeps to the owner's `sources` and `storage_keys`."""
        if owner is None:
            return self
        bound = copy(self)
        bound._owner = owner = replace(owner, sources=_mounted(owner.sources, self._claims_dir))
        bound._local, bound._clients = (
            replace(self._local, owner=owner),
            self._clients.within(owner),
        )
        return bound

    async def permit(self, revision: Revision) -> None:
        """Applies `--allow-source`, and an owner's limits, to a revision that is not read anew."""
        if not (self._allowed or self._owner):
            return
        revision = packages.as_at_source(revision)
        urls = await self.permit_recipe(revision.recipe, revision.parts)
        if urls[0].startswith("/"):
            async with self._reading(revision.recipe.source):
                await self._permit_links(revision, urls)

    async def permit_recipe(self, recipe: Recipe, parts: Sequence[Part] = ()) -> list[str]:
        """Checks and returns a model's addresses, the source's first. It contacts no store."""
        self._permit_engine(recipe)
        async with self._reading(recipe.source):
            url = await self._url(recipe.source, recipe.storage_key)
            beside = set(recipe.helpers)
            if parts and not archives.is_expected_at(url):
                beside.update(part.name for part in parts[1:])
                beside.update(name for part in parts for name in part.sees)
                beside.discard(parts[0].name)
            above = url if is_in_mlflow(url) else posixpath.dirname(url)
            urls = [url, *(posixpath.join(above, name) for name in beside)]
            urls += [await self._url(recipe.schema, recipe.storage_key)] if recipe.schema else []
            for each in urls:
                if each.startswith("/"):
                    await self._local.check(each)
                else:
                    self._clients.limits.admit(each)
            for source in filter(None, (recipe.source, recipe.schema)) if self._owner else ():
                await self._named(source, recipe.storage_key)  # This chooses its key.
                await self._in_azure(source, recipe.storage_key)
            return urls

    async def probe(self, recipe: Recipe, timeout_s: float = 0) -> None:
        """Checks that a source can be reached, without reading its files."""
        async with self._reading(recipe.source, timeout_s):
            source = await self._open(recipe.source, recipe.storage_key)
            store, path = source.store.unhashed(), source.path
            if not await store.file(path) and not any(await store.children(path)):
                raise store.missing(path)

    async def digest(self, recipe: Recipe) -> str:
        """Returns a source's digest, also if `inspect` would refuse it, so a repair is noticed."""
        async with self._reading(recipe.source):
            return (await self._look(recipe))[1].digest

    async def has(self, revision: Revision, pinned: bool = False) -> bool:
        """Tells whether the source still holds a revision's files; if `pinned`, at its commit."""
        commit = revision.parts[0].commit if pinned else ""
        return await self.holds(revision.recipe, packages.source_digest(revision.digest), commit)

    async def holds(self, recipe: Recipe, digest: str, commit: str) -> bool:
        async with self._reading(recipe.source):
            return (await self._look(recipe, digest, commit))[1].digest == digest

    async def inspect(
        self,
        model: str,
        recipe: Recipe,
        known_digest: str = "",
        intake: Intake | None = None,
        as_before: bool = False,
        commit: str = "",
        check_syntax: bool = False,
    ) -> Inspected:
        """Describes a source, at `commit` if given. It has no parts if its digest is the known one.

        It downloads only configs, archives, and the code of models that have neighbours. With an
        `intake` that is for a load, an archive's files stay in the cache.
        """
        self._permit_engine(recipe)
        async with self._reading(recipe.source):
            source, found = await self._look(recipe, known_digest, commit, as_before)
            if found.digest == known_digest:
                return Inspected(known_digest, ())
            await self._check_size(source.url, found)
            store, intake = source.store, intake if found.archive else None
            hollow = not (intake and intake.is_for_load)
            async with self._folders(model, store, recipe, found, intake, hollow) as folders:
                if found.archive:
                    found = replace(found, chosen_for=folders[0].chosen_for)
                for folder in folders:
                    await weights.check_weights(folder, store)
                await weights.check_bare_file(folders[0], store, source.path)
                main, *others = await parts_of(model, folders, store)
                check_templates(folders[0], recipe)
                parts, manifest, asked = (replace(main, commit=store.commit), *others), None, {}
                if self._reads_requirements:
                    asked = await requirements.of_parts(model, parts, folders, store)
                if intake and not hollow:
                    manifest = await collected(model, found.digest, folders, store, intake)
                warnings = await syntax.check(folders, store) if check_syntax else []
                return Inspected(found.digest, parts, manifest, asked, folders[0].config, warnings)

    async def collect(
        self, model: str, revision: Revision, intake: Intake, borrow: Borrow | None = None
    ) -> Manifest:
        """Brings a revision's files into the cache, from the source unless `borrow` gets them.
        They do not include its packages."""
        recipe, revision = revision.recipe, packages.as_at_source(revision)
        async with self._reading(recipe.source):
            source, found = await self._look(recipe, revision.digest, revision.parts[0].commit)
            if found.digest != revision.digest:
                raise changed(source.url)
            await self._check_size(source.url, found)
            store, served = source.store, _as_served(revision)
            async with self._folders(model, store, served, found, intake, hollow=False) as folders:
                manifest = await collected(model, revision.digest, folders, store, intake, borrow)
            # Each file was checked as it came. Listing again finds files added meanwhile.
            if not (await self._survey(source, recipe, revision.digest)).as_of(revision.digest):
                raise changed(source.url)
            return manifest

    async def list_models(
        self, repository: str, storage_key: str = ""
    ) -> list[repositories.Listed]:
        """Returns a repository's models, each with the helpers that its code names."""
        async with self._reading(repository):
            source = await self._open(repository, storage_key)
            return await repositories.models_in(source.store.unhashed(), source.path, repository)

    def _permit_engine(self, recipe: Recipe) -> None:
        if self._owner and (excess := owner_limits.unlisted_argument(self._owner, recipe)):
            raise OverLimit(excess)
        if self._allowed and (unlisted := engine_arguments.unlisted(recipe.engine)):
            raise refusal(
                f"engine.{unlisted[0]} could name files or code outside --allow-source. Put it in "
                "a model.json at the source, beside a config.pbtxt."
            )

    async def _permit_links(self, revision: Revision, paths: Sequence[str]) -> None:
        """Refuses a revision that got files through a link to a place that is not allowed.

        Another node, or this one under other flags, may have followed it. `paths` begins with the
        source. A link that was added later, or an unreadable source, does not block the revision.
        """
        for as_before in (False, True):
            try:
                for path in paths:
                    await replace(self._local, hashes=None, keeps_history=as_before).tree(path)
            except (LinkLeadsOutside, OverLimit) as error:
                found, store = None, replace(self._unrestricted, keeps_history=as_before)
                with suppress(SourceError):
                    source = _Source(store, paths[0])
                    found = await self._survey(source, revision.recipe, revision.digest)
                if found and found.as_of(revision.digest):
                    raise error
            except SourceError:
                return

    @asynccontextmanager
    async def _reading(self, source: str, timeout_s: float = 0) -> AsyncIterator[None]:
        with explained(source):
            async with deadline.limited(source, timeout_s or self._timeout_s):
                yield

    def _locate(self, source: str, storage_key: str) -> Location:
        try:
            location = located(source, storage_key)
        except ValueError as error:
            raise SourceError(str(error)) from None
        if location.scheme == "pvc":
            path = str(self._claims_dir / location.host / location.path)
            return replace(location, path=path)
        return location

    async def _url(self, source: str, storage_key: str) -> str:
        """Returns a source's full URL without contacting its store, which may be down."""
        location = self._locate(source, storage_key)
        if location.scheme in PINNED_SCHEMES:
            return location.unpinned
        # An address passes if the server that decodes it would find it under an allowed prefix.
        return (await self._named(source, storage_key, as_before=True)).url

    async def _open(
        self, source: str, storage_key: str, commit: str = "", as_before: bool = False
    ) -> _Source:
        """An address in Azure with no key is a container's, unless it is that of a public file.
        Such a file needs no credentials, and those of another tenant would be refused."""
        named = await self._named(source, storage_key, commit, as_before)
        if (azure := await self._in_azure(source, storage_key, as_before)) is None:
            return _Source(*await named.store.resolved(named.path), as_before)
        try:
            if (file := await named.store.file(named.path)) and file.size_bytes:
                return named
        except SourceError as error:
            if isinstance(error, Interrupted):
                raise
        return _Source(*azure, as_before)

    async def _in_azure(
        self, source: str, storage_key: str, as_before: bool = False
    ) -> tuple[Store, str] | None:
        if storage_key or not (account := azure_account(source)):
            return None
        location = self._locate(source, storage_key)
        return await reading(lambda _: self._clients.open_azure(location, account, as_before))

    async def _named(
        self, source: str, storage_key: str, commit: str = "", as_before: bool = False
    ) -> _Source:
        """Opens the store that a source's scheme and key name, without contacting it."""
        location = self._locate(source, storage_key)
        if not location.scheme:
            self._clients.admit_key(storage_key)
            if claim := await reading(lambda _: claim_of(self._config_dir, storage_key)):
                location = self._locate(f"pvc://{claim}/{location.path}", "")
        if location.scheme in ("file", "pvc"):
            return _Source(replace(self._local, keeps_history=as_before), location.path, as_before)
        if location.scheme in PINNED_SCHEMES and commit:
            location = replace(location, query=commit)
        store, path = await reading(lambda _: self._clients.open(location, storage_key, as_before))
        return _Source(store, path, as_before)

    async def _look(
        self, recipe: Recipe, digest: str = "", commit: str = "", as_before: bool = False
    ) -> tuple[_Source, Survey]:
        """Surveys a source in the way that gives `digest`, or else in the first way that works."""
        open_source = partial(self._open, recipe.source, recipe.storage_key, commit)
        ways = [as_before, not as_before] if digest or as_before else [False]
        seen: list[tuple[_Source, Survey]] = []
        errors: dict[bool, SourceError] = {}
        for way in ways:
            try:
                source = await open_source(way)
                if isinstance(source.store, LocalStore):  # The size is checked before any hashing.
                    store = source.store.unhashed()
                    listed = await survey(store, source.path, recipe, self.config_name)
                    await self._check_size(source.url, listed)
                found = await self._survey(source, recipe, digest)
            except SourceError as error:
                errors[way] = error
                if not way and not await self._is_rewritten(recipe):
                    break  # A failure that both ways share is not waited for twice.
                continue
            if matching := found.as_of(digest) if digest else found:
                return source, matching
            seen.append((source, found))
        if seen and (as_before or False not in errors):
            return seen[0]
        raise errors[False]

    async def _is_rewritten(self, recipe: Recipe) -> bool:
        """Tells whether reading `as_before` would ask a web server for other paths."""
        for address in filter(None, (recipe.source, recipe.schema)):
            if not address.startswith("hf://"):
                open_it = partial(self._named, address, recipe.storage_key, "")
                if (await open_it(False)).path != (await open_it(True)).path:
                    return True
        return False

    async def _survey(self, source: _Source, recipe: Recipe, digest: str = "") -> Survey:
        """A revision keeps to the files that it serves, though a new one would choose others: the
        ONNX export beside a checkpoint, or Triton's model beside a `model-settings.json`."""
        found = await self._survey_as(source, recipe)
        may_differ = any(f.checkpoint or f.in_workers or f.flaw for f in found.folders[:1])
        if digest and may_differ and not recipe.format and not found.as_of(digest):
            for name in (formats.ANY_OF_TRITONS, "onnx"):
                other = await self._survey_as(source, replace(recipe, format=name))
                if matching := other.as_of(digest):
                    return matching
        return found

    async def _survey_as(self, source: _Source, recipe: Recipe) -> Survey:
        found = await survey(source.store, source.path, recipe, self.config_name)
        if not recipe.schema:
            return found
        # A schema in the model's own repository is read at the model's pin.
        ours, its = (self._locate(s, recipe.storage_key) for s in (recipe.source, recipe.schema))
        commit = source.store.commit if replace(ours, path=its.path) == its else ""
        there = await self._open(recipe.schema, recipe.storage_key, commit, source.as_before)
        if (file := await there.store.file(there.path)) is None:
            raise there.store.missing(there.path)
        if file.size_bytes > BLOCK_BYTES:
            raise refusal(f"{there.url} is too large to be a schema. Check it.")
        return replace(found, schema=replace(file, content=await there.store.read(file)))

    async def _check_size(self, url: str, found: Survey) -> None:
        def check(_: Stop) -> None:
            trees = (folder.tree for folder in (*found.folders, *found.named))
            if any(name.count("/") > MAX_DEPTH for t in trees for name in (*t.files, *t.folders)):
                raise too_deep(url)
            if (size_bytes := found.size_bytes) > self._limit_bytes:
                raise too_large(url, size_bytes, self._limit_bytes)

        await reading(check)

    @asynccontextmanager
    async def _folders(
        self,
        model: str,
        store: Store,
        recipe: Recipe,
        found: Survey,
        intake: Intake | None,
        hollow: bool,
    ) -> AsyncIterator[tuple[Folder, ...]]:
        """Yields every folder, the main one first. An archive stays unpacked meanwhile."""
        folders = (*found.folders, *found.named)
        async with AsyncExitStack() as stack:
            if found.archive:
                root = await stack.enter_async_context(temporary_folder(self._scratch))
                unpacking = Unpacking(
                    store, found.archive, root.resolve(), self.config_name, recipe
                )
                unpacked = await unpacking.unpack(model, self._limit_bytes, hollow, intake)
                folders = await unpacking.folders(unpacked, folders)
            folders = (await formats.completed(folders[0], model, recipe, store), *folders[1:])
            if schema := found.schema and found.schema.content:
                main = await with_schema(folders[0], model, schema, recipe.schema, store)
                folders = (main, *folders[1:])
            yield folders


def _mounted(prefixes: Sequence[str], claims_dir: Path) -> tuple[str, ...]:
    return tuple(each.replace("pvc:/", str(claims_dir), 1) for each in prefixes)


def _as_served(revision: Revision) -> Recipe:
    """Returns the recipe with a format that chooses the files which the revision has."""
    recipe, backend = revision.recipe, revision.parts[0].backend
    if recipe.format or backend in WORKER_FORMATS:
        return recipe
    return replace(recipe, format="onnx" if backend == "onnxruntime" else formats.ANY_OF_TRITONS)
