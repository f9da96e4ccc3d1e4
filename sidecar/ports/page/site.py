"""The status page's HTTP routes."""

from importlib.resources import files
from pathlib import PurePath

from aiohttp import web
from aiohttp.typedefs import Handler

from mesh.ownership import Author
from sidecar.ports.admin.fan_out import FanOut
from sidecar.ports.admin.specs import Specs, unknown_model
from sidecar.ports.page import guard
from sidecar.ports.page.document import Query, document
from sidecar.ports.page.figures import Figures
from sidecar.ports.page.model_index import ModelIndexCache
from sidecar.ports.rest.browsers import Browsers
from sidecar.protocols.calls.rights import Rights
from sidecar.records.view import View

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def routes(
    view: View, specs: Specs, fan_out: FanOut, rights: Rights, browsers: Browsers
) -> list[web.RouteDef]:
    indexes, figures = ModelIndexCache(view.fleet), Figures(fan_out)

    async def state(request: web.Request) -> web.Response:
        guard.require_reader(request, rights, browsers)
        query = Query.parse(request.query)
        return web.json_response(await document(view, await indexes.recent(), figures, query))

    async def retry(request: web.Request) -> web.Response:
        author = Author(owner=guard.require_owner(request, rights))
        model = request.query.get("model", "")
        if model not in view.fleet.specs:
            raise unknown_model(model)
        return web.json_response({"message": await specs.retry(model, author)})

    return [
        web.get("/page/state", guard.guarded(state)),
        web.post("/page/retry", guard.guarded(retry)),
        *_static_files(),
    ]


def _static_files() -> list[web.RouteDef]:
    """The static files hold no data, so they need no token. The page's script asks for one."""
    return [
        web.get(
            "/" if file.name == "index.html" else f"/page/{file.name}",
            guard.guarded(_constant(file.read_bytes(), kind)),
        )
        for file in (files("sidecar.ports.page") / "static").iterdir()
        if (kind := _TYPES.get(PurePath(file.name).suffix))
    ]


def _constant(body: bytes, kind: str) -> Handler:
    async def answer(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=kind, charset="utf-8")

    return answer
