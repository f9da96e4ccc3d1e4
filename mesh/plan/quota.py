"""Decides whether an owner's quota allows one more copy, and which of its copies must go for it.

An owner's copies together reserve at most its `memory` and `gpu_memory`. A replacement may take it
further until the old copy goes (`mesh.plan.overlaps`):

    forced       Its node drains, restarts or is overfull. Each copy may have one, all at once.
    by choice    It is for a rollout, a leak, a hang, labels or balance. The owner has one at a
                 time, and must then be within its quota. An owner that is over it already may only
                 replace a copy by one of the same revision that is no larger.

Any other copy must fit. Its owner's other copies give way by the rules of `mesh.plan.eviction`,
wherever they are, and the idle ones first. `mesh.plan.excess` deals with an owner that is over.

All sizes here are pooled: the GPUs count as one.
"""

import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from mesh.ledgers import Reserved
from mesh.plan import eviction
from mesh.plan.draft import Draft
from mesh.plan.eviction import Entitlement, Tier, Victim
from mesh.plan.filters import Obstacle
from mesh.plan.overlaps import Overlaps
from mesh.state import NO_MEMORY, NO_OVERLAP, Assignment, Memory, Revision

_MODELS_SEARCHED = 200  # For victims, unless so many hold too little.
_SEARCH_MOVES_EVERY_S = 0.25
_IDLE = (Tier.SURPLUS, Tier.ON_DEMAND)


class Candidates(NamedTuple):
    victims: list[Victim]  # The least missed first.
    are_all: bool


class Account:
    """An owner's use of its quota, with the changes that a draft has made."""

    def __init__(self, draft: Draft, replacing: Assignment | None = None) -> None:
        assert draft.quota
        self.draft, self.limit, self.overlaps = draft, draft.quota, Overlaps(draft, replacing)
        self._ledger = ledger = draft.fleet.owner_ledger(draft.spec.owner)
        reserved = ledger.reserved.plus(Reserved.by(self.overlaps.counted))
        overlap = ledger.overlap + self.overlaps.total()
        for model in (draft.name, *draft.others):
            if stored := ledger.holdings.get(model):
                reserved, overlap = reserved.minus(stored.reserved), overlap - stored.overlap
                if model != draft.name:
                    reserved = reserved.plus(Reserved.by(draft.others[model].assignments))
        self.by_choice = overlap.by_choice
        self.unreserved = draft.quota - Memory(reserved.host_bytes, (reserved.gpu_bytes,))
        # This is what will be left once the replacements under way are over.
        self.left = self.unreserved + Memory(overlap.host_bytes, (overlap.gpu_bytes,))

    @property
    def is_over(self) -> bool:
        return not eviction.is_whole(self.left)

    def candidates(self, entitlement: Entitlement, short: Memory) -> Candidates:
        """Lists the copies of the owner's other models that may give way, now or later."""
        victims: list[Victim] = []
        found = NO_MEMORY
        for searched, model in enumerate(self._models_that_may_give_way(short)):
            if searched >= _MODELS_SEARCHED and eviction.is_whole(short + found):
                return Candidates(sorted(victims, key=_loss), are_all=False)
            for victim in self._copies_of(model, entitlement):
                victims.append(victim)
                found += victim.assignment.footprint.pooled()
        return Candidates(sorted(victims, key=_loss), are_all=True)

    def _models_that_may_give_way(self, short: Memory) -> Iterator[str]:
        """A search that is cut short starts elsewhere the next time, so it misses no model."""
        draft, holdings = self.draft, self._ledger.holdings
        turn = zlib.crc32(draft.name.encode()) + int(draft.now / _SEARCH_MOVES_EVERY_S)
        for standing, models in sorted(self._ledger.by_standing.items()):
            if standing.least_priority <= draft.priority:
                start = turn * _MODELS_SEARCHED % len(models) * (len(models) > _MODELS_SEARCHED)
                for model in chain(islice(models, start, None), islice(models, start)):
                    helps = short.host_bytes < 0 or holdings[model].reserved.gpu_bytes > 0
                    if helps and model != draft.name:
                        yield model

    def _copies_of(self, model: str, entitlement: Entitlement) -> Iterator[Victim]:
        is_moving = self._ledger.holdings[model].overlap != NO_OVERLAP
        gone: list[Assignment] = []
        for order in reversed(self.draft.fleet.statuses[model].assignments):
            if victim := eviction.consider(self.draft, model, order, entitlement, gone):
                gone.append(order)
                yield victim._replace(due=victim.due and not is_moving, for_quota=True)


