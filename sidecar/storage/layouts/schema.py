"""Applies ModelMesh's schema file, which gives a model's tensors in KServe's terms."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from sidecar.protocols import pbtxt

_Datatype = Literal[
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64",
    "FP16", "BF16", "FP32", "FP64", "BYTES", "STRING",
]  # fmt: skip


class _Tensor(BaseModel):
    name: str
    datatype: _Datatype
    shape: list[Annotated[int, Field(ge=-1)]]


class _Schema(BaseModel):
    inputs: list[_Tensor] | None = None
    outputs: list[_Tensor] | None = None


def applied(text: bytes, schema: bytes) -> bytes:
    """Returns the config with the schema's tensors, or raises `ValueError`."""
    given = _Schema.model_validate_json(schema)
    batched = pbtxt.parsed(text).max_batch_size > 0
    for field, tensors in (("input", given.inputs), ("output", given.outputs)):
        if tensors is not None:
            text = pbtxt.with_tensors(text, field, [_entry(each, batched) for each in tensors])
    return text


def as_settings(schema: bytes) -> dict[str, Any]:
    """Returns the schema's tensors as fields of a `model-settings.json`, or raises `ValueError`."""
    fields = _Schema.model_validate_json(schema).model_dump(exclude_none=True)
    for tensor in (tensor for tensors in fields.values() for tensor in tensors):
        tensor["datatype"] = tensor["datatype"].replace("STRING", "BYTES")
    return fields


def cause_of(error: ValueError) -> str:
    """Returns one line, also for pydantic's error, which lists every flaw with its input."""
    if not isinstance(error, ValidationError):
        return str(error)
    flaw = error.errors()[0]
    return ": ".join((*map(str, flaw["loc"]), flaw["msg"]))


def _entry(tensor: _Tensor, batched: bool) -> tuple[str, str, list[int]]:
    if batched and tensor.shape[:1] != [-1]:
        raise ValueError(
            f"the config has max_batch_size, so {tensor.name}'s shape must start with -1"
        )
    return tensor.name, tensor.datatype.replace("BYTES", "STRING"), tensor.shape[batched:]
