"""vLLM's routes `/tokenize` and `/detokenize`, which a holder answers from the model's files."""

import orjson
from aiohttp import web

from sidecar.front.generations import OfferedCopy
from sidecar.ports.openai import schema, tokens
from sidecar.ports.openai.completions import read
from sidecar.ports.openai.models import Models
from sidecar.ports.rest.gateway import Gateway
from sidecar.protocols.pb.peer_pb2 import TokenizeRequest


async def tokenize(models: Models, gateway: Gateway) -> web.Response:
    asked, size_bytes = await read(gateway, schema.Tokenizing)
    copy = await _copy_of(asked.model, models, gateway, size_bytes)
    text, adds = asked.prompt.encode(), asked.add_special_tokens
    ids = await tokens.run(copy, TokenizeRequest.ENCODE, text, adds, "prompt")
    count = 0 if ids == b"[]" else ids.count(b",") + 1
    context = (await copy.chat_settings()).context_tokens or None
    return _json({"count": count, "max_model_len": context, "tokens": orjson.Fragment(ids)})


async def detokenize(models: Models, gateway: Gateway) -> web.Response:
    asked, size_bytes = await read(gateway, schema.Detokenizing)
    copy = await _copy_of(asked.model, models, gateway, size_bytes)
    text = await tokens.run(copy, TokenizeRequest.DECODE, asked.tokens.json, False, "tokens")
    return _json({"prompt": text.decode()})


async def _copy_of(name: str, models: Models, gateway: Gateway, size_bytes: int) -> OfferedCopy:
    admission = gateway.admission
    generation, _ = models.open(admission, name or await models.only_one(admission.caller))
    return await generation.any_copy(size_bytes)


def _json(document: object) -> web.Response:
    return web.Response(body=orjson.dumps(document), content_type="application/json")
