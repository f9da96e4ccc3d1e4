"""Reads from a rehearsal what has become of a model's copies, and puts that into words."""

import heapq
from collections.abc import Iterator

from mesh import humanize, privacy
from mesh.dry_run.forecast import CopyForecast, Fate
from mesh.dry_run.rehearsal import Eviction, Rehearsal, Steps
from mesh.fleet import Fleet
from mesh.plan import filters, wording
from mesh.plan.draft import Draft
from mesh.state import Assignment, Intent, Node, Revision

_NODES_EXPLAINED = 5


def kept(fleet: Fleet, model: str) -> list[Assignment]:
    """Lists the model's assignments that are meant to stay."""
    status = fleet.status(model)
    orders = (a for a in status.assignments if a.intent is Intent.KEEP) if status else ()
    return [a for a in orders if (node := fleet.nodes.get(a.node)) and node.takes_copies]


def gained(rehearsal: Rehearsal, model: str) -> list[Assignment]:
    """Lists the copies that the model has got, with those that were still loading at the start."""
    had = {order.ticket for order in kept(rehearsal.before, model) if order.ready_at}
    return [order for order in kept(rehearsal.fleet, model) if order.ticket not in had]


def draft_of(rehearsal: Rehearsal, model: str) -> Draft:
    fleet, setting = rehearsal.fleet, rehearsal.setting
    draft = Draft(fleet, fleet.specs[model], rehearsal.now, setting.policy, jitter=0.0)
    draft.reader = setting.reader
    return draft


def no_room(
    rehearsal: Rehearsal, model: str, revision: Revision, reason: str, node: str = ""
) -> Steps[CopyForecast]:
    """Adds to the planner's reason what each of the closest nodes says, as `explain` does."""
    draft = draft_of(rehearsal, model)

    def closeness(surveyed: tuple[Node, object, filters.Unfit | None]) -> tuple[float, ...]:
        each, _, unfit = surveyed
        free = draft.free(each)
        return (
            unfit.obstacle if unfit else filters.Obstacle.FULL,
            sum(free.gpu_bytes),
            free.host_bytes,
        )

    others = (each for each in filters.survey(draft, revision, model) if each[0].id != node)
    lines = []
    for each, _, _ in heapq.nlargest(_NODES_EXPLAINED, others, key=closeness):
        yield
        lines.append(f"{each.id}: {wording.of_node(draft, revision, each, search=True)}")
    if unplaced := rehearsal.unplaced.get(model):
        pool = f" in the pool {unplaced.pool}" if unplaced.pool else ""
        reason += (
            f" A new node{pool} would hold it, and the planner would ask an autoscaler for one."
        )
    return CopyForecast(model, revision.id, Fate.NO_ROOM, node, "", reason, tuple(sorted(lines)))


class Evictions:
    """Traces each eviction in a rehearsal back to the model that has caused it."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        self._rehearsal = rehearsal
        self._by: dict[str, list[Eviction]] = {}
        for eviction in rehearsal.evictions:
            self._by.setdefault(eviction.by, []).append(eviction)

    def caused_by(self, model: str) -> Iterator[tuple[CopyForecast, str]]:
        """Yields each evicted copy once, with a warning if its model ends up short of copies."""
        for eviction in self._by.pop(model, ()):
            had = self._rehearsal.before.statuses.get(eviction.model)
            if had and eviction.assignment.ticket <= had.last_ticket:
                yield self._described(eviction)
            yield from self.caused_by(eviction.model)

    def _described(self, eviction: Eviction) -> tuple[CopyForecast, str]:
        rehearsal, (model, order, by) = self._rehearsal, eviction
        spec, left = rehearsal.fleet.specs.get(model), len(kept(rehearsal.fleet, model))
        to = next((each.node for each in gained(rehearsal, model)), "")
        fleet, reader = rehearsal.before, rehearsal.setting.reader
        by = privacy.name_for(rehearsal.fleet, reader, by)
        reason, warning = f"{by} needs its room", ""
        if not privacy.may_see(fleet, reader, model):
            return CopyForecast(privacy.PRIVATE, "", Fate.EVICT, order.node, reason=reason), ""
        if spec and left < spec.min_copies:
            has = f"{left} of its {humanize.count(spec.min_copies, 'copy')}" if left else "no copy"
            warning = (
                f"{model} would be evicted for {by}, of higher priority, and be left with {has}"
            )
        elif not to:
            rest = f"it keeps {humanize.count(left, 'copy')}" if left else "it loads on demand"
            reason += f", and {rest}"
        return CopyForecast(model, order.revision, Fate.EVICT, order.node, to, reason), warning
