"""Finds a recipe's folders and their digest. It lists the source, and reads only configs."""

import posixpath
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace

from mesh import humanize
from mesh.spec import Recipe
from mesh.state import Role
from sidecar.protocols import pbtxt
from sidecar.storage import impostors
from sidecar.storage.errors import SourceError, refusal
from sidecar.storage.files import BLOCK_BYTES, File, Tree, digest_of
from sidecar.storage.layouts import (
    archives,
    classical,
    classical_choice,
    classical_files,
    config,
    formats,
    onnx,
    references,
    tensorrt_llm,
    vllm,
)
from sidecar.storage.layouts.folder import BARE_SUFFIXES, Folder, bare_file_place, foreign_format
from sidecar.storage.layouts.schema import cause_of
from sidecar.storage.sources.store import Store
from sidecar.storage.threads import reading

_MAX_CONFIG_BYTES = 4 * 2**20
_MAX_FOLDERS = 256
MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
_OF_A_COPY = re.compile(r"__[0-9a-f]{8}(__|\Z)")

Opener = Callable[[str, Role], Awaitable[Folder]]  # Opens a sibling folder by its name.
Finder = Callable[[str], Awaitable[Folder | None]]  # Finds plain files by their path from the top.


@dataclass(frozen=True, slots=True)
class Survey:
    archive: File | None  # An archive holds the main folder and its steps.
    folders: tuple[Folder, ...]  # Without an archive, the main folder is first.
    named: tuple[Folder, ...] = ()  # The plain files that the folders' configs name.
    schema: File | None = None
    chosen_for: str = ""  # That of an archive's main folder, which only unpacking shows.

    @property
    def digest(self) -> str:
        packed = [str(self.archive.size_bytes), self.archive.tag] if self.archive else []
        packed += [self.chosen_for] if self.chosen_for else []
        folders = (f"{f.name}\0{f.role}\0{f.digest}" for f in (*self.folders, *self.named))
        return digest_of((*packed, *folders, *([self.schema.tag] if self.schema else [])))

    @property
    def size_bytes(self) -> int:
        unpacked = sum(folder.tree.size_bytes() for folder in (*self.folders, *self.named))
        return unpacked + (self.archive.size_bytes if self.archive else 0)

    def as_of(self, digest: str) -> "Survey | None":
        """Returns the survey that has this digest. Early revisions leave out the `named` files."""
        chosen = (replace(self, chosen_for=name) for name in formats.CHOOSING if self.archive)
        return next(
            (s for s in (self, replace(self, named=()), *chosen) if s.digest == digest), None
        )


async def survey(store: Store, path: str, recipe: Recipe, config_name: str = "") -> Survey:
    """Lists a model with its steps and helpers. `config_name` is `--model-config-name`."""
    main, helpers = await _main(store, path, recipe, config_name), sorted(recipe.helpers)

    async def plain(name: str) -> Folder | None:
        there = posixpath.join(posixpath.dirname(path), name)
        file = await store.file(there)
        if not (tree := Tree({"": file}) if file else await store.tree(there)):
            return None
        digest = await reading(lambda _: tree.digest())
        return Folder(name, Role.HELPER, store.url(there), tree, digest, plain=True)

    async def sibling(name: str, role: Role) -> Folder:
        there = posixpath.join(posixpath.dirname(path), name)
        tree = await store.tree(there)
        if name in helpers and not (tree and (config.FILE_NAME in tree.files or tree.versions())):
            if files := await plain(name):
                return files
        return await opened(store, name, role, store.url(there), tree, config_name)

    # Helpers keep their names and are shared between copies, so their own steps must be too.
    shared = await _gathered(helpers, Role.HELPER, sibling, ())
    if isinstance(main, File):
        return Survey(main, shared, await named_by(shared, plain))
    folders = await with_steps(main, sibling, shared)
    return Survey(None, folders, await named_by(folders, plain))


async def named_by(folders: Iterable[Folder], find: Finder) -> tuple[Folder, ...]:
    """Returns the plain files that configs name. Triton may find an absent one by itself."""
    folders = list(folders)
    paths = {path for folder in folders for path in references.in_config(folder)}
    whole = {folder.name for folder in folders}
    wanted = (path for path in sorted(paths) if path.partition("/")[0] not in whole)
    return tuple([found for path in wanted if (found := await find(path))])


async def with_steps(
    main: Folder, sibling: Opener, shared: tuple[Folder, ...]
) -> tuple[Folder, ...]:
    steps = await _gathered(main.steps, Role.STEP, sibling, shared)
    return (main, *steps, *shared)


async def _gathered(
    names: Iterable[str], role: Role, sibling: Opener, known: Iterable[Folder]
) -> tuple[Folder, ...]:
    """Opens the named folders and their steps, and puts each after those that it depends on."""
    found: dict[str, Folder] = {}
    seen = {folder.name for folder in known}

    async def visit(name: str, callers: tuple[str, ...]) -> None:
        if flaw := _flaw_of_name(name, role):
            found[name] = Folder(name, role, "", Tree({}), "", flaw=flaw)
            return
        if len(seen) >= _MAX_FOLDERS:
            raise SourceError(f"the model has over {_MAX_FOLDERS} steps and helpers. Split it.")
        seen.add(name)
        folder = await sibling(name, role)
        for step in folder.steps:
            if step in (*callers, name):
                circle = " -> ".join((*callers, name, step))
                flaw = f"the ensemble {folder.url} calls itself: {circle}. Remove that step."
                folder = replace(folder, flaw=flaw)
            elif step not in seen:
                await visit(step, (*callers, name))
        found[name] = folder

    for name in names:
        if name not in seen:
            await visit(name, ())
    return tuple(found.values())


