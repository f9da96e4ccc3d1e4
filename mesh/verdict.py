"""Whether a new revision's requests are past a rollout's limits, given the old revision's.

One set of figures gives one of three answers. The revision fails if it is over a limit and clearly
worse than the old one. It is sound if it is within every limit, whatever becomes of the requests
that are still in doubt. Anything else, such as an outage that both share, decides nothing.

Requests that neither revision could take never reach these figures: see `mesh.interface`. Deadlines
that were too short are left out here, because only the planner sees how long both revisions take.
"""

from collections.abc import Sequence
from dataclasses import replace

from mesh import humanize
from mesh.spec import RolloutLimits, Spec
from mesh.state import Figures, Outcomes, Status, Trial, TrialResult

_SLOW_PERCENT = 5.0  # The limit on latency is for the 95th percentile.
_FEW_REQUESTS = 10
MANY_DEATHS = 3
_SHORTEST_FAIR_S = 0.005  # Any pause of a node can cost this much.
_FAIR_IF_UNKNOWN_S = 1.0


def limits_in_force(spec: Spec, status: Status) -> RolloutLimits | None:
    """Returns the limits if they are judging the target. They never judge one that a user's
    rollback has chosen."""
    is_chosen = status.target is not None and status.target.id == spec.rollback_to
    limits = spec.limits if status.rival and not is_chosen else None
    return limits if limits and limits.can_fail else None


def fair_deadline_s(limits: RolloutLimits, new: Sequence[Outcomes], old_p95_s: float) -> float:
    """Returns the shortest deadline that a revision is blamed for missing. That is the old
    revision's 95th percentile of latency, or the new one's if the old one has had no requests."""
    if usual_s := old_p95_s or p95_s(new):
        fair_s = max(usual_s, _SHORTEST_FAIR_S)
        return min(fair_s, limits.latency_s or fair_s)
    return limits.latency_s or _FAIR_IF_UNKNOWN_S


def p95_s(copies: Sequence[Outcomes]) -> float:
    return max((each.usual_s for each in copies), default=0.0)


def figures(
    revision: str, limits: RolloutLimits, copies: Sequence[Outcomes], fair_s: float
) -> Figures:
    unfair = sum(t.count for each in copies for t in each.timeouts if t.allowed_s < fair_s)
    return Figures(
        revision,
        requests=sum(each.requests for each in copies) - unfair,
        errors=sum(each.errors for each in copies) - unfair,
        slow=sum(each.slow for each in copies if is_timed_by(limits, each)),
        p95_s=p95_s(copies),
    )


def is_timed_by(limits: RolloutLimits, copy: Outcomes) -> bool:
    """A node may have counted by an earlier spec's limit. One of release 0.1.0 does not say."""
    return copy.slow_after_s in (0, limits.latency_s)


def crash_loop(deaths: int, old_deaths: int) -> str:
    """Says why a revision must be rolled back for its copies' own deaths, or returns ""."""
    if deaths < MANY_DEATHS or deaths <= 2 * old_deaths:
        return ""
    return f"its copies died or hung {deaths} times, against {old_deaths} for the old one"


def breach(
    limits: RolloutLimits, new: Figures, old: Figures, old_slow_unknown: bool = False
) -> str:
    """Says why the new revision must be rolled back, or returns ""."""
    if new.requests < limits.min_requests:
        return ""
    # The old revision need not have quite as many, as the two get their requests by chance.
    comparable = old.requests >= max(limits.min_requests // 2, _FEW_REQUESTS)

    def finding(percent: float, limit: float, old_percent: float, did: str) -> str:
        if percent <= limit or (comparable and not _clearly_worse(percent, old_percent)):
            return ""
        found = f"{percent:.3g}% of its {new.requests} requests {did}"
        if comparable:
            return f"{found}, against {old_percent:.3g}% of the old one's"
        return f"{found}, and the old one had too few to compare"

    if why := finding(new.error_percent, limits.error_percent, old.error_percent, "failed"):
        return f"{why} (rollout.max_errors is {limits.error_percent:g}%)"
    too_long = f"took more than {humanize.latency(limits.latency_s)} (rollout.max_latency)"
    if comparable and old_slow_unknown:
        # A p95 within the limit shows that at most 5% were slow. A higher one shows no bound.
        if not (0 < old.p95_s <= limits.latency_s and new.slow_percent > 2 * _SLOW_PERCENT):
            return ""
        found = f"{new.slow_percent:.3g}% of its {new.requests} requests {too_long}"
        return f"{found}, and the old one had a p95 of {humanize.latency(old.p95_s)}"
    return finding(new.slow_percent, _SLOW_PERCENT, old.slow_percent, too_long)


def is_sound(limits: RolloutLimits, new: Figures, copies: Sequence[Outcomes]) -> bool:
    """Whether the figures are within the limits, and would be if every doubt went against them."""
    if any(each.slow_after_s != limits.latency_s for each in copies):
        return False
    failing, late = sum(each.undecided for each in copies), sum(each.overdue for each in copies)
    failed = replace(new, requests=new.requests + failing, errors=new.errors + failing)
    slowed = replace(new, requests=new.requests + late, slow=new.slow + late)
    return all(_is_within(limits, each) for each in (new, failed, slowed))


def explained(trial: Trial) -> str:
    """Puts a trial that has not failed into words, with its figures."""
    new, limits, whose = trial.new, trial.limits, f"revision {trial.new.revision}"
    old = _in_words(trial.old, limits.latency_s > 0 and not trial.old_slow_unknown)
    found = f"{_in_words(new, limits.latency_s > 0)}; the old one had {old}"
    if trial.result is TrialResult.PASSED:
        return f"{whose} passed with {found}"
    if new.requests < limits.min_requests:
        needs = f"the {limits.min_requests} requests that it needs (rollout.min_requests)"
        why = f"has had {new.requests} of {needs}"
    elif _is_within(limits, new):
        why = f"has had its requests, and some may yet count against it: {found}"
    else:
        why = f"is over its limits, but is not clearly worse than the old one: {found}"
    if trial.result is TrialResult.EXPIRED:
        return f"{whose} has taken over, and the watch on it has ended with no verdict. It {why}"
    return f"{whose} {why}"


def _in_words(found: Figures, is_timed: bool) -> str:
    if not found.requests:
        return "no requests"
    text = f"{humanize.count(found.requests, 'request')}, {found.error_percent:.3g}% errors"
    slow = f", {found.slow_percent:.3g}% too slow" if is_timed else ""
    return f"{text}{slow} and a p95 of {humanize.latency(found.p95_s)}"


def _is_within(limits: RolloutLimits, found: Figures) -> bool:
    return found.error_percent <= limits.error_percent and found.slow_percent <= _SLOW_PERCENT


def _clearly_worse(percent: float, old_percent: float) -> bool:
    """Whether the new revision has over twice the old one's share of bad requests, or under half
    its share of good ones. If not, the cause is probably shared, such as a database."""
    return percent > 2 * old_percent or 2 * (100 - percent) < 100 - old_percent
