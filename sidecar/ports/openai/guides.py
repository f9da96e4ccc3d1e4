"""Hands a guide to a copy's guided decoding, or refuses the request if the copy has none.

vLLM's backend takes a guide under one of two names, depending on its version, which Triton does
not report. A Python model with the same tensors may ignore both. So the mesh first sends the copy a
guided request of its own under each name, until one works.
"""

import json
import re
from functools import partial

from sidecar.front.generations import OfferedCopy
from sidecar.front.streamed import ModelError
from sidecar.ports.openai.engines import EngineApi, answer_to
from sidecar.ports.openai.errors import unsupported
from sidecar.ports.openai.formats import Guide

_NAMES = ("structured_outputs", "guided_decoding")  # From Triton 25.11, and up to 25.10.
_TRIAL = Guide.of("json", {"const": 7294}, "")
_TRIAL_TOKENS = 8
_TYPE, _GUIDE = "guided_decoding_guide_type", "guided_decoding_guide"
_TENSORRT_LLM_TYPES = {
    "json_object": "json",
    "json": "json_schema",
    "regex": "regex",
    "choice": "regex",
    "grammar": "ebnf_grammar",
}


async def sampling_for(guide: Guide, engine: EngineApi, copy: OfferedCopy) -> dict[str, str]:
    """Returns the sampling fields that enforce the guide. Raises `BadRequest`."""
    if not engine.is_like_vllm:
        return _for_tensorrt_llm(guide, engine)
    try:
        # Nodes with different versions of the backend may hold one revision.
        name = await copy.remembered(f"guides on {copy.node}", partial(_find_name, engine, copy))
    except ModelError as error:  # It is asked again for the next request.
        why = f"it fails a request with guided decoding ({error.details[:300]})"
        raise unsupported(engine.model, guide.field, why) from None
    if not name:
        why = f"it ignores {' and '.join(_NAMES)} in its sampling_parameters"
        raise unsupported(engine.model, guide.field, why)
    return {name: _for_vllm(guide)}


async def _find_name(engine: EngineApi, copy: OfferedCopy) -> str:
    """Returns "" if the model ignores guides. Raises `ModelError` if it fails under both names."""
    errors = []
    # The input for embeddings came in the same release as the later name.
    for name in _NAMES if engine.can_embed else reversed(_NAMES):
        sampling = {name: _for_vllm(_TRIAL), "max_tokens": 1 if engine.is_vllm else _TRIAL_TOKENS}
        try:
            output = await answer_to("A number:", sampling, engine, copy)
        except ModelError as error:
            errors.append(error)
            continue
        # vLLM itself fails on a name that it does not know, and may reason before it is guided.
        if engine.is_vllm or output.text.split()[-1:] == [b"7294"]:
            return name
    if errors:
        raise errors[0]
    return ""


def _for_vllm(guide: Guide) -> str:
    if guide.kind == "choice":
        return f'{{"choice": {guide.text}}}'
    return json.dumps({guide.kind: True if guide.kind == "json_object" else guide.text})


def _for_tensorrt_llm(guide: Guide, engine: EngineApi) -> dict[str, str]:
    if not (engine.has_input(_TYPE) and engine.has_input(_GUIDE)):
        raise unsupported(engine.model, guide.field, f"it has no input {_GUIDE}")
    if guide.kind not in _TENSORRT_LLM_TYPES:
        raise unsupported(engine.model, guide.field, f"only vLLM takes a {guide.kind}")
    fields = {_TYPE: _TENSORRT_LLM_TYPES[guide.kind]}
    if guide.kind == "choice":
        return fields | {_GUIDE: "|".join(map(re.escape, json.loads(guide.text)))}
    return fields if guide.kind == "json_object" else fields | {_GUIDE: guide.text}
