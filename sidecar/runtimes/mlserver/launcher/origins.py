"""Finds out what a model's files were saved with, without unpickling them."""

import mmap
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distributions, version
from pathlib import Path

_PICKLES = (".joblib", ".pkl", ".pickle")
_SCIKIT_LEARN = re.compile(rb"_sklearn_version.{1,12}?(\d+\.\d+\.\d+)", re.DOTALL)
_PYTHON = re.compile(r"python_version: '?(\d+\.\d+)")
_OF_XGBOOST = (".json", ".ubj", ".bst", ".xgb", *_PICKLES)
# From 3.1, XGBoost saves its intercept as a list, in JSON or in UBJSON.
_LISTED_INTERCEPT = re.compile(rb'base_score(?:"\s*:\s*"|SL.{8})\[', re.DOTALL)


def installed(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return ""


def clash(packages: Path) -> str:
    """Returns a sentence if this server has another version of one of a model's own packages. The
    node that installed them had none, and here the model's pickles would get the server's."""
    for own in distributions(path=[str(packages)]):
        name = own.metadata["Name"]
        if (here := installed(name)) not in ("", own.version):
            return (
                f"the model brings {name} {own.version}, and this node's MLServer has {here}, "
                "which all of its models share. Give the nodes the same packages."
            )
    return ""


def misread(folder: Path, xgboost: str) -> str:
    """Returns a sentence if this version of XGBoost would give the files a wrong intercept, which
    it does without an error."""
    if xgboost and tuple(map(int, xgboost.split(".")[:2])) < (3, 1):
        if any(_found(folder, _OF_XGBOOST, _LISTED_INTERCEPT)):
            return (
                f"It was saved with XGBoost 3.1 or later, and this node's {xgboost} would give "
                "wrong predictions. Upgrade XGBoost on the node, or train with its version."
            )
    return ""


def mismatch(folder: Path) -> str:
    """Returns a sentence if the files name another version than this one. A compressed pickle
    shows none."""
    here = installed("scikit-learn")
    for saved in map(bytes.decode, _found(folder, _PICKLES, _SCIKIT_LEARN)):
        if here and saved != here:
            return f"It was saved with scikit-learn {saved}, and this node has {here}."
    with suppress(OSError):
        python = _PYTHON.search((folder / "MLmodel").read_text(errors="replace"))
        here = platform.python_version().rpartition(".")[0]
        if python and python[1] != here:
            return f"It was saved with Python {python[1]}, and this node has {here}."
    return ""


def _found(folder: Path, suffixes: tuple[str, ...], pattern: re.Pattern[bytes]) -> Iterator[bytes]:
    """Yields the first match in each such file, or its last group if it has any."""
    for path in (path for path in folder.rglob("*") if path.suffix in suffixes):
        with suppress(OSError, ValueError), path.open("rb") as file:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                match = pattern.search(content)
                found = match[match.lastindex or 0] if match else b""
            if found:
                yield found
