"""KServe v2 over HTTP, translated to and from the calls that the gRPC port serves."""

from aiohttp import web

from sidecar.front.service import Service
from sidecar.rest import errors
from sidecar.rest.bodies import Bodies
from sidecar.rest.control import Control
from sidecar.rest.gateway import Gateway
from sidecar.rest.inference import Inference
from sidecar.rest.runner import Runner


def create(service: Service, max_body_bytes: int) -> web.AppRunner:
    """The runner's `cleanup` lets the requests in flight finish."""
    gateway, bodies = Gateway(service), Bodies(max_body_bytes)
    app = web.Application(middlewares=[errors.as_json])
    app.add_routes(Inference(gateway, bodies).routes())
    app.add_routes(Control(gateway, bodies).routes())
    app.on_cleanup.append(bodies.close)
    return Runner(app)
