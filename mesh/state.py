"""The records that nodes and the planner share. Each has one writer.

Field names match `proto/records.proto`. Times are seconds since the Unix epoch.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from itertools import zip_longest

from mesh.spec import Recipe, RolloutLimits, Spec


@dataclass(frozen=True, slots=True)
class Memory:
    """An amount of host memory, and of each GPU's by index."""

    host_bytes: int = 0
    gpu_bytes: tuple[int, ...] = ()

    def __add__(self, other: Memory) -> Memory:
        if not other.gpu_bytes:
            return Memory(self.host_bytes + other.host_bytes, self.gpu_bytes)
        pairs = zip_longest(self.gpu_bytes, other.gpu_bytes, fillvalue=0)
        return Memory(self.host_bytes + other.host_bytes, tuple(a + b for a, b in pairs))

    def __sub__(self, other: Memory) -> Memory:
        if not other.gpu_bytes:
            return Memory(self.host_bytes - other.host_bytes, self.gpu_bytes)
        pairs = zip_longest(self.gpu_bytes, other.gpu_bytes, fillvalue=0)
        return Memory(self.host_bytes - other.host_bytes, tuple(a - b for a, b in pairs))

    def fits(self, room: Memory) -> bool:
        """Whether this fits in `room`. An overdrawn GPU blocks only what needs that GPU."""
        if self.host_bytes > room.host_bytes:
            return False
        if not self.gpu_bytes:
            return True
        pairs = zip_longest(self.gpu_bytes, room.gpu_bytes, fillvalue=0)
        return all(a <= max(b, 0) for a, b in pairs)

    def eases(self, room: Memory) -> bool:
        """Whether freeing this gives back memory on a device where `room` is negative."""
        mine, theirs = (self.host_bytes, *self.gpu_bytes), (room.host_bytes, *room.gpu_bytes)
        return any(a > 0 > b for a, b in zip(mine, theirs, strict=False))

    def share_of(self, capacity: Memory) -> float:
        """Returns the largest fraction of `capacity` that this takes on any one device."""
        share = self.host_bytes / max(capacity.host_bytes, 1)
        for used, total in zip(self.gpu_bytes, capacity.gpu_bytes, strict=False):
            share = max(share, used / max(total, 1))
        return share

    def left_of(self, room: Memory) -> Memory:
        """Returns `room` minus this. A GPU goes negative only if this needs that GPU."""
        left = room - self
        rests = (rest if self.on(gpu) else max(rest, 0) for gpu, rest in enumerate(left.gpu_bytes))
        return Memory(left.host_bytes, tuple(rests))

    def on(self, gpu: int | None) -> int:
        """Returns the bytes on one GPU, or on the host for None."""
        return self.host_bytes if gpu is None else sum(self.gpu_bytes[gpu : gpu + 1])

    def at_least(self, other: Memory) -> Memory:
        return self._each(max, other)

    def at_most(self, other: Memory) -> Memory:
        return self._each(min, other)

    def _each(self, pick: Callable[[int, int], int], other: Memory) -> Memory:
        pairs = zip_longest(self.gpu_bytes, other.gpu_bytes, fillvalue=0)
        gpu_bytes = tuple(pick(a, b) for a, b in pairs)
        return Memory(pick(self.host_bytes, other.host_bytes), gpu_bytes)


NO_MEMORY = Memory()


# What a source holds.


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


# Written by each node about itself.


class Phase(StrEnum):
    SERVING = "serving"
    HANDING_OFF = "handing-off"
    LINGERING = "lingering"
    UNLOADING = "unloading"
    DRAINED = "drained"
    GONE = "gone"  # Written just before deregistering, to tell an exit from a lost lease.


@dataclass(frozen=True, slots=True)
class PoolSize:
    """How many nodes the planner would like in one pool. The fields are those of `FleetSize`."""

    name: str
    wanted: int
    reasons: tuple[str, ...] = ()
    spare_node: str = ""


