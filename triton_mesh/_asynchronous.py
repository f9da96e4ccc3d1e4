"""The API for asyncio."""

from typing import Self

from sidecar.base.tls import TlsFiles
from triton_mesh._calls import Calls
from triton_mesh._transport import Asynchronous


class AsyncMesh(Calls):
    """`Mesh`, with methods to await. Use it in one event loop."""

    def __init__(
        self, server: str | None = None, *, token: str | None = None, tls: TlsFiles | None = None
    ) -> None:
        super().__init__(Asynchronous(server, token, tls))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
