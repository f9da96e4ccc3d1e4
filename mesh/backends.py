"""What the mesh knows of each backend, where it differs from the ordinary one."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto

from mesh.spec import BACKEND_OF_FORMAT, WORKER_FORMATS
from mesh.state import Engine, Part, Revision


class Steering(Enum):
    """How a model is kept to the GPUs that were chosen for it."""

    GROUPS = auto()  # By the `kind` and `gpus` of its instance groups.
    PARAMETER = auto()  # By the parameter `gpu_device_ids`.
    ENVIRONMENT = auto()  # By CUDA_VISIBLE_DEVICES in its own process.
    NONE = auto()  # It cannot be told, and takes the first GPUs.


@dataclass(frozen=True, slots=True)
class Backend:
    cpu_instances: int = 1  # The default count for an instance group on the CPU.
    needs_gpu: bool = False
    own_process: bool = False  # Each instance is a child process of Triton.
    steering: Steering = Steering.GROUPS
    in_workers: bool = False  # It is loaded into each of its node's `processes`, which all share.
    base_bytes: int = 64 * 2**20  # The estimate for one instance, apart from its files.

    # A language model's engine uses GPUs whatever its groups say, and batches by itself.
    engine: Engine | None = None  # The engine's defaults. With no `gpus`, it may take them all.
    host_bytes: int = 0  # The estimate for one instance, whose weights go to the GPU.
    fixed_share: bool = False  # It takes `gpu_share` of any GPU, however little it needs.
    comes_with: str = ""  # It imports a package that the image of this format has.


_TENSORRT_LLM = Backend(
    needs_gpu=True,
    steering=Steering.PARAMETER,
    engine=Engine(gpu_share=1.0, batch=128),  # Its cache takes 90% of what the weights leave.
    host_bytes=2 * 2**30,
)
_BACKENDS = {
    **dict.fromkeys(WORKER_FORMATS, Backend(in_workers=True, base_bytes=2**20)),
    # These two may import any library.
    "mlflow": Backend(in_workers=True, base_bytes=8 * 2**20),
    "model-settings": Backend(in_workers=True),
    "onnxruntime": Backend(cpu_instances=2),
    "tensorflow": Backend(cpu_instances=2),
    "tensorrt": Backend(needs_gpu=True),
    "python": Backend(own_process=True),
    "tensorrtllm": _TENSORRT_LLM,
    "vllm": Backend(
        own_process=True,
        engine=Engine(gpus=(0,), gpu_share=0.9, batch=128),
        host_bytes=2 * 2**30,
        fixed_share=True,
    ),
}
_TENSORRT_LLM_IN_PYTHON = replace(
    _TENSORRT_LLM, needs_gpu=False, own_process=True, comes_with="tensorrtllm"
)
_LLM_API = replace(_TENSORRT_LLM_IN_PYTHON, needs_gpu=True, steering=Steering.ENVIRONMENT)
_ORDINARY = Backend()

_FORMATS = {backend: name for name, backend in BACKEND_OF_FORMAT.items()}
_IMAGES = {  # The tags of nvcr.io/nvidia/tritonserver, by format.
    **dict.fromkeys(
        ("onnx", "tensorrt", "pytorch", "openvino", "fil", "dali", "python"), "YY.MM-py3"
    ),
    "tensorflow": "25.02-py3",  # The last release that has it.
    "vllm": "YY.MM-vllm-python-py3",
    "tensorrtllm": "YY.MM-trtllm-python-py3",
}
_NO_LIBRARY = re.compile(r"unable to find (?:Python backend based )?backend library(.*)")


def of(part: Part) -> Backend:
    if part.engine and part.backend == "python":
        return _LLM_API if part.engine.llm_api else _TENSORRT_LLM_IN_PYTHON
    backend = _BACKENDS.get(part.backend, _ORDINARY)
    # Someone's own backend for Triton may have such a name, too. Its models have versions.
    if backend.in_workers and (part.version_numbers or not part.needs_format):
        return _ORDINARY
    return backend


def in_workers(revision: Revision) -> bool:
    return bool(revision.parts) and of(revision.parts[0]).in_workers


def engine_of(part: Part) -> Engine | None:
    """Returns the part's engine settings, filled in with its backend's defaults."""
    usual = of(part).engine
    if usual is None or (own := part.engine) is None:
        return usual
    # A cache that is full makes requests wait long before the largest batch is reached.
    batch = min(own.batch or usual.batch, usual.batch)
    return Engine(own.gpus or usual.gpus, own.width, own.gpu_share or usual.gpu_share, batch)


def format_of(backend: str) -> str:
    """Returns the format that a backend serves. An unknown backend's has the backend's name."""
    return _FORMATS.get(backend, backend)


def named(format_name: str) -> str:
    """Names the backend that serves a format, as in "the onnxruntime backend"."""
    return f"the {BACKEND_OF_FORMAT.get(format_name, format_name)} backend"


def image_with(format_name: str) -> str:
    """Returns the published image that serves a format, or "" if there is none."""
    tag = _IMAGES.get(format_name)
    return f"nvcr.io/nvidia/tritonserver:{tag}" if tag else ""


def missing(cause: str, parts: Iterable[Part]) -> str:
    """Returns the format of the part whose backend Triton says that it lacks, or ""."""
    said = _NO_LIBRARY.search(cause)
    for part in parts:
        if said and part.backend and re.search(f"['/]{re.escape(part.backend)}['/]", said[1]):
            return format_of(part.backend)
    return ""


def unread(part: Part) -> bool:
    """Whether the part has an engine whose settings are missing, as in the oldest statuses."""
    return part.engine is None and of(part).engine is not None
