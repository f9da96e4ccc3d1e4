"""Runs inside Triton: a model that sleeps as its requests say, and uses next to no CPU.

A request's parameters are `work_ms`, a file `gate` to wait behind, a `tag` to note in the file
`journal`, and for a decoupled model the number of `tokens`. That runs `seats` requests at once.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def begin(request):
    asked = json.loads(request.parameters() or "{}")
    if "journal" in asked:
        with Path(asked["journal"]).open("a") as journal:
            journal.write(asked["tag"] + "\n")
    while "gate" in asked and Path(asked["gate"]).exists():
        time.sleep(0.01)
    return asked


class TritonPythonModel:
    def initialize(self, args):
        seats = int(json.loads(args["model_config"])["parameters"]["seats"]["string_value"])
        self.seats = ThreadPoolExecutor(seats) if seats else None
        self.who = Path(args["model_repository"]).parent.parent.name

    def execute(self, requests):
        if not self.seats:
            time.sleep(max(begin(request).get("work_ms", 0) for request in requests) / 1000)
            return [self.reply(request) for request in requests]
        for request in requests:
            if pb.get_input_tensor_by_name(request, "stop"):
                begin(request)
                request.get_response_sender().send(self.reply(request), FINAL)
            else:
                self.seats.submit(self.generate, request, request.get_response_sender())
        return None

    def generate(self, request, sender):
        """The last token carries the flag. Triton 2.51 has crashed on a flood of bare flags."""
        asked = begin(request)
        for left in reversed(range(1 if sender.is_cancelled() else asked.get("tokens", 1))):
            time.sleep(asked.get("work_ms", 0) / 1000)
            sender.send(self.reply(request), 0 if left else FINAL)

    def reply(self, request):
        rows = pb.get_input_tensor_by_name(request, "text_input").shape()
        word = "word" if self.seats else self.who
        return pb.InferenceResponse([pb.Tensor("text_output", np.full(rows, word, object))])
