"""Roll a new revision back when its requests are past the limits that its spec sets.

The spec stays as it is, so whatever applies it again does not bring the revision back. The status
holds a failure with no tries left, which a retry or any change of the spec clears.
"""

from dataclasses import replace
from typing import NamedTuple

from mesh import humanize
from mesh.plan.draft import Act, Draft
from mesh.spec import RolloutLimits
from mesh.state import Failure

_SLOW_PERCENT = 5.0  # The limit on latency is for the 95th percentile.


class _Shares(NamedTuple):
    requests: int
    error_percent: float
    slow_percent: float


def judge(draft: Draft) -> None:
    status, limits = draft.status, draft.spec.limits
    if not (limits and status.serving and status.target) or status.rolled_back:
        return
    if status.target.id == draft.spec.rollback_to:
        return  # Someone has chosen it over the one that serves.
    if not any(map(draft.ready, draft.staying(status.serving.id))):
        return
    new, old = _shares(draft, status.target.id), _shares(draft, status.serving.id)
    if new.requests < limits.min_requests or not (why := _breach(limits, new, old)):
        return
    cause = f"revision {status.target.id} was rolled back: {why}"
    attempts, now, digest = draft.spec.retry.attempts, draft.now, status.target.digest
    failure = Failure(attempts, cause, "", now, now, digest, lasting=True, rolled_back=True)
    draft.status = replace(status, failure=failure, inspection=None)
    draft.say(Act.ROLLOUT, cause)


def _shares(draft: Draft, revision: str) -> _Shares:
    """Only of the copies that are assigned now: an earlier try's figures may linger."""
    orders = {(a.node, a.revision, a.ticket) for a in draft.live(revision)}
    found = [
        outcomes
        for usage in draft.fleet.usage(draft.name)
        for outcomes in usage.outcomes
        if (usage.node, outcomes.revision, outcomes.ticket) in orders
    ]
    requests = sum(each.requests for each in found)
    errors, slow = sum(each.errors for each in found), sum(each.slow for each in found)
    return _Shares(requests, 100 * errors / max(requests, 1), 100 * slow / max(requests, 1))


def _breach(limits: RolloutLimits, new: _Shares, old: _Shares) -> str:
    """If the old revision does nearly as badly, the cause lies with the callers or beyond both."""
    of_its = f"of its {new.requests} requests"
    if new.error_percent > max(limits.error_percent, 2 * old.error_percent):
        return (
            f"{new.error_percent:.3g}% {of_its} failed, against {old.error_percent:.3g}% of the "
            f"old one's (rollout.max_errors is {limits.error_percent:g}%)"
        )
    if new.slow_percent > max(_SLOW_PERCENT, 2 * old.slow_percent):
        return (
            f"{new.slow_percent:.3g}% {of_its} took more than {humanize.latency(limits.latency_s)} "
            f"(rollout.max_latency), against {old.slow_percent:.3g}% of the old one's"
        )
    return ""
