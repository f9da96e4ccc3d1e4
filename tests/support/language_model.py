"""Runs inside Triton. It stands in for vLLM or TensorRT-LLM, whichever its inputs are those of.

It counts: "0 ", "1 " and so on. Orders in the prompt, written [name=value], change that:

    say        these tokens, divided by |        seen       reply with what reached the model
    words      end after so many                 fail       raise an error after so many
    pause_ms   before each token                 width      pad each token to so many bytes
    gate       wait while this file exists: after the first token, or before the only reply
    cancelled  create this file once cancelled   ended      create this file after the last token
    error      the words of `fail`'s error
    first      any tokens, from `spelt`          last       such tokens, after the counted ones
    after      the prompt's text after the last of these words is its own, and it goes on from there
    gates      a folder. It waits before the answer's Nth token while the file N exists there, and
               notes each request in `requests`, and each cancellation in `cancelled`.

Like both engines, it stops when its context is full. These parameters of its config change it:

    context    so many tokens, with the prompt's     strict     refuse a max_tokens that cannot fit
    tokenizer  the address of a `Tokenizers`; without one, each character is a token
    guides     the name under which it takes a guide. It fails on the other, or with "ignored" on
               neither. It keeps only to a schema that is a `const`.
    biases     "yes" says the token ids in `logit_bias`, "fails" fails on it, as vLLM does

With `return_logprobs`, each token has the logprob -1, and the rivals "a", "b" and so on have -0.5,
-1.5 and so on.
"""

import itertools
import json
import re
import threading
import time
import urllib.request
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
STRING_KEYS = "Error generating stream: '<' not supported between instances of 'str' and 'int'"
GUIDES = {"structured_outputs", "guided_decoding"}
UNKNOWN_FIELD = "Error generating stream: 'NoneType' object has no attribute 'lora_name'"


def plain(tensor):
    values = [v.decode() if type(v) is bytes else v for v in tensor.as_numpy().ravel().tolist()]
    return values if tensor.name() in ("stop_words", "image") else values[0]


def logprobs_of(text, rivals):
    if rivals is None:
        return None
    figures = [(text, -1.0), *((chr(ord("a") + n), -0.5 - n) for n in range(rivals))]
    return [{n: {"logprob": p, "decoded_token": word} for n, (word, p) in enumerate(figures)}]


def unspelt(orders, name):
    return json.loads(bytes.fromhex(orders[name])) if name in orders else []


def await_gate(orders):
    while "gate" in orders and Path(orders["gate"]).exists():
        time.sleep(0.02)


def note(orders, name, what):
    if "gates" in orders:
        with Path(orders["gates"], name).open("a") as file:
            file.write(json.dumps(what) + "\n")


def await_gates(orders, places, sender):
    while "gates" in orders and any(Path(orders["gates"], str(at)).exists() for at in places):
        if sender.is_cancelled():
            note(orders, "cancelled", True)
            return
        time.sleep(0.02)