@dataclass(frozen=True, slots=True)
class FleetSize:
    """How many nodes the planner would like. See `mesh.plan.fleet_size`."""

    wanted: int
    reasons: tuple[str, ...] = ()
    spare_node: str = ""  # The node to remove, if fewer are wanted.
    pools: tuple[PoolSize, ...] = ()  # Empty unless a node names its pool.

    def of_pool(self, name: str) -> PoolSize | None:
        pools = self.pools or (PoolSize("", self.wanted, self.reasons, self.spare_node),)
        return next((pool for pool in pools if pool.name == name), None)


@dataclass(frozen=True, slots=True)
class Pace:
    """The flags of a node that decide how long its loads and its drain take."""

    max_loads: int
    drain_timeout_s: float
    drain_linger_s: float


@dataclass(frozen=True, slots=True)
class Node:
    id: str
    address: str
    capacity: Memory
    labels: tuple[str, ...] = ()
    phase: Phase = Phase.SERVING
    triton_up: bool = True
    boot: str = ""  # Differs for each start of the sidecar.
    version: str = ""
    remembers: int = 0  # While etcd has lost records: see `mesh.lineage.recency`.
    needs_restart: str = ""  # Why its Triton, which still serves, can load nothing more.
    restarting: bool = False  # It is handing its copies off to get a new Triton, or waits for it.
    stuck: tuple[str, ...] = ()  # Models that Triton cannot let go of. `capacity` excludes them.
    withheld: Memory = NO_MEMORY  # Memory that is stuck or leaked. `capacity` excludes it.
    unmeasured: bool = False  # It cannot see Triton's processes.
    transfer_key: str = field(default="", repr=False)  # What a peer needs to fetch files from it.
    fleet_size: FleetSize | None = None  # Only the planner's node sets it.
    skips_history: bool = False  # It leaves `.git` out of a source, as releases after 0.1.0 do.
    formats: tuple[str, ...] = ()  # The model formats that it can serve. Empty if it cannot tell.
    sets_up_engines: bool = False  # It reads `engine` and `response_template`, unlike 0.1.0.
    pool: str = ""  # The nodes of one pool are alike, and are scaled together.
    reused_bytes: int = 0  # Memory that Triton has kept and a copy uses, so no eviction frees it.
    server: str = ""  # The name of its model server, for people.
    processes: int = 0  # The instances of every model, if its server and not the model decides.
    loads_packages: bool = False  # It gives a model its own packages, unlike 0.1.0.
    installs_packages: bool = False  # It has --package-index.
    python: str = ""  # The tag of its server's `mesh.packages.Python`, once a model has needed it.
    pace: Pace | None = None  # A node of 0.1.0 does not say.
    watches_growth: bool = False  # It applies `max_memory`, unlike earlier releases.

    @property
    def server_name(self) -> str:
        return self.server or "Triton"  # Nodes of 0.1.0 have no other, and do not say so.

    @property
    def is_outdated(self) -> bool:
        """Whether it runs release 0.1.0, which gives no verdicts and knows no promotions."""
        return not self.sets_up_engines

    @property
    def whole(self) -> Memory:
        """The node's capacity, including the memory that is withheld."""
        return self.capacity + self.withheld

    @property
    def takes_copies(self) -> bool:
        return self.phase is Phase.SERVING and self.triton_up and not self.needs_restart

    def matches(self, spec: Spec) -> bool:
        """Whether the node has every label that the spec asks for."""
        return not spec.node_labels or set(spec.node_labels) <= set(self.labels)


class Fault(StrEnum):
    ERROR = "error"
    UNREADABLE = "unreadable"  # A path that this node does not have; another may.
    CHANGED = "changed"  # The files are no longer those of the revision.
    CRASHED = "crashed"  # Triton or the node died during the load.
    LOST = "lost"  # It had loaded, and is gone or broken.


