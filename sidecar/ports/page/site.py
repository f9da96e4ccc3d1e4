"""The status page's HTTP routes."""

from importlib.resources import files
from pathlib import PurePath

from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from mesh import privacy
from mesh.events.acts import UserAct
from mesh.events.audit import Door
from mesh.ownership import Author
from sidecar.ports.admin.auditor import Auditor
from sidecar.ports.admin.specs import Specs, unknown_model
from sidecar.ports.page import guard
from sidecar.ports.page.document import Documents
from sidecar.ports.page.models import retry_question
from sidecar.ports.page.query import Query
from sidecar.ports.page.survey import Survey
from sidecar.ports.rest.browsers import Browsers
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.calls.rights import Rights
from sidecar.records.view import View

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def routes(
    view: View, specs: Specs, survey: Survey, rights: Rights, browsers: Browsers, auditor: Auditor
) -> list[web.RouteDef]:
    documents = Documents(view, survey)

    async def state(request: web.Request) -> web.Response:
        caller = guard.require_reader(request, rights, browsers)
        return web.json_response(await documents.build(Query.parse(request.query, caller)))

    async def retry(request: web.Request) -> web.Response:
        model, token = request.query.get("model", ""), request.headers.get("Authorization", "")
        call = auditor.call(UserAct.RETRY, token, request.remote or "", Door.PAGE, models=[model])
        with auditor.recording(call):
            return await retried(request, model)

    async def retried(request: web.Request, model: str) -> web.Response:
        author = Author(owner=guard.require_owner(request, rights))
        if not privacy.exists_for(view.fleet, author.caller, model):
            raise unknown_model(model)
        # The rollback may have come after the page drew its button.
        if retry_question(view.fleet, view.fleet.status(model)) and "sure" not in request.query:
            details = "its new revision has just been rolled back. Press Retry again."
            raise CallError(StatusCode.FAILED_PRECONDITION, details)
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
