"""A revision's files as a chat needs them: those of the model itself, by their names.

A model's folder may also hold adapters and training checkpoints, each with a tokenizer's files and
a template of its own. `transformers` reads one folder and none below it, so those are left out.

Files are read from the cache, and not from the copy's folder: a model can put links in that.
"""

import json
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mesh import humanize
from mesh.packages import is_installed
from mesh.state import Revision
from sidecar.node.tokenizer_files import Document
from sidecar.protocols import pbtxt
from sidecar.storage.cache.blobs import Blobs
from sidecar.storage.cache.manifest import Manifest
from sidecar.storage.layouts import config, vllm

TEMPLATE, PROCESSORS_TEMPLATE = "chat_template.jinja", "chat_template.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_OF_TOKENIZERS = (TOKENIZER_CONFIG, TOKENIZER, TEMPLATE, PROCESSORS_TEMPLATE)
_OF_TRAINING = ("adapter_config.json", "trainer_state.json")
_CHECKPOINT = re.compile(r"checkpoint-\d+")
_READ_BYTES = 4 * 2**20
_TOKENIZER_BYTES = 64 * 2**20
_CONFIGS_READ = 8


class ChatFiles:
    """The files of a revision's loaded versions. Of files with one name, those beside the tokenizer
    come first, then the main model's, and among those its latest version's."""

    def __init__(self, revision: Revision, manifest: Manifest, blobs: Blobs) -> None:
        self._revision, self._manifest, self._blobs = revision, manifest, blobs
        self._by_name: dict[str, list[str]] = {}
        for path in _loaded_paths(revision, manifest):
            self._by_name.setdefault(posixpath.basename(path), []).append(path)
        self._left_out: set[str] = set()
        if not (named := self._named_folder()):
            self._left_out = self._training_folders()
            if not (revision.parts[0].adapters or self._folders(*_OF_TOKENIZERS)):
                self._left_out = set()  # The adapter or the checkpoint is the model.
        # The folder that `transformers` would be given.
        self.folder = named or next(iter(self._folders(*_OF_TOKENIZERS)), revision.parts[0].name)

    def __contains__(self, path: str) -> bool:
        return self._manifest.links.get(path, path) in self._manifest.files

    def called(self, name: str) -> list[str]:
        return sorted(self._kept(name), key=lambda path: posixpath.dirname(path) != self.folder)

    def first(self, name: str) -> str:
        """Returns the path of the first file of this name, or "". A file that lies beside another
        tokenizer's config is not used."""
        others = set(self._folders(TOKENIZER_CONFIG)) - {self.folder}
        return next((p for p in self.called(name) if posixpath.dirname(p) not in others), "")

    def text(self, path: str) -> str:
        return self.whole(path, _READ_BYTES).decode(errors="replace")

    def whole(self, path: str, most_bytes: int) -> bytes:
        if self._size_bytes(path) > most_bytes:
            raise ValueError(f"{path} is over {humanize.size(most_bytes)}")
        entry = self._manifest.files[self._manifest.links.get(path, path)]
        with self._blobs.open(entry.sha256) as file:
            return file.read()

    def both_ends(self, path: str) -> str:
        """The file, less its middle if it is large."""
        if not path:
            return ""
        end_at = max(self._size_bytes(path) - _READ_BYTES, _READ_BYTES)
        return self._read(path, 0) + self._read(path, end_at)

    def document(self, path: str) -> Document:
        """Returns a JSON file's object, which is empty if there is no such file."""
        try:
            found = json.loads(self.text(path)) if path in self else {}
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"{path} is not JSON: {error}") from None
        if not isinstance(found, dict):
            raise ValueError(f"{path} is not a JSON object")
        return found

    def documents(self, name: str) -> list[Document]:
        """Reads the first few files of a common name, and skips any that is not a JSON object."""
        return self._documents(self.called(name))

    def parameters(self, key: str) -> list[str]:
        """The value of one parameter in the config of each of the revision's models."""
        paths = (f"{part.name}/{config.FILE_NAME}" for part in self._revision.parts)
        configs = (pbtxt.parsed(self.text(path).encode()) for path in paths if path in self)
        return [each.parameters[key].string_value for each in configs]

    def _kept(self, name: str) -> list[str]:
        paths = self._by_name.get(name, ())
        return [path for path in paths if self._left_out.isdisjoint(_folders_above(path))]

    def _folders(self, *names: str) -> list[str]:
        return [posixpath.dirname(path) for name in names for path in self._kept(name)]

    def _named_folder(self) -> str:
        """The folder that vLLM's or TensorRT-LLM's settings name. They give the path that it has on
        the server, so the folder whose own path ends most like that one is taken."""
        settings = self._documents(self._kept(vllm.FILE_NAME))[:1]
        values: list[Any] = [each.get(key) for each in settings for key in ("tokenizer", "model")]
        folders = self._folders(TOKENIZER_CONFIG, TOKENIZER)
        for value in (*values, *self.parameters("tokenizer_dir")):
            if isinstance(value, str):
                likeness = {folder: _names_shared_at_end(folder, value) for folder in folders}
                if any(likeness.values()):
                    return max(likeness, key=likeness.__getitem__)
        return ""

    def _training_folders(self) -> set[str]:
        """Returns the folders of adapters and checkpoints. A trainer also leaves its state beside
        the finished model, so a folder that has checkpoints in it is not one of them."""
        holders = self._folders(*_OF_TOKENIZERS)
        checkpoints = {each for each in holders if _CHECKPOINT.fullmatch(posixpath.basename(each))}
        marked = set(self._folders(*_OF_TRAINING)) - set(map(posixpath.dirname, checkpoints))
        tops = re.compile(r"[^/]+(/\d+)?")  # A model's folder, or a version's.
        return checkpoints | {each for each in marked if not tops.fullmatch(each)}

    def _documents(self, paths: list[str]) -> list[Document]:
        found = []
        for path in paths[:_CONFIGS_READ]:
            with suppress(ValueError):
                found.append(self.document(path))
        return found

    def _size_bytes(self, path: str) -> int:
        return self._manifest.files[self._manifest.links.get(path, path)].size_bytes

    def _read(self, path: str, offset: int) -> str:
        entry = self._manifest.files[self._manifest.links.get(path, path)]
        with self._blobs.open(entry.sha256) as file:
            file.seek(offset)
            return file.read(_READ_BYTES).decode(errors="replace")


