"""Lists the models of a repository, and the helpers that each one needs."""

import posixpath
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import compress
from typing import NamedTuple

from mesh.sources import child_source
from mesh.spec import Recipe
from mesh.state import Role
from sidecar.storage.errors import Interrupted, SourceError
from sidecar.storage.files import BLOCK_BYTES, Tree, is_clutter, is_version
from sidecar.storage.layouts import (
    classical,
    classical_choice,
    classical_files,
    config,
    model_settings,
    references,
)
from sidecar.storage.layouts.survey import MODEL_NAME, opened
from sidecar.storage.sources.store import Store
from sidecar.storage.threads import in_parallel

_MLFLOWS_FOLDERS = ("artifacts", "model")  # A run keeps its model in these, one inside the other.


class Listed(NamedTuple):
    name: str
    source: str
    helpers: list[str]


async def models_in(store: Store, path: str, repository: str) -> list[Listed]:
    """Lists the folders that have a config or a version, and the classical models that none of
    those reads. `repository` is `path` as written."""
    folders, files = await store.children(path)
    if not folders and not files:
        raise store.missing(path)
    folders, files = sorted(filter(_counts, folders)), sorted(filter(_counts, files))
    one_model = f"{store.url(path)} is one model, not a repository. Name the folder above it."
    if config.FILE_NAME in files:
        raise SourceError(one_model)

    async def is_model(name: str) -> bool:
        inner, files = await store.children(posixpath.join(path, name))
        return config.FILE_NAME in files or any(map(is_version, inner))

    models = list(compress(folders, await in_parallel(folders, is_model)))
    if not models and set(classical.MARKERS).intersection(files):
        raise SourceError(one_model)
    helpers, read = await _helpers(store, path, models, (*folders, *files))

    async def name_of(entry: str) -> str:
        there = posixpath.join(path, entry)
        try:
            if entry in are_folders:
                return await _name_of_folder(store, there, bool(models))
            is_one = await _is_classical_file(store, there, bool(models))
        except Interrupted:
            raise
        except SourceError:
            return ""  # A repository may hold other files that this node must not read.
        return classical_files.stem_of(entry) if is_one else ""

    are_folders, others = set(folders), sorted({*folders, *files} - {*models} - read)
    names = dict(zip(others, await in_parallel(others, name_of), strict=True))
    names = {entry: name for entry, name in names.items() if name} | {n: n for n in models}
    claims = Counter(each for entry, name in names.items() for each in {entry, name})
    return sorted(
        Listed(
            name if claims[name] == 1 else entry,
            child_source(repository, entry),
            helpers.get(entry, []),
        )
        for entry, name in names.items()
    )


async def _name_of_folder(store: Store, path: str, beside_tritons: bool, depth: int = 0) -> str:
    """Returns the name that a classical model's clients call, or "" if the folder is none."""
    inner, files = await store.children(path)
    name = posixpath.basename(path)
    if model_settings.FILE_NAME in files:
        return await _name_in_settings(store, path) or name
    if set(classical.MARKERS).intersection(files):
        return name
    if any(map(classical_choice.is_another_model, files)):
        return ""
    for file in sorted(filter(classical_choice.is_likely, files))[: classical_choice.MOST_READ]:
        if await _is_classical_file(store, posixpath.join(path, file), beside_tritons):
            return name
    for below in _MLFLOWS_FOLDERS[depth:]:
        if below in inner and await _name_of_folder(store, f"{path}/{below}", True, depth + 1):
            return name
    return ""


async def _name_in_settings(store: Store, path: str) -> str:
    file = await store.file(posixpath.join(path, model_settings.FILE_NAME))
    with suppress(ValueError):  # The model's inspection says what is wrong with the file.
        if file and file.size_bytes <= BLOCK_BYTES:
            name = model_settings.name_in(await store.read(file))
            return name if MODEL_NAME.fullmatch(name) else ""
    return ""


async def _is_classical_file(store: Store, path: str, beside_tritons: bool) -> bool:
    """Beside Triton's models, a pickle is often their data, so its content has to agree."""
    name = posixpath.basename(path)
    if name.lower().endswith(classical_files.OWN_SUFFIXES) and not beside_tritons:
        return True
    if not (classical_choice.is_likely(name) and (file := await store.file(path))):
        return False
    kind = classical_files.kind_of(name, await classical_choice.start_in(store, file))
    return bool(kind and kind.format)


async def _helpers(
    store: Store, path: str, listed: Iterable[str], entries: Iterable[str]
) -> tuple[dict[str, list[str]], set[str]]:
    """Returns, for each model, the neighbours that its code, its steps and its helpers name. The
    second result has every neighbour that any of them reads."""
    models = set(filter(MODEL_NAME.fullmatch, listed))
    others = set(filter(MODEL_NAME.fullmatch, entries)) - models
    named: dict[str, set[str]] = {}
    steps: dict[str, list[str]] = {}
    read: set[str] = set()

    async def look(name: str) -> None:
        there = posixpath.join(path, name)
        file = await store.file(there) if name.endswith(".py") else None
        tree = Tree({"": file}) if file else await store.tree(there)
        folder = await opened(store, name, Role.HELPER, store.url(there), tree)
        if name in models and await classical.arranged(folder, Recipe(there), store):
            named[name] = set()  # Such a model takes no helpers.
            return
        code = await references.in_code(folder, store)
        # Code that is no model is run from outside its folder, so whatever it names may be beside.
        climbs = code.climbs or name in others
        named[name] = (code.words & others if climbs else set()) | (code.paths & models)
        named[name] |= code.words & models if code.calls else set()
        steps[name] = folder.steps
        read.update(named[name], (each.partition("/")[0] for each in references.in_config(folder)))

    pending = models
    while pending:
        await in_parallel(pending, look)
        pending = set().union(*named.values()) - named.keys()
    return {model: _needed(model, named, steps) for model in models}, read


def _needed(model: str, named: dict[str, set[str]], steps: dict[str, list[str]]) -> list[str]:
    used = references.reachable([model], lambda name: (*named.get(name, ()), *steps.get(name, ())))
    helpers = {helper for name in used for helper in named.get(name, ()) if helper != name}
    return sorted(helpers - {model})


def _counts(name: str) -> bool:
    return name[0] != "." and name != "lost+found" and not is_clutter(name)
