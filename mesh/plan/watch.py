"""What a takeover leaves behind: a watch on the new revision, and the revisions to return to.

The limits go on judging a revision for a while after it has taken over. If it fails then, the
takeover is undone, and `mesh.plan.canary` rejects it as it would a canary. All of this is in the
status, so a new planner carries on.

A model in a server's workers has no config that shows a caller's mistake: only its answer does (see
`mesh.interface`). One copy of such a revision is therefore kept through the watch, with no callers.
"""

from dataclasses import replace
from itertools import accumulate

from mesh import backends, verdict
from mesh.plan.draft import Draft
from mesh.state import Revision, Status, TakeoverWatch, TrialResult

REVISIONS_KEPT = 5
# Every node holds every status, so a model with very many parts or packages keeps fewer revisions.
_NAMES_KEPT = 1000


def taken_over(draft: Draft) -> Status:
    """Returns the status in which the target has replaced the serving revision."""
    status, target, old = draft.status, draft.status.target, draft.status.serving
    assert target
    watch = None
    if old and (limits := verdict.limits_in_force(draft.spec, status)):
        keeps_copy = backends.in_workers(old) and limits.error_percent < 100
        until = draft.now + draft.policy.watch_s
        watch = TakeoverWatch(target.id, old.id, until, keeps_copy, status.served_with)
        draft.wake(watch.until)
    past = [r for r in status.past if r.id != target.id and not (old and r.id == old.id)]
    past = ([old, *past] if old else past)[:REVISIONS_KEPT]
    earlier = zip(past[1:], accumulate(map(_names_in, past[1:])), strict=True)
    return replace(
        status,
        target=replace(target, took_over_at=draft.now),
        proven=True,
        serving=None,
        serving_failure=None,
        previous=next(iter(past), None),
        earlier=tuple(_slim(revision) for revision, names in earlier if names <= _NAMES_KEPT),
        watch=watch,
    )


def undone(status: Status) -> Status:
    """Returns the status in which the previous revision holds the route again."""
    assert status.watch
    return replace(
        status,
        proven=False,
        serving=status.previous,
        previous=next(iter(status.earlier), None),
        earlier=status.earlier[1:],
        watch=None,
        served_with=status.watch.served_with,
    )


def expire(draft: Draft) -> None:
    status, watch, trial = draft.status, draft.status.watch, draft.status.trial
    if watch is None:
        return
    if not (status.watched and verdict.limits_in_force(draft.spec, status)):
        if watch.keeps_copy:
            _release_copy(draft, watch)
        draft.status = replace(draft.status, watch=None)  # For good, as its figures go too.
        return
    if draft.in_the_future(watch.until - draft.policy.watch_s):
        watch = replace(watch, until=draft.now + draft.policy.watch_s)
        draft.status = replace(status, watch=watch)
    if draft.now < watch.until:
        draft.wake(watch.until)
        return
    is_trying = status.failure or draft.live(watch.revision)
    if is_trying and status.wanted and not draft.all_ready(watch.revision):
        return  # Its tries decide: it loads again, or it is rolled back.
    if trial and trial.result is TrialResult.PENDING:
        trial = replace(trial, result=TrialResult.EXPIRED)
    draft.status = replace(status, watch=None, trial=trial)


def _release_copy(draft: Draft, watch: TakeoverWatch) -> None:
    """A newer spec has come, and the kept copy would otherwise count as one that serves."""
    if not draft.status.revision(watch.previous) and draft.all_ready(watch.revision):
        for assignment in draft.live(watch.previous):
            draft.unload(assignment, "its revision has been replaced")


def _names_in(revision: Revision) -> int:
    return sum(1 + len(p.adapters) + len(p.sees) + len(p.packages) for p in revision.parts)


def _slim(revision: Revision) -> Revision:
    """Leaves out what a new load finds out again."""
    return replace(revision, note="", parts=tuple(replace(p, signature="") for p in revision.parts))
