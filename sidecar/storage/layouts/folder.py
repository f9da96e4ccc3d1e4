"""Describes one model folder, and explains the faults that Triton reports without a cause."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from tritonclient.grpc import model_config_pb2

from mesh import backends
from mesh.spec import WORKER_FORMATS, Recipe
from mesh.state import Engine, Part, Role
from sidecar.storage.errors import refusal
from sidecar.storage.files import BY_CONTENT, File, Tree, digest_of, is_version
from sidecar.storage.layouts import classical_files, config, model_settings

MLMODEL = "MLmodel"  # The file that describes an MLflow model.

_BACKEND_BY_FILE = {  # Triton tries them in this order.
    "model.savedmodel": "tensorflow",
    "model.graphdef": "tensorflow",
    "model.plan": "tensorrt",
    "model.onnx": "onnxruntime",
    "model.xml": "openvino",
    "model.pt": "pytorch",
    "model.py": "python",
}
_BARE_FILES = {
    ".onnx": "model.onnx",
    ".plan": "model.plan",
    ".engine": "model.plan",
    ".trt": "model.plan",
    ".pt": "model.pt",
    ".graphdef": "model.graphdef",
    ".py": "model.py",
}
BARE_SUFFIXES = tuple(_BARE_FILES)
STANDARD_NAMES = tuple(_BACKEND_BY_FILE)
_FOREIGN = {
    (".h5", ".keras"): "a Keras model",
    (".gguf",): "weights without code",
}


@dataclass(frozen=True, slots=True)
class Folder:
    """One folder of a source: a Triton model, or plain files that lie beside one."""

    name: str  # The main folder has none, as it takes the name of the model that uses it.
    role: Role
    url: str
    tree: Tree
    digest: str
    config: model_config_pb2.ModelConfig | None = None
    flaw: str = ""  # Why it cannot be used. Its digest still shows when someone repairs it.
    engine: Engine | None = None  # Settings that are in an engine's own file.
    adapters: tuple[str, ...] = ()
    plain: bool = False  # It is not a model. A lone plain file has the name "" in `tree`.
    checkpoint: tuple[dict[str, Any], int] | None = None  # Its config.json, and its weights' size.
    chosen_for: str = ""  # The format that it has files for, if those are not the usual choice.
    settings: model_settings.Settings | None = None

    @property
    def in_workers(self) -> bool:
        """Whether it is a model of one of `WORKER_FORMATS`, which Triton does not serve."""
        return self.chosen_for in WORKER_FORMATS

    def with_file(self, name: str, content: bytes) -> "Folder":
        """Returns the folder with a file that the mesh has written."""
        tag = BY_CONTENT + hashlib.sha256(content).hexdigest()
        files = {**self.tree.files, name: File("", len(content), tag, content=content)}
        links = {link: to for link, to in self.tree.links.items() if link != name}
        tree = replace(self.tree, files=files, links=links)
        return replace(self, tree=tree, digest=digest_of((self.digest, tag)))

    @property
    def steps(self) -> list[str]:
        """The names of the models that an ensemble calls."""
        steps = self.config.ensemble_scheduling.step if self.config else ()
        return list(dict.fromkeys(step.model_name for step in steps))


def bare_file_place(path: str) -> str:
    """Returns where a lone file belongs in a model's folder, or "" if it is no model file."""
    name = _BARE_FILES.get(posixpath.splitext(path)[1].lower())
    return f"1/{name}" if name else ""


def foreign_format(names: Iterable[str]) -> str:
    """Says what to do if one of these files is a model that no backend of Triton can load."""
    for name in sorted(names):
        if name.lower().endswith(".safetensors"):
            return (
                f"{posixpath.basename(name)} is weights without code. vLLM serves them from a "
                "folder that also has their config.json, with its model_type. Name such a folder."
            )
        for suffixes, kind in _FOREIGN.items():
            if name.lower().endswith(suffixes):
                return (
                    f"{posixpath.basename(name)} is {kind}, which Triton cannot load by itself. "
                    "Convert it to ONNX, or add a model.py and a config.pbtxt that load it."
                )
    return ""


