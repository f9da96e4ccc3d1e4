"""Granite-4.0-350M (Apache-2.0) on the CPU, one request at a time, with vLLM's tensors."""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

WEIGHTS = Path(__file__).with_name("weights")
DEFAULTS = {"max_tokens": 16, "temperature": 1.0, "top_p": 1.0, "seed": None, "stop": []}
DEFAULTS["skip_special_tokens"] = True  # Some families of models mark tool calls with them.


def given(request, name, default):
    tensor = pb.get_input_tensor_by_name(request, name)
    return default if tensor is None else tensor.as_numpy()[0]


def reply(text, reason, input_tokens, output_tokens):
    tensors = [
        pb.Tensor("text_output", np.array([text.encode()], object)),
        pb.Tensor("finish_reason", np.array([str(reason).encode()], object)),
        pb.Tensor("num_input_tokens", np.array([input_tokens], np.uint32)),
        pb.Tensor("num_output_tokens", np.array([output_tokens], np.uint32)),
    ]
    return pb.InferenceResponse(tensors)


class TritonPythonModel:
    def initialize(self, args):
        # Triton first runs this file in another process, to complete the config. That process
        # should not spend seconds on importing PyTorch.
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(WEIGHTS)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(WEIGHTS, dtype="float32")

    def execute(self, requests):
        for request in requests:
            sender, error = request.get_response_sender(), None
            try:
                self.answer(request, sender)
            except ValueError as cause:
                error = pb.InferenceResponse(error=pb.TritonError(str(cause)))
            sender.send(error, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def answer(self, request, sender):
        prompt, stream = given(request, "text_input", b"").decode(), given(request, "stream", False)
        asked = DEFAULTS | json.loads(given(request, "sampling_parameters", "{}"))
        if unknown := asked.keys() - DEFAULTS.keys():
            raise ValueError(f"this model cannot honour {', '.join(sorted(unknown))}")
        adds = bool(given(request, "add_special_tokens", True))  # A chat's template has done that.
        ids = self.tokenizer(prompt, add_special_tokens=adds, return_tensors="pt").input_ids
        room = self.model.config.max_position_embeddings - ids.shape[1]
        if not ids.numel() or room < 1:
            raise ValueError(f"a prompt of {ids.shape[1]} tokens is empty or too long")

        tokens, sent_text, sent_tokens = [], "", 0
        for token in self.sample(ids, asked):
            tokens.append(token)
            text, reason = self.read(tokens, asked, min(asked["max_tokens"], room))
            if reason or (stream and len(text) > len(sent_text)):
                echo = "" if given(request, "exclude_input_in_output", stream) else prompt
                new_text, new_tokens = echo + text[len(sent_text) :], len(tokens) - sent_tokens
                sender.send(reply(new_text, reason, ids.shape[1], new_tokens))
                sent_text, sent_tokens = text, len(tokens)
            if reason or sender.is_cancelled():
                return

    def read(self, tokens, asked, limit):
        """The text if it is certain, or else nothing, and why it ends if it does."""
        is_over, stop_words = tokens[-1] == self.tokenizer.eos_token_id, asked["stop"]
        said = tokens[:-1] if is_over else tokens
        text = self.tokenizer.decode(said, skip_special_tokens=asked["skip_special_tokens"])
        if stops := [text.index(word) for word in stop_words if word in text]:
            return text[: min(stops)], "stop"
        if is_over or len(tokens) >= limit:
            return text, "stop" if is_over else "length"
        # Whole tokens wait, so that the counts that are sent match the text if the answer moves.
        starts = (word[:size] for word in stop_words for size in range(1, len(word)))
        return "" if text.endswith(("\ufffd", *starts)) else text, None

    def sample(self, ids, asked):
        import torch
        import transformers

        random, cache = torch.Generator(), None
        random.seed() if asked["seed"] is None else random.manual_seed(asked["seed"])
        nucleus = transformers.TopPLogitsWarper(asked["top_p"])
        while True:
            with torch.inference_mode():
                output = self.model(ids, cache=cache, logits_to_keep=1)
            logits, cache = output.logits[:, -1], output.cache
            if asked["temperature"]:
                chances = nucleus(ids, logits / asked["temperature"]).softmax(-1)
                ids = torch.multinomial(chances, 1, generator=random)
            else:
                ids = logits.argmax(-1, keepdim=True)
            yield ids.item()
