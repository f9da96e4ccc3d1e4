"""Finds a scikit-learn, XGBoost, LightGBM or MLflow model, or one with its own settings file.

Without a `format`, a file that Triton loads comes before a pickle or a booster beside it.
"""

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from mesh.spec import WORKER_FORMATS, Recipe
from sidecar.storage.errors import refusal
from sidecar.storage.files import BLOCK_BYTES, File, Tree
from sidecar.storage.layouts import checkpoints, config, loose, model_settings
from sidecar.storage.layouts.classical_choice import (
    Unusable,
    foremost,
    is_another_model,
    is_hidden,
    lifted,
    older_versions,
    one_file,
    placed,
    several,
    within,
)
from sidecar.storage.layouts.classical_files import USUAL_NAMES
from sidecar.storage.layouts.folder import (
    MLMODEL,
    Folder,
    not_for_triton,
)
from sidecar.storage.layouts.model_settings import OWN_CODE, Settings
from sidecar.storage.layouts.schema import cause_of
from sidecar.storage.sources.store import Store
from sidecar.storage.threads import reading

MARKERS = (model_settings.FILE_NAME, MLMODEL)  # Each of these makes its folder a model.

_TRITONS_FLAVORS = re.compile(rb"(?m)^ +(onnx|tensorflow|keras):")


def is_open_to(format_name: str) -> bool:
    return format_name in ("", *WORKER_FORMATS)


async def arranged(main: Folder, recipe: Recipe, store: Store) -> Folder | None:
    """Returns the folder as it is served, or with its flaw. Returns None if it is for Triton."""
    files, wanted = main.tree.files, recipe.format
    if not is_open_to(wanted) or (recipe.engine and checkpoints.is_among(files)):
        return None
    try:
        return await _arranged(main, wanted, store)
    except Unusable as error:
        return replace(main, flaw=str(error))


async def as_step(folder: Folder, store: Store) -> Folder:
    """Gives an ensemble's step a flaw if its `model.py` is for its settings, and not for Triton."""
    files = folder.tree.files
    marked = await reading(lambda _: _folders_with(files, model_settings.FILE_NAME))
    if not marked or any(map(is_another_model, files)):
        return folder
    if await _is_written_for_triton(folder.tree, store):
        return folder
    return replace(folder, flaw=f"{folder.url} cannot be loaded. {not_for_triton(folder)}")


def completed(main: Folder, recipe: Recipe) -> Folder:
    """Refuses the fields that only Triton's models take, and writes the settings as they apply."""
    for field in ("helpers", "gpus", "engine", "chat_template", "response_template"):
        if getattr(recipe, field):
            beside = ", and put their files in the model's folder" if field == "helpers" else ""
            raise refusal(
                f"{main.url} is a model of the format {main.chosen_for}, which takes no {field}. "
                f"Remove {field}{beside}."
            )
    if main.settings is None:
        return main
    return main.with_file(model_settings.FILE_NAME, main.settings.encoded())


async def _arranged(main: Folder, wanted: str, store: Store) -> Folder | None:
    files = main.tree.files
    settings, mlflows = await reading(lambda _: [_marked(files, name, wanted) for name in MARKERS])
    # KServe's objects say sklearn or xgboost for Triton's own backends too.
    is_asked = (wanted == OWN_CODE and settings) or (wanted == "mlflow" and mlflows)
    if not is_asked and await _is_written_for_triton(main.tree, store):
        return None
    if settings[1:]:
        raise several(main.url, [top + model_settings.FILE_NAME for top in settings])
    if settings:
        return await _with_settings(within(main, settings[0]), wanted, store)
    if wanted == "mlflow" or (mlflows and not wanted):
        found = replace(within(main, _mlflow_top(main)), chosen_for="mlflow")
        return found if wanted or not await _is_tritons_flavor(main.tree, found, store) else None
    if not wanted and await reading(lambda _: _has_another_model(main.tree)):
        return None
    if wanted != OWN_CODE and (chosen := await one_file(main, wanted, store)):
        return placed(lifted(main, chosen[0]), posixpath.basename(chosen[0]), chosen[1])
    if wanted:
        raise _absent(main.url, wanted)
    return None


def _has_another_model(tree: Tree) -> bool:
    """A version's `model.py` is Triton's, even if it only imports its class from elsewhere."""
    in_python = f"{max(tree.versions(), default=1)}/model.py" in tree.files
    return in_python or any(map(is_another_model, tree.files))


