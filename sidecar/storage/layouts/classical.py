"""Finds a scikit-learn, XGBoost, LightGBM or MLflow model, or one with its own settings file.

Without a `format`, a file that Triton loads comes before a pickle or a booster beside it.
"""

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from mesh.spec import WORKER_FORMATS, Recipe
from sidecar.storage.errors import refusal
from sidecar.storage.files import BLOCK_BYTES, START_BYTES, UNPACKED, File, Tree, is_version
from sidecar.storage.impostors import stand_in
from sidecar.storage.layouts import checkpoints, classical_files, config, loose, model_settings
from sidecar.storage.layouts.classical_files import USUAL_NAMES, Kind, kind_of
from sidecar.storage.layouts.folder import (
    MLMODEL,
    STANDARD_NAMES,
    Folder,
    bare_file_place,
    not_for_triton,
)
from sidecar.storage.layouts.model_settings import OWN_CODE, Settings
from sidecar.storage.layouts.schema import cause_of
from sidecar.storage.sources.store import Store
from sidecar.storage.threads import in_parallel, reading

MARKERS = (model_settings.FILE_NAME, MLMODEL)  # Each of these makes its folder a model.
MOST_READ = 32  # Few files of a folder are read, as each may be a request to a bucket.

_OTHER_WEIGHTS = re.compile(
    r".*(\.(safetensors|h5|keras|gguf|pth|pb)|pytorch_model[^/]*\.bin)", re.S
)
_NEVER_MODELS = (".py", ".ipynb", ".md", ".csv", ".yaml", ".yml", ".png", ".npy", ".npz")
_TRITONS_FLAVORS = re.compile(rb"(?m)^ +(onnx|tensorflow|keras):")

_Files = Mapping[str, File]


class _Unusable(Exception):
    """The files are meant for one of these formats, and cannot be served as they are."""


def is_open_to(format_name: str) -> bool:
    return format_name in ("", *WORKER_FORMATS)


def is_another_model(name: str) -> bool:
    """Tells whether a file belongs to a model of another kind. `model.py` may be any module."""
    if name.endswith(".py"):
        return False
    is_standard = any(part in (*STANDARD_NAMES, config.FILE_NAME) for part in name.split("/"))
    return is_standard or bool(bare_file_place(name)) or bool(_OTHER_WEIGHTS.fullmatch(name))


def is_likely(name: str) -> bool:
    """Tells whether a file's name is one that these models are often saved under."""
    if _is_hidden(name) or name.endswith(_NEVER_MODELS) or is_another_model(name):
        return False
    return _is_called_model(name) or name.lower().endswith(classical_files.SUFFIXES)


async def arranged(main: Folder, recipe: Recipe, store: Store) -> Folder | None:
    """Returns the folder as it is served, or with its flaw. Returns None if it is for Triton."""
    files, wanted = main.tree.files, recipe.format
    if not is_open_to(wanted) or (recipe.engine and checkpoints.is_among(files)):
        return None
    try:
        return await _arranged(main, wanted, store)
    except _Unusable as error:
        return replace(main, flaw=str(error))


async def alone(main: Folder, wanted: str, store: Store) -> Folder | None:
    """Arranges a source that is one file. Returns None if nothing is known about that file."""
    [(name, file)] = main.tree.files.items()
    if is_another_model(name) or not (kind := kind_of(name, await start_in(store, file), wanted)):
        return None
    if not kind.format or wanted not in ("", kind.format):
        return replace(main, flaw=_mismatch(main.url, kind, wanted))
    return replace(main, tree=Tree({kind.place: file}), chosen_for=kind.format)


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
    for field in ("helpers", "gpus", "engine", "chat_template"):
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
        raise _several(main.url, [top + model_settings.FILE_NAME for top in settings])
    if settings:
        return await _with_settings(_within(main, settings[0]), wanted, store)
    if wanted == "mlflow" or (mlflows and not wanted):
        found = replace(_within(main, _mlflow_top(main)), chosen_for="mlflow")
        return found if wanted or not await _is_tritons_flavor(main.tree, found, store) else None
    if not wanted and await reading(lambda _: any(map(is_another_model, files))):
        return None
    if wanted != OWN_CODE and (chosen := await _one_file(main, wanted, store)):
        return _placed(_lifted(main, chosen[0]), posixpath.basename(chosen[0]), chosen[1])
    if wanted:
        raise _absent(main.url, wanted)
    return None


def _marked(files: _Files, marker: str, wanted: str) -> list[str]:
    """Returns the folders that have the marker, unless the source has a model outside them, as a
    project has beside its `mlruns`."""
    tops = tuple(_folders_with(files, marker))

    def comes_first(name: str) -> bool:
        is_usual = any(name in names for names in USUAL_NAMES.values()) and name != "model.json"
        return is_usual or (not wanted and is_another_model(name))

    outside = (name for name in files if not name.startswith(tops))
    return list(tops) if tops and not any(map(comes_first, outside)) else []


