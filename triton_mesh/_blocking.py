"""The API for programs that block."""

from collections.abc import Callable, Coroutine, Iterator
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from sidecar.base.tls import TlsFiles
from triton_mesh._calls import Calls
from triton_mesh._results import Statuses
from triton_mesh._transport import Blocking

P = ParamSpec("P")
T = TypeVar("T")


def _run(call: Coroutine[Any, Any, T]) -> T:
    """On a blocking transport, a call is over at its first step."""
    try:
        call.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise AssertionError("a blocking call has suspended")


def _blocking(
    method: Callable[Concatenate[Calls, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Mesh", P], T]:
    @wraps(method)
    def call(self: "Mesh", /, *arguments: P.args, **options: P.kwargs) -> T:
        return _run(method(self._calls, *arguments, **options))

    return call


class Mesh:
    """A connection to any sidecar. What is not given comes from the variables that the command
    line reads: `TRITON_MESH_SERVER`, a token's, and those for TLS. Calls raise `MeshError`."""

    def __init__(
        self, server: str | None = None, *, token: str | None = None, tls: TlsFiles | None = None
    ) -> None:
        self._calls = Calls(Blocking(server, token, tls))
        self.server = self._calls.server

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    apply = _blocking(Calls.apply)
    survey = _blocking(Calls.survey)
    delete = _blocking(Calls.delete)
    retry = _blocking(Calls.retry)
    reload = _blocking(Calls.reload)
    rollback = _blocking(Calls.rollback)
    warm = _blocking(Calls.warm)
    wait = _blocking(Calls.wait)
    drain = _blocking(Calls.drain)
    select = _blocking(Calls.select)
    status = _blocking(Calls.status)
    statuses = _blocking(Calls.statuses)
    describe = _blocking(Calls.describe)
    logs = _blocking(Calls.logs)
    explain = _blocking(Calls.explain)
    events = _blocking(Calls.events)
    nodes = _blocking(Calls.nodes)
    doctor = _blocking(Calls.doctor)
    export = _blocking(Calls.export)
    close = _blocking(Calls.close)

    def watch(self, *models: str) -> Iterator[Statuses]:
        """These models or all, and then each as it changes. It ends when the sidecar does."""
        updates = self._calls.watch(*models)
        try:
            while True:
                yield _run(updates.asend(None))
        except StopAsyncIteration:
            return
        finally:
            _run(updates.aclose())
