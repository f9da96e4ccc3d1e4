"""Runs inside Triton. Returns its inputs, and as SEEN whatever else reached it."""

import json
import time

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, arguments):
        self.version = arguments["model_version"]

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        parameters = json.loads(request.parameters())
        if code := parameters.get("fail"):
            error = pb_utils.TritonError("no such customer", getattr(pb_utils.TritonError, code))
            return pb_utils.InferenceResponse(error=error)
        give_up = time.monotonic() + parameters.get("hang_ms", 0) / 1000
        while time.monotonic() < give_up and not request.is_cancelled():
            time.sleep(0.01)
        outputs = list(request.inputs())
        if "SEEN" in request.requested_output_names():
            seen = {
                "version": self.version,
                "parameters": parameters,
                "sequence": request.correlation_id(),
                "flags": request.flags(),
                "timeout": request.timeout(),
            }
            text = json.dumps(seen, sort_keys=True)
            outputs.append(pb_utils.Tensor("SEEN", np.array([text.encode()], object)))
        return pb_utils.InferenceResponse(outputs)
