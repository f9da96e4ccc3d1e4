"""Has the planner look again at models that can wait, slowly and only after a change."""

import math
from collections import deque

_APART_S = 0.01  # Between two models.
_ROUNDS_APART_S = 1.0


class Trickle:
    def __init__(self) -> None:
        self._models: dict[str, None] = {}
        self._round: deque[str] = deque()
        self._is_due = False
        self._last_at = -math.inf

    @property
    def next_at(self) -> float:
        if self._round:
            return self._last_at + _APART_S
        return self._last_at + _ROUNDS_APART_S if self._is_due and self._models else math.inf

    def note(self, model: str, waits: bool) -> None:
        if waits:
            self._models[model] = None
        else:
            self._models.pop(model, None)

    def changed(self) -> None:
        self._is_due = bool(self._models)

    def pop(self, now: float) -> str | None:
        self._last_at = min(self._last_at, now)  # The clock may have stepped back.
        if now < self.next_at:
            return None
        if not self._round:
            self._round.extend(self._models)
            self._is_due = False
        self._last_at = now
        return self._round.popleft()
