"""Runs inside Triton. Returns its inputs, and as SEEN whatever else reached it."""

import json
import time

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, arguments):
        self.version = arguments["model_version"]
        config = json.loads(arguments["model_config"])
        self.decoupled = pb_utils.using_decoupled_model_transaction_policy(config)

    def execute(self, requests):
        if not self.decoupled:
            return [self.answer(request) for request in requests]
        for request in requests:
            self.follow_script(request)
        return None

    def follow_script(self, request):
        """A letter for each reply: r, or e for an error. A capital carries the final flag."""
        script = json.loads(request.parameters()).get("script", "R")
        sender, final = request.get_response_sender(), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
        for letter in script:
            sender.send(self.answer(request, letter in "eE"), final if letter.isupper() else 0)
        if script == script.lower():
            sender.send(flags=final)

    def answer(self, request, may_fail=True):
        parameters = json.loads(request.parameters())
        if may_fail and (code := parameters.get("fail")):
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
