"""The planner's step for one model.

It decides from the present state alone, so any node can take over at any moment. Planning a
model again once its plan shows in the fleet is always safe, and soon changes nothing.
"""

from mesh.fleet import Fleet
from mesh.plan import (
    apart,
    canary,
    cold_starts,
    condition,
    excess,
    fleet_size,
    hangs,
    leaks,
    moves,
    revisions,
    rollout,
    scaling,
    spreading,
    supply,
)
from mesh.plan.draft import Draft, Plan, Policy
from mesh.plan.observe import observe
from mesh.spec import Recipe, Spec
from mesh.state import Status


def plan(fleet: Fleet, model: str, now: float, policy: Policy, jitter: float = 0.0) -> Plan:
    spec = fleet.specs.get(model)
    if spec is None:
        return _deleted(fleet, model, now, policy)
    draft = Draft(fleet, spec, now, policy, jitter)
    observe(draft)  # First, so that a new spec finds every copy that serves accounted for.
    hangs.replace_hung(draft)
    revisions.follow_spec(draft)
    revisions.inspect(draft)
    apart.keep(draft)
    moves.mark(draft)
    scaling.scale(draft)
    canary.judge(draft)
    leaks.tend(draft)
    if relief := excess.shed(draft):
        return relief
    shortage = rollout.tend(draft)
    cold_starts.tell_nodes(draft)
    spreading.spread(draft)
    excess.record(draft)
    supply.note_held_up(draft)
    condition.describe(draft, shortage)
    draft.unplaced = fleet_size.unplaced(draft, shortage)
    draft.steady_between = scaling.steady_between(draft)
    return draft.plan()


def _deleted(fleet: Fleet, model: str, now: float, policy: Policy) -> Plan:
    draft = Draft(fleet, Spec(model, Recipe(source="")), now, policy, jitter=0.0)
    status = draft.status
    draft.status = Status(model, assignments=status.assignments, last_ticket=status.last_ticket)
    for assignment in draft.live():
        draft.unload(assignment, "the model was deleted")
    observe(draft)
    return draft.plan(delete=not draft.status.assignments)