def _flaw_of_name(name: str, role: Role) -> str:
    if not MODEL_NAME.fullmatch(name):
        return f"the {role} {name!r} is no folder's name. Use letters, digits and _ . - only."
    if role is Role.HELPER and _OF_A_COPY.search(name):  # It would stand for another's model.
        return f"the {role} {name} has __ and 8 hex digits in its name, as copies do. Rename it."
    return ""


async def opened(
    store: Store,
    name: str,
    role: Role,
    url: str,
    tree: Tree | None,
    config_name: str = "",
    recipe: Recipe | None = None,
) -> Folder:
    """Reads a model folder's config. A fault becomes the folder's `flaw`, and is not raised.

    The model's own folder comes with its `recipe`.
    """
    if tree is None:
        flaw = f"the {role} {name} is not at {url}. Put its folder beside the model's."
        return Folder(name, role, url, Tree({}), "", flaw=flaw)
    folder = Folder(name, role, url, tree, "")
    if recipe:
        folder = await formats.arranged(folder, recipe, store)
    elif role is Role.STEP:
        folder = await classical.as_step(folder, store)
    folder, tree = await _with_digest(folder), folder.tree
    if folder.in_workers:
        return folder
    chosen = f"configs/{config_name}.pbtxt"
    config_file = chosen if chosen in tree.files else config.FILE_NAME
    if (file := tree.files.get(config_file)) is None:
        return folder
    where = f"{url}/{config_file}"
    if file.size_bytes > _MAX_CONFIG_BYTES:
        limit = humanize.size(_MAX_CONFIG_BYTES)
        return replace(folder, flaw=f"{where} is over {limit}. Move its data to another file.")
    text = await store.read(file)
    try:
        settings = await reading(lambda _: pbtxt.parsed(text))
    except pbtxt.ConfigError as error:
        return replace(folder, flaw=f"{where}, {error}. Correct the file.")
    folder = replace(folder, config=settings)
    versions = config.loaded_versions(settings, tree.versions())
    return await _with_engine(store, folder, versions[-1]) if versions else folder


async def _with_digest(folder: Folder) -> Folder:
    """The same files can be served as several of the workers' formats, so the format counts."""
    digest = await reading(lambda _: folder.tree.digest())
    digest = digest_of((digest, folder.chosen_for)) if folder.in_workers else digest
    return replace(folder, digest=digest)


async def _with_engine(store: Store, folder: Folder, version: int) -> Folder:
    """Reads an engine's files. A Python model with vLLM's tensors can list adapters too."""

    async def content(name: str) -> bytes:
        file = folder.tree.files.get(name)
        # During an inspection, an archive's larger files have no content.
        return await store.read(file) if file and file.size_bytes <= BLOCK_BYTES else b"{}"

    assert folder.config is not None
    is_vllm = folder.config.backend == "vllm"
    name = f"{version}/{tensorrt_llm.FILE_NAME}"
    is_llm_api = name in folder.tree.files and tensorrt_llm.is_llm_api(folder.config)
    try:
        if is_llm_api:
            text = await content(name)
            return replace(folder, engine=await reading(lambda _: tensorrt_llm.engine(text)))
        name = f"{version}/{vllm.FILE_NAME}"
        engine = vllm.engine(await content(name)) if is_vllm else None
        name = f"{version}/{vllm.ADAPTERS_FILE_NAME}"
        return replace(folder, engine=engine, adapters=vllm.adapters(await content(name)))
    except ValueError as error:
        flaw = f"{folder.url}/{name}, {cause_of(error)}. Correct the file."
        return replace(folder, flaw=flaw) if is_vllm or is_llm_api else folder


async def _main(store: Store, path: str, recipe: Recipe, config_name: str) -> Folder | File:
    """Returns the model's own folder, or a file that has to be unpacked."""
    suffixes = (*archives.SUFFIXES, *BARE_SUFFIXES, *classical_files.SUFFIXES)
    file = await store.file(path) if path.lower().endswith(suffixes) else None
    if file and (place := bare_file_place(path)):
        tree: Tree | None = Tree(await onnx.with_data(store, {place: file}))
    elif file and path.lower().endswith(archives.SUFFIXES):
        return file
    else:
        tree = None if file and file.size_bytes else await store.tree(path)
    if tree:
        return await opened(store, "", Role.MAIN, store.url(path), tree, config_name, recipe)
    if not (file := file or await store.file(path)):
        raise store.missing(path)
    return await _lone_file(store, path, file, recipe.format)


async def _lone_file(store: Store, path: str, file: File, wanted: str) -> Folder | File:
    is_no_archive = impostors.is_weights(path) or path.endswith((".json", ".xml", "/MLmodel"))
    if is_no_archive or path.lower().endswith(classical_files.SUFFIXES):
        folder = Folder("", Role.MAIN, store.url(path), Tree({posixpath.basename(path): file}), "")
        wanted = "" if wanted == formats.ANY_OF_TRITONS else wanted
        if found := await classical_choice.alone(folder, wanted, store):
            return await _with_digest(found)
    if not is_no_archive:
        return file  # It may be an archive, as a sharing site's address often has no file name.
    start = await store.start(file) if file.size_bytes else b""
    usual = f"Name a model's folder, or a file that ends in one of {archives.ALL_SUFFIXES}"
    words = f"is a file of no known kind. {foreign_format([path]) or usual}"
    if posixpath.basename(path) in classical.MARKERS:
        words = "describes a model. Name the folder that it is in."
    elif path.lower().endswith(classical_files.OWN_SUFFIXES):
        words = classical_files.what_else(start)
    raise refusal(f"{store.url(path)} {impostors.stand_in(path, start) or words}")