class Claim:
    """What the quota says to one more copy of a revision."""

    def __init__(
        self, draft: Draft, revision: Revision, replacing: Assignment | None = None
    ) -> None:
        self.draft, self.account = draft, Account(draft, replacing)
        self.old = self.account.overlaps.replaced_by(revision.id)
        self.is_forced = bool(self.old and self.account.overlaps.is_forced(self.old, revision.id))
        self._is_like_for_like = bool(self.old and self.old.revision == revision.id)
        # A copy that was cut would otherwise come straight back, at the cost of another model.
        self._cut = draft.status.cut if draft.all_ready() and not self._is_like_for_like else None
        self.grown_bytes = self._cut.grown_bytes if self._cut else 0

    def allows(self, need: Memory) -> bool:
        """Whether a copy with this footprint may be assigned now, with no eviction."""
        return eviction.is_whole(self._left_now(need))

    def make_room(
        self, need: Memory, entitlement: Entitlement, own: Sequence[Assignment] = ()
    ) -> tuple[Victim, ...] | Obstacle:
        """Returns the copies that must go for one that the quota does not allow yet. It may
        displace some of `own`, which are older copies of the same model."""
        in_the_end = self._left_in_the_end(need)
        awaits_its_turn = self.old is not None and self.account.by_choice > 0
        if awaits_its_turn and eviction.is_whole(in_the_end):
            return Obstacle.REPLACING
        if not self._added(need).fits(self.account.limit):
            return Obstacle.QUOTA
        short = in_the_end if awaits_its_turn else self._left_now(need)
        entitlement = Entitlement.EXTRA if self._cut else entitlement
        others = self.account.candidates(entitlement, short)
        candidates = sorted((*others.victims, *self._displaceable(own)), key=_loss)
        if victims := eviction.fewest([each for each in candidates if each.due], [], short):
            return Obstacle.REPLACING if awaits_its_turn else victims
        if eviction.is_whole(in_the_end):
            return Obstacle.REPLACING
        is_near = eviction.fewest(candidates, [], in_the_end) is not None
        return Obstacle.QUOTA_SOON if is_near or not others.are_all else Obstacle.QUOTA

    def at_best(self, need: Memory) -> Memory:
        """Returns what the quota has left for the copy if everything that may go does."""
        short = self._left_in_the_end(need)
        victims = self.account.candidates(Entitlement.REQUIRED, short).victims
        going = [victim.assignment for victim in victims] + ([self.old] if self.old else [])
        return sum((order.footprint.pooled() for order in going), self.account.left)

    def _added(self, need: Memory) -> Memory:
        return need.pooled() + Memory(self.grown_bytes)

    def _left_now(self, need: Memory) -> Memory:
        """Another model may use the room that a replacement will free, so long as that leaves the
        owner over its quota by no more than one copy that it has chosen to replace."""
        account = self.account
        if not account.by_choice:
            return self._left_in_the_end(need)
        return self._added(need).left_of(
            account.left if account.by_choice == 1 and not self.old else account.unreserved
        )

    def _left_in_the_end(self, need: Memory) -> Memory:
        need, left = self._added(need), self.account.left
        if self.old is None:
            return need.left_of(left)
        freed = self.old.footprint.pooled()
        return need.left_of((left + freed).at_least(freed if self._is_like_for_like else left))

    def _displaceable(self, own: Sequence[Assignment]) -> list[Victim]:
        """Any one of several old copies may go, so one that serves is held back."""
        overlaps = self.account.overlaps
        free = [a for a in own if a != self.old and not overlaps.is_paired(a)]
        ready = [a for a in own if self.draft.ready(a)]
        if len({a.node for a in ready}) > 1 and all(a in free for a in ready):
            free.remove(ready[0])
        return [
            Victim(self.draft.name, a, Tier.OLD_REVISION, 0.0, True, for_quota=True) for a in free
        ]


def allows(draft: Draft, revision: Revision, need: Memory, replacing: Assignment) -> bool:
    """Whether the owner may replace a copy by choice now, with no eviction."""
    if not draft.quota:
        return True
    claim = Claim(draft, revision, replacing)
    return not claim.account.by_choice and claim.allows(need)


def is_exceeded(draft: Draft) -> bool:
    return draft.quota is not None and Account(draft).is_over


def _loss(victim: Victim) -> tuple[bool, int, int, float]:
    return victim.tier not in _IDLE, victim.rank, victim.tier, victim.last_used_at
