"""The blocking form of the admin client."""

from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from mesh.freshness import Freshness
from sidecar.base.tls import TlsFiles
from triton_mesh._client import AsyncMesh
from triton_mesh._connection import OnFreshness

P = ParamSpec("P")
T = TypeVar("T")


class _NeverSuspends(AsyncMesh):
    _blocking = True


def _run(call: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends, and so finishes at its first step."""
    try:
        call.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise AssertionError("a blocking call has suspended")


def _blocking(
    method: Callable[Concatenate[AsyncMesh, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Mesh", P], T]:
    @wraps(method)
    def call(self: "Mesh", /, *arguments: P.args, **options: P.kwargs) -> T:
        return _run(method(self._client, *arguments, **options))

    return call


def _iterating(
    method: Callable[Concatenate[AsyncMesh, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate["Mesh", P], Iterator[T]]:
    @wraps(method)
    def iterate(self: "Mesh", /, *arguments: P.args, **options: P.kwargs) -> Iterator[T]:
        updates = method(self._client, *arguments, **options)
        try:
            while True:
                yield _run(updates.asend(None))
        except StopAsyncIteration:
            return
        finally:
            _run(updates.aclose())

    return iterate


class Mesh:
    """A connection to any sidecar. Missing arguments come from the environment variables that the
    command line reads, such as `TRITON_MESH_SERVER`. A call that fails raises `MeshError`."""

    def __init__(
        self,
        server: str | None = None,
        *,
        token: str | None = None,
        tls: TlsFiles | None = None,
        on_freshness: OnFreshness | None = None,
    ) -> None:
        self._client = _NeverSuspends(server, token=token, tls=tls, on_freshness=on_freshness)
        self.server = self._client.server

    @property
    def freshness(self) -> Freshness | None:
        """How far the latest answer can be trusted. It is None if the sidecar did not say."""
        return self._client.freshness

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    apply = _blocking(AsyncMesh.apply)
    survey = _blocking(AsyncMesh.survey)
    delete = _blocking(AsyncMesh.delete)
    delete_owner = _blocking(AsyncMesh.delete_owner)
    retry = _blocking(AsyncMesh.retry)
    reload = _blocking(AsyncMesh.reload)
    rollback = _blocking(AsyncMesh.rollback)
    promote = _blocking(AsyncMesh.promote)
    verify = _blocking(AsyncMesh.verify)
    warm = _blocking(AsyncMesh.warm)
    wait = _blocking(AsyncMesh.wait)
    drain = _blocking(AsyncMesh.drain)
    drain_dry_run = _blocking(AsyncMesh.drain_dry_run)
    select = _blocking(AsyncMesh.select)
    status = _blocking(AsyncMesh.status)
    statuses = _blocking(AsyncMesh.statuses)
    describe = _blocking(AsyncMesh.describe)
    logs = _blocking(AsyncMesh.logs)
    explain = _blocking(AsyncMesh.explain)
    events = _blocking(AsyncMesh.events)
    audit = _blocking(AsyncMesh.audit)
    usage = _blocking(AsyncMesh.usage)
    nodes = _blocking(AsyncMesh.nodes)
    owners = _blocking(AsyncMesh.owners)
    doctor = _blocking(AsyncMesh.doctor)
    export = _blocking(AsyncMesh.export)
    close = _blocking(AsyncMesh.close)
    watch = _iterating(AsyncMesh.watch)
    store = _blocking(AsyncMesh.store)
    require_manager = _blocking(AsyncMesh.require_manager)
    specs = _blocking(AsyncMesh.specs)
    reports = _blocking(AsyncMesh.reports)
    watch_specs = _iterating(AsyncMesh.watch_specs)
