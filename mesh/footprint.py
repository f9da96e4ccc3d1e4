"""How much memory a copy takes on a given node, known before it is loaded.

Triton runs  versions × Σ groups (count × GPUs of the group)  instances, and each holds its own
weights. The GPUs of a group depend on the node, so the footprint does too.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from mesh import humanize
from mesh.spec import Spec
from mesh.state import NO_MEMORY, Device, Group, Memory, Part

ESTIMATE_FACTOR = 1.5
ESTIMATE_BASE_BYTES = 64 * 2**20
_TWO_ON_CPU = ("onnxruntime", "tensorflow")
_GPU_ONLY = ("tensorrt",)


@dataclass(frozen=True, slots=True)
class Instances:
    total: int
    per_gpu: tuple[int, ...]


def gpus_needed(parts: Iterable[Part]) -> int:
    """The fewest GPUs that a node must have."""
    needed = 0
    for part in parts:
        for group in _groups(part):
            if group.device is Device.GPU or part.backend in _GPU_ONLY:
                needed = max(needed, max(group.gpus, default=0) + 1)
    return needed


def instances(spec: Spec, part: Part, gpu_count: int) -> Instances:
    total, per_gpu = 0, [0] * gpu_count
    for group in _groups(part):
        gpus = _gpus_of(spec, group, gpu_count)
        default = 2 if part.backend in _TWO_ON_CPU and _on_cpu(group, gpus) else 1
        count = (group.count or default) * part.versions
        for gpu in gpus:
            per_gpu[gpu] += count
        total += count if group.device is Device.MODEL else count * max(len(gpus), 1)
    return Instances(total, tuple(per_gpu))


def footprint(spec: Spec, parts: Iterable[Part], gpu_count: int) -> Memory:
    total = NO_MEMORY
    for part in parts:
        counted = instances(spec, part, gpu_count)
        host_bytes, gpu_bytes = _per_instance(spec, part)
        on_gpus = tuple(n * gpu_bytes for n in counted.per_gpu) if any(counted.per_gpu) else ()
        total += Memory(counted.total * host_bytes, on_gpus)
    return total


def arithmetic(spec: Spec, parts: Iterable[Part], gpu_count: int, gpu: int | None = None) -> str:
    """The sum behind a footprint, for the host or one GPU: "3 instances × 400 MiB = 1.2 GiB"."""
    terms, total = [], 0
    for part in parts:
        counted = instances(spec, part, gpu_count)
        number = counted.total if gpu is None else counted.per_gpu[gpu]
        each = _per_instance(spec, part)[gpu is not None]
        if number:
            terms.append(f"{humanize.count(number, 'instance')} × {humanize.size(each)}")
            total += number * each
    resource = "memory" if gpu is None else f"GPU {gpu}'s memory"
    return f"{' + '.join(terms) or '0 instances'} = {humanize.size(total)} of {resource}"


def _groups(part: Part) -> tuple[Group, ...]:
    if part.backend == "ensemble":
        return ()  # It only schedules its steps.
    return part.groups or (Group(),)


def _on_cpu(group: Group, gpus: tuple[int, ...]) -> bool:
    return not gpus and group.device is not Device.MODEL


def _gpus_of(spec: Spec, group: Group, gpu_count: int) -> tuple[int, ...]:
    if group.device is Device.CPU or any(gpu >= gpu_count for gpu in group.gpus):
        return ()
    if group.device is Device.MODEL and not spec.gpu_memory_bytes:
        return ()  # Only the spec can say that such a model uses GPUs; then it may use any.
    return group.gpus or tuple(range(gpu_count))


def _per_instance(spec: Spec, part: Part) -> tuple[int, int]:
    """The larger of the declared and the measured size, or else the estimate."""
    estimate = int(part.size_bytes * ESTIMATE_FACTOR) + ESTIMATE_BASE_BYTES
    return (
        max(spec.memory_bytes, part.measured_bytes) or estimate,
        max(spec.gpu_memory_bytes, part.measured_gpu_bytes) or estimate,
    )
