"""Finds out which Python a Triton runs its models in, by loading a model that says so.

Triton has no call for that, and its container may be another than the sidecar's.
"""

import asyncio
import shutil
from contextlib import suppress

from tritonclient.grpc import service_pb2 as pb

from mesh.packages import Python
from sidecar.runtimes.errors import ServerError
from sidecar.runtimes.repository import Repository
from sidecar.runtimes.triton.control import Triton
from sidecar.storage.cache.revisions import replace_file
from sidecar.storage.packages.index import Interpreter

_NAME = "triton-mesh-python"
_LOAD_S = 120.0  # It may have to wait for other loads.
_CONFIG = b"""\
backend: "python"
input [{ name: "IN", data_type: TYPE_UINT8, dims: [1] }]
output [{ name: "OUT", data_type: TYPE_UINT8, dims: [-1] }]
instance_group [{ kind: KIND_CPU }]
"""
_MODEL = b"""\
import platform
import sys

import numpy
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        version = ".".join(map(str, sys.version_info[:3]))
        facts = version, platform.machine(), platform.libc_ver()[1], numpy.__version__.split(".")[0]
        tag = numpy.array(list("-".join(facts).encode()), numpy.uint8)
        return [pb.InferenceResponse([pb.Tensor("OUT", tag)]) for _ in requests]
"""


async def of(triton: Triton, repository: Repository) -> Interpreter:
    folder, scratch = repository.root / _NAME, repository.scratch
    request = pb.ModelInferRequest(model_name=_NAME, raw_input_contents=[b"\0"])
    request.inputs.add(name="IN", datatype="UINT8", shape=[1])
    try:
        # A file named __pycache__ keeps Python from leaving a folder that only Triton may empty.
        files = {"config.pbtxt": _CONFIG, "1/model.py": _MODEL, "1/__pycache__": b""}
        for name, content in files.items():
            await asyncio.to_thread(replace_file, folder / name, content, scratch)
        load = pb.RepositoryModelLoadRequest(model_name=_NAME)
        await triton.call("RepositoryModelLoad", load, _LOAD_S)
        tag = b"".join((await triton.call("ModelInfer", request)).raw_output_contents)
    finally:
        with suppress(ServerError):
            await triton.ask_to_unload(_NAME)
        shutil.rmtree(folder, ignore_errors=True)
    if not tag:
        raise ServerError("its Python backend returns empty tensors. Give it numpy<2.")
    return Interpreter(Python.of(tag.decode()))
