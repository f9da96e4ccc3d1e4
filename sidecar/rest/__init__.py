"""KServe v2 over HTTP, translated to and from the calls that the gRPC port serves."""

from aiohttp import web

from sidecar.front.service import Service

_FINISH_S = 10


def create(service: Service, max_body_bytes: int) -> web.AppRunner:
    """The runner's `cleanup` lets the requests in flight finish."""
    return web.AppRunner(
        web.Application(), access_log=None, handler_cancellation=True, shutdown_timeout=_FINISH_S
    )
