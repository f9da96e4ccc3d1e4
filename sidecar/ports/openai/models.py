"""The models that OpenAI's clients can name: those that take text, and each of their adapters."""

from functools import partial

from aiohttp import web

from mesh import privacy
from mesh.owners import Caller
from mesh.state import Part
from sidecar.base.concurrency import in_slices
from sidecar.front.entry import Admission
from sidecar.front.generations import Generation, Generations
from sidecar.ports.openai.errors import BadRequest, NotFound
from sidecar.ports.rest.documents import Document
from sidecar.ports.rest.gateway import Gateway

_BEFORE_ADAPTER = ":"  # No model has it in its name.


class Models:
    def __init__(self, generations: Generations) -> None:
        self._generations, self._fleet = generations, generations.fleet

    def open(self, admission: Admission, name: str) -> tuple[Generation, str]:
        """Open a generation for `model` or `model:adapter`, and return it with the adapter."""
        model, _, adapter = name.partition(_BEFORE_ADAPTER)
        if not privacy.exists_for(self._fleet, admission.caller, model):
            raise _no_such(name)
        # A model whose files have yet to be read may have any.
        if (
            name != model
            and self._parts(model)
            and name not in self._names(admission.caller, model)
        ):
            raise _no_such(name)
        return self._generations.open(admission, model), adapter

    async def only_one(self, caller: Caller) -> str:
        """Return the only language model, for a request that names none. Raises `BadRequest`."""
        names = await in_slices(list(self._fleet.specs), partial(self._names, caller))
        found = list(filter(None, names))
        if len(found) != 1:
            message = f"This mesh has {len(found)} language models. Name one in model."
            raise BadRequest(message, "model")
        return found[0][0]

    async def index(self, gateway: Gateway) -> web.Response:
        caller = gateway.admission.caller
        names = await in_slices(sorted(self._fleet.specs), partial(self._names, caller))
        data = [_described(name) for of_one in names for name in of_one]
        return web.json_response({"object": "list", "data": data})

    async def one(self, gateway: Gateway) -> web.Response:
        name = gateway.request.match_info["name"]
        if name not in self._names(gateway.admission.caller, name.partition(_BEFORE_ADAPTER)[0]):
            raise _no_such(name)
        return web.json_response(_described(name))

    def _parts(self, model: str) -> list[Part]:
        status = self._fleet.status(model) if model in self._fleet.specs else None
        return [r.parts[0] for r in (status.serving, status.target) if r] if status else []

    def _names(self, caller: Caller, model: str) -> list[str]:
        if not privacy.may_see(self._fleet, caller, model):
            return []
        parts = [part for part in self._parts(model) if part.takes_text]
        adapters = sorted({adapter for part in parts for adapter in part.adapters})
        return [model, *(f"{model}{_BEFORE_ADAPTER}{each}" for each in adapters)] if parts else []


def _described(name: str) -> Document:
    return {"id": name, "object": "model", "created": 0, "owned_by": "triton-mesh"}


def _no_such(name: str) -> NotFound:
    message = f"The model '{name[:200]}' does not exist. GET /v1/models lists those that do."
    return NotFound(message, "model", "model_not_found")
