"""Every route but infer: health, metadata, statistics, the repository, and what is refused."""

import base64
from functools import partial

from aiohttp import web

from sidecar.rest import documents
from sidecar.rest.bodies import Bodies
from sidecar.rest.documents import Document, checked, member, of_message
from sidecar.rest.errors import Forbidden, HttpError
from sidecar.rest.gateway import MODEL, MODEL_PATHS, Gateway, named


class Control:
    def __init__(self, gateway: Gateway, bodies: Bodies) -> None:
        self._ask, self._bodies = gateway.ask, bodies

    def routes(self) -> list[web.RouteDef]:
        routes = [
            web.get("/v2", self._server_metadata),
            web.get("/v2/health/live", self._live),
            web.get("/v2/health/ready", self._ready),
            web.get("/v2/models/stats", self._statistics),
        ]
        for path in MODEL_PATHS:
            routes += [
                web.get(path, self._model_metadata),
                web.get(f"{path}/ready", self._model_ready),
                web.get(f"{path}/config", self._model_config),
                web.get(f"{path}/stats", self._statistics),
            ]
        for path in ("/v2/repository", "/v2/repository/{repository}"):
            routes += [
                web.post(f"{path}/index", self._index),
                web.post(path + "/models/{model}/{action:load|unload}", self._load_or_unload),
            ]
        for path, method in (
            ("/v2/trace/setting", "TraceSetting"),
            (f"{MODEL}/trace/setting", "TraceSetting"),
            ("/v2/logging", "LogSettings"),
        ):
            routes += [route(path, partial(self._refused, method)) for route in (web.get, web.post)]
        for kind in ("System", "Cuda"):
            path, method = f"/v2/{kind.lower()}sharedmemory", f"{kind}SharedMemory"
            region = path + "/region/{region}"
            routes.append(
                web.post(f"{region}/register", partial(self._refused, f"{method}Register"))
            )
            for scope in (path, region):
                routes += [
                    web.get(f"{scope}/status", partial(self._regions, method)),
                    web.post(f"{scope}/unregister", partial(self._unregister, method)),
                ]
        return routes

    async def _live(self, request: web.Request) -> web.Response:
        return web.Response(status=200 if (await self._ask(request, "ServerLive")).live else 400)

    async def _ready(self, request: web.Request) -> web.Response:
        return web.Response(status=200 if (await self._ask(request, "ServerReady")).ready else 400)

    async def _server_metadata(self, request: web.Request) -> web.Response:
        reply = await self._ask(request, "ServerMetadata")
        if "binary_tensor_data" not in reply.extensions:
            reply.extensions.append("binary_tensor_data")
        return _json(of_message(reply))

    async def _model_ready(self, request: web.Request) -> web.Response:
        if not (await self._ask(request, "ModelReady", **named(request))).ready:
            raise HttpError("Model version not ready")
        return web.Response()

    async def _model_metadata(self, request: web.Request) -> web.Response:
        return _json(of_message(await self._ask(request, "ModelMetadata", **named(request))))

    async def _model_config(self, request: web.Request) -> web.Response:
        return _json(of_message((await self._ask(request, "ModelConfig", **named(request))).config))

    async def _statistics(self, request: web.Request) -> web.Response:
        return _json(of_message(await self._ask(request, "ModelStatistics", **named(request))))

    async def _index(self, request: web.Request) -> web.Response:
        reply = await self._ask(
            request,
            "RepositoryIndex",
            repository_name=request.match_info.get("repository", ""),
            ready=member(await self._options(request), "ready", bool, False),
        )
        entries = map(of_message, reply.models)
        return _json([{key: value for key, value in entry.items() if value} for entry in entries])

    async def _load_or_unload(self, request: web.Request) -> web.Response:
        # A page from anywhere can make a browser post to loopback, where callers are trusted.
        if "Origin" in request.headers:
            raise Forbidden("a web page may not load or unload models: the request has an Origin")
        path, parameters = request.match_info, await self._options(request)
        await self._ask(
            request,
            f"RepositoryModel{path['action'].title()}",
            repository_name=path.get("repository", ""),
            model_name=path["model"],
            parameters={
                key: _repository_parameter(key, value)
                for key, value in member(parameters, "parameters", dict, {}).items()
            },
        )
        return web.Response()

    async def _regions(self, kind: str, request: web.Request) -> web.Response:
        reply = await self._ask(request, f"{kind}Status", name=request.match_info.get("region", ""))
        return _json([of_message(region) for region in reply.regions.values()])

    async def _unregister(self, kind: str, request: web.Request) -> web.Response:
        await self._ask(request, f"{kind}Unregister", name=request.match_info.get("region", ""))
        return web.Response()

    async def _refused(self, method: str, request: web.Request) -> web.Response:
        """These concern a single Triton. The service refuses them, and says why."""
        await self._ask(request, method)
        raise HttpError(f"{method} is served over gRPC only")

    async def _options(self, request: web.Request) -> Document:
        body = await self._bodies.read(request)
        return await self._bodies.convert(len(body), lambda: documents.parse(body or b"{}"))


def _repository_parameter(key: str, value: object) -> Document:
    if isinstance(value, bool):
        return {"bool_param": value}
    text = checked(value, str, f"'{key}'")
    if not key.startswith("file:"):
        return {"string_param": text}
    try:
        return {"bytes_param": base64.b64decode(text)}
    except ValueError:
        raise HttpError(f"parameter '{key}' is not base64") from None


def _json(value: object) -> web.Response:
    return web.Response(body=documents.dump(value), content_type="application/json")
