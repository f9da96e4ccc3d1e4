"""Chooses the one pickle or booster to serve among a source's loose files, and names it."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from sidecar.storage.files import START_BYTES, UNPACKED, File, Tree, is_version
from sidecar.storage.impostors import stand_in
from sidecar.storage.layouts import classical_files, config
from sidecar.storage.layouts.classical_files import USUAL_NAMES, Kind, kind_of
from sidecar.storage.layouts.folder import (
    STANDARD_NAMES,
    Folder,
    bare_file_place,
)
from sidecar.storage.sources.store import Store
from sidecar.storage.threads import in_parallel, reading

MOST_READ = 32  # Few files of a folder are read, as each may be a request to a bucket.

_OTHER_WEIGHTS = re.compile(
    r".*(\.(safetensors|h5|keras|gguf|pth|pb)|pytorch_model[^/]*\.bin)", re.S
)
_NEVER_MODELS = (".py", ".ipynb", ".md", ".csv", ".yaml", ".yml", ".png", ".npy", ".npz")


class Unusable(Exception):
    """The files are meant for one of these formats, and cannot be served as they are."""


def is_another_model(name: str) -> bool:
    """Tells whether a file belongs to a model of another kind. `model.py` may be any module."""
    if name.endswith(".py"):
        return False
    is_standard = any(part in (*STANDARD_NAMES, config.FILE_NAME) for part in name.split("/"))
    return is_standard or bool(bare_file_place(name)) or bool(_OTHER_WEIGHTS.fullmatch(name))


def is_likely(name: str) -> bool:
    """Tells whether a file's name is one that these models are often saved under."""
    if is_hidden(name) or name.endswith(_NEVER_MODELS) or is_another_model(name):
        return False
    return _is_called_model(name) or name.lower().endswith(classical_files.SUFFIXES)


async def alone(main: Folder, wanted: str, store: Store) -> Folder | None:
    """Arranges a source that is one file. Returns None if nothing is known about that file."""
    [(name, file)] = main.tree.files.items()
    if is_another_model(name) or not (kind := kind_of(name, await start_in(store, file), wanted)):
        return None
    if not kind.format or wanted not in ("", kind.format):
        return replace(main, flaw=_mismatch(main.url, kind, wanted))
    return replace(main, tree=Tree({kind.place: file}), chosen_for=kind.format)


async def one_file(
    main: Folder, wanted: str, store: Store, said_by: str = ""
) -> tuple[str, Kind] | None:
    """Chooses the model among loose files. One that is named `model` comes before the others."""
    files = main.tree.files
    seen: dict[str, Kind] = {}
    unknown: list[str] = []  # Files that are called the model, and are of no known kind.
    for names in await reading(lambda _: _candidates(files)):
        starts = await in_parallel([files[name] for name in names], partial(start_in, store))
        for name, start in zip(names, starts, strict=True):
            is_unnamed = len(files) == 1 or posixpath.basename(name) == "model"
            if kind := kind_of(name, start, wanted if is_unnamed else ""):
                seen[name] = kind
            elif name.lower().endswith(classical_files.OWN_SUFFIXES) or stand_in(name, start):
                seen[name] = Kind("", "", classical_files.what_else(start).removeprefix("is "))
            elif _is_called_model(name) or name.endswith(".model"):
                unknown.append(name)
        fitting = [n for n, kind in seen.items() if kind.format and wanted in ("", kind.format)]
        if called := foremost(list(filter(_is_called_model, fitting))):
            return _best(main.url, {name: seen[name] for name in called})
    # A scaler must not be served because the model beside it is damaged.
    damaged = [name for name, kind in seen.items() if _is_damaged(name, kind)]
    if unknown and (pickles := [name for name in fitting if seen[name].format == "sklearn"]):
        raise Unusable(
            f"{main.url}/{unknown[0]} is no model of a known format, and {pickles[0]} may be only "
            "a part of it, such as its scaler. Name the model's own file as the source, or rename "
            "it model.joblib."
        )
    if fitting and not damaged:
        return _best(main.url, {name: seen[name] for name in fitting})
    if seen:
        name = max(damaged or seen, key=lambda name: bool(seen[name].format))
        raise Unusable(_mismatch(f"{main.url}/{name}", seen[name], wanted, said_by))
    return None


