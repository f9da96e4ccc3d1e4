"""Which usage figures are worth a write to etcd, where every node will read them."""

from collections.abc import Iterable, Mapping

from mesh.state import Usage

WRITES_PER_TICK = 48
_STALE_S = 5.0


def worth_writing(measured: Iterable[Usage], written: Mapping[str, Usage]) -> list[Usage]:
    """The most telling changes first, and only so many, however many models are in use."""
    weighed = [(_weight(now, written.get(now.model)), now) for now in measured]
    weighed.sort(key=lambda pair: -pair[0])
    return [usage for weight, usage in weighed[:WRITES_PER_TICK] if weight > 0]


def _weight(now: Usage, before: Usage | None) -> float:
    before = before or Usage(now.model, now.node)
    if now.waiting != before.waiting:
        return 1e9
    age_s = now.last_used_at - before.last_used_at
    shift = abs(now.concurrency - before.concurrency)
    if shift >= max(0.5, before.concurrency / 4):
        return 1e3 + shift
    if now.outcomes != before.outcomes:
        return 1e2
    if now.busy != before.busy or (before.concurrency and not now.concurrency):
        return 1 + min(age_s, 100)
    return min(age_s, 100) if age_s >= (_STALE_S if now.busy else 1e-3) else 0.0
