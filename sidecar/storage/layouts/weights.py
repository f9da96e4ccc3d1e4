"""Finds git-lfs pointers and web pages in the place of a model's weights."""

import posixpath
from contextlib import suppress

from mesh.packages import is_installed
from sidecar.storage.cache.blobs import Blobs
from sidecar.storage.cache.manifest import Manifest
from sidecar.storage.errors import refusal
from sidecar.storage.files import START_BYTES
from sidecar.storage.impostors import is_weights, stand_in
from sidecar.storage.layouts.folder import STANDARD_NAMES, Folder
from sidecar.storage.sources.store import Store
from sidecar.storage.sources.web import WebStore
from sidecar.storage.threads import Stop, reading

_MOST_READ = 16  # Few files of a folder are read, as each may be a request to a bucket.
_POINTER_BYTES = range(120, 140)


async def check_weights(folder: Folder, store: Store) -> None:
    """Refuses a folder if the file that Triton loads is a stand-in, or if all of its weights are.

    Any other stand-in passes, as a clone often has only one framework's weights pulled.
    """
    files = folder.tree.files
    weights = await reading(lambda _: {name: files[name] for name in files if is_weights(name)})
    small = sorted(name for name, file in weights.items() if 0 < file.size_bytes <= START_BYTES)
    loaded = [name for name in small if _is_loaded(folder, name)]
    suspects = (loaded or (small if len(small) == len(weights) else []))[:_MOST_READ]
    verdicts = [stand_in(name, await store.read(weights[name])) for name in suspects]
    if verdicts and all(verdicts):
        file, name = weights[suspects[0]], suspects[0]
        is_bare = folder.url.endswith(posixpath.basename(file.path)) and len(folder.tree.files) == 1
        where = folder.url if is_bare else f"{name} in {folder.url}"
        raise refusal(f"{where} {verdicts[0]}")


async def check_bare_file(folder: Folder, store: Store, path: str) -> None:
    """Refuses a source that is one file, if that is a stand-in. `WebStore` refuses pages itself."""
    for name, file in folder.tree.files.items():
        if file.path == path and path and file.size_bytes and not isinstance(store, WebStore):
            if words := stand_in(name, await store.start(file)):
                raise refusal(f"{store.url(path)} {words}")


def among(manifest: Manifest, blobs: Blobs, stop: Stop) -> str:
    """Blocks, and returns a sentence about the first stand-in among a revision's files, if any."""
    for name in sorted(manifest.files, key=lambda name: not is_weights(name)):
        entry = manifest.files[name]
        if not is_installed(name) and (is_weights(name) or entry.size_bytes in _POINTER_BYTES):
            stop.check()
            with suppress(OSError), blobs.open(entry.sha256) as file:
                if words := stand_in(name, file.read(START_BYTES)):
                    return f"{name} {words}"
    return ""


def _is_loaded(folder: Folder, name: str) -> bool:
    """Tells whether Triton itself opens a file. It skips old versions, and a Python model's."""
    version, _, rest = name.partition("/")
    if rest not in STANDARD_NAMES or f"{version}/model.py" in folder.tree.files:
        return False
    named = folder.config.default_model_filename if folder.config is not None else ""
    return named in ("", rest) and version == str(max(folder.tree.versions(), default=0))
