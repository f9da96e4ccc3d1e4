"""What a Triton config says about a model's backend, versions, steps and instances."""

import re
from dataclasses import replace

from tritonclient.grpc import model_config_pb2

from mesh.state import Device, Engine, Group, Part

FILE_NAME = "config.pbtxt"
ENVIRONMENT = "EXECUTION_ENV_PATH"  # The parameter that names a Python model's environment.
GPU_IDS = "gpu_device_ids"  # TensorRT-LLM's parameter: "0,1", or "0,1;2,3" for two instances.

_DEFAULT_SEQUENCE_IDLE_S = 1.0
_DEVICES = {
    model_config_pb2.ModelInstanceGroup.KIND_GPU: Device.GPU,
    model_config_pb2.ModelInstanceGroup.KIND_CPU: Device.CPU,
    model_config_pb2.ModelInstanceGroup.KIND_MODEL: Device.MODEL,
}


def as_loaded(part: Part, config: model_config_pb2.ModelConfig, versions: int) -> Part:
    """Fills in a part from its config, which comes from the file or from Triton's reply."""
    idle_s = 0.0
    if config.HasField("sequence_batching"):
        idle_us = config.sequence_batching.max_sequence_idle_microseconds
        idle_s = idle_us / 1e6 or _DEFAULT_SEQUENCE_IDLE_S
    batches = config.HasField("dynamic_batching") or config.HasField("sequence_batching")
    backend = backend_of(config) or part.backend
    is_llm_api = part.engine is not None and part.engine.llm_api
    return replace(
        part,
        backend=backend,
        engine=part.engine if is_llm_api else _tensorrt_llm(config, backend) or part.engine,
        versions=versions,
        groups=tuple(
            Group(_DEVICES.get(group.kind, Device.AUTO), max(group.count, 0), tuple(group.gpus))
            for group in config.instance_group
        ),
        batch=max(config.max_batch_size, 1) if batches else 1,
        sequence_idle_s=idle_s,
        decoupled=config.model_transaction_policy.decoupled,
        takes_text=backend == "vllm" or any(each.name == "text_input" for each in config.input),
    )


def _tensorrt_llm(config: model_config_pb2.ModelConfig, backend: str) -> Engine | None:
    """Reads TensorRT-LLM's parameters, which its model for the Python backend has too."""
    ids = config.parameters.get(GPU_IDS)
    if backend != "tensorrtllm" and (backend != "python" or ids is None):
        return None
    text = "".join(ids.string_value.split()) if ids else ""
    if not re.fullmatch(r"\d{1,3}([,;]\d{1,3})*", text):  # It may be a placeholder.
        return Engine(batch=max(config.max_batch_size, 0))
    gpus, width = re.split("[,;]", text), text.partition(";")[0].count(",") + 1
    return Engine(tuple(map(int, gpus)), width, batch=max(config.max_batch_size, 0))


def backend_of(config: model_config_pb2.ModelConfig) -> str:
    """Returns the backend, or "" if Triton would choose it by the names of the files."""
    if config.HasField("ensemble_scheduling"):
        return "ensemble"
    return str(config.backend or config.platform.partition("_")[0])


def loaded_versions(config: model_config_pb2.ModelConfig, found: set[int]) -> list[int]:
    """Returns the versions that Triton will try to load, which may include some not `found`."""
    policy = config.version_policy
    match policy.WhichOneof("policy_choice"):
        case "all":
            return sorted(found)
        case "specific":
            return sorted(set(policy.specific.versions))
        case "latest":
            return sorted(sorted(found, reverse=True)[: policy.latest.num_versions])
        case _:
            return sorted(found)[-1:]
