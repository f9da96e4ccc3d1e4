"""OpenAI's routes, for models that have vLLM's or TensorRT-LLM's tensors."""

from functools import partial

from aiohttp import web

from sidecar.front.generations import Generations
from sidecar.ports.openai import completions, embeddings, responses, tokenizing
from sidecar.ports.openai.chats import Chats
from sidecar.ports.openai.errors import NotFound, response_to
from sidecar.ports.openai.models import Models
from sidecar.ports.openai.templates import Templates
from sidecar.ports.rest.gateway import Gateway, HttpRoute

_STORED = "{stored:conversations.*|responses/(?!compact|input_tokens).+}"


def routes(generations: Generations, templates: Templates) -> list[HttpRoute]:
    models = Models(generations)
    chats = Chats(models, templates)
    table = (
        ("GET", "models", "RepositoryIndex", models.index),
        ("GET", "models/{name}", "RepositoryIndex", models.one),
        ("POST", "completions", "ModelStreamInfer", partial(completions.text, models)),
        ("POST", "chat/completions", "ModelStreamInfer", partial(completions.chat, chats)),
        ("POST", "embeddings", "ModelStreamInfer", partial(embeddings.create, models)),
        ("POST", "responses", "ModelStreamInfer", partial(responses.create, chats)),
        ("*", _STORED, "Unknown", responses.stored),
        ("*", "{other:.*}", "Unknown", _unknown),
    )
    of_vllm = {"/tokenize": tokenizing.tokenize, "/detokenize": tokenizing.detokenize}
    return [
        HttpRoute(verb, f"/v1/{path}", call, answer, response_to)
        for verb, path, call, answer in table
    ] + [
        HttpRoute("POST", path, "ModelConfig", partial(answer, models), response_to)
        for path, answer in of_vllm.items()
    ]


async def _unknown(gateway: Gateway) -> web.Response:
    raise NotFound(
        f"{gateway.request.method} {gateway.request.path[:200]} is not served. These are: "
        "GET /v1/models, and POST /v1/completions, /v1/chat/completions, /v1/responses and "
        "/v1/embeddings."
    )
