"""Bounds on the work in flight. Past them a request is refused at once, naming the flag."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from grpc import StatusCode

from mesh import humanize
from mesh.traffic.shares import Shares
from sidecar.calls.call import Full


class Bounds:
    """A limit on requests and one on their bytes, each shared fairly between models."""

    def __init__(self, doing: str, requests: tuple[int, str], size: tuple[int, str]) -> None:
        self._doing = doing
        self._requests, self._requests_flag = Shares(requests[0]), requests[1]
        self._bytes, self._bytes_flag = Shares(size[0]), size[1]

    def claim(self, model: str, size_bytes: int) -> None:
        if not self._requests.claim(model, 1):
            raise self._full(model, f"{self._requests.total} requests", self._requests_flag)
        if not self._bytes.claim(model, size_bytes):
            self._requests.give_back(model, 1)
            raise self._full(model, humanize.size(self._bytes.total), self._bytes_flag)

    def give_back(self, model: str, size_bytes: int) -> None:
        self._requests.give_back(model, 1)
        self._bytes.give_back(model, size_bytes)

    @contextmanager
    def holding(self, model: str, size_bytes: int) -> Iterator[None]:
        self.claim(model, size_bytes)
        try:
            yield
        finally:
            self.give_back(model, size_bytes)

    def charge(self, model: str, size_bytes: int) -> Callable[[], None]:
        """Count bytes that are here already, until the function returned is called."""
        self._bytes.take(model, size_bytes)
        return lambda: self._bytes.give_back(model, size_bytes)

    def _full(self, model: str, amount: str, flag: str) -> Full:
        details = f"this node has {amount} {self._doing}, and no more room for {model} ({flag})"
        return Full(details, StatusCode.RESOURCE_EXHAUSTED)
