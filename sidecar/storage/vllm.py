"""What a vLLM model's `model.json` says of the GPUs that it takes."""

from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from mesh.state import Engine
from sidecar.storage.schema import first_flaw

FILE_NAME = "model.json"

_Count = Annotated[int, Field(ge=1, le=1024)]


class _Arguments(BaseModel):
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    tensor_parallel_size: _Count = 1
    pipeline_parallel_size: _Count = 1
    data_parallel_size: _Count = 1
    max_num_seqs: Annotated[int, Field(ge=1, lt=2**31)] | None = None


def engine(content: bytes) -> Engine:
    """Raises ValueError, with the cause, for a file that vLLM would refuse."""
    try:
        said = _Arguments.model_validate_json(content)
    except ValidationError as error:
        raise ValueError(first_flaw(error)) from None
    width = said.tensor_parallel_size * said.pipeline_parallel_size * said.data_parallel_size
    if width > 1024:
        raise ValueError(f"its parallel sizes come to {width} GPUs")
    share, batch = said.gpu_memory_utilization or 0.0, said.max_num_seqs or 0
    return Engine(tuple(range(width)), width, share, batch)
