"""Finds the model files behind a path, and decodes them."""

import io
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from sidecar.modelfile.mistakes import Mistake, ModelFileError, closest

STDIN = "-"
SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True, slots=True)
class Input:
    file: str  # The name that messages use.
    folder: Path  # Relative sources start from here.
    text: str


def label(path: str) -> str:
    return "<stdin>" if path == STDIN else path


def files(path: str) -> list[str]:
    """Returns the path itself, or the model files directly in it if it is a folder."""
    if not path:
        raise _unreadable(
            "''", "the path is empty. Name a file, a folder, or - for standard input."
        )
    try:
        if path == STDIN or not Path(path).is_dir():
            return [path]
        found = sorted(str(entry) for entry in Path(path).iterdir() if is_model_file(entry))
    except OSError as error:
        raise _unreadable(path, f"cannot be read: {error.strerror}.") from None
    if not found:
        raise _unreadable(
            path,
            "this folder has no .yaml, .yml or .json file. "
            "To register a repository of models, use triton-mesh import.",
        )
    return found


def load(path: str) -> Input:
    file = label(path)
    try:
        data = sys.stdin.buffer.read() if path == STDIN else Path(path).read_bytes()
    except FileNotFoundError:
        raise _unreadable(file, f"no such file or folder. {_neighbour(Path(path))}") from None
    except OSError as error:
        raise _unreadable(file, f"cannot be read: {error.strerror}.") from None
    piped = path in (STDIN, "/dev/stdin") or not Path(path).is_file()
    return Input(file, Path.cwd() if piped else Path(path).absolute().parent, _decode(file, data))


def is_model_file(entry: Path) -> bool:
    hidden = entry.name.startswith(".")
    return not hidden and entry.suffix.lower() in SUFFIXES and not entry.is_dir()


def _neighbour(path: Path) -> str:
    try:
        names = [entry.name for entry in path.parent.iterdir() if is_model_file(entry)]
    except OSError:
        names = []
    match = closest(path.name, (name for name in names if name != path.name))
    return f"Did you mean {path.parent / match}?" if match else "Check the path."


def _decode(file: str, data: bytes) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        message = f"this is not {error.encoding.upper()} text. Save the file as UTF-8."
        raise ModelFileError([Mistake(file, line, "", message)]) from None
    return text.replace("\ufeff", "")  # Files joined with cat keep their byte-order marks.


def _unreadable(file: str, message: str) -> ModelFileError:
    return ModelFileError([Mistake(file, 0, "", message)])
