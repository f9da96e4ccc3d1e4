"""A Triton server: what it has loaded, the memory that takes, and how its models misbehave."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from mesh.footprint import Sizing
from mesh.gpus import CAPACITY_SHARE
from mesh.memory.devices import Gauge
from mesh.node.examiner import Executions
from mesh.node.memory_watch import Sample
from mesh.spec import Spec
from mesh.state import NO_MEMORY, Memory, Revision
from tests.sim.sources import UNIT, UNSIZED, Files, Hostility

OWN_BYTES = UNIT // 16
NO_BACKEND = "Invalid argument: unable to find backend library"
_USUAL_S = 0.1


class Is(Enum):
    LOADING = auto()
    READY = auto()
    UNLOADING = auto()
    FAILED = auto()
    GONE = auto()


@dataclass(eq=False)
class Model:
    name: str
    revision: Revision
    gpus: tuple[int, ...]
    files: Files
    instances: int
    size: Memory
    state: Is = Is.LOADING
    changes_at: float = math.inf  # When its load or its unload ends.
    hung: bool = False  # It answers nothing.
    lost_an_instance: bool = False
    engine_gpus: tuple[int, ...] = ()
    moved_at: float = 0.0  # When its load or its unload began, and on which sidecar's word.
    moved_by: str = ""
    finished: int = 0
    finished_at: float = -math.inf
    fresh: Memory = NO_MEMORY  # Its size as it loaded.
    beside_bytes: int = 0  # During a renewal: its new processes, and then its old ones.
    old_until: float = math.inf

    @property
    def slot(self):
        return self.name, self.revision.id


class Triton:
    def __init__(self, world, host):
        self.world, self.host = world, host
        self.up, self.returns_at = True, math.inf
        self.index = {}  # By slot.
        self.models = []  # With those that hang in an unload, and whose name was loaded again.
        self.failed = set()  # The slots whose latest load has failed by itself.
        self.leaked = NO_MEMORY
        self.resized_at = world.now

    @property
    def at_work(self):
        return not self.up or any(min(m.changes_at, m.old_until) < math.inf for m in self.models)

    def ready(self, slot):
        model = self.index.get(slot)
        return model if model and model.state is Is.READY else None

    def tick(self):
        now = self.world.now
        if now >= self.returns_at:
            self.up, self.returns_at = True, math.inf
        for model in [model for model in self.models if model.old_until <= now]:
            model.beside_bytes, model.old_until, self.resized_at = 0, math.inf, now
        for model in [model for model in self.models if model.changes_at <= now]:
            model.changes_at = math.inf
            if model.state is Is.LOADING:
                self._end_load(model)
            elif model.state is Is.UNLOADING:
                self.remove(model)

    def load(self, name, revision, gpus, files):
        world = self.world
        sizing = Sizing(
            Spec(name, revision.recipe),
            files.parts,
            self.host.capacity.gpu_bytes,
            revision.recipe.gpus,
            gpus,
        )
        instances = sizing.instances(files.parts[0])
        on_gpus = tuple(count * files.real_gpu_bytes for count in instances.per_gpu)
        size = Memory(instances.total * files.real_bytes, on_gpus).at_most(self.host.capacity)
        model = Model(name, revision, gpus, files, instances.total, size, fresh=size)
        if files.hostility is Hostility.HANGS_IN_INITIALIZE:
            world.seen[files.hostility] += 1
        else:
            model.changes_at = world.now + (15 if world.chance("slow load", 0.05) else files.load_s)
        if files.parts[0].engine:
            model.engine_gpus = tuple(gpu for gpu, count in enumerate(instances.per_gpu) if count)
        world.isolation.engine_moves(self, model)
        self.index[model.slot] = model
        self.models.append(model)
        world.isolation.enters_triton(self)
        return model

    def unload(self, model):
        world = self.world
        world.isolation.engine_moves(self, model)
        model.state, takes_s = Is.UNLOADING, world.rng.choice([0, 0, 0.5, 2])
        finalizes = model.files.hostility is not Hostility.HANGS_IN_FINALIZE
        if model.hung or model.lost_an_instance or not finalizes:
            world.seen[Hostility.HANGS_IN_FINALIZE] += 1
            takes_s = world.rng.choice([25, math.inf])
        model.changes_at = world.now + takes_s
        if not takes_s:
            self.remove(model)

    def remove(self, model, state=Is.GONE):
        model.state = state
        self.models.remove(model)
        if self.index.get(model.slot) is model:
            del self.index[model.slot]

    def execute(self, model):
        """Returns whether the model will answer the request."""
        world, hostility = self.world, model.files.hostility
        if hostility is Hostility.KILLS_ON_REQUEST and world.chance(hostility, 0.5):
            world.isolation.kills_on_request(model.slot)
            self.host.kill_triton(2)
            return False
        if hostility is Hostility.HANGS_AN_INSTANCE and not model.lost_an_instance:
            model.lost_an_instance = world.chance(hostility, 0.3)
            return not model.lost_an_instance
        if hostility is Hostility.HANGS_IN_EXECUTE and world.chance(hostility, 0.3):
            model.hung = True
        return not model.hung

    def finish(self, model):
        if model.name == UNSIZED and not model.files.has_processes and not model.finished:
            self.grow(model, Memory(UNIT // 4))  # It keeps what a request has needed.
        is_full = 0 < model.files.cache_bytes <= (model.size - model.fresh).host_bytes
        if model.files.leak_bytes and model.state is Is.READY and not is_full:
            self.grow(model, Memory(model.files.leak_bytes))
        model.finished, model.finished_at = model.finished + 1, self.world.now

    def swap(self, model):
        """The new processes of a renewal take over, and Triton's counts begin again."""
        model.beside_bytes, model.old_until = model.size.host_bytes, self.world.now + 1
        model.size, model.finished = model.fresh, 0

    def grow(self, model, by):
        model.size += by
        self.resized_at = self.world.now

    def leak(self, amount):
        self.leaked += amount
        self.resized_at = self.world.now

    def die(self, down_s):
        self.up, self.returns_at, self.leaked = False, self.world.now + down_s, NO_MEMORY
        for model in list(self.models):
            self.remove(model)

    def in_use(self):
        taken = (m.size + Memory(m.beside_bytes) for m in self.models if m.state is not Is.LOADING)
        return sum(taken, self.leaked)

    def sample(self, with_gpus):
        """Like the real one, it names its GPUs in an order that says nothing of their indices."""
        if not self.up:
            return Sample(0, {})
        in_use, processes = self.in_use(), {}
        for model in self.index.values():
            if model.files.has_processes and model.size.host_bytes and model.state is Is.READY:
                each_bytes = model.size.host_bytes // model.instances
                processes["/".join(model.slot)] = [each_bytes] * model.instances
                processes["/".join(model.slot)] += filter(None, [model.beside_bytes])
        own_bytes = OWN_BYTES + in_use.host_bytes - sum(map(sum, processes.values()))
        gauges = {
            f"GPU-{9 - gpu}": Gauge(int(size / CAPACITY_SHARE), in_use.on(gpu))
            for gpu, size in enumerate(self.host.capacity.gpu_bytes)
        }
        return Sample(own_bytes, processes, gauges if with_gpus else None)

    def statistics(self, slot):
        model = self.ready(slot)
        return model and Executions(self.host.clock(model.finished_at), _USUAL_S, model.finished)

    def _end_load(self, model):
        world, files = self.world, model.files
        if files.hostility is Hostility.KILLS_AT_LOAD:
            world.seen[files.hostility] += 1
            world.isolation.kills(self.host, model.slot)
            self.host.kill_triton(2)
        elif files.broken or world.chance("failed load", 0.05):
            self.remove(model, Is.FAILED)
            self.failed.add(model.slot)
        else:
            model.state, self.resized_at = Is.READY, world.now