async def _with_settings(main: Folder, wanted: str, store: Store) -> Folder:
    """The settings' own code may serve any format, as a Python model may in Triton."""
    files, where = main.tree.files, f"{main.url}/{model_settings.FILE_NAME}"
    if files[model_settings.FILE_NAME].size_bytes > BLOCK_BYTES:
        raise _Unusable(f"{where} is over 1 MiB. Move its data to another file.")
    content = await store.read(files[model_settings.FILE_NAME])
    try:
        settings = await reading(lambda _: model_settings.parsed(content, files))
    except ValueError as error:
        raise _Unusable(f"{where}, {cause_of(error)}. Correct the file.") from None
    if settings.format == OWN_CODE:
        return replace(main, settings=settings, chosen_for=OWN_CODE)
    wanted = "" if wanted == OWN_CODE else wanted
    if wanted and settings.format not in ("", wanted):
        raise _Unusable(
            f"format is {wanted}, but the implementation in {where} is for {settings.format}. "
            "Correct one of them, or remove the format."
        )
    if settings.uri and not model_settings.holds(files, settings.uri):
        raise _Unusable(f"{where} names {settings.uri}, which is not there. Upload it.")
    return await _as_settings_say(main, settings, wanted or settings.format, store)


async def _as_settings_say(main: Folder, settings: Settings, wanted: str, store: Store) -> Folder:
    files, uri = main.tree.files, settings.uri
    top = uri.removesuffix(posixpath.basename(uri)) if uri in files else uri and f"{uri}/"
    there = _within(main, top)
    if uri in files:
        there = replace(there, tree=Tree({uri.removeprefix(top): files[uri]}))
    if wanted == "mlflow" or (not wanted and _folders_with(there.tree.files, MLMODEL)):
        path = (top + _mlflow_top(there)).rstrip("/")
        return replace(main, settings=settings.at(path), chosen_for="mlflow")
    said_by = f"the implementation in {model_settings.FILE_NAME} is for" if settings.format else ""
    if chosen := await _one_file(there, wanted, store, said_by):
        placed = _placed(main, top + chosen[0], chosen[1])
        return replace(placed, settings=settings.at(chosen[1].place))
    if wanted:
        raise _absent(there.url, wanted)
    raise _Unusable(f"{main.url}/{model_settings.FILE_NAME} names no implementation. Add it.")


def _mlflow_top(main: Folder) -> str:
    """MLflow keeps a copy of MLmodel in `metadata`, and a model may wrap others."""
    tops = _foremost(_folders_with(main.tree.files, MLMODEL))
    if not tops:
        raise _absent(main.url, "mlflow")
    if len(tops) > 1:
        raise _several(main.url, [top + MLMODEL for top in tops])
    return tops[0]


async def _one_file(
    main: Folder, wanted: str, store: Store, said_by: str = ""
) -> tuple[str, Kind] | None:
    """Chooses the model among loose files. One that is named `model` comes before the others."""
    files = main.tree.files
    seen: dict[str, Kind] = {}
    for names in await reading(lambda _: _candidates(files)):
        starts = await in_parallel([files[name] for name in names], partial(start_in, store))
        for name, start in zip(names, starts, strict=True):
            is_unnamed = len(files) == 1 or posixpath.basename(name) == "model"
            if kind := kind_of(name, start, wanted if is_unnamed else ""):
                seen[name] = kind
            elif name.lower().endswith(classical_files.OWN_SUFFIXES) or stand_in(name, start):
                seen[name] = Kind("", "", classical_files.what_else(start).removeprefix("is "))
        fitting = [n for n, kind in seen.items() if kind.format and wanted in ("", kind.format)]
        if fitting:
            fitting = _foremost(list(filter(_is_called_model, fitting))) or fitting
            name = _best(main.url, {name: seen[name] for name in fitting})
            return name, seen[name]
    if seen:
        name = max(seen, key=lambda name: bool(seen[name].format))
        raise _Unusable(_mismatch(f"{main.url}/{name}", seen[name], wanted, said_by))
    return None


def _candidates(files: _Files) -> list[list[str]]:
    """Returns the files whose suffix is a model's, and then those that may be one all the same."""
    names = [name for name in files if not _is_hidden(name) and not name.endswith(_NEVER_MODELS)]
    names = [name for name in names if not is_another_model(name)]
    if versions := Tree(files).versions():  # An older version never stands in for the latest.
        latest = str(max(versions))
        names = [n for n in names if not is_version(top := n.partition("/")[0]) or top == latest]

    def rank(name: str) -> tuple[int, bool, bool, str]:
        is_own = name.lower().endswith(classical_files.OWN_SUFFIXES)
        return name.count("/"), not _is_called_model(name), not is_own, name

    names.sort(key=rank)
    return [[n for n in names if is_likely(n) is likely][:MOST_READ] for likely in (True, False)]


