"""The files that models are loaded from."""

from dataclasses import dataclass, replace
from enum import StrEnum

from mesh.state import Device, Engine, Fault, Group, Part, Problem, Role

UNIT = 2**30
STATEFUL, SEQUENCE_IDLE_S = "dog", 6.0
UNSIZED = "elk"  # It begins with no declared size. Inside Triton, it acts as ONNX Runtime does.
RARE_BACKEND = "fil"


class Hostility(StrEnum):
    KILLS_AT_LOAD = "kills Triton as it loads"
    KILLS_ON_REQUEST = "kills Triton on a request"
    HANGS_IN_INITIALIZE = "hangs in initialize"
    HANGS_IN_EXECUTE = "hangs in execute"
    HANGS_AN_INSTANCE = "hangs one of its instances"
    HANGS_IN_FINALIZE = "hangs in finalize"
    ENDLESS_DOWNLOAD = "never finishes its download"


@dataclass(frozen=True)
class Files:
    digest: str
    parts: tuple[Part, ...]
    load_s: float
    broken: bool = False
    real_bytes: int = 0  # What an instance is seen to take. Most map their weights, and show none.
    hostility: Hostility | None = None
    real_gpu_bytes: int = 0
    leak_bytes: int = 0  # What each request adds.
    fails_requests: bool = False
    cache_bytes: int = 0  # If it is set, requests add no more than this in all.

    @property
    def has_processes(self):
        return self.parts[0].backend in ("python", "vllm")


class Sources:
    def __init__(self, rng, engine_share, with_leak):
        self.rng, self._engine_share = rng, engine_share
        self.files, self._with_leak = {}, with_leak
        self.by_digest = {}
        self.missing = set()
        self.mounted_on = {}  # For the paths that only one node has.
        self._uploads = 0

    def upload(self, path, broken=False, hostility=None, fails_requests=False):
        rng = self.rng
        self._uploads += 1
        device = rng.choices([Device.CPU, Device.AUTO, Device.GPU], [7, 2, 1])[0]
        backend, group = rng.choice(["", "python"]), Group(device, rng.choice([1, 1, 1, 2]))
        parts = [Part("main", backend=backend, groups=(group,))]
        if rng.random() < self._engine_share:
            width = rng.choice([1, 1, 2])
            shares = [0.225, 0.45, 0.225 if self._engine_share > 0.5 else 0.9]
            engine = Engine(tuple(range(width)), width, rng.choice(shares), batch=4)
            parts = [Part("main", backend="vllm", groups=(Group(Device.MODEL, 1),), engine=engine)]
        elif rng.random() < 0.1:
            parts.append(Part("tokenizer", Role.HELPER, rng.choice("ab"), groups=parts[0].groups))
        if parts[0].backend != "vllm" and rng.random() < 0.15:
            parts[-1] = replace(parts[-1], backend=RARE_BACKEND)
        if rng.random() < 0.85:  # An earlier release has stored the others.
            parts = [replace(part, needs_format=part.backend) for part in parts]
        if path.startswith(STATEFUL):
            parts[0] = replace(parts[0], sequence_idle_s=SEQUENCE_IDLE_S)
        real_bytes = 0
        if path.startswith(UNSIZED) and not parts[0].backend:
            parts[0] = replace(parts[0], size_bytes=UNIT // 2)
            real_bytes = UNIT * 5 // 8  # This is less than the guess, until requests add to it.
        self.files[path] = self.by_digest[f"d{self._uploads}"] = Files(
            f"d{self._uploads}",
            tuple(parts),
            load_s=rng.choice([0.3, 0.3, 1, 1, 2, 4]),
            broken=broken,
            real_bytes=rng.choice([2, 3, 5]) * UNIT if rng.random() < 0.1 else real_bytes,
            hostility=hostility,
            real_gpu_bytes=rng.choice([2, 3]) * UNIT if rng.random() < 0.1 else 0,
            fails_requests=fails_requests,
        )
        self.files[path] = self._with_leak(self.files[path])

    def problem(self, path, node):
        if path in self.missing:
            return Problem(Fault.ERROR, f"{path} does not exist")
        if self.mounted_on.get(path, node) != node:
            return Problem(Fault.UNREADABLE, f"{path} is not mounted")
        return None