def _marked(files: Mapping[str, File], marker: str, wanted: str) -> list[str]:
    """Returns the folders that have the marker, unless the source has a model outside them, as a
    project has beside its `mlruns`."""
    tops, older = tuple(_folders_with(files, marker)), older_versions(files)
    if all(top.startswith(older) for top in tops):
        return []

    def comes_first(name: str) -> bool:
        is_usual = any(name in names for names in USUAL_NAMES.values()) and name != "model.json"
        return is_usual or (not wanted and is_another_model(name))

    outside = (name for name in files if not name.startswith(tops))
    return [] if any(map(comes_first, outside)) else list(tops)


async def _with_settings(main: Folder, wanted: str, store: Store) -> Folder:
    """The settings' own code may serve any format, as a Python model may in Triton."""
    files, where = main.tree.files, f"{main.url}/{model_settings.FILE_NAME}"
    if files[model_settings.FILE_NAME].size_bytes > BLOCK_BYTES:
        raise Unusable(f"{where} is over 1 MiB. Move its data to another file.")
    content = await store.read(files[model_settings.FILE_NAME])
    try:
        settings = await reading(lambda _: model_settings.parsed(content, files))
    except ValueError as error:
        raise Unusable(f"{where}, {cause_of(error)}. Correct the file.") from None
    if settings.format == OWN_CODE:
        return replace(main, settings=settings, chosen_for=OWN_CODE)
    wanted = "" if wanted == OWN_CODE else wanted
    if wanted and settings.format not in ("", wanted):
        raise Unusable(
            f"format is {wanted}, but the implementation in {where} is for {settings.format}. "
            "Correct one of them, or remove the format."
        )
    if settings.uri and not model_settings.holds(files, settings.uri):
        raise Unusable(f"{where} names {settings.uri}, which is not there. Upload it.")
    return await _as_settings_say(main, settings, wanted or settings.format, store)


async def _as_settings_say(main: Folder, settings: Settings, wanted: str, store: Store) -> Folder:
    files, uri = main.tree.files, settings.uri
    top = uri.removesuffix(posixpath.basename(uri)) if uri in files else uri and f"{uri}/"
    there = within(main, top)
    if uri in files:
        there = replace(there, tree=Tree({uri.removeprefix(top): files[uri]}))
    if wanted == "mlflow" or (not wanted and _folders_with(there.tree.files, MLMODEL)):
        path = (top + _mlflow_top(there)).rstrip("/")
        return replace(main, settings=settings.at(path), chosen_for="mlflow")
    said_by = f"the implementation in {model_settings.FILE_NAME} is for" if settings.format else ""
    if chosen := await one_file(there, wanted, store, said_by):
        moved = placed(main, top + chosen[0], chosen[1])
        return replace(moved, settings=settings.at(chosen[1].place))
    if wanted:
        raise _absent(there.url, wanted)
    raise Unusable(f"{main.url}/{model_settings.FILE_NAME} names no implementation. Add it.")


def _mlflow_top(main: Folder) -> str:
    """MLflow keeps a copy of MLmodel in `metadata`, and a model may wrap others."""
    older = older_versions(main.tree.files)
    tops = foremost([t for t in _folders_with(main.tree.files, MLMODEL) if not t.startswith(older)])
    if not tops:
        raise _absent(main.url, "mlflow")
    if len(tops) > 1:
        raise several(main.url, [top + MLMODEL for top in tops])
    return tops[0]


async def _is_written_for_triton(tree: Tree, store: Store) -> bool:
    others = (name for name in tree.files if name.startswith("configs/"))
    if config.FILE_NAME in tree.files or any(name.endswith(".pbtxt") for name in others):
        return True
    tops = ("", *(f"{version}/" for version in sorted(tree.versions())[-1:]))
    for file in filter(None, (tree.files.get(f"{top}model.py") for top in tops)):
        if file.size_bytes > BLOCK_BYTES or b"TritonPythonModel" in await store.read(file):
            return True
    return False


async def _is_tritons_flavor(tree: Tree, mlflow: Folder, store: Store) -> bool:
    """Tells whether MLflow has only wrapped a model that Triton loads by itself."""
    for_triton = await reading(lambda _: loose.arranged(tree))
    file = mlflow.tree.files[MLMODEL]
    if not for_triton.versions() or file.size_bytes > BLOCK_BYTES:
        return False
    return _TRITONS_FLAVORS.search(await store.read(file)) is not None


def _folders_with(names: Iterable[str], file_name: str) -> list[str]:
    found = (name for name in names if posixpath.basename(name) == file_name)
    return sorted(name.removesuffix(file_name) for name in found if not is_hidden(name))


def _absent(url: str, wanted: str) -> Unusable:
    usual = USUAL_NAMES.get(wanted, [MLMODEL if wanted == "mlflow" else model_settings.FILE_NAME])
    return Unusable(
        f"{url} holds no model of the format {wanted}, such as {usual[0]}. "
        "Upload it, or correct the format."
    )