def _best(url: str, found: dict[str, Kind]) -> str:
    names = list(found)
    if len(set(map(posixpath.dirname, names))) > 1:
        raise _several(url, names)
    formats = sorted({found[name].format for name in names})
    if len(formats) > 1:
        raise _Unusable(
            f"{url} holds models of several formats ({_listed(names)}). "
            f"Set format to {' or '.join(formats)}, or name one file as the source."
        )
    usual = (n for each in USUAL_NAMES[formats[0]] for n in names if posixpath.basename(n) == each)
    if name := names[0] if len(names) == 1 else next(usual, ""):
        return name
    raise _Unusable(
        f"{url} holds several files that may be the model ({_listed(names)}). Name one as the "
        f"source, rename it {found[names[0]].place}, or import the folder to serve each."
    )


def _placed(main: Folder, name: str, kind: Kind) -> Folder:
    """Gives the model's file its name, and leaves out any that would be loaded in its place."""
    usual = USUAL_NAMES[kind.format]
    dropped = (name, *usual[: usual.index(kind.place)])
    files = {
        other: file
        for other, file in main.tree.files.items()
        if other not in dropped and not other.startswith(f"{kind.place}/")
    }
    tree = Tree(files | {kind.place: main.tree.files[name]})
    return replace(main, tree=tree, chosen_for=kind.format)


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
    placed = await reading(lambda _: loose.arranged(tree))
    file = mlflow.tree.files[MLMODEL]
    if not placed.versions() or file.size_bytes > BLOCK_BYTES:
        return False
    return _TRITONS_FLAVORS.search(await store.read(file)) is not None


async def start_in(store: Store, file: File) -> bytes:
    if file.tag == UNPACKED:
        return await reading(lambda _: start_of(Path(file.path)))
    return await store.start(file) if file.size_bytes else b""


def start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(START_BYTES)


def _within(main: Folder, top: str) -> Folder:
    """Returns the folder at `top`, which is empty or ends in a slash."""
    if not top:
        return main
    files = {n.removeprefix(top): file for n, file in main.tree.files.items() if n.startswith(top)}
    return replace(main, url=f"{main.url}/{top[:-1]}", tree=Tree(files))


def _lifted(main: Folder, name: str) -> Folder:
    """Moves a file and its neighbours to the top, where a pickle's modules may lie as well."""
    if not (top := name.removesuffix(posixpath.basename(name))):
        return main
    inner = _within(main, top).tree.files
    left = {top.partition("/")[0], *map(str, main.tree.versions())}
    left |= {each.partition("/")[0] for each in inner}
    outer = {n: file for n, file in main.tree.files.items() if n.partition("/")[0] not in left}
    return replace(main, tree=Tree({**outer, **inner}))


def _folders_with(names: Iterable[str], file_name: str) -> list[str]:
    found = (name for name in names if posixpath.basename(name) == file_name)
    return sorted(name.removesuffix(file_name) for name in found if not _is_hidden(name))


def _foremost(paths: list[str]) -> list[str]:
    """Keeps the paths that are nearest to the top, and of numbered folders the highest."""

    def rank(path: str) -> tuple[int, int]:
        top, inside, _ = path.partition("/")
        return path.count("/"), -int(top) if inside and is_version(top) else 1

    best = min(map(rank, paths), default=None)
    return [path for path in paths if rank(path) == best]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or "/." in name


def _is_called_model(name: str) -> bool:
    name = posixpath.basename(name).lower()
    return "model" in (classical_files.stem_of(name), posixpath.splitext(name)[0])


def _mismatch(where: str, kind: Kind, wanted: str, said_by: str = "") -> str:
    if not kind.format:
        return f"{where} is {kind.words}"
    if said_by:
        return f"{said_by} {wanted}, but {where} is {kind.words}. Correct the implementation."
    return f"format is {wanted}, but {where} is {kind.words}. Set format to {kind.format}."


def _absent(url: str, wanted: str) -> _Unusable:
    usual = USUAL_NAMES.get(wanted, [MLMODEL if wanted == "mlflow" else model_settings.FILE_NAME])
    return _Unusable(
        f"{url} holds no model of the format {wanted}, such as {usual[0]}. "
        "Upload it, or correct the format."
    )


def _several(url: str, names: list[str]) -> _Unusable:
    return _Unusable(
        f"{url} holds several models or versions ({_listed(names)}). Name one, such as "
        f"{posixpath.join(url, max(map(posixpath.dirname, names)))}, or import the repository."
    )


def _listed(names: list[str]) -> str:
    return ", ".join(sorted(names)[:5]) + (", ..." if names[5:] else "")
