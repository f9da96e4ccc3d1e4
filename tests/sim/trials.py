"""What holds for the verdicts of a rollout's limits, for promotions, and for the watch after a
takeover. They are parts of invariants 1, 3 and 8."""

from mesh.state import CopyState, Intent, TrialResult
from tests.sim.violation import Violation


def _has_outgrown(status, copy):
    order = status.assignment(copy.node, copy.revision)
    return copy.is_growing and order is not None and order.intent is Intent.UNLOAD


def commit(world, seen, old, new):
    """Checks one status that the planner has written. `seen` is its view."""
    if old.uid != new.uid or not new.target:
        return
    spec, target, trial = seen.specs[new.model], new.target, new.trial
    files = world.sources.by_digest[target.digest]
    if trial and trial.result is TrialResult.PASSED and trial.new.revision == target.id:
        world.seen["revision that passes"] += 1
        if files.fails_requests or trial.generation != new.generation:
            raise Violation(3, f"{new.model} has passed with {trial}")

    same_target = old.target is not None and old.target.id == target.id
    if same_target and old.serving and new.proven and old.serving.id != target.id:
        is_held = spec.canary_percent or spec.shadow_percent
        world.seen["takeover after a promotion"] += bool(is_held)
        if is_held and spec.promoted != target.id:
            raise Violation(8, f"{target.id} of {new.model} takes over, and was not promoted")
        if any(each.revision == target.id for each in old.rejected):
            if spec.last_retry <= old.last_retry:
                raise Violation(8, f"{target.id} of {new.model} takes over, and was rolled back")

    if len(new.rejected) > len(old.rejected) and not (files.fails_requests or files.hostility):
        is_up = any(
            copy.revision == target.id and copy.state is CopyState.READY and not copy.hung
            for copy in seen.copies(new.model)
            if not _has_outgrown(new, copy)
        )
        if is_up or not old.watched or new.failure.attempts < spec.retry.attempts:
            raise Violation(1, f"{new.model} is rolled back for no fault: {new.rejected[-1]}")
    if same_target and old.watched and not new.watched:
        if new.rejected and new.rejected[-1].revision == target.id:
            world.seen["rollback after a takeover"] += 1
        elif world.now < old.watch.until:
            raise Violation(8, f"{new.model} has lost its watch")
        else:
            world.seen["watch that ends"] += 1
