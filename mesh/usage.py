"""Which usage figures are worth a write to etcd, from where the planner reads them."""

from collections.abc import Iterable, Mapping

from mesh.state import Usage

WRITES_PER_TICK = 48
FLEET_WRITES_PER_S = 2000.0
_STALE_S = 5.0
_WAITING, _SHIFTED, _JUDGED = 1e9, 1e3, 2e2  # Below these, a write can wait for others.
_BATCH = 20


class Budget:
    """One node's share of the writes that the whole fleet may make.

    Routine figures wait until a batch of them may go, so a large fleet also makes few transactions.
    That callers wait, or no longer do, is always written.
    """

    def __init__(self) -> None:
        self._left = float(WRITES_PER_TICK)

    def choose(
        self, measured: Iterable[Usage], written: Mapping[str, Usage], nodes: int, elapsed_s: float
    ) -> list[Usage]:
        earned = FLEET_WRITES_PER_S / max(nodes, 1) * elapsed_s
        self._left = min(self._left + earned, WRITES_PER_TICK)
        batch_due, chosen = self._left >= _BATCH, []
        for usage in worth_writing(measured, written):
            weight = _weight(usage, written.get(usage.model))
            if weight == _WAITING or (self._left >= 1 and (batch_due or weight >= _JUDGED)):
                self._left = max(self._left - 1, 0)
                chosen.append(usage)
        return chosen


def worth_writing(measured: Iterable[Usage], written: Mapping[str, Usage]) -> list[Usage]:
    """The most telling changes first, and only so many, however many models are in use."""
    weighed = [(_weight(now, written.get(now.model)), now) for now in measured]
    weighed.sort(key=lambda pair: -pair[0])
    return [usage for weight, usage in weighed[:WRITES_PER_TICK] if weight > 0]


def _weight(now: Usage, before: Usage | None) -> float:
    before = before or Usage(now.model, now.node)
    if now.waiting != before.waiting:
        return _WAITING
    age_s = now.last_used_at - before.last_used_at
    staleness = 100 * age_s / (abs(age_s) + 100)  # The older the more, and always below 100.
    shift = abs(now.concurrency - before.concurrency)
    if shift >= max(0.5, before.concurrency / 4):
        return _SHIFTED + shift
    if now.outcomes != before.outcomes:
        return _JUDGED
    if now.busy != before.busy or (before.concurrency and not now.concurrency):
        return 1 + max(staleness, 0)
    return staleness if age_s >= (_STALE_S if now.busy else 1e-3) else 0.0
