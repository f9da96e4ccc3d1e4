"""Remembers how each copy in a trial has done, since a node reports only the copies that it has.

A copy that has died, moved or been replaced counts for five more minutes. It counts for longer
while its revision's other copies have had too few requests to be judged on.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from mesh.plan.draft import Draft
from mesh.state import Counted, Outcomes
from mesh.tally import RECENT_S

_OLD_COPIES_KEPT = 16


def updated(
    draft: Draft, revision: str, before: Iterable[Counted], min_requests: int
) -> list[Counted]:
    """Lists a revision's copies. An earlier trial's may still be reported, and are left out."""
    reported = defaultdict(list)
    for usage in sorted(draft.fleet.usage(draft.name), key=lambda usage: usage.node):
        for each in usage.outcomes:
            reported[each.revision, each.ticket].append(each)
    live = {a.ticket for a in draft.live(revision) if a.ready_at or reported[revision, a.ticket]}
    died = {a.ticket for a in draft.died if a.revision == revision}
    known = {ticket: Counted(ticket, revision) for ticket in live | died}
    known |= {copy.ticket: copy for copy in before if copy.revision == revision}

    found = []
    for ticket, copy in sorted(known.items()):
        latest = tuple(reported[revision, ticket])
        if ticket in live:
            found.append(replace(copy, outcomes=latest or copy.outcomes))
            continue
        fullest = max(copy.outcomes, latest, key=_requests)
        final = tuple(replace(each, undecided=0, overdue=0) for each in fullest)
        at = copy.gone_at if copy.gone_at and not draft.in_the_future(copy.gone_at) else draft.now
        if _requests(final) or copy.died or ticket in died:
            found.append(Counted(ticket, revision, final, at, copy.died or ticket in died))
    return _without_the_old(draft, found, min_requests)


def outcomes(copies: Iterable[Counted]) -> list[Outcomes]:
    return [each for copy in copies for each in copy.outcomes]


def deaths(copies: Iterable[Counted]) -> int:
    return sum(copy.died for copy in copies)


def _without_the_old(draft: Draft, copies: list[Counted], min_requests: int) -> list[Counted]:
    recent = [copy for copy in copies if not copy.gone_at or draft.now < copy.gone_at + RECENT_S]
    for copy in recent:
        if copy.gone_at:
            draft.wake(copy.gone_at + RECENT_S)
    if _requests(outcomes(recent)) >= min_requests:
        return recent
    dropped = [copy for copy in copies if copy.gone_at and copy not in recent][:-_OLD_COPIES_KEPT]
    return [copy for copy in copies if copy not in dropped]


def _requests(found: Sequence[Outcomes]) -> int:
    return sum(each.requests for each in found)
