"""Scores an amount from 0 to 1. It stands in for a real model in the guides."""

import numpy as np
import triton_python_backend_utils as pb


def score(amount):
    return amount / (amount + 100)


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        amount = pb.get_input_tensor_by_name(request, "AMOUNT").as_numpy().item()
        return pb.InferenceResponse([pb.Tensor("SCORE", np.array([score(amount)], np.float32))])
