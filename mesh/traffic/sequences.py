"""Where the steps of a sequence go.

No record says where a sequence lives. Its holder knows, and every other copy refuses its steps.
All nodes try the copies in one order, drawn from the id, so the first is nearly always right.
"""

from collections.abc import Callable
from typing import NamedTuple

from mesh.fleet import Fleet
from mesh.state import Intent, Phase
from mesh.traffic.hashing import stable_hash
from mesh.traffic.routing import Holder, Rank, Route

SequenceId = int | str  # 5 is not "5".


class Step(NamedTuple):
    sequence: SequenceId
    start: bool
    end: bool


def choices(fleet: Fleet, model: str, route: Route, step: Step) -> list[Holder]:
    """The copies to try in turn. A new sequence avoids those that are on their way out."""
    order = _preference(fleet, model, route, step.sequence)
    holders = [h for h in route.holders if not step.start or h.rank is not Rank.CLOSING]
    return sorted(holders, key=order)


def _preference(
    fleet: Fleet, model: str, route: Route, sequence: SequenceId
) -> Callable[[Holder], tuple[bool, bool, bool, Rank, int]]:
    wants_target = stable_hash(sequence) % 100 < route.target_percent

    def leaving(holder: Holder) -> bool:
        node = fleet.nodes.get(holder.node)
        order = fleet.ledger(holder.node).orders.get((model, holder.revision))
        moving = order is not None and order.intent is not Intent.KEEP
        return node is None or node.phase is not Phase.SERVING or moving

    return lambda holder: (
        holder.rank >= Rank.STALLED,
        (holder.revision == route.target) != wants_target,
        leaving(holder),
        holder.rank,
        stable_hash(sequence, holder.node, holder.revision),
    )