def _is_damaged(name: str, kind: Kind) -> bool:
    if kind in (classical_files.DATA, classical_files.DUMP):
        return _is_called_model(name)
    return not kind.format


def older_versions(files: Mapping[str, File]) -> tuple[str, ...]:
    """Returns the numbered folders but the highest, for which none of them ever stands in."""
    return tuple(f"{version}/" for version in sorted(Tree(files).versions())[:-1])


def _candidates(files: Mapping[str, File]) -> list[list[str]]:
    """Returns the files whose suffix is a model's, and then those that may be one all the same."""
    names = [name for name in files if not is_hidden(name) and not name.endswith(_NEVER_MODELS)]
    names = [name for name in names if not is_another_model(name)]
    older = older_versions(files)
    names = [name for name in names if not name.startswith(older)]

    def rank(name: str) -> tuple[bool, bool, int, str]:
        is_own = name.lower().endswith(classical_files.OWN_SUFFIXES)
        return not _is_called_model(name), not is_own, name.count("/"), name

    names.sort(key=rank)
    return [[n for n in names if is_likely(n) is likely][:MOST_READ] for likely in (True, False)]


def _best(url: str, found: dict[str, Kind]) -> tuple[str, Kind]:
    names = list(found)
    if len(set(map(posixpath.dirname, names))) > 1:
        raise several(url, names)
    formats = sorted({found[name].format for name in names})
    if len(formats) > 1:
        raise Unusable(
            f"{url} holds models of several formats ({_listed(names)}). "
            f"Set format to {' or '.join(formats)}, or name one file as the source."
        )
    usual = (n for each in USUAL_NAMES[formats[0]] for n in names if posixpath.basename(n) == each)
    if name := names[0] if len(names) == 1 else next(usual, ""):
        return name, found[name]
    raise Unusable(
        f"{url} holds several files that may be the model ({_listed(names)}). Name one as the "
        f"source, rename it {found[names[0]].place}, or import the folder to serve each."
    )


def placed(main: Folder, name: str, kind: Kind) -> Folder:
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


async def start_in(store: Store, file: File) -> bytes:
    if file.tag == UNPACKED:
        return await reading(lambda _: start_of(Path(file.path)))
    return await store.start(file) if file.size_bytes else b""


def start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(START_BYTES)


def within(main: Folder, top: str) -> Folder:
    """Returns the folder at `top`, which is empty or ends in a slash."""
    if not top:
        return main
    files = {n.removeprefix(top): file for n, file in main.tree.files.items() if n.startswith(top)}
    return replace(main, url=f"{main.url}/{top[:-1]}", tree=Tree(files))


def lifted(main: Folder, name: str) -> Folder:
    """Moves a file and its neighbours to the top, where a pickle's modules may lie as well."""
    if not (top := name.removesuffix(posixpath.basename(name))):
        return main
    inner = within(main, top).tree.files
    left = {top.partition("/")[0], *map(str, main.tree.versions())}
    left |= {each.partition("/")[0] for each in inner}
    outer = {n: file for n, file in main.tree.files.items() if n.partition("/")[0] not in left}
    return replace(main, tree=Tree({**outer, **inner}))


def foremost(paths: list[str]) -> list[str]:
    """Keeps the paths that are nearest to the top, and of numbered folders the highest."""

    def rank(path: str) -> tuple[int, int]:
        top, inside, _ = path.partition("/")
        return path.count("/"), -int(top) if inside and is_version(top) else 1

    best = min(map(rank, paths), default=None)
    return [path for path in paths if rank(path) == best]


def is_hidden(name: str) -> bool:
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


def several(url: str, names: list[str]) -> Unusable:
    return Unusable(
        f"{url} holds several models or versions ({_listed(names)}). Name one, such as "
        f"{posixpath.join(url, max(map(posixpath.dirname, names)))}, or import the repository."
    )


def _listed(names: list[str]) -> str:
    return ", ".join(sorted(names)[:5]) + (", ..." if names[5:] else "")
