"""What a user asks for: a model's spec, and the part of it that decides what gets loaded."""

from dataclasses import dataclass, replace
from enum import StrEnum

# The formats whose server loads every model into each of its worker processes. The last is a
# folder whose own `model-settings.json` names the code that serves it.
WORKER_FORMATS = ("sklearn", "xgboost", "lightgbm", "mlflow", "model-settings")
# The other values of a model file's `format`, and Triton's backend for each.
BACKEND_OF_FORMAT = {
    "onnx": "onnxruntime",
    **{name: name for name in ("vllm", "tensorrt", "tensorrtllm", "pytorch", "tensorflow")},
    **{name: name for name in ("openvino", "python", "fil", "dali")},
}


class Strategy(StrEnum):
    SURGE = "surge"  # The last old copy goes only once a new one serves.
    REPLACE = "replace"  # It may go first, if nothing else makes room.


@dataclass(frozen=True, slots=True)
class Recipe:
    """Everything that makes a revision, apart from the files themselves."""

    source: str
    storage_key: str = ""
    helpers: tuple[str, ...] = ()
    reload: int = 0
    uid: str = ""  # Tells a model from an earlier one of the same name.
    gpus: int | None = None  # How many the mesh chooses for a copy. None leaves it to the config.
    schema: str = ""  # A file that gives the inputs and outputs, as ModelMesh's `schemaPath` does.
    chat_template: str = ""  # A file in the model's folder. If empty, the usual ones are tried.
    format: str = ""  # Chooses among the source's files. If empty, they decide.
    engine: str = ""  # vLLM's arguments, as JSON. See `mesh.engine_arguments`.
    response_template: str = ""  # A family's name, or a JSON file in the model's folder.

    @property
    def response_file(self) -> str:
        return self.response_template if self.response_template.endswith(".json") else ""

    def is_written_as(self, other: "Recipe") -> bool:
        """Whether the two are equal in every field that a model file can set."""
        return replace(self, reload=other.reload, uid=other.uid) == other


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    attempts: int = 10
    backoff_s: float = 2.0
    max_backoff_s: float = 600.0


@dataclass(frozen=True, slots=True)
class RolloutLimits:
    """A new revision that exceeds these is rolled back. See `mesh.plan.canary`."""

    error_percent: float = 100.0
    latency_s: float = 0.0  # The limit for the 95th percentile. 0 is no limit.
    min_requests: int = 50

    @property
    def can_fail(self) -> bool:
        return self.error_percent < 100 or self.latency_s > 0


@dataclass(frozen=True, slots=True)
class Undone:
    """The revision that a user's rollback has left."""

    revision: str
    recipe: Recipe
    digest: str


@dataclass(frozen=True, slots=True)
class Admitted:
    """What a model already has, and no later limit of its owner takes away."""

    digest: str = ""  # Of its source's files. It is empty if no node has read them.
    commit: str = ""
    loaded: bool = False  # A copy served, so its first load need not fit the owner's quota.


@dataclass(frozen=True, slots=True)
class Manager:
    """The Kubernetes object that a spec is made from."""

    name: str  # As in "InferenceService serving/sentiment".
    retry: str = ""  # Its retry annotation. A new value is a `retry`.

    @property
    def namespace(self) -> str:
        return self.name.partition(" ")[2].partition("/")[0]


