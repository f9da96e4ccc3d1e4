"""Runs inside Triton: holds memory on the GPU that it is given."""

import ctypes
import json

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        size_bytes = int(json.loads(args["model_config"])["parameters"]["bytes"]["string_value"])
        told = args["model_instance_kind"] == "GPU"
        cuda = ctypes.CDLL("libcuda.so.1")
        device, context, pointer = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
        statuses = [
            cuda.cuInit(0),
            cuda.cuDeviceGet(ctypes.byref(device), int(args["model_instance_device_id"]) * told),
            cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device),
            cuda.cuCtxSetCurrent(context),
            cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size_bytes)),
        ]
        if any(statuses):
            raise RuntimeError(f"CUDA returned {statuses}")

    def execute(self, requests):
        who = pb.Tensor("WHO", np.array(["cuda"], dtype=object))
        given = [pb.get_input_tensor_by_name(request, "IN").as_numpy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor("OUT", each), who]) for each in given]