@dataclass(frozen=True, slots=True)
class Testimony:
    """What a node saw of one of its copies as Triton died. See `mesh.killers`."""

    inside: bool  # The copy had a request inside Triton.
    chance: float = 1.0  # How likely a harmless model would be to look as guilty.


@dataclass(frozen=True, slots=True)
class Problem:
    fault: Fault
    cause: str
    its_own: bool = False  # For LOST: the model itself died or hung, and was no bystander.
    with_triton: bool = False  # For `its_own`: Triton died too.
    lasting: bool = False  # The same files will fail in the same way on this node.
    testimony: Testimony | None = None  # For LOST: Triton died, and this bears on who killed it.
    resumable: bool = False  # A download broke after some progress, which its node has kept.


class CopyState(StrEnum):
    STAGING = "staging"
    LOADING = "loading"
    READY = "ready"
    UNLOADING = "unloading"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class Growth:
    """The host memory of a copy that takes more than its revision reserves, or than `max_memory`.
    See `mesh.node.growth_watch`."""

    since: float  # When its node began to watch it. A renewal begins anew.
    fresh_bytes: int
    size_bytes: int
    reserved_bytes: int
    growing: bool = False  # It is named as a leak.
    bytes_a_second: int = 0
    renewable: bool = False  # Its node can start its processes anew beside the old ones,
    renewing: bool = False  # and is doing so.
    jumped: bool = False  # It has passed its node in one step, and has not grown since.
    in_extra_bytes: int = 0  # What `Copy.extra` repeats of it, for a planner of an earlier release.

    @property
    def added_bytes(self) -> int:
        return self.reserved_bytes - self.fresh_bytes


@dataclass(frozen=True, slots=True)
class Copy:
    model: str
    revision: str
    node: str
    state: CopyState
    ticket: int = 0  # The ticket of the latest assignment that the node saw for it.
    reserved: Memory = NO_MEMORY
    helpers: tuple[str, ...] = ()
    served: bool = False  # Whether it has ever been ready.
    problem: Problem | None = None
    corrected: tuple[Part, ...] = ()  # The parts as Triton loaded them, if they differ.
    still_loading: bool = False  # It is to be unloaded, but Triton cannot abandon its load.
    stuck: bool = False  # That load is past its timeout. The node withholds its memory instead.
    alone: bool = False  # Nothing else may load beside it. See `mesh.blame`.
    slow: bool = False  # Its download has taken long, and has given up its load slot.
    fetched: bool = False  # That download is over, and it waits for a slot again.
    stalled_at: float = 0.0  # When it was found not to answer. See `mesh.stalls`.
    hung: bool = False  # It has been stalled for long.
    gpus: tuple[int, ...] = ()  # The GPUs that the planner chose, if any.
    extra: Memory = NO_MEMORY  # Growth across its load that may have been a neighbour's.
    downloading: bool = False  # It has gone to the source for its files. See `mesh.files`.
    has_files: bool = False  # Peers can fetch them from its node.
    overdue: bool = False  # It has been hung for so long that no slow request explains it.
    limping: bool = False  # Only a part of it is hung, and it answers other requests.
    load_s: float = 0.0  # How long it took to fetch and load. It is 0 if that is not known.
    growth: Growth | None = None

    @property
    def is_growing(self) -> bool:
        return self.growth is not None and self.growth.growing and self.state is CopyState.READY

    @property
    def shown(self) -> str:
        """The copy's state as commands and the page show it."""
        if self.hung and self.state is CopyState.READY:
            return "hung"
        return "stuck" if self.stuck else self.state


@dataclass(frozen=True, slots=True)
class Timeouts:
    """A count of requests that timed out, all with about the same deadline."""

    allowed_s: float
    count: int


