"""Runs inside Triton. Its config's parameter "act" makes it a token source, a counter, a step of
an ensemble, or a model that calls a helper by name."""

import json
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def given(request, name="IN"):
    return pb.get_input_tensor_by_name(request, name).as_numpy()


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        self.act, label = (parameters[key]["string_value"] for key in ("act", "label"))
        self.who = f"{Path(args['model_repository']).parent.parent.name} {label}"
        self.sums = {}

    def execute(self, requests):
        responses = [getattr(self, self.act)(request) for request in requests]
        return None if self.act == "tokens" else responses

    def reply(self, values, who=None):
        who = np.array([who or self.who], dtype=object)
        return pb.InferenceResponse([pb.Tensor("OUT", np.asarray(values)), pb.Tensor("WHO", who)])

    def tokens(self, request):
        """Counts up to IN, one reply a number."""
        asked = json.loads(request.parameters() or "{}")
        sender, count = request.get_response_sender(), int(given(request)[0])

        def send():
            for number in range(count):
                if sender.is_cancelled():
                    Path(asked["on_cancel"]).touch() if "on_cancel" in asked else None
                    break
                while number == 1 and Path(asked.get("gate", "/nonexistent")).exists():
                    time.sleep(0.02)
                time.sleep(asked.get("pause_ms", 0) / 1000)
                sender.send(self.reply(np.full(asked.get("width", 1), number)))
            if "fail" in asked:
                sender.send(pb.InferenceResponse(error=pb.TritonError(asked["fail"])), FINAL)
            else:
                sender.send(flags=FINAL)

        threading.Thread(target=send, daemon=True).start() if asked.get("async") else send()

    def counter(self, request):
        sequence = request.correlation_id()
        before = 0 if given(request, "START").item() else self.sums[sequence]
        self.sums[sequence] = before + int(given(request)[0])
        return self.reply([self.sums[sequence]])

    def echo(self, request):
        return self.reply(given(request))

    def call_helper(self, request):
        inner = pb.InferenceRequest(
            model_name="helper",
            requested_output_names=["OUT", "WHO"],
            inputs=[pb.Tensor("IN", given(request))],
        ).exec()
        if inner.has_error():
            return pb.InferenceResponse(error=inner.error())
        out, who = (pb.get_output_tensor_by_name(inner, name).as_numpy() for name in ("OUT", "WHO"))
        return self.reply(out, who[0].decode())