def tokenizer(revision: Revision, manifest: Manifest, blobs: Blobs) -> bytes:
    """Returns the revision's tokenizer.json. Raises ValueError."""
    files = ChatFiles(revision, manifest, blobs)
    if not (path := files.first(TOKENIZER)):
        raise ValueError(f"the model's folder has no {TOKENIZER}")
    return files.whole(path, _TOKENIZER_BYTES)


def _loaded_paths(revision: Revision, manifest: Manifest) -> list[str]:
    main = revision.parts[0]
    in_version = re.compile(rf"{re.escape(main.name)}/(\d+)/")

    def rank(path: str) -> tuple[bool, int, int, str]:
        version = int(match[1]) if (match := in_version.match(path)) else 2**63
        return not path.startswith(f"{main.name}/"), -version, path.count("/"), path

    def is_loaded(path: str) -> bool:
        match = in_version.match(path)
        return not (match and main.version_numbers) or int(match[1]) in main.version_numbers

    linked = (name for name, target in manifest.links.items() if target in manifest.files)
    paths = (path for path in (*manifest.files, *linked) if path.endswith((".json", ".jinja")))
    return sorted((p for p in paths if is_loaded(p) and not is_installed(p)), key=rank)


def _folders_above(path: str) -> Iterator[str]:
    while path := posixpath.dirname(path):
        yield path


def _names_shared_at_end(one: str, other: str) -> int:
    backwards = [posixpath.normpath(path).split("/")[::-1] for path in (one, other)]
    return len(posixpath.commonprefix(backwards))
