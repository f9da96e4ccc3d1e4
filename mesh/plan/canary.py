"""Judges a new revision by the limits that its spec sets, and rolls it back if it exceeds them.

The spec stays as it is, since whatever applies it would only change it back. The status remembers
the rejection (see `mesh.rejections`). Whenever the target is a rejected revision, it is given a
failure with no tries left, and so gets no copy. Only a `retry` lifts a rejection.

After a takeover, or if no other revision has a ready copy, the rejected one is a stand-in. Its
copies go as the old revision's become ready. Until then its failure counts the tries of its own
loads, in case the old revision cannot load, and is marked `rolled_back` all the same.
"""

from dataclasses import replace

from mesh import killers, rejections, verdict
from mesh.plan import counts, retry, supply, watch
from mesh.plan.draft import Act, Draft
from mesh.spec import RolloutLimits
from mesh.state import Counted, Failure, Figures, Outcomes, Trial, TrialResult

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
    relieve_stand_in(draft)


def uphold(draft: Draft) -> None:
    """Gives the status a final failure while its target is rejected, and clears it afterwards."""
    _follow_retry(draft)
    status, target = draft.status, draft.status.target
    if status.proven and status.rejected:
        draft.status = status = rejections.without_target(status)  # Those files serve.
    rejected = rejections.of(status, target)
    if status.is_falling_back and not rejected:
        draft.status = status = replace(status, stand_in="")
    if rejected and status.is_falling_back:
        tries = status.failure or Failure(0, "", "", rejected.at, 0.0)
        failure = replace(tries, cause=rejected.cause, rolled_back=True)
        draft.status = replace(status, failure=failure)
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
    target, rival, before = draft.status.target, draft.status.rival, draft.status.trial
    assert target and rival
    before = before if before and before.new.revision == target.id else None
    known = before.copies if before else ()
    ours, theirs = (
        counts.updated(draft, revision.id, known, limits.min_requests)
        for revision in (target, rival)
    )
    copies = counts.outcomes(ours)
    old, slow_unknown = _old_figures(draft, limits, before, counts.outcomes(theirs), copies)
    new = verdict.figures(
        target.id, limits, copies, verdict.fair_deadline_s(limits, copies, old.p95_s)
    )
    trial = Trial(draft.spec.generation, limits, TrialResult.PENDING, new, old, draft.now)
    trial = replace(trial, copies=(*ours, *theirs), old_slow_unknown=slow_unknown)
    if why := verdict.breach(limits, new, old, slow_unknown) or _breakdown(draft, ours, theirs):
        _reject(draft, trial, f"revision {target.id} was rolled back: {why}")
        return
    stalled = any(c.stalled_at for c in draft.copies.values() if c.revision == target.id)
    is_shaky = stalled or counts.deaths(ours) >= verdict.MANY_DEATHS
    if verdict.is_sound(limits, new, copies) and not is_shaky:
        trial = _if_sound(draft, trial, before if before and before.limits == limits else None)
    if trial.result is TrialResult.PASSED and not (before and before.result is trial.result):
        draft.say(Act.ROLLOUT, verdict.explained(trial))
    if before is None or _is_worth_storing(draft, trial, before):
        draft.status = replace(draft.status, trial=trial)


def _breakdown(draft: Draft, ours: list[Counted], theirs: list[Counted]) -> str:
    """Says why the target must be rolled back however few requests it has had, or returns ""."""
    status, deaths = draft.status, counts.deaths(ours)
    assert status.target and status.rival
    if why := verdict.crash_loop(deaths, counts.deaths(theirs)):
        return why
    # Blame outlasts a `retry`, so only another death ends the trial that follows one.
    charged = {charge.revision for charge in status.charges if charge.at == draft.now}
    if status.target.id in charged and killers.is_blamed(status, status.target.id):
        if not killers.is_blamed(status, status.rival.id):
            return "its requests kill its server"
    # A canary that merely cannot load has failed in the usual way, and the old revision serves.
    if status.failure and (status.watched or deaths > 2 * counts.deaths(theirs)):
        if retry.spent(status.failure, draft.spec.retry) and not draft.all_ready(status.target.id):
            return f"it has no copy and no tries left: {status.failure.cause}"
    return ""


def _if_sound(draft: Draft, trial: Trial, before: Trial | None) -> Trial:
    if trial.new.requests < trial.limits.min_requests:
        # A sidecar that has restarted counts from nothing again, which takes no pass away.
        has_passed = before and before.result is TrialResult.PASSED
        if before and has_passed:
            return replace(before, generation=trial.generation, copies=trial.copies)
        return trial
    since = before.sound_since if before else 0.0
    since = since if since and not draft.in_the_future(since) else draft.now
    if draft.now < since + SETTLES_S:
        draft.wake(since + SETTLES_S)
        return replace(trial, sound_since=since)
    return replace(trial, sound_since=since, result=TrialResult.PASSED)


def _is_worth_storing(draft: Draft, trial: Trial, before: Trial) -> bool:
    if replace(trial, new=before.new, old=before.old, at=before.at, copies=before.copies) != before:
        return True
    if _lasting(trial) != _lasting(before):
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


def _lasting(trial: Trial) -> list[Counted | int]:
    """Lists what no later report would tell again: which copies count, and how gone ones did."""
    return [copy if copy.gone_at else copy.ticket for copy in trial.copies]


def _old_figures(
    draft: Draft,
    limits: RolloutLimits,
    before: Trial | None,
    copies: list[Outcomes],
    new: list[Outcomes],
) -> tuple[Figures, bool]:
    """Returns the old revision's figures, or the stored ones once it has stopped serving. The flag
    says that its slow requests were counted by another limit."""
    status, rival = draft.status, draft.status.rival
    assert rival
    fair_s = verdict.fair_deadline_s(limits, new, verdict.p95_s(copies))
    found = verdict.figures(rival.id, limits, copies, fair_s)
    if before and before.old.revision == rival.id and before.old.requests:
        if status.watched or not found.requests:
            is_other_limit = before.limits.latency_s != limits.latency_s
            return before.old, before.old_slow_unknown or is_other_limit
    return found, any(each.requests and not verdict.is_timed_by(limits, each) for each in copies)


def _reject(draft: Draft, trial: Trial, cause: str) -> None:
    status, revision = draft.status, trial.new.revision
    others_serve = any(draft.ready(a) for a in draft.staying() if a.revision != revision)
    stands_in = status.watched or not (others_serve or status.shadow_percent)
    status = watch.undone(status) if status.watched else status
    status = rejections.with_target(status, cause, draft.now, trial.new, trial.old)
    failed = replace(trial, result=TrialResult.FAILED, copies=())
    stand_in = revision if stands_in else status.stand_in
    draft.status = replace(status, inspection=None, trial=failed, stand_in=stand_in)
    draft.say(Act.ROLLOUT, cause)
    uphold(draft)


def relieve_stand_in(draft: Draft, more_are_coming: bool = True) -> None:
    """Unloads a copy of the stand-in for each ready one of the serving revision. All of them go
    once that has as many as it is going to get."""
    status = draft.status
    if not status.stand_in:
        return
    if status.serving:
        copies = draft.live(status.stand_in)
        ready = sum(map(draft.ready, draft.staying(status.serving.id)))
        is_short = ready < status.wanted and (more_are_coming or not ready)
        if is_short and (copies or (status.is_falling_back and not ready)):
            if ready:
                supply.trim(draft, draft.staying(status.stand_in), status.wanted - ready)
            return
        for assignment in copies:
            draft.unload(assignment, "it was rolled back")
    draft.status = replace(draft.status, stand_in="")
    uphold(draft)
