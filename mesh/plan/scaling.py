"""How many copies a model should have: up at once, down one at a time."""

import math
from dataclasses import replace

from mesh import backends, humanize
from mesh.footprint import Sizing
from mesh.plan.draft import Act, Draft
from mesh.state import ModelState


def scale(draft: Draft) -> None:
    status, spec = draft.status, draft.spec
    floor = 0 if spec.unloaded else spec.min_copies or int(_in_demand(draft))
    ceiling = (spec.max_copies or max(floor, len(draft.fleet.nodes), status.wanted)) if floor else 0
    concurrency = draft.fleet.demand(draft.name).concurrency
    # A count that is above the floor only for load must not mask a change of the floor.
    wanted = min(max(status.wanted, floor), ceiling)
    needed = min(max(math.ceil(concurrency / _per_copy(draft)), floor), ceiling)
    if not any(draft.ready(a) for a in draft.live()):
        needed = min(needed, wanted)  # Nothing serves, so the figures are left over.

    since = 0.0
    if needed > wanted:
        wanted = needed
        draft.say(Act.SCALE, f"scale up to {wanted}: {concurrency:.1f} requests at a time")
    elif needed < wanted:
        since = status.oversupplied_since
        since = since if since and not draft.in_the_future(since) else draft.now
        if draft.now >= since + draft.policy.scale_down_after_s:
            wanted = max(min(wanted - 1, len(draft.staying())), needed)
            since = draft.now if needed < wanted else 0.0
            quiet = humanize.duration(draft.policy.scale_down_after_s)
            draft.say(Act.SCALE, f"scale down to {wanted}: it needed fewer for {quiet}")
        if since:
            draft.wake(since + draft.policy.scale_down_after_s)
    if (wanted, since) != (status.wanted, status.oversupplied_since):
        draft.status = replace(status, wanted=wanted, oversupplied_since=since)


def steady_between(draft: Draft) -> tuple[float, float] | None:
    """Returns the range (low, high] of concurrency in which usage cannot change the model's plan,
    so long as no caller waits. Returns None unless the model is at rest."""
    status, spec = draft.status, draft.spec
    calm = status.state is ModelState.READY and not (status.charges or status.failure)
    if not calm or status.rival or status.oversupplied_since or draft.needs_room:
        return None
    ready = draft.all_ready(status.target.id) if status.target else []
    if not len(ready) == len(draft.staying()) == len(status.assignments) == status.wanted:
        return None
    each = _per_copy(draft)
    low = each * (status.wanted - 1) if status.wanted > max(spec.min_copies, 1) else -math.inf
    return low, math.inf if status.wanted == spec.max_copies else each * status.wanted


def callers_wait(draft: Draft) -> bool:
    return draft.fleet.demand(draft.name).waiting > 0


def last_used_at(draft: Draft) -> float:
    usage = draft.fleet.usage(draft.name)
    return max((draft.now if u.busy else u.last_used_at for u in usage), default=0.0)


def _in_demand(draft: Draft) -> bool:
    """Whether an on-demand model should be loaded, or stay so."""
    if draft.staying() or callers_wait(draft):
        return True
    used_at = last_used_at(draft)
    if draft.now - used_at >= draft.policy.idle_after_s:
        return draft.status.wanted > 0 and draft.status.failure is not None
    if draft.status.wanted or draft.live():
        draft.wake(used_at + draft.policy.idle_after_s)
        return True
    return False


def _per_copy(draft: Draft) -> float:
    """Returns the concurrency that one copy should carry. The default is two batches an instance,
    or one for a language model, where a queued request waits for a whole generation."""
    revision = draft.status.current or draft.status.target
    if draft.spec.concurrency or revision is None:
        return draft.spec.concurrency or math.inf
    sizing = Sizing(draft.spec, revision.parts, ())
    if held := next((a for a in draft.live() if a.node in draft.fleet.nodes), None):
        sizing = Sizing.of(draft.spec, revision, draft.fleet.nodes[held.node], held.gpus)
    counts = sizing.counts()
    batches = [n * engine.batch for part, n in counts if (engine := backends.engine_of(part))]
    return min(batches or [2 * n * part.batch for part, n in counts], default=2)
