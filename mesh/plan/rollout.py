"""Shares a model's copies and traffic between its serving revision and its target.

A rollout has no stored state of its own. It follows from the status, as docs/design.md tabulates:

- While `serving` is set, that revision holds the route and keeps at least one copy.
- The `target` gets the share of requests that its ready copies can carry, up to the canary's.
- With no canary, the target takes over once it has all its copies, or as many as the old revision
  still has on a full fleet. It is then `proven`, and the old copies go.
- A shadow has copies for its share, and no callers. The serving revision keeps all of its own.
- A target that `mesh.plan.canary` has rolled back loses its copies, unless it is a stand-in. That
  hands over copy by copy, and gets another only if it has none left and the old one cannot load.
"""

import math
from dataclasses import replace

from mesh.plan import retry, supply, watch
from mesh.plan.canary import relieve_stand_in
from mesh.plan.draft import Act, Draft
from mesh.plan.supply import Shortage
from mesh.spec import Strategy
from mesh.state import Assignment, Intent


def tend(draft: Draft) -> Shortage | None:
    """Brings each revision's copies towards their number. Returns what holds up the target."""
    target = draft.status.target
    shortage = None
    if draft.status.is_falling_back:
        shortage = _fall_back(draft)
    elif target and draft.status.rolled_back:
        if any(map(draft.ready, _staying_old(draft))):
            for assignment in draft.live(target.id):
                draft.unload(assignment, "it was rolled back")
    elif target:
        size = _target_size(draft)
        missing = size - len(draft.staying(target.id))
        shortage = supply.grow(draft, target, missing, draft.status.failure, _expendable(draft))
        if _takes_over(draft, shortage):
            _promote(draft)
        supply.trim(draft, draft.staying(target.id), size)
        supply.let_go(draft, draft.live(target.id), size, shortage)
    if draft.status.proven or draft.status.serving is None:
        _retire_old(draft)
    elif not draft.status.is_falling_back:
        if (of_old := _tend_old(draft, shortage)) and shadow(draft) and not _old(draft):
            shortage = of_old  # Callers have no copy, whatever becomes of the shadow.
    if draft.status.stand_in and (serving := draft.status.serving):
        is_loading = any(not a.ready_at for a in draft.staying(serving.id))
        waits = shortage is not None and shortage.unfit is not None and shortage.unfit.temporary
        relieve_stand_in(draft, more_are_coming=is_loading or waits)
    percent, shadowed = _target_percent(draft), shadow(draft)
    if (percent, shadowed) != (draft.status.target_percent, draft.status.shadow_percent):
        draft.status = replace(draft.status, target_percent=percent, shadow_percent=shadowed)
    return shortage


def canary(draft: Draft) -> int:
    return draft.spec.canary_percent if draft.may_be_held and not draft.status.rolled_back else 0


def shadow(draft: Draft) -> int:
    return draft.spec.shadow_percent if draft.may_be_held else 0


def _fall_back(draft: Draft) -> Shortage | None:
    """Loads the serving revision beside the rejected target. Returns what holds that up."""
    target = draft.status.target
    assert target
    shortage = _tend_old(draft, None)
    is_stuck = shortage is not None and not _staying_old(draft)
    missing = is_stuck - len(draft.staying(target.id))
    failure = draft.status.failure
    own = supply.grow(draft, target, missing, failure if failure and failure.node else None)
    supply.let_go(draft, draft.live(target.id), 1, own)
    return shortage


def _target_size(draft: Draft) -> int:
    return math.ceil(draft.status.wanted * (canary(draft) or shadow(draft) or 100) / 100)


def _old(draft: Draft) -> list[Assignment]:
    """Lists the copies of the serving revision, and of superseded ones that still carry traffic."""
    target = draft.status.target
    return [a for a in draft.live() if not target or a.revision != target.id]


def _staying_old(draft: Draft) -> list[Assignment]:
    return [a for a in _old(draft) if not draft.why_leaving(a)]


def _ready_new(draft: Draft) -> int:
    target = draft.status.target
    return sum(map(draft.ready, draft.staying(target.id))) if target else 0


def _expendable(draft: Draft) -> list[Assignment]:
    """Lists the old copies that a new one may displace, so long as another node serves on."""
    old = [] if shadow(draft) else _staying_old(draft)
    if draft.spec.strategy is Strategy.REPLACE and not canary(draft) and not _ready_new(draft):
        return old
    return _all_but_the_last(draft, old)


