"""How a node leaves.

    serving ─▶ handing off ─▶ lingering ─▶ unloading ─▶ drained
                    ▲─────────────┴────────────┘  (a replacement is lost)

The node's copies answer in every phase. Each goes only when the planner orders it to, and the
planner does so only in a transaction that checks its replacement.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from mesh.fleet import Fleet
from mesh.state import Copy, CopyState, Intent, Phase


@dataclass(frozen=True, slots=True)
class Drain:
    phase: Phase = Phase.SERVING
    started_at: float = 0.0
    lingering_since: float = 0.0
    waiting_for: tuple[str, ...] = ()  # Models not yet replaced. Once drained, they are stranded.
    unfinished: tuple[str, ...] = ()  # Once drained: replaced, but still finishing work here.

    @property
    def stranded(self) -> tuple[str, ...]:
        return self.waiting_for if self.phase is Phase.DRAINED else ()


def begin(drain: Drain, now: float) -> Drain:
    """Starts a drain, unless one is under way."""
    return Drain(Phase.HANDING_OFF, now) if drain.phase is Phase.SERVING else drain


def advance(
    drain: Drain,
    fleet: Fleet,
    held: Iterable[Copy],
    now: float,
    timeout_s: float,
    linger_s: float,
) -> Drain:
    if drain.phase in (Phase.SERVING, Phase.GONE):
        return drain
    resident = [copy for copy in held if copy.served and copy.state is not CopyState.FAILED]
    waiting_for = tuple(sorted({copy.model for copy in resident if _needed(fleet, copy)}))
    drain = replace(drain, waiting_for=waiting_for)
    deadline = drain.started_at + timeout_s
    finishing = {copy.model for copy in resident if copy.state is CopyState.UNLOADING}
    drained = replace(drain, phase=Phase.DRAINED, unfinished=tuple(sorted(finishing)))
    if drain.phase is Phase.DRAINED:
        return drained
    if waiting_for:
        return replace(drain, phase=Phase.HANDING_OFF) if now < deadline else drained
    if drain.phase is Phase.HANDING_OFF:
        drain = replace(drain, phase=Phase.LINGERING, lingering_since=now)
    if now < drain.lingering_since + linger_s:
        return drain
    over = not resident or now >= deadline + linger_s
    return (
        replace(drained, lingering_since=drain.lingering_since)
        if over
        else replace(drain, phase=Phase.UNLOADING)
    )


def hindrance(fleet: Fleet, model: str) -> str:
    """Says why a model that a drain waits for gets no replacement, or "" if one is on its way."""
    if (status := fleet.status(model)) is None:
        return ""
    if status.held_up:
        return status.held_up
    failure = status.failure if status.proven else status.serving_failure or status.failure
    if failure is None or failure.rolled_back:
        return ""
    return f"its load has failed on {failure.node}: {failure.cause}"


def _needed(fleet: Fleet, copy: Copy) -> bool:
    if copy.state is not CopyState.READY:
        return False
    order = fleet.ledger(copy.node).orders.get((copy.model, copy.revision))
    return order is None or order.intent in (Intent.KEEP, Intent.MOVE)
