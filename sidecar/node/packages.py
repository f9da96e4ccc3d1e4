"""Gives revisions their packages, for the Python of this node's server. See `mesh.packages`."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from mesh import packages
from mesh.state import Fault, Revision
from sidecar.runtimes.errors import ServerError
from sidecar.storage import SourceError
from sidecar.storage.cache import Intake
from sidecar.storage.packages.index import Interpreter
from sidecar.storage.packages.installer import Installed, Installer
from sidecar.storage.packages.requirements import Requirements

_AT_ONCE = 4  # Each is a process within the sidecar's limit on memory.


class Packages:
    """Its methods raise `SourceError`."""

    def __init__(
        self,
        installer: Installer | None,
        ask_server: Callable[[], Awaitable[Interpreter]],
        publish: Callable[[str], None],
    ) -> None:
        """Without an `installer`, packages come only from peers. `publish` sets `Node.python`."""
        self._installer, self._ask_server, self._publish = installer, ask_server, publish
        self._known: Interpreter | None = None
        self._asking, self._turns = asyncio.Lock(), asyncio.Semaphore(_AT_ONCE)

    def forget(self) -> None:
        """The server has started, and may have another Python than before."""
        self._known = None
        self._publish("")

    async def install(
        self, source: Revision, asked: Mapping[str, Requirements], intake: Intake
    ) -> Installed:
        assert self._installer
        interpreter = await self._interpreter()
        async with self._turns:
            return await self._installer.install(source.parts, asked, interpreter, intake)

    async def install_again(self, model: str, revision: Revision, intake: Intake) -> Installed:
        if self._installer is None:
            raise SourceError(
                f"no node has kept the packages of revision {revision.id}, and this one has no "
                "--package-index to install them again. Start it with that flag.",
                Fault.UNREADABLE,
            )
        async with self._turns:
            return await self._installer.install_again(model, revision, intake)

    async def require_loadable(self, model: str, revision: Revision) -> None:
        if packages.is_pending(revision.digest):  # The next try starts with an inspection.
            raise SourceError("its packages have yet to be installed", Fault.CHANGED)
        if built_for := packages.python_in(revision.digest):
            if not (own := (await self._interpreter()).python).loads(built_for):
                raise SourceError(
                    f"its packages were installed for {built_for}, and this node has {own}. "
                    f"To install them afresh, run: triton-mesh reload {model}",
                    Fault.UNREADABLE,
                )

    async def _interpreter(self) -> Interpreter:
        """The server is asked only when a model needs it, as Triton has to load one to answer."""
        async with self._asking:
            if self._known is None:
                try:
                    self._known = await self._ask_server()
                except ServerError as error:
                    cause = f"cannot find out which Python this node's server has: {error}"
                    raise SourceError(cause) from None
                self._publish(self._known.python.tag)
            return self._known
