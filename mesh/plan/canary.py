"""Judges a new revision by the limits that its spec sets, and rolls it back if it exceeds them.

The spec stays as it is, since whatever applies it would only change it back. The status remembers
the rejection (see `mesh.rejections`). Whenever the target is a rejected revision, it is given a
failure with no tries left, and so gets no copy. Only a `retry` lifts a rejection.

If the old revision has no ready copy, as after a takeover, the rejected one is its stand-in: it is
planned like any target, and gets its failure only once the old one answers again.
"""

from dataclasses import replace

from mesh import rejections, verdict
from mesh.plan import watch
from mesh.plan.draft import Act, Draft
from mesh.spec import RolloutLimits
from mesh.state import Assignment, Failure, Figures, Outcomes, Trial, TrialResult

# A pass waits this long, so that every node has reported the requests that it had until then.
SETTLES_S = 1.0
# Every node hears of a status, so figures that decide nothing are stored no more often than this.
_COUNTING_S, _WAITING_S = 1.0, 30.0


def judge(draft: Draft) -> None:
    status, trial = draft.status, draft.status.trial
    limits = verdict.limits_in_force(draft.spec, status)
    if limits and status.target and not rejections.of(status, status.target):
        _try(draft, limits)
    elif trial and not status.stand_in:
        if trial.generation != draft.spec.generation or trial.result is TrialResult.PENDING:
            draft.status = replace(status, trial=None)
    watch.expire(draft)
    _relieve_stand_in(draft)


def uphold(draft: Draft) -> None:
    """Gives the status a final failure while its target is rejected, and clears it afterwards."""
    _follow_retry(draft)
    status, target = draft.status, draft.status.target
    if status.proven and status.rejected:
        draft.status = status = rejections.without_target(status)  # Those files serve.
    rejected = rejections.of(status, target)
    if status.is_falling_back:
        draft.status = status if rejected else replace(status, stand_in="")
    elif target and rejected:
        cause, at = rejected.cause, rejected.at
        if rejected.revision not in ("", target.id):
            cause = f"revision {target.id} has the same files as {rejected.revision}, and {cause}"
        attempts = draft.spec.retry.attempts
        failure = Failure(attempts, cause, "", at, at, target.digest, lasting=True)
        draft.status = replace(status, failure=replace(failure, rolled_back=True))
    elif status.failure and status.failure.rolled_back:
        draft.status = replace(status, failure=None)


def _follow_retry(draft: Draft) -> None:
    """Lifts the target's rejection after a `retry`, once the source has been inspected again."""
    status, asked = draft.status, draft.spec.last_retry
    if asked > status.last_retry and status.target and not status.inspection:
        draft.status = replace(rejections.without_target(status), last_retry=asked)


def _try(draft: Draft, limits: RolloutLimits) -> None:
    target, now = draft.status.target, draft.now
    assert target
    before = draft.status.trial
    before = before if before and before.new.revision == target.id else None
    copies = _outcomes(draft, draft.live(target.id))
    old = _old_figures(draft, limits, before, copies)
    new = verdict.figures(
        target.id, limits, copies, verdict.fair_deadline_s(limits, copies, old.p95_s)
    )
    trial = Trial(draft.spec.generation, limits, TrialResult.PENDING, new, old, now)
    if why := verdict.breach(limits, new, old):
        _reject(draft, trial, f"revision {target.id} was rolled back: {why}")
        return
    stalled = any(c.stalled_at for c in draft.copies.values() if c.revision == target.id)
    if verdict.is_sound(limits, new, copies) and not stalled:
        trial = _if_sound(draft, trial, before if before and before.limits == limits else None)
    if trial.result is TrialResult.PASSED and not (before and before.result is trial.result):
        draft.say(Act.ROLLOUT, verdict.explained(trial))
    if before is None or _is_worth_storing(draft, trial, before):
        draft.status = replace(draft.status, trial=trial)


def _if_sound(draft: Draft, trial: Trial, before: Trial | None) -> Trial:
    if trial.new.requests < trial.limits.min_requests:
        # A copy that has moved counts from nothing again, which takes no pass away.
        has_passed = before and before.result is TrialResult.PASSED
        return replace(before, generation=trial.generation) if before and has_passed else trial
    since = before.sound_since if before else 0.0
    since = since if since and not draft.in_the_future(since) else draft.now
    if draft.now < since + SETTLES_S:
        draft.wake(since + SETTLES_S)
        return replace(trial, sound_since=since)
    return replace(trial, sound_since=since, result=TrialResult.PASSED)


def _is_worth_storing(draft: Draft, trial: Trial, before: Trial) -> bool:
    if replace(trial, new=before.new, old=before.old, at=before.at) != before:
        return True
    if (trial.new, trial.old) == (before.new, before.old):
        return False
    if draft.status != draft.fleet.statuses.get(draft.name):
        return True  # The status is written anyway, as it is for a takeover.
    if trial.result is TrialResult.PASSED:
        return False
    is_counting = before.new.requests < min(trial.new.requests, trial.limits.min_requests)
    due_at = before.at + (_COUNTING_S if is_counting else _WAITING_S)
    if draft.now < due_at and not draft.in_the_future(before.at):
        draft.wake(due_at)
        return False
    return True


def _old_figures(
    draft: Draft, limits: RolloutLimits, before: Trial | None, new: list[Outcomes]
) -> Figures:
    """Returns the old revision's figures, or the stored ones once it has stopped serving."""
    status, rival = draft.status, draft.status.rival
    assert rival
    copies = _outcomes(draft, [a for a in status.assignments if a.revision == rival.id])
    fair_s = verdict.fair_deadline_s(limits, new, verdict.p95_s(copies))
    found = verdict.figures(rival.id, limits, copies, fair_s)
    stored = before.old if before and before.old.revision == rival.id else found
    return stored if stored.requests and (status.watched or not found.requests) else found


def _outcomes(draft: Draft, assignments: list[Assignment]) -> list[Outcomes]:
    """Lists the outcomes of these very copies, as an earlier try's may linger."""
    orders = {(a.revision, a.ticket) for a in assignments}
    return [
        outcomes
        for usage in draft.fleet.usage(draft.name)
        for outcomes in usage.outcomes
        if (outcomes.revision, outcomes.ticket) in orders
    ]


def _reject(draft: Draft, trial: Trial, cause: str) -> None:
    status = watch.undone(draft.status) if draft.status.watched else draft.status
    status = rejections.with_target(status, cause, draft.now, trial.new, trial.old)
    stand_in = status.stand_in if status.shadow_percent else trial.new.revision
    failed = replace(trial, result=TrialResult.FAILED)
    draft.status = replace(status, inspection=None, trial=failed, stand_in=stand_in)
    draft.say(Act.ROLLOUT, cause)
    uphold(draft)


def _relieve_stand_in(draft: Draft) -> None:
    status = draft.status
    if not status.stand_in:
        return
    if status.serving:
        copies, old = draft.live(status.stand_in), draft.staying(status.serving.id)
        if status.wanted and (copies or status.is_falling_back) and not any(map(draft.ready, old)):
            return
        for assignment in copies:
            draft.unload(assignment, "it was rolled back")
    draft.status = replace(draft.status, stand_in="")
    uphold(draft)
