"""Runs the REST port, and closes it without cutting a request short."""

from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from sidecar.base.concurrency import InFlight

_FINISH_S = 10
_FLUSH_S = 0.5


class Runner(web.AppRunner):
    """aiohttp's own shutdown stops reading at once, which would strand a body still arriving."""

    def __init__(self, app: web.Application) -> None:
        super().__init__(
            app,
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,
            shutdown_timeout=_FLUSH_S,
        )
        self._requests, self._closing = InFlight(), False
        app.middlewares.insert(0, self._hold)

    async def cleanup(self) -> None:
        self._closing = True
        for site in self.sites:
            await site.stop()
        await self._requests.idle(_FINISH_S)
        await super().cleanup()

    @web.middleware
    async def _hold(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        with self._requests:
            response = await handler(request)
            if self._closing:
                response.force_close()
            with suppress(ConnectionError):  # The token is held until the reply has been sent.
                await response.prepare(request)
                await response.write_eof()
            return response
