"""KServe v2 over HTTP, translated to and from the calls that the gRPC port serves."""

from aiohttp import web

from sidecar.front.entry import Entry
from sidecar.rest import errors
from sidecar.rest.bodies import Bodies
from sidecar.rest.control import Control
from sidecar.rest.inference import Inference

_FLUSH_S = 0.5


def create(entry: Entry) -> web.AppRunner:
    """aiohttp's `cleanup` stops reading at once. Before it, wait for the entry's calls to end."""
    bodies = Bodies()
    app = web.Application(middlewares=[errors.as_json])
    app.add_routes(route.served(entry) for route in Inference(bodies).routes())
    app.add_routes(route.served(entry) for route in Control(bodies).routes())
    app.on_cleanup.append(bodies.close)
    return web.AppRunner(
        app,
        access_log=None,
        auto_decompress=False,
        handler_cancellation=True,
        shutdown_timeout=_FLUSH_S,
    )