@dataclass(frozen=True, slots=True)
class Spec:
    name: str
    recipe: Recipe
    memory_bytes: int = 0  # Per instance; 0 asks for an estimate.
    gpu_memory_bytes: int = 0
    min_copies: int = 1
    max_copies: int = 0  # 0 is no limit.
    concurrency: float = 0.0  # Requests that one copy should carry; 0 derives it.
    node_labels: tuple[str, ...] = ()  # Sorted, each "key=value".
    retry: RetryPolicy = RetryPolicy()
    strategy: Strategy = Strategy.SURGE
    canary_percent: int = 0
    owner: str = ""
    unloaded: bool = False  # Registered, but not to be loaded, even on request.
    generation: int = 1  # Counts every write. A new one starts the retry budget afresh.
    rollback_to: str = ""  # The revision that this generation returns to, if any.
    priority: int = 0  # When not all models fit, the one with the higher priority stays.
    manager: Manager | None = None
    labels: tuple[str, ...] = ()  # Sorted, each "key=value".
    shadow_percent: int = 0
    limits: RolloutLimits | None = None
    last_retry: int = 0  # The generation that the latest `retry` of this recipe made.
    promoted: str = ""  # The one revision that `canary_percent` and `shadow_percent` do not hold.
    undone: Undone | None = None  # It is kept from a rollback until the recipe changes again.
    # An export writes these two. See `mesh.export`.
    under_way: str = ""  # The source that was being rolled out. It is never stored.
    rejected: tuple[str, ...] = ()  # Fingerprints of revisions that a new model must not load.
    max_memory_bytes: int = 0  # Per instance; 0 is no limit. See `mesh.plan.leaks`.
    payload_percent: float = 0.0  # The share of requests that go to the nodes' payload sink.
    admitted: Admitted | None = None  # What it had when it was exported. See `mesh.restores`.


@dataclass(frozen=True, slots=True)
class Deletion:
    """The last deletion of a model of this name, so that no repair of etcd brings it back."""

    model: str
    at: float
    owner: str = ""
    was_private: bool = False


def label_value(labels: tuple[str, ...], key: str) -> str:
    """Returns the value of `key` among labels of the form "key=value", or "" if it has none."""
    prefix = f"{key}="
    for label in labels:
        if label.startswith(prefix):
            return label.removeprefix(prefix)
    return ""


def applied(stored: Spec | None, asked: Spec, uid: str) -> Spec:
    """Returns the spec to store when `asked` is applied, or `stored` if nothing changes."""
    asked = replace(asked, under_way="", last_retry=0, promoted="", undone=None)
    if stored is None:
        return replace(asked, recipe=replace(asked.recipe, uid=uid, reload=0), generation=1)
    recipe = replace(asked.recipe, uid=stored.recipe.uid, reload=stored.recipe.reload)
    merged = replace(
        asked,
        recipe=recipe,
        owner=asked.owner or stored.owner,
        manager=asked.manager or stored.manager,
        generation=stored.generation,
        rollback_to=stored.rollback_to,
        last_retry=stored.last_retry if recipe == stored.recipe else 0,
        undone=stored.undone if recipe == stored.recipe else None,
        rejected=stored.rejected,
        admitted=stored.admitted if recipe == stored.recipe else None,
    )
    if _trial_of(merged) == _trial_of(stored):
        merged = replace(merged, promoted=stored.promoted)
    if merged == stored:
        return stored
    if stored.manager and merged.manager and merged.manager.retry not in ("", stored.manager.retry):
        return retried(merged)
    return revised(merged)


def _trial_of(spec: Spec) -> object:
    """A promotion stands for as long as these fields are applied unchanged."""
    return spec.recipe, spec.canary_percent, spec.shadow_percent, spec.manager


def revised(spec: Spec) -> Spec:
    """Every change makes a new generation, which gives a failing load a fresh budget."""
    return replace(spec, generation=spec.generation + 1, rollback_to="")


def retried(spec: Spec) -> Spec:
    """Unlike any other change, this also gives a revision that was rolled back another trial."""
    return replace(revised(spec), last_retry=spec.generation + 1, promoted="")


def reloaded(spec: Spec) -> Spec:
    # The generation never repeats, even after a rollback has restored an older counter.
    return with_recipe(spec, replace(spec.recipe, reload=spec.generation))


def with_recipe(spec: Spec, recipe: Recipe) -> Spec:
    return replace(revised(spec), recipe=recipe, promoted="", undone=None, admitted=None)


def promoted(spec: Spec, revision: str) -> Spec:
    """The canary or the shadow stays in the spec, where it holds the next revision."""
    return replace(revised(spec), promoted=revision)


def rolled_back(spec: Spec, recipe: Recipe, revision: str, undone: Undone | None = None) -> Spec:
    back = replace(with_recipe(spec, recipe), rollback_to=revision, last_retry=0, undone=undone)
    return replace(back, canary_percent=0, shadow_percent=0)
