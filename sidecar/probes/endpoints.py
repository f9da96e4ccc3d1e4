"""The HTTP port: probes, Triton's pre-stop hook, metrics and the status page."""

import time
from collections.abc import Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from mesh.state import Phase
from sidecar.node.drainer import Drainer
from sidecar.node.restarter import Restarter
from sidecar.node.watchdog import Watchdog
from sidecar.probes.scrape import Scrape

_AHEAD_S = 0.25  # Of the sidecar's own exit, which would leave the hook without an answer.


def create(
    why_not_ready: Callable[[], str],
    scrape: Scrape,
    drainer: Drainer,
    watchdog: Watchdog,
    restarter: Restarter,
    page: list[web.RouteDef],
) -> web.AppRunner:
    async def live(_: web.Request) -> web.Response:
        return web.Response(text="live\n")

    async def ready(_: web.Request) -> web.Response:
        why_not = why_not_ready()
        return web.Response(status=503 if why_not else 200, text=f"{why_not or 'ready'}\n")

    async def restart(_: web.Request) -> web.Response:
        """For Triton's liveness probe. It is to fail only on 503: Triton outlives its sidecar."""
        if restarter.due:
            return web.Response(status=503, text="Triton is to be restarted\n")
        return web.Response(text="no restart is due\n")

    async def prestop(_: web.Request) -> web.Response:
        """Keeps Triton from being signalled while it is needed. It never starts a drain, as the
        kubelet also runs this hook before restarting a Triton that failed its liveness probe."""
        while drainer.drain.phase is not Phase.DRAINED or (
            drainer.drain.unfinished and time.monotonic() < drainer.ends_at - _AHEAD_S
        ):
            if cause := watchdog.trouble.cause:
                return web.Response(text=f"{cause}\n")
            await drainer.changed.wait(0.1)
        left = {"stranded": drainer.drain.stranded, "still running": drainer.drain.unfinished}
        lines = [f"{what}: {', '.join(models)}\n" for what, models in left.items() if models]
        return web.Response(text="".join(lines) or "drained\n")

    async def metrics(_: web.Request) -> web.Response:
        body = await scrape.text()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.add_routes(
        web.get(f"/{route.__name__}", route) for route in (live, ready, restart, prestop, metrics)
    )
    app.add_routes(page)
    return web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=2)
