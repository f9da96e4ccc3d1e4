"""Hands `logit_bias` to a copy, or refuses the request if the copy would not apply it.

The keys of a JSON object are strings. vLLM wants numbers, and Triton's backend does not convert
them, so it fails or, in old versions, ignores the field. The mesh therefore tries the field on a
copy first. Where it does not work, vLLM's other fields can still force or ban tokens.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

from sidecar.front.generations import OfferedCopy
from sidecar.front.streamed import ModelError
from sidecar.ports.openai import tokens
from sidecar.ports.openai.engines import EngineApi, answer_to
from sidecar.ports.openai.errors import unsupported
from sidecar.protocols.pb.peer_pb2 import TokenizeRequest

FIELD = "logit_bias"
_FORCED, _BANNED = 100, -100
_TRIAL_TOKENS = ("300", "301")  # Common vocabularies have their special tokens before these.


async def sampling_for(
    biases: dict[str, float],
    other_fields: Collection[str],
    is_guided: bool,
    engine: EngineApi,
    copy: OfferedCopy,
) -> dict[str, Any]:
    """Returns the sampling fields that apply the biases. Raises `BadRequest`."""
    if not engine.is_like_vllm:
        raise unsupported(engine.model, FIELD, "it has no input for it")
    with suppress(ModelError):  # It is tried again for the next request.
        if await copy.remembered(f"biases on {copy.node}", partial(_takes_biases, engine, copy)):
            return {FIELD: biases}
    if not (engine.is_vllm and engine.can_embed):  # Those before Triton 25.11 may run vLLM's V0.
        raise unsupported(engine.model, FIELD, "a trial of it has had no effect on the model")
    if is_guided or not set(biases.values()) <= {_FORCED, _BANNED}:
        why = f"vLLM's backend takes only {_FORCED} and {_BANNED}, and not in a structured output"
        raise unsupported(engine.model, FIELD, why)
    for field in ("allowed_token_ids", "bad_words"):  # One of the two would overwrite the other.
        if field in other_fields:
            raise unsupported(engine.model, FIELD, f"vLLM's backend cannot take it with {field}")
    if forced := [int(token) for token, bias in biases.items() if bias == _FORCED]:
        return {"allowed_token_ids": forced}
    banned = list(map(int, biases))
    # vLLM does not check this field, and its engine dies of a token that it does not have.
    await tokens.run(copy, TokenizeRequest.DECODE, json.dumps(banned).encode(), False, FIELD)
    return {"_bad_words_token_ids": [[token] for token in banned]}


async def _takes_biases(engine: EngineApi, copy: OfferedCopy) -> bool:
    texts = set()
    for token in _TRIAL_TOKENS:
        sampling = {FIELD: {token: _FORCED}, "temperature": 0}
        try:
            texts.add((await answer_to("A number:", sampling, engine, copy)).text)
        except ModelError:
            if engine.is_vllm:  # That is its usual answer.
                return False
            raise
    return len(texts) == len(_TRIAL_TOKENS)
