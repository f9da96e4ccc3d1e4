"""Finds out what a model's files were saved with, without unpickling them."""

import mmap
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

_PICKLES = (".joblib", ".pkl", ".pickle")
_SCIKIT_LEARN = re.compile(rb"_sklearn_version.{1,12}?(\d+\.\d+\.\d+)", re.DOTALL)
_PYTHON = re.compile(r"python_version: '?(\d+\.\d+)")


def installed(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return ""


def mismatch(folder: Path) -> str:
    """Returns a sentence if the files name another version than this one. A compressed pickle
    shows none."""
    here = installed("scikit-learn")
    for path in (path for path in folder.rglob("*") if path.suffix in _PICKLES):
        with suppress(OSError, ValueError), path.open("rb") as file:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                found = _SCIKIT_LEARN.search(content)
                saved = found[1].decode() if found else ""
            if saved and here and saved != here:
                return f"It was saved with scikit-learn {saved}, and this node has {here}."
    with suppress(OSError):
        python = _PYTHON.search((folder / "MLmodel").read_text(errors="replace"))
        here = platform.python_version().rpartition(".")[0]
        if python and python[1] != here:
            return f"It was saved with Python {python[1]}, and this node has {here}."
    return ""