def rest_after(written, tokens):
    """Returns how many tokens are written, and the others. The first may be a token's end."""
    if not "".join(tokens).startswith(written):
        return 0, [f"I never wrote {written!r}."]
    ends = list(itertools.accumulate(map(len, tokens), initial=0))
    done = sum(end <= len(written) for end in ends) - 1
    rest = tokens[done:]
    return done, [token[len(written) - ends[done] :] for token in rest[:1]] + rest[1:]


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.outputs = {output["name"] for output in config["output"]}
        self.settings = {key: value["string_value"] for key, value in config["parameters"].items()}
        label = self.settings.get("label", "")
        self.who = f"{Path(args['model_repository']).parent.parent.name} {label}"
        self.stopped = set()

    def execute(self, requests):
        for request in requests:
            given = {tensor.name(): plain(tensor) for tensor in request.inputs()}
            sender = request.get_response_sender()
            if given.get("stop") is True:
                self.stopped.add(request.request_id())
                sender.send(flags=FINAL)
            else:
                arguments = sender, request.request_id(), given
                threading.Thread(target=self.answer, args=arguments, daemon=True).start()

    def answer(self, sender, request_id, given):
        prompt = given["text_input"]
        if "embedding_request" in given:
            asked = json.loads(given["embedding_request"])
            [size] = asked["pooling_params"].get("dimensions", [3])
            vector = [len(asked["input"]) + place / 4 for place in range(size)]
            sender.send(self.reply(json.dumps(vector), None, len(asked["input"]), 0), FINAL)
            return
        orders = dict(re.findall(r"\[(\w+)=?([^]]*)]", prompt))
        limit = (given | json.loads(given.get("sampling_parameters", "{}"))).get("max_tokens", 16)
        sampling = json.loads(given.get("sampling_parameters", "{}"))
        known = self.settings.get("guides", "structured_outputs")
        if known != "ignored" and sampling.keys() & GUIDES - {known}:
            sender.send(pb.InferenceResponse(error=pb.TritonError(UNKNOWN_FIELD)), FINAL)
            return
        if "const" in (
            guide := json.loads(json.loads(sampling.get(known, "{}")).get("json", "{}"))
        ):
            orders["say"] = json.dumps(guide["const"])
        if (biases := "logit_bias" in sampling and self.settings.get("biases")) == "fails":
            sender.send(pb.InferenceResponse(error=pb.TritonError(STRING_KEYS)), FINAL)
            return
        if biases:
            orders["say"] = "|".join(sampling["logit_bias"])
        seen = given | {"id": request_id, "who": self.who}
        if "tokenizer" in self.settings:
            seen["ids"] = self.encode(prompt, given)
        read = len(seen.get("ids", prompt))
        room = int(self.settings.get("context", 20_000)) - read
        if limit > room and "strict" in self.settings:
            sender.send(pb.InferenceResponse(error=pb.TritonError("too many tokens")), FINAL)
            return
        limit = min(limit, room)
        note(orders, "requests", seen)
        written = prompt.rpartition(orders["after"])[2] if "after" in orders else ""
        done, tokens = 0, self.tokens(orders, seen, len(written) + limit + 1)
        if written:
            done, tokens = rest_after(written, tokens)
        reason, tokens = "length" if len(tokens) > limit else "stop", tokens[:limit]
        tokens, reason = self.with_stop_words(tokens, reason, sampling.get("stop", []))
        if not given.get("stream"):
            await_gate(orders)
            await_gates(orders, range(len(tokens)), sender)
            echo = "" if given.get("exclude_input_in_output") else prompt
            sender.send(self.reply(echo + "".join(tokens), reason, read, len(tokens)), FINAL)
            return
        for number, token in enumerate(tokens):
            if number == 1:
                await_gate(orders)
            await_gates(orders, [done + number], sender)
            time.sleep(int(orders.get("pause_ms", 0)) / 1000)
            if sender.is_cancelled() or request_id in self.stopped:
                Path(orders["cancelled"]).touch() if "cancelled" in orders else None
                break
            if orders.get("fail") == str(number):
                cause = orders.get("error", "out of cache")
                sender.send(pb.InferenceResponse(error=pb.TritonError(cause)), FINAL)
                return
            text = token.ljust(int(orders.get("width", 0)))
            ending = reason if number + 1 == len(tokens) else None
            rivals = sampling["logprobs"] if given.get("return_logprobs") else None
            sender.send(self.reply(text, ending, read, 1, logprobs_of(text, rivals)))
        Path(orders["ended"]).touch() if "ended" in orders else None
        sender.send(flags=FINAL)

    def with_stop_words(self, tokens, reason, words):
        return tokens, reason

    def encode(self, prompt, given):
        """vLLM always adds special tokens. TensorRT-LLM does unless its config says otherwise."""
        adds = given.get("add_special_tokens", self.settings.get("add_special_tokens") != "False")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.settings["tokenizer"], json.dumps([prompt, adds]).encode()) as reply:
            return json.load(reply)

    def tokens(self, orders, seen, most):
        if "seen" in orders:
            first = [json.dumps(seen) + "\n"]
        else:
            first = orders["say"].split("|") if "say" in orders else []
        first += unspelt(orders, "first")
        counted = (f"{number} " for number in range(int(orders.get("words", 0 if first else most))))
        return list(
            itertools.islice(itertools.chain(first, counted, unspelt(orders, "last")), most)
        )

    def reply(self, text, reason, input_tokens, output_tokens=1, logprobs=None):
        tensors = {
            "text_output": np.array([text.encode()], object),
            "finish_reason": np.array([str(reason).encode()], object),
            "logprobs": np.array([json.dumps(logprobs).encode()], object),
            "num_input_tokens": np.array([input_tokens], np.uint32),
            "num_output_tokens": np.array([output_tokens], np.uint32),
        }
        return pb.InferenceResponse([pb.Tensor(name, tensors[name]) for name in self.outputs])