def described(folder: Folder, model: str) -> Part:
    """Returns the folder as a part of a revision, or raises `SourceError`."""
    if folder.flaw:
        raise refusal(folder.flaw)
    if folder.name == model:
        raise refusal(
            f"{model} has a {folder.role} of its own name, {folder.url}. Rename one of them."
        )
    if folder.in_workers:
        name, size_bytes = folder.chosen_for, folder.tree.size_bytes()
        batch = folder.settings.batch if folder.settings else 1
        return Part(
            model, Role.MAIN, folder.digest, name, size_bytes, batch=batch, needs_format=name
        )
    settings = folder.config if folder.config is not None else model_config_pb2.ModelConfig()
    backend = config.backend_of(settings)
    if backend == "ensemble" and not folder.steps:
        raise refusal(f"{folder.url} is an ensemble without steps. Add ensemble_scheduling.")
    versions = _versions(folder, settings, backend)
    backend = backend or _backend_by_files(folder, settings.default_model_filename, versions)

    held: defaultdict[int | None, dict[str, int]] = defaultdict(dict)
    for name, file in folder.tree.files.items():
        top, inside, _ = name.partition("/")
        real_name = folder.tree.real_name(name)
        held[int(top) if inside and is_version(top) else None][real_name] = file.size_bytes
    empty = [version for version in versions if version not in held]
    if empty and backend in _BACKEND_BY_FILE.values():
        raise refusal(
            f"the version folder {folder.url}/{empty[0]} is empty. "
            "Put the model's files in it, or remove it."
        )
    size_bytes = max(sum((held[None] | held[version]).values()) for version in versions)
    part = Part(
        folder.name or model,
        folder.role,
        folder.digest,
        backend,
        size_bytes,
        engine=folder.engine,
        adapters=folder.adapters,
        needs_format=_format_needed(folder, settings, backend, versions),
    )
    return replace(config.as_loaded(part, settings, len(versions)), version_numbers=tuple(versions))


def check_templates(main: Folder, recipe: Recipe) -> None:
    named = {"chat_template": recipe.chat_template, "response_template": recipe.response_file}
    for field, name in named.items():
        if name and name not in main.tree.files:
            raise refusal(f"the {field} {name} is not in {main.url}. Add it.")


def not_for_triton(folder: Folder) -> str:
    """Says what to do if a folder without a config holds a model that Triton cannot load."""
    if folder.config is not None:
        return ""
    endings = (*classical_files.OWN_SUFFIXES, MLMODEL, model_settings.FILE_NAME)
    name = min((name for name in folder.tree.files if name.endswith(endings)), default="")
    if name and folder.role is not Role.MAIN:
        return (
            f"With {name} it is no model for Triton, and a {folder.role} must be one. Serve it as "
            "a model of its own, or add a model.py and a config.pbtxt that load it."
        )
    hint = f"If {name} is the model, set format to its library, such as sklearn." if name else ""
    return f"{foreign_format(folder.tree.files)} {hint}".strip()


def _format_needed(
    folder: Folder, settings: model_config_pb2.ModelConfig, backend: str, versions: list[int]
) -> str:
    """Returns "" if the model may load on a node that does not list its backend.

    Triton looks for the library in the version's folder and the model's before its own backends.
    """
    if backend != settings.backend and backend not in ("ensemble", *_BACKEND_BY_FILE.values()):
        return ""  # It is only the first word of a platform.
    if settings.runtime != "model.py":  # That is always the backend's file, never the model's.
        library = settings.runtime or f"libtriton_{backend}.so"
        places = (library, *(f"{version}/{library}" for version in versions))
        if "/" in library or any(place in folder.tree.files for place in places):
            return ""
    return backends.format_of(backend)


def _versions(folder: Folder, settings: model_config_pb2.ModelConfig, backend: str) -> list[int]:
    # An ensemble's version folder is empty, so git and buckets lose it. A fetch makes it again.
    found = folder.tree.versions() or ({1} if backend == "ensemble" else set())
    if not found:
        inner = sorted(n for n in folder.tree.files if n.partition("/")[2] == config.FILE_NAME)
        way_out = (
            f"It looks like a repository: import it, or name one model, such as "
            f"{folder.url}/{posixpath.dirname(inner[0])}."
            if inner and folder.config is None
            else not_for_triton(folder)
            or "Triton expects the model's files in a numbered folder, as in 1/model.onnx."
        )
        raise refusal(f"{folder.url} has no version folder. {way_out}")
    versions = config.loaded_versions(settings, found)
    if absent := [version for version in versions if version not in found]:
        raise refusal(
            f"{folder.url} has no version folder {absent[0]}, which its version_policy asks for. "
            "Add the folder or change the policy."
        )
    if not versions:
        raise refusal(f"the version_policy of {folder.url} selects no version. Change it.")
    return versions


def _backend_by_files(folder: Folder, file_name: str, versions: list[int]) -> str:
    prefixes = tuple(f"{version}/" for version in versions)
    names = {name.split("/")[1] for name in folder.tree.files if name.startswith(prefixes)}
    for usual, backend in _BACKEND_BY_FILE.items():
        if usual == file_name or (usual in names and not file_name):
            return backend
    if folder.config is None:
        raise refusal(
            f"{folder.url} has no {config.FILE_NAME}, and version {versions[-1]} has none of "
            f"{', '.join(_BACKEND_BY_FILE)}. "
            + (not_for_triton(folder) or "Add a config that names the backend.")
        )
    return ""
