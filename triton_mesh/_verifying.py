"""Follows models' statuses until the planner has given its verdict on each."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from mesh.state import ModelState, TrialResult
from triton_mesh._errors import ErrorCode
from triton_mesh._results import ModelStatus, Verdict
from triton_mesh._waiting import Progress, Waiter

TIMEOUT_S = 1800.0  # A revision that nobody calls would otherwise be waited for without end.


@dataclass(slots=True)
class _Subject:
    """The spec whose verdict is waited for, and what has been seen of it."""

    generation: int
    revision: str = ""
    was_judged: bool = False  # Its trial has been seen under way.
    is_warmed: bool = False


class Verifier(Waiter):
    def __init__(
        self,
        generations: Mapping[str, int],
        retries: bool,
        on_change: Progress | None,
        warm: Callable[..., Awaitable[None]],
    ) -> None:
        """`generations` has that of each model's spec, or 0 for the first one that is seen."""
        super().__init__(generations, retries, on_change)
        self._subjects = {model: _Subject(number) for model, number in generations.items()}
        self._warm, self._cold = warm, list[str]()
        self._overtaken = 0

    @property
    def _code(self) -> ErrorCode:
        return ErrorCode.CONFLICT if self._overtaken == len(self._failures) else super()._code

    async def act(self) -> None:
        """Loads the idle models that have something to show, as nothing else may call them."""
        cold, self._cold = self._cold, []
        await self._warm(*cold)

    def _note(self, status: ModelStatus) -> None:
        subject, verdict = self._subjects[status.name], verdict_in(status)
        subject.generation = subject.generation or verdict.generation
        if verdict.generation == subject.generation:
            subject.revision = verdict.revision or subject.revision
        subject.was_judged |= verdict.result == TrialResult.PENDING and verdict.new is not None
        if status.state == ModelState.IDLE and verdict.result == TrialResult.PENDING:
            self._cold += [] if subject.is_warmed else [status.name]
            subject.is_warmed = True
        super()._note(status)

    def _failure(self, status: ModelStatus) -> str:
        subject, verdict = self._subjects[status.name], verdict_in(status)
        if verdict.generation != subject.generation and not _is_same_trial(subject, status):
            self._overtaken += 1
            ours = f"revision {subject.revision}" if subject.revision else "the earlier one"
            return f"{status.name} was given another spec meanwhile, so {ours} has no verdict"
        if verdict.result == TrialResult.EXPIRED and subject.was_judged:
            return verdict.summary
        if verdict.result == TrialResult.UNJUDGED and status.canary_held:
            return verdict.summary
        return super()._failure(status)

    def _is_over(self, status: ModelStatus) -> bool:
        """A revision that has failed is waited for until the old one serves, or cannot."""
        is_open = verdict_in(status).result in (TrialResult.PENDING, TrialResult.FAILED)
        return not is_open and super()._is_over(status)

    def _news(self, status: ModelStatus) -> object:
        return super()._news(status), verdict_in(status).reason

    def _summary(self, status: ModelStatus) -> str:
        return f"{status.summary}\n{verdict_in(status).summary}"


def verdict_in(status: ModelStatus) -> Verdict:
    assert status.verdict, "only a sidecar that gives verdicts is asked for one"
    return status.verdict


def _is_same_trial(subject: _Subject, status: ModelStatus) -> bool:
    """Whether a newer spec has left the revision on trial, as a new label or a promotion does."""
    is_dropped = subject.was_judged and verdict_in(status).result == TrialResult.UNJUDGED
    return bool(subject.revision) and status.target_revision == subject.revision and not is_dropped
