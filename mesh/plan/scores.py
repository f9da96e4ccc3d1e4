"""Ranks the nodes that have passed the filters. A lower score is better."""

from collections.abc import Sequence

from mesh import killers
from mesh.fleet import Fleet
from mesh.plan.draft import Draft
from mesh.plan.zones import Spread
from mesh.state import Memory, Node, Revision


class Ranking:
    """Ranks nodes for one copy. Each criterion only breaks a tie in those before it."""

    def __init__(self, draft: Draft, revision: Revision, failed_on: Sequence[str]) -> None:
        self._draft, self._revision, self._failed_on = draft, revision, failed_on
        self.spread, self._of_all_revisions = Spread.of(draft, revision.id), Spread.of(draft)
        failed = map(draft.fleet.last_known, failed_on if self.spread.applies else ())
        self._failed_zones = {node.zone for node in failed if node}

    def of_place(self, node: Node) -> tuple[float, ...]:
        """A zone where a load has failed comes last, or it could use up all of the tries."""
        return last_failure(node, self._failed_on), node.zone in self._failed_zones

    def with_room(self, node: Node, need: Memory) -> tuple[float, ...]:
        draft = self._draft
        return (
            killers.is_shunned(draft.fleet, draft.status, node.id),  # A model there kills Triton.
            *self.of_place(node),
            *self.spread.crowding(node.zone),
            *self._of_all_revisions.crowding(node.zone),
            *_convenience(draft, self._revision, node, need),
        )


def _convenience(draft: Draft, revision: Revision, node: Node, need: Memory) -> tuple[float, ...]:
    ledger = draft.fleet.ledger(node.id)
    left = draft.free(node) - need
    leavers = {order.node for order in draft.leaving() if draft.draining(order)}
    return (
        # Whether a drain finds room must not depend on how fast its loads and unloads end.
        not leavers and not ledger.unloading.fits(left),  # The load would wait for an unload.
        ledger.loading + sum(_taken_over(draft.fleet, leaver, node.id) for leaver in leavers),
        node.id not in revision.kept_on,  # The node would have to fetch the files.
        (node.capacity - left).share_of(node.capacity),
    )


def _taken_over(fleet: Fleet, leaver: str, heir: str) -> int:
    """Counts the copies of a draining node whose replacements have loaded on `heir`."""
    old, new = fleet.ledger(leaver).orders, fleet.ledger(heir).orders
    return sum(
        new[slot].replaces == old[slot].ticket and new[slot].ready_at > 0
        for slot in old.keys() & new.keys()
    )


def last_failure(node: Node, failed_on: Sequence[str]) -> int:
    """Is 0 if the model has not failed on the node, and highest where it failed last."""
    return failed_on.index(node.id) + 1 if node.id in failed_on else 0
