"""Pairs each copy that is on its way out with the one that replaces it. A quota counts one of them.

A pair lasts only while the new copy loads, or while a drain finishes. A canary or a shadow
replaces nothing. No model can therefore keep two serving copies for the price of one.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from mesh.plan.draft import Draft
from mesh.state import NO_MEMORY, NO_OVERLAP, Assignment, Intent, Memory, Overlap


class Pair(NamedTuple):
    old: Assignment
    new: Assignment | None  # None for a released copy with no replacement, and for a renewal.
    shared: Memory  # What the quota does not count.
    is_forced: bool
    coming: Memory = NO_MEMORY  # What a renewal has yet to reserve.


class Overlaps:
    """One model's pairs. `replacing` is a copy to treat as leaving, though it is not marked so."""

    def __init__(self, draft: Draft, replacing: Assignment | None = None) -> None:
        self._draft, self._replacing = draft, replacing.ticket if replacing else 0
        # A leaving copy that does not serve is unloaded in this very plan.
        self.counted = [a for a in draft.live() if draft.serves(a) or not self._leaves(a)]
        self._leavers = sorted(filter(self._leaves, self.counted), key=self._urgency)
        self.pairs: list[Pair] = []
        self._old: set[int] = set()
        self._new: set[int] = set()
        self._pair_up()

    def total(self) -> Overlap:
        shared = sum((pair.shared for pair in self.pairs), NO_MEMORY)
        coming = sum((pair.coming for pair in self.pairs), NO_MEMORY)
        by_choice = sum(not pair.is_forced for pair in self.pairs)
        return Overlap(shared, coming, by_choice)

    def is_paired(self, order: Assignment) -> bool:
        return order.ticket in self._old or order.ticket in self._new

    def replaced_by(self, revision: str) -> Assignment | None:
        """Returns the copy that one more of this revision would replace, if any. A released
        copy has given up its room in the quota."""
        leavers = (a for a in self._leavers if self._pool_of(a) == revision)
        superseded = (a for a in self.counted if supersedes(self._draft, revision, a.revision))
        free = (a for a in (*leavers, *superseded) if a.ticket not in self._old)
        return next((a for a in free if a.intent is not Intent.RELEASED), None)

    def is_forced(self, old: Assignment, revision: str) -> bool:
        """Whether the old copy's node is the reason for its replacement."""
        if self._pool_of(old) != revision:
            return False
        is_displaced = old.intent is Intent.MOVE and old.node in self._draft.fleet.overfull_nodes
        return self._draft.draining(old) is not None or (is_displaced and not old.is_outgrown)

    def _pair_up(self) -> None:
        draft = self._draft
        draining = {a.ticket: a for a in self._leavers if draft.draining(a)}
        pending = [a for a in self.counted if not (a.ready_at or draft.serves(a))]
        for new in self.counted if draining else ():
            old = draining.get(new.replaces)
            if old and old.ticket not in self._old and self._pool_of(old) == new.revision:
                self._pair(old, new)
        for new in sorted(pending, key=lambda a: a.revision == _target_id(draft)):
            if new.ticket not in self._new and (old := self.replaced_by(new.revision)):
                self._pair(old, new)
        self.pairs += self._without_a_new_copy()

    def _pair(self, old: Assignment, new: Assignment) -> None:
        self._old.add(old.ticket)
        self._new.add(new.ticket)
        # If the new copy fails, the old one stays. So the larger of the two counts.
        shared = old.footprint.pooled().at_most(new.footprint.pooled())
        self.pairs.append(Pair(old, new, shared, self.is_forced(old, new.revision)))

    def _without_a_new_copy(self) -> Iterator[Pair]:
        for order in self.counted:
            if order.ticket in self._old or order.ticket == self._replacing:
                continue
            if order.intent is Intent.RELEASED:
                yield Pair(order, None, order.footprint.pooled(), is_forced=True)
            elif order.leak and order.leak.renew:
                self._old.add(order.ticket)
                yield self._renewal(order)

    def _renewal(self, order: Assignment) -> Pair:
        draft = self._draft
        growth = (copy := draft.report(order)) and copy.growth
        if growth and growth.renewing:
            fresh_bytes = max(order.footprint.host_bytes - growth.size_bytes, 0)
            return Pair(order, None, Memory(fresh_bytes), is_forced=False)
        node, revision = draft.fleet.nodes.get(order.node), draft.status.revision(order.revision)
        coming = draft.footprint(revision, node).pooled() if node and revision else NO_MEMORY
        return Pair(order, None, NO_MEMORY, is_forced=False, coming=coming)

    def _leaves(self, order: Assignment) -> bool:
        return order.ticket == self._replacing or bool(self._draft.why_leaving(order))

    def _urgency(self, order: Assignment) -> bool:
        return not self.is_forced(order, self._pool_of(order))

    def _pool_of(self, order: Assignment) -> str:
        """A superseded revision gets no new copy. The one that has the traffic takes its place."""
        status = self._draft.status
        return order.revision if status.revision(order.revision) else _id_of_current(self._draft)


def supersedes(draft: Draft, new: str, old: str) -> bool:
    """Whether the copies of revision `old` go as those of `new` become ready."""
    status, spec = draft.status, draft.spec
    if new == old:
        return False
    if new != _target_id(draft):
        return old == status.stand_in and status.revision(new) is not None
    is_held = draft.may_be_held and (spec.canary_percent or spec.shadow_percent)
    return not (is_held or status.rolled_back or status.is_falling_back)


def record(draft: Draft) -> None:
    """Stores the overlaps of the models that the draft changes, for their owners' ledgers."""
    if draft.quota or draft.status.overlap:
        _record(draft)
    for model, status in draft.others.items():
        if status.overlap:
            other = Draft(draft.fleet, draft.fleet.specs[model], draft.now, draft.policy, 0.0)
            other.status = status
            _record(other)
            draft.others[model] = other.status


def _record(draft: Draft) -> None:
    total = NO_OVERLAP
    if draft.quota:
        overlaps = Overlaps(draft)
        total = overlaps.total()
        replaced = {pair.new.ticket: pair.old.ticket for pair in overlaps.pairs if pair.new}
        for order in overlaps.counted:
            if order.replaces != (ticket := replaced.get(order.ticket, 0)):
                draft.put(replace(order, replaces=ticket))
    if total != (draft.status.overlap or NO_OVERLAP):
        draft.status = replace(draft.status, overlap=None if total == NO_OVERLAP else total)


def _target_id(draft: Draft) -> str:
    return draft.status.target.id if draft.status.target else ""


def _id_of_current(draft: Draft) -> str:
    return draft.status.current.id if draft.status.current else ""
