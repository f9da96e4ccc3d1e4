"""Tells a copy that keeps growing from one that warms up, by the sizes that it is read at.

A size counts once it has lasted for two readings, so what one request borrows is no growth. A
*rise* is a step of a sixteenth, or of 8 MiB if that is more. All that one request adds is one rise.

    steady ─▶ rising ─▶ keeps growing
       ▲────────┴────────────┘  (it has levelled off)

- A copy keeps growing once it has risen three times more than it has instances, over 5 s or more.
  Each instance may so warm up once, however much it takes. Its last three rises must lie in the
  later half of its requests, since a high-water mark rises ever more seldom.
- It has levelled off once it has answered three times as many requests as its last rise took,
  without another. A slow leak is therefore found too, and a pause in the traffic proves nothing.
"""

from collections import deque
from typing import NamedTuple

_LEAST_RISE_BYTES = 8 * 2**20
_SPARE_RISES = 3
_RISES_OF_A_KNOWN_LEAK = 2
_GROWS_FOR_S = 5.0
_IDLE_RISES_APART_S = 5.0  # Without requests, growth within so long is one rise.
_LEVEL_FOR_S, _LEVEL_FOR_REQUESTS, _LEVEL_FOR_GAPS = 10.0, 10, 3
_DORMANT_AFTER_S = 600.0
_WARM_AFTER_S = 30.0


class _Mark(NamedTuple):
    at: float
    answered: int
    size_bytes: int


class Trend:
    def __init__(self, fresh_bytes: int, instances: int, answered: int, now: float) -> None:
        self.fresh_bytes = self.size_bytes = self.lasting_bytes = fresh_bytes
        self._instances, self._first_answered = instances, answered
        self.rose_from_bytes = fresh_bytes  # Its size before the last rise,
        self.stepped_from_bytes = fresh_bytes  # and before the last step of that rise.
        self._risen_at: deque[int] = deque(maxlen=_SPARE_RISES)  # In requests answered.
        self._level = self._counted = _Mark(now, answered, fresh_bytes)
        self._latest: deque[_Mark] = deque(maxlen=4)  # Rises since it was last steady.
        self._rises = self._doubted = self._gap_requests = 0
        self._began_at = self._gap_s = 0.0
        self._is_restless = self._was_restless = False

    def note(self, size_bytes: int, answered: int, busy: bool, sure: bool, now: float) -> None:
        """Takes in a reading. Unless it is `sure`, any growth may have been a neighbour's."""
        self.lasting_bytes, self.size_bytes = min(size_bytes, self.size_bytes), size_bytes
        if self._is_above_level(self.lasting_bytes):
            self._rise(_Mark(now, answered, self.lasting_bytes), busy, sure)
        elif self._rises and self._has_levelled_off(answered, now):
            self._rises = self._doubted = 0
            self._is_restless = False
            self._latest.clear()
        elif not self._rises and size_bytes < self._level.size_bytes:
            self._level = self._level._replace(size_bytes=size_bytes)

    @property
    def is_steady(self) -> bool:
        return not (self._rises or self._is_above_level(self.size_bytes))

    @property
    def is_warming_up(self) -> bool:
        """Whether it has risen at most once for each instance, and once more."""
        return self._rises <= self._instances + 1

    def is_typical(self, now: float) -> bool:
        """Whether other copies can be expected to come to this one's size, and to stay there."""
        if self._was_restless or self._is_above_level(self.size_bytes):
            return False
        is_warm = self._rises <= self._instances and now >= self._level.at + _WARM_AFTER_S
        return is_warm or not self._rises

    @property
    def bytes_a_second(self) -> int:
        if len(self._latest) < 2:
            return 0
        first, last = self._latest[0], self._latest[-1]
        return int((last.size_bytes - first.size_bytes) / max(last.at - first.at, 0.1))

    def is_moving(self, now: float) -> bool:
        just_risen = self._rises > 0 and now < self._level.at + _LEVEL_FOR_S
        return just_risen or self._is_above_level(self.size_bytes)

    def keeps_growing(self, known_to_leak: bool, now: float) -> bool:
        if now > self._level.at + max(_DORMANT_AFTER_S, _LEVEL_FOR_GAPS * self._gap_s):
            return False
        if known_to_leak:
            return self._rises - self._doubted >= _RISES_OF_A_KNOWN_LEAK
        return self._rises - self._doubted >= self._instances + _SPARE_RISES and self._is_restless

    def _is_above_level(self, size_bytes: int) -> bool:
        level_bytes = self._level.size_bytes
        return size_bytes >= level_bytes + max(level_bytes // 16, _LEAST_RISE_BYTES)

    def _rise(self, mark: _Mark, busy: bool, sure: bool) -> None:
        requests, took_s = mark.answered - self._counted.answered, mark.at - self._counted.at
        self.stepped_from_bytes, self._level = self._level.size_bytes, mark
        self._latest.append(mark)
        if not self._rises:
            self._began_at, took_s = mark.at, 0.0  # It may have been idle since the last rise.
        elif not requests and (busy or took_s < _IDLE_RISES_APART_S):
            return
        self._rises += 1
        self._doubted = self._doubted if sure else self._rises
        self._counted, self._gap_requests, self._gap_s = mark, requests, took_s
        self.rose_from_bytes = self.stepped_from_bytes
        self._risen_at.append(mark.answered)
        self._is_restless |= (
            self._rises >= self._instances + _SPARE_RISES
            and mark.at >= self._began_at + _GROWS_FOR_S
            and mark.answered - self._risen_at[0] <= self._risen_at[0] - self._first_answered
        )
        self._was_restless |= self._is_restless

    def _has_levelled_off(self, answered: int, now: float) -> bool:
        requests = max(_LEVEL_FOR_REQUESTS, _LEVEL_FOR_GAPS * self._gap_requests)
        quiet_s = max(_LEVEL_FOR_S, _LEVEL_FOR_GAPS * self._gap_s)
        return answered >= self._level.answered + requests and now >= self._level.at + quiet_s
