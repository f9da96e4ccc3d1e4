"""Runs inside Triton as backends/vllm/model.py, and stands in for that backend and for vLLM 0.13.

It answers as `language_model.py` does, and [seen] also shows its `model.json`. The rest is what the
real ones were seen to do:

- It completes the config, and reads its paths from Triton's working folder.
- Its engine is a child process, which holds most of its memory.
- Once that has died, each request gets an error, and the model stays ready. With the health check
  on, a request that arrives is refused instead, and Triton unloads the model.
- It stops before a stop word. Until then, its text lags behind by the longest less a character.
- A stream's last token comes with the final flag, and no empty reply follows.
"""

import itertools
import json
import subprocess
from pathlib import Path

import language_model
import triton_python_backend_utils as pb
from language_model import FINAL

ENGINE = "held = b'x' * 2**26; print(flush=True); import sys; sys.stdin.read()"
DEAD = "EngineCore encountered an issue. See stack trace (above) for the root cause."
UNHEALTHY = "Model is unavailable due to unhealthy vLLM engine"
REPORTS = {"finish_reason": "STRING", "num_input_tokens": "UINT32", "num_output_tokens": "UINT32"}
ARGUMENTS = {
    *("model", "dtype", "max_model_len", "max_num_seqs", "gpu_memory_utilization", "block_size"),
    *("num_gpu_blocks_override", "enable_lora"),
}


def refuse(sender, text):
    sender.send(pb.InferenceResponse(error=pb.TritonError(text)), FINAL)


class Sender:
    """Passes a request's replies on while the engine lives."""

    def __init__(self, sender, engine):
        self.is_cancelled = lambda: self._is_over or sender.is_cancelled()
        self._sender, self._engine, self._is_over = sender, engine, False

    def send(self, response=None, flags=0):
        if self._is_over:
            return
        if isinstance(response, tuple):
            response, flags = response
        if self._engine.poll() is None:
            self._is_over = flags == FINAL
            self._sender.send(response, flags)
        else:
            self._is_over = True
            refuse(self._sender, f"Error generating stream: {DEAD}")


class TritonPythonModel(language_model.TritonPythonModel):
    @staticmethod
    def auto_complete_config(config):
        for name, datatype in REPORTS.items():
            asks = {"name": f"return_{name}", "data_type": "TYPE_BOOL", "optional": True}
            config.add_input(asks | {"dims": [1]})
            config.add_output({"name": name, "data_type": f"TYPE_{datatype}", "dims": [-1]})
        return config

    def initialize(self, args):
        super().initialize(args)
        self.name = args["model_name"]
        self.arguments = json.loads(Path(pb.get_model_dir(), "model.json").read_text())
        for key in self.arguments.keys() - ARGUMENTS:
            raise TypeError(
                f"AsyncEngineArgs.__init__() got an unexpected keyword argument {key!r}"
            )
        if not Path(self.arguments["model"], "config.json").exists():
            raise ValueError(f"Invalid repository ID or local directory: {self.arguments['model']}")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.engine = subprocess.Popen(["python3", "-c", ENGINE], **pipes)
        self.engine.stdout.readline()

    def execute(self, requests):
        is_checked = self.settings.get("ENABLE_VLLM_HEALTH_CHECK", "").lower() == "true"
        if is_unhealthy := is_checked and self.engine.poll() is not None:
            pb.unload_model(self.name)
        for request in requests:
            if is_unhealthy:
                refuse(request.get_response_sender(), UNHEALTHY)
            elif "lora_name" in json.loads(request.parameters()):
                refuse(request.get_response_sender(), "LoRA feature is not enabled.")
            else:
                super().execute([request])

    def answer(self, sender, request_id, given):
        super().answer(Sender(sender, self.engine), request_id, given | {"engine": self.arguments})

    def with_stop_words(self, tokens, reason, words):
        if not (words and tokens):
            return tokens, reason
        text, ends = "", [0]
        for token in tokens:
            text += token
            ends.append(max(len(text) - max(map(len, words)) + 1, 0))
            if found := [text.index(word) for word in words if word in text]:
                text, reason = text[: min(found)], "stop"
                break
        ends[-1] = len(text)
        return [text[start:end] for start, end in itertools.pairwise(ends)], reason

    def reply(self, text, reason, *counts):
        return super().reply(text, reason, *counts), FINAL if reason else 0

    def finalize(self):
        self.engine.communicate()