def _all_but_the_last(draft: Draft, copies: list[Assignment]) -> list[Assignment]:
    holders = {a.node for a in copies if draft.ready(a)}
    return [a for a in copies if holders - {a.node} or not draft.serves(a)]


def _takes_over(draft: Draft, shortage: Shortage | None) -> bool:
    status = draft.status
    assert status.target
    if status.proven or canary(draft) or shadow(draft):
        return False
    ready, old = _ready_new(draft), sum(map(draft.serves, _old(draft)))
    if not old:
        return any(map(draft.ready, draft.live(status.target.id)))  # Even on a node that drains.
    if ready >= max(status.wanted, 1):
        return True
    # On a full fleet the last old copy has to go before the last new one can load.
    loading = len(draft.staying(status.target.id)) > ready
    return shortage is not None and not loading and ready >= old


def _promote(draft: Draft) -> None:
    status = draft.status
    assert status.target
    if status.serving:
        draft.say(Act.ROLLOUT, f"{status.target.id} takes all traffic from {status.serving.id}")
    draft.status = replace(watch.taken_over(draft), stand_in="")


def _retire_old(draft: Draft) -> None:
    kept = _kept_for_the_referee(draft)
    if not (old := [a for a in _old(draft) if a is not kept]):
        return
    covered = _ready_new(draft) > 0 or not draft.status.wanted
    for assignment in old:
        if covered or not draft.serves(assignment):
            draft.unload(assignment, "its revision has been replaced")
        elif assignment.intent is Intent.RELEASED:  # What replaced it has been lost.
            draft.put(replace(assignment, intent=Intent.KEEP))


def _kept_for_the_referee(draft: Draft) -> Assignment | None:
    """Chooses the old copy that `mesh.plan.watch` keeps. There is none if the target is short."""
    status = draft.status
    if not (status.watch and status.referee_copy_of):
        return None
    kept = next(filter(draft.ready, draft.staying(status.referee_copy_of)), None)
    if kept and _ready_new(draft) >= status.wanted > 0:
        return kept
    draft.status = replace(status, watch=replace(status.watch, keeps_copy=False))
    return None


def _tend_old(draft: Draft, held_up: Shortage | None) -> Shortage | None:
    status = draft.status
    assert status.serving
    new = len(draft.staying(status.target.id)) if status.target else 0
    if shadow(draft) or status.rolled_back:
        size = status.wanted
    elif canary(draft):
        size = max(status.wanted - status.wanted * canary(draft) // 100, 1)
    elif _old(draft) or status.failure or held_up:
        size = max(status.wanted - new, 1)
    else:
        size = 0  # Nothing old is loaded, and nothing speaks against the new revision.
    size = min(size, status.wanted)
    if status.inspection and not status.target and not status.failure:
        size = min(size, len(_old(draft)))  # More copies are for the revision about to be found.

    failure = status.serving_failure
    if failure and failure.next_try_at and not retry.spent(failure, draft.spec.retry):
        if draft.now >= failure.next_try_at or draft.in_the_future(failure.at):
            failure = replace(failure, next_try_at=0.0)
            draft.status = replace(status, serving_failure=failure)
        else:
            draft.wake(failure.next_try_at)

    def counted() -> list[Assignment]:
        return [a for a in _staying_old(draft) if a.revision != status.stand_in]

    give_up = draft.staying(status.stand_in) if status.stand_in else []
    if draft.spec.strategy is not Strategy.REPLACE and not any(map(draft.ready, counted())):
        give_up = _all_but_the_last(draft, give_up)
    shortage = supply.grow(draft, status.serving, size - len(counted()), failure, give_up)
    supply.trim(draft, counted(), status.wanted)
    supply.let_go(draft, _old(draft), size, shortage)
    return shortage


def _target_percent(draft: Draft) -> int:
    """The target gets as much traffic as it has ready copies to carry."""
    status = draft.status
    if status.is_falling_back:
        return 100 * len(draft.all_ready(status.stand_in)) // max(len(draft.all_ready()), 1)
    if status.serving is None or status.target is None or status.rolled_back or shadow(draft):
        return 0
    ready = sum(map(draft.ready, draft.live(status.target.id)))
    carried = math.ceil(100 * ready / max(status.wanted, 1))
    return min(carried, canary(draft) or 100)
