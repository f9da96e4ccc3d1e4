"""When the planner unloads a copy that its node reports as hung. See `mesh.stalls`.

    The copy is        It is unloaded
    hung               once a sibling answers the callers that it does not
    hung for good      once any sibling serves. `Draft.why_leaving` asks for one.
    overdue            the same, or at once if no other node can take a copy or no try is left
    limping            once a sibling is ready, or at once if only its own node can take a copy

In the last two cases the model's callers wait while its new copy loads.
"""

from dataclasses import replace

from mesh import blame, stalls
from mesh.plan import failures, placement, quota, retry
from mesh.plan.draft import Act, Draft
from mesh.plan.eviction import Entitlement
from mesh.plan.filters import Unfit
from mesh.state import Assignment, Copy, Fault, Intent, Problem, Usage

_HUNG = Problem(Fault.LOST, "it stopped answering", its_own=True)
_LIMPING = "it answers other requests, but never finished one"
_NOTICED_S = 1.0  # A stall is noticed this long after it began, at the least.
_CALM_S = 5.0


def replace_hung(draft: Draft) -> None:
    for copy in draft.hung:
        order = draft.assignment(copy.node, copy.revision)
        if not (order and order.intent is not Intent.UNLOAD and draft.serves(order)):
            continue
        others = [a for a in draft.live() if a.node != copy.node and not draft.draining(a)]
        if siblings := _stand_ins(draft, order, copy, others):
            draft.rely_on_copy(siblings[0])
        elif not (copy.overdue and _only_in_place(draft, order, copy, others)):
            continue
        draft.put(replace(order, intent=Intent.UNLOAD))
        if copy.limping:  # The model works, so this costs it no try.
            draft.say(Act.LOSE, f"lost {copy.revision} on {copy.node}: {_LIMPING}", node=copy.node)
        else:
            failures.copy_failed(draft, order, _HUNG)


def _stand_ins(
    draft: Draft, order: Assignment, copy: Copy, others: list[Assignment]
) -> list[Assignment]:
    if copy.limping:
        return [a for a in others if draft.ready(a)]
    if draft.hung_for_good(order):
        return [a for a in others if draft.report(a) and draft.serves(a)]
    draft.wake(copy.stalled_at + draft.policy.hung_alone_s)
    answering = {u.node for u in draft.fleet.usage(draft.name) if _does_better(draft, u, copy)}
    return [a for a in others if a.node in answering and draft.ready(a)]


def _only_in_place(draft: Draft, order: Assignment, copy: Copy, others: list[Assignment]) -> bool:
    """Whether no other copy is coming, and none can come unless this one makes way."""
    revision, node = draft.status.revision(copy.revision), draft.fleet.nodes[copy.node]
    coming = any(not a.ready_at for a in others)
    if coming or revision is None or not node.takes_copies:
        return False
    status = draft.status
    if retry.spent(blame.failure_of(status, revision.id), draft.spec.retry):
        return not copy.limping  # No copy will come, here or elsewhere.
    if copy.limping and any(a.intent is Intent.UNLOAD for a in status.assignments):
        return False  # A sibling is being replaced, and this one carries its callers.
    if copy.limping and not draft.has_room(node, order.footprint):
        return False  # Triton will keep its memory, and a copy that limps is better than none.
    if copy.limping and quota.is_exceeded(draft):
        return False  # No new copy could start in its place.
    found = placement.find(draft, revision, Entitlement.REQUIRED, replacing=order)
    return isinstance(found, Unfit) and not found.temporary


def _does_better(draft: Draft, sibling: Usage, hung: Copy) -> bool:
    """Whether a sibling has answered since the stall began, has had no timeout since then or for a
    good while, and usually answers in far less time than the stall has lasted."""
    since = hung.stalled_at - _NOTICED_S
    calm = sibling.timed_out_at < max(since, sibling.answered_at - _CALM_S)
    if sibling.answered_at <= since or not calm:
        return False
    overdue_at = hung.stalled_at + stalls.HUNG_TIMES_USUAL * sibling.usual_s
    if draft.now < overdue_at:
        draft.wake(overdue_at)
    return draft.now >= overdue_at