@dataclass(frozen=True, slots=True)
class Outcomes:
    """How one copy's requests have ended, leaving out its callers' mistakes."""

    revision: str
    ticket: int
    requests: int = 0
    errors: int = 0
    slow: int = 0  # Requests that took longer than `rollout.max_latency`.
    usual_s: float = 0.0  # The 95th percentile of latency, without timeouts.
    timeouts: tuple[Timeouts, ...] = ()  # They are among the `errors`.
    slow_after_s: float = 0.0  # The `rollout.max_latency` that `slow` was counted by.
    undecided: int = 0  # Failures that are left out, and may yet prove to be the revision's own.
    overdue: int = 0  # Requests that have not ended, and are already slow.


@dataclass(frozen=True, slots=True)
class Usage:
    """How much one model is used at one node."""

    model: str
    node: str
    concurrency: float = 0.0
    busy: bool = False
    waiting: bool = False  # Callers wait here for a load.
    last_used_at: float = 0.0
    answered_at: float = 0.0
    timed_out_at: float = 0.0  # When a caller last gave up on a request inside the copy.
    usual_s: float = 0.0  # The mean time that the copy takes to answer.
    outcomes: tuple[Outcomes, ...] = ()  # Only while limits are judging a revision.


@dataclass(frozen=True, slots=True)
class Finding:
    """A node's answer to an `Inspection`."""

    model: str
    node: str
    ticket: int
    recipe: Recipe
    digest: str = ""
    parts: tuple[Part, ...] = ()
    problem: Problem | None = None
    has_files: bool = False  # It had to download them to look, and has kept them.


# Written by the planner.


class Intent(StrEnum):
    KEEP = "keep"
    MOVE = "move"  # Serves until another copy has replaced it.
    RELEASED = "released"  # It is replaced, and its draining node still answers stragglers.
    UNLOAD = "unload"  # Final. A node unloads on this order, never for the lack of one.


@dataclass(frozen=True, slots=True)
class Leak:
    """What the planner has done about a copy that is growing. See `mesh.plan.leaks`."""

    since: float  # That of the copy's `Growth`.
    replaced_at_bytes: int = 0  # Its size when a try was spent on replacing it.
    renew: bool = False  # Its node is to start its processes anew.


@dataclass(frozen=True, slots=True)
class Replacements:
    """The tries that a revision has spent on copies that grew."""

    revision: str
    count: int
    at: float  # When the last was spent.
    repaid_at: float  # When all will have come back.


@dataclass(frozen=True, slots=True)
class Assignment:
    node: str
    revision: str
    ticket: int  # Never repeats for a model, so each load is tried and counted once.
    boot: str = ""
    intent: Intent = Intent.KEEP
    footprint: Memory = NO_MEMORY
    helpers: tuple[str, ...] = ()
    priority: float = 0.0  # Higher loads first.
    assigned_at: float = 0.0
    ready_at: float = 0.0  # 0 until the planner has seen it ready.
    alone: bool = False
    gpus: tuple[int, ...] = ()  # The GPUs that the planner chose. See `mesh.gpus`.
    replaces: int = 0  # The ticket of the leaving copy that it was assigned for, if any.
    leak: Leak | None = None

    @property
    def is_outgrown(self) -> bool:
        """Whether its copy is being replaced for growing."""
        return self.leak is not None and self.leak.replaced_at_bytes > 0


@dataclass(frozen=True, slots=True)
class Inspection:
    node: str
    ticket: int
    recipe: Recipe
    known_digest: str = ""  # If the source still has this digest, no more need be read.


@dataclass(frozen=True, slots=True)
class Failure:
    attempts: int
    cause: str
    node: str
    at: float
    next_try_at: float  # 0 once the next try is allowed to load.
    digest: str = ""  # The digest of the files that failed, if they could be listed.
    nodes: tuple[str, ...] = ()  # Where it has failed, most recent last.
    forgiven: tuple[Fault, ...] = ()
    lasting: bool = False  # Only other files or another node can help.
    rolled_back: bool = False  # It loaded, and was past the rollout's limits.


