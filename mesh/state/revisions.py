"""What a source holds: a revision and its parts."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from enum import StrEnum

from mesh.spec import Recipe


class Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    GPU = "gpu"
    MODEL = "model"  # The model picks its own devices.


@dataclass(frozen=True, slots=True)
class Group:
    """One `instance_group` of a model's config."""

    device: Device = Device.AUTO
    count: int = 0  # 0 is the backend's default.
    gpus: tuple[int, ...] = ()  # Empty is every GPU.


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """What one of vLLM's workers needs for a checkpoint. See `mesh.checkpoints`."""

    weights_bytes: int
    token_bytes: int = 0  # In the cache. It is 0 if `config.json` does not show it.
    least_tokens: int = 0  # The cache must hold this many,
    most_tokens: int = 0  # and has no use for more than this many.


@dataclass(frozen=True, slots=True)
class Engine:
    """The settings of a language model's engine. `mesh.backends` has the defaults."""

    gpus: tuple[int, ...] = ()  # The GPUs of the first instance, then of the second, and so on.
    width: int = 1  # The GPUs that one instance spans.
    gpu_share: float = 0.0  # The fraction that it takes of each GPU's total memory.
    batch: int = 0  # Requests that one instance generates for at a time.
    llm_api: bool = False  # It is TensorRT-LLM's LLM API, whose settings are in `model.yaml`.
    checkpoint: Checkpoint | None = None  # It is set if the mesh writes vLLM's settings.


class Role(StrEnum):
    MAIN = "main"
    STEP = "step"  # A step of an ensemble. It is renamed for each revision.
    HELPER = "helper"  # Called by name from Python code; keeps its name.


@dataclass(frozen=True, slots=True)
class Part:
    """One Triton model of the group that makes up a copy. Most copies have a single part."""

    name: str
    role: Role = Role.MAIN
    digest: str = ""
    backend: str = ""
    size_bytes: int = 0  # On disk, for its largest loaded version.
    versions: int = 1  # The number of versions that Triton loads.
    groups: tuple[Group, ...] = ()
    batch: int = 1  # Requests that one instance takes at a time.
    sequence_idle_s: float = 0.0  # Above 0 if it keeps state for sequences.
    decoupled: bool = False
    measured_bytes: int = 0  # Per instance: the most that has been seen.
    measured_gpu_bytes: int = 0
    version_numbers: tuple[int, ...] = ()  # The versions that Triton loads, if known.
    engine: Engine | None = None
    settled: bool = False  # Its measurement is trusted, and replaces a larger estimate.
    sees: tuple[str, ...] = ()  # Paths beside its folder at the source that it may read.
    context: str = ""  # A digest of the paths in `sees`.
    commit: str = ""  # The commit, digest or version to fetch its files at, if it has one.
    takes_text: bool = False  # It has the input `text_input`, as language models do.
    adapters: tuple[str, ...] = ()  # The names of its LoRA adapters.
    needs_format: str = ""  # What a node must serve. Empty if unknown, or it brings its backend.
    packages: tuple[str, ...] = ()  # What was installed, as name==version. See `mesh.packages`.
    signature: str = ""  # The tensors of a main part that has loaded. See `mesh.interface`.


@dataclass(frozen=True, slots=True)
class Revision:
    id: str
    recipe: Recipe
    digest: str
    parts: tuple[Part, ...]
    seen_by: str = ""  # The node that inspected it.
    note: str = ""
    kept_on: tuple[str, ...] = ()  # Nodes that had its files lately, and may still.
    never_loaded: bool = False  # It is current, but loads on demand and was never called.
    took_over_at: float = 0.0  # When it last began to get all requests. 0 if that is not known.
    reached_bytes: int = 0  # The most that a copy took before it was replaced for growing.

    @property
    def helpers(self) -> tuple[str, ...]:
        return tuple(f"{p.name}@{p.digest}{p.context}" for p in self.parts if p.role is Role.HELPER)


def revision_id(recipe: Recipe, digest: str) -> str:
    fields = (recipe.uid, recipe.source, recipe.storage_key, str(recipe.reload), digest)
    # An optional field counts only when it is set, so that adding one changes no stored id.
    optional = {"gpus": recipe.gpus, "schema": recipe.schema, "chat_template": recipe.chat_template}
    optional["engine"] = recipe.engine  # `format` counts only through the files that it chooses.
    optional["response_template"] = recipe.response_template
    given = (f"{name}={value}" for name, value in optional.items() if value not in (None, ""))
    text = "\0".join((*fields, *recipe.helpers, *given))
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def copy_name(model: str, revision: str) -> str:
    """Returns a copy's name in Triton, unless it shares a model that is already loaded."""
    return f"{model}__{revision}"


def clashing_helper(ours: tuple[str, ...], theirs: tuple[str, ...]) -> str:
    """Returns the name of a helper that both have with different files, or ""."""
    names = {helper.partition("@")[0] for helper in theirs if helper not in ours}
    return next((name for helper in ours if (name := helper.partition("@")[0]) in names), "")
