"""Runs inside Triton. It simulates a prefix cache, and answers with how well that did."""

import asyncio
import json
from collections import OrderedDict
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

BLOCK_BYTES = 64  # About 16 tokens.
CACHED_BLOCKS = 2048  # The four copies together hold the chats in progress, with some to spare.
PREFILL_S, DECODE_S = 0.002, 0.4  # For each block that is not cached, and for each answer.


class TritonPythonModel:
    def initialize(self, args):
        self.node = Path(args["model_repository"]).parent.parent.name
        self.cache = OrderedDict()

    async def execute(self, requests):
        for request in requests:
            prompt = pb.get_input_tensor_by_name(request, "text_input").as_numpy()[0]
            found = self.look_up(prompt)
            await asyncio.sleep(found.count(False) * PREFILL_S + DECODE_S)
            own = found[prompt.index(b"<user>") // BLOCK_BYTES :]
            text = json.dumps([self.node, len(own), sum(own)]).encode()
            reply = pb.InferenceResponse([pb.Tensor("text_output", np.array([text], object))])
            request.get_response_sender().send(reply, pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def look_up(self, prompt):
        """Whether each block was cached. A block stands for all the text up to its end."""
        ends = range(BLOCK_BYTES, len(prompt) + 1, BLOCK_BYTES)
        keys = [hash(prompt[:end]) for end in ends]
        found = [key in self.cache for key in keys]
        for key in reversed(keys):  # So that a chat loses its last blocks first.
            self.cache[key] = None
            self.cache.move_to_end(key)
        while len(self.cache) > CACHED_BLOCKS:
            self.cache.popitem(last=False)
        return found