@dataclass(frozen=True, slots=True)
class Figures:
    """The requests that a revision is judged on, which leave out its callers' mistakes."""

    revision: str
    requests: int = 0
    errors: int = 0
    slow: int = 0  # Requests that took longer than `rollout.max_latency`.
    p95_s: float = 0.0  # Of its slowest copy.

    @property
    def error_percent(self) -> float:
        return 100 * self.errors / max(self.requests, 1)

    @property
    def slow_percent(self) -> float:
        return 100 * self.slow / max(self.requests, 1)


class TrialResult(StrEnum):
    PENDING = "pending"
    PASSED = "passed"
    FAILED = "failed"
    EXPIRED = "expired"  # The watch after its takeover ended before it had passed or failed.
    UNJUDGED = "unjudged"  # There is nothing to judge. This is reported, and never stored.


@dataclass(frozen=True, slots=True)
class Counted:
    """What a trial knows of one copy, also after it has gone. See `mesh.plan.counts`."""

    ticket: int
    revision: str
    outcomes: tuple[Outcomes, ...] = ()
    gone_at: float = 0.0
    died: bool = False  # It died or hung by its own fault.


@dataclass(frozen=True, slots=True)
class Trial:
    """The planner's verdict on the target, for one generation of the spec. See `mesh.verdict`."""

    generation: int
    limits: RolloutLimits
    result: TrialResult
    new: Figures
    old: Figures  # They stay when the old revision's copies have gone.
    at: float  # When the figures were taken.
    sound_since: float = 0.0  # Since when it has had enough requests, all within the limits.
    copies: tuple[Counted, ...] = ()  # Those of both revisions.
    old_slow_unknown: bool = False  # The old requests were timed against another `max_latency`.


@dataclass(frozen=True, slots=True)
class TakeoverWatch:
    """The time after a takeover in which the limits still hold. See `mesh.plan.watch`."""

    revision: str
    previous: str
    until: float
    keeps_copy: bool = False  # A copy of the previous revision stays, and gets no callers.
    served_with: Needs | None = None  # Those of the previous revision.


@dataclass(frozen=True, slots=True)
class Rejected:
    """A revision that the planner has rolled back. See `mesh.rejections`."""

    fingerprint: str
    revision: str
    source: str
    cause: str
    at: float
    files_served: bool = False  # It was a reload of the files that were serving.
    new: Figures | None = None  # What it was judged on,
    old: Figures | None = None  # and compared with.


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A node that lacks the source's path, though another may have it."""

    node: str
    at: float
    boot: str = ""  # A restart may bring the mount.
    attempts: int = 1


@dataclass(frozen=True, slots=True)
class Lack:
    """A node on which a revision's load has failed for want of a backend. See `mesh.formats`."""

    node: str
    boot: str  # A restart may bring the backend.
    revision: str
    format: str


