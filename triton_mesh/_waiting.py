"""Follows models' statuses until each has settled."""

from collections.abc import Callable, Iterable

from mesh import changes, humanize
from mesh.state import ModelState
from triton_mesh._errors import ErrorCode, MeshError
from triton_mesh._results import ModelStatus, Statuses

Progress = Callable[[ModelStatus], object]


class Waiter:
    def __init__(self, models: Iterable[str], retries: bool, on_change: Progress | None) -> None:
        self.pending = dict.fromkeys(models)
        self._retries, self._on_change = retries, on_change
        self._last: dict[str, ModelStatus] = {}
        self._failures: list[str] = []

    @property
    def _code(self) -> ErrorCode:
        return ErrorCode.MODEL_FAILED

    def note(self, update: Statuses) -> None:
        for name in self.pending.keys() & update.deleted:
            self._failures.append(f"{name} was deleted meanwhile")
            del self.pending[name]
        for status in update.models:
            if status.name in self.pending:
                self._note(status)

    def outcome(self) -> list[ModelStatus]:
        if self._failures:
            raise self.error(self._code)
        return [status for _, status in sorted(self._last.items())]

    def timed_out(self, timeout_s: float) -> MeshError:
        waited = f"still waiting after {humanize.duration(timeout_s)}. The change stands."
        lines = [self._summary(self._last[name]) for name in self.pending if name in self._last]
        return self.error(ErrorCode.TIMEOUT, waited, *lines)

    def error(self, code: ErrorCode, *lines: str) -> MeshError:
        statuses = [status for _, status in sorted(self._last.items())]
        return MeshError(code, "\n".join((*self._failures, *lines)), statuses)

    async def act(self) -> None:
        """Does whatever the latest statuses call for. A plain wait has nothing to do."""

    def _note(self, status: ModelStatus) -> None:
        before, self._last[status.name] = self._last.get(status.name), status
        if failure := self._failure(status):
            self._failures.append(failure)
            del self.pending[status.name]
            return
        if self._on_change and (before is None or self._news(before) != self._news(status)):
            self._on_change(status)
        if self._is_over(status):
            del self.pending[status.name]

    def _failure(self, status: ModelStatus) -> str:
        state, lasting = ModelState(status.state), bool(status.failure and status.failure.lasting)
        failed = state in changes.TROUBLE and changes.settled(state, False, self._retries, lasting)
        return status.summary if failed else ""

    def _is_over(self, status: ModelStatus) -> bool:
        return changes.settled(ModelState(status.state), status.canary_held, self._retries)

    def _news(self, status: ModelStatus) -> object:
        """A download is news once for each percent, however long it takes."""
        behind = min(((d.percent, bool(d.trouble)) for d in status.downloads), default=None)
        return status.state, status.reason, behind

    def _summary(self, status: ModelStatus) -> str:
        return status.summary