@dataclass(frozen=True, slots=True)
class Charge:
    """The recent deaths of Triton under one revision's requests. See `mesh.killers`."""

    revision: str
    deaths: int
    chance: float  # How likely a harmless model would be to look as guilty of them all.
    at: float  # When the last death happened.


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened, with its reason for people to read. See `mesh.events`."""

    at: float
    model: str  # Empty if it is about no model.
    act: str
    reason: str
    node: str = ""  # The node that it is about, if any.


@dataclass(frozen=True, slots=True)
class Needs:
    """The fields of a spec that decide which nodes can hold it. See `mesh.export`."""

    memory_bytes: int = 0
    gpu_memory_bytes: int = 0
    node_labels: tuple[str, ...] = ()
    max_memory_bytes: int = 0

    def given_to(self, spec: Spec) -> Spec:
        return replace(spec, **asdict(self))


class ModelState(StrEnum):
    IDLE = "idle"
    LOADING = "loading"
    READY = "ready"
    UPDATING = "updating"
    RETRYING = "retrying"
    FAILED = "failed"
    BLOCKED = "blocked"


@dataclass(frozen=True, slots=True)
class Status:
    model: str
    uid: str = ""
    generation: int = 0  # The generation of the spec that this status answers.
    state: ModelState = ModelState.LOADING
    reason: str = ""
    refusal: str = ""  # What callers are told when no copy is ready. If empty, they wait.

    serving: Revision | None = None  # Set only while it differs from the target.
    target: Revision | None = None  # None until the spec's source has been inspected.
    proven: bool = False  # Whether the target has taken over the traffic.
    previous: Revision | None = None
    target_percent: int = 0  # The target's share of requests during a rollout.

    inspection: Inspection | None = None
    unreadable: tuple[Unreadable, ...] = ()
    failure: Failure | None = None
    serving_failure: Failure | None = None

    wanted: int = 0
    oversupplied_since: float = 0.0
    assignments: tuple[Assignment, ...] = ()
    last_ticket: int = 0
    events: tuple[Event, ...] = ()  # The latest decisions about it.
    troubled_at: float = 0.0  # When it was blocked or failed, until it serves again.
    deaths: int = 0  # Copies in a row that died or hung soon after they had loaded.
    suspects: tuple[str, ...] = ()  # Revisions that may have killed a Triton.
    shadow_percent: int = 0  # The target gets a copy of this share of requests, and no callers.
    charges: tuple[Charge, ...] = ()
    rejected: tuple[Rejected, ...] = ()  # The latest is last.
    last_retry: int = 0  # The spec's `last_retry`, once the planner has acted on it.
    served_with: Needs | None = None  # The spec's needs when no rollout was last under way.
    lacks: tuple[Lack, ...] = ()
    held_up: str = ""  # Why a copy that a drain waits for has no place on another node.
    replacements: tuple[Replacements, ...] = ()
    trial: Trial | None = None
    watch: TakeoverWatch | None = None
    stand_in: str = ""  # A rejected revision that answers until `serving` has its copies.
    earlier: tuple[Revision, ...] = ()  # Those before `previous`, the latest first.
    chosen: str = ""  # The target, if a rollback named it. Other files never take its place.

    @property
    def rolled_back(self) -> bool:
        return self.serving is not None and self.failure is not None and self.failure.rolled_back

    @property
    def current(self) -> Revision | None:
        """The revision that gets requests by default."""
        return self.target if self.proven else self.serving

    @property
    def watched(self) -> bool:
        """Whether the target has taken over, and its limits still keep watch."""
        if not (self.watch and self.proven and self.target and self.previous):
            return False
        return (self.watch.revision, self.watch.previous) == (self.target.id, self.previous.id)

    @property
    def rival(self) -> Revision | None:
        """The revision that the target is compared with, and would be rolled back to."""
        return self.previous if self.watched else self.serving

    @property
    def referee_copy_of(self) -> str:
        """The previous revision's id if a copy of it is kept to try failed requests on, or ""."""
        return self.watch.previous if self.watch and self.watch.keeps_copy and self.watched else ""

    @property
    def is_falling_back(self) -> bool:
        """Whether the target is rejected, and answers only until the old revision can."""
        return self.target is not None and self.target.id == self.stand_in

    @property
    def past(self) -> list[Revision]:
        """The revisions that have served and been replaced, the latest first."""
        return [revision for revision in (self.previous, *self.earlier) if revision]

    def revision(self, wanted_id: str) -> Revision | None:
        for revision in (self.target, self.serving):
            if revision and revision.id == wanted_id:
                return revision
        return None

    def spec_of(self, spec: Spec, revision: str) -> Spec:
        """Returns the spec that sizes and places a revision. The memory and labels that came with
        a rejected revision are not forced on the one that serves in its place."""
        if self.served_with and self.serving and self.serving.id == revision:
            if self.rolled_back or self.stand_in:
                return self.served_with.given_to(spec)
        return spec

    def replacements_of(self, revision: str) -> Replacements | None:
        return next((each for each in self.replacements if each.revision == revision), None)

    def assignment(self, node: str, revision: str) -> Assignment | None:
        for assignment in self.assignments:
            if assignment.node == node and assignment.revision == revision:
                return assignment
        return None
