"""What a drain of one node would do."""

from collections.abc import Iterator, Sequence

from mesh import backends, formats, humanize
from mesh.dry_run import reading
from mesh.dry_run.forecast import CopyForecast, DrainForecast, Fate
from mesh.dry_run.reading import Evictions
from mesh.dry_run.rehearsal import Rehearsal, Setting, Steps
from mesh.fleet import Fleet
from mesh.node.drain import hindrance
from mesh.state import Assignment, Intent, Phase

Held = list[tuple[str, Assignment]]  # A node's copies, each with its model.


def drain(fleet: Fleet, node: str, setting: Setting) -> Steps[DrainForecast]:
    """`node` must be registered."""
    fleet = fleet.detached()
    yield
    rehearsal = Rehearsal(fleet, setting)
    yield
    orders = sorted(fleet.ledger(node).orders.items())
    held = [(m, a) for (m, _), a in orders if a.intent is not Intent.UNLOAD and fleet.status(m)]
    stranded = yield from _until_timeout(rehearsal, node)
    copies = []
    for model, order in held:
        if model in stranded:
            copies.append((yield from _no_room(rehearsal, model, order, stranded[model])))

    # Loads that outlast the timeout, and those of evicted models, are still to be played.
    late = rehearsal.drains[node].phase is Phase.HANDING_OFF
    if not stranded:
        yield from rehearsal.play(lambda: rehearsal.drains[node].phase is Phase.DRAINED)
    duration_s, timeout_s = rehearsal.elapsed_s, rehearsal.pace_of(node).drain_timeout_s
    yield from rehearsal.play(lambda: not rehearsal.is_working)

    evictions, warnings, named = Evictions(rehearsal), [], set[tuple[str, int]]()
    for model, order in held:
        if model not in stranded:
            copies.append((yield from _fate(rehearsal, model, order, named)))
        for evicted, warning in evictions.caused_by(model):
            copies += [evicted] if evicted.node != node else []
            warnings += [warning] if warning else []
        yield
    moves = [each for each in copies if each.fate is Fate.MOVE]
    moved = [each.model for each in moves]
    warnings += _doubts(rehearsal, node, moves)
    ok = all(each.fate is not Fate.NO_ROOM for each in copies)
    if late and not stranded:
        warnings.append(
            f"the replacements would not all be ready within the --drain-timeout of {node}, "
            f"{humanize.duration(timeout_s)}. Raise that, or the other nodes' --max-loads."
        )
    elif ok:
        warnings += yield from _in_another_order(fleet, node, setting, held, moved)
    return DrainForecast(
        node,
        ok=ok,
        copies=tuple(copies),
        duration_s=round(timeout_s if stranded else duration_s, 2),
        is_guess=not stranded and not rehearsal.guessed.isdisjoint(moved),
        timeout_s=timeout_s,
        times_out=late,
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _until_timeout(
    rehearsal: Rehearsal, node: str, first: Sequence[str] = ()
) -> Steps[dict[str, str]]:
    """Plays the drain, and returns why each model that is left at its timeout has no new copy.
    The models in `first` are placed before the others."""
    yield from rehearsal.take_up()
    rehearsal.begin_drain(node)
    for model in first:
        rehearsal.plan(model)
        yield
    deadline = rehearsal.now + rehearsal.pace_of(node).drain_timeout_s
    yield from rehearsal.play(lambda: rehearsal.drains[node].phase is Phase.DRAINED, deadline)
    fleet, waiting = rehearsal.fleet, rehearsal.drains[node].waiting_for
    return {
        model: hindrance(fleet, model) or fleet.statuses[model].reason
        for model in waiting
        if fleet.status(model) and all(order.ready_at for order in reading.kept(fleet, model))
    }


def _no_room(rehearsal: Rehearsal, model: str, order: Assignment, why: str) -> Steps[CopyForecast]:
    status = rehearsal.fleet.statuses[model]
    if revision := status.revision(order.revision) or status.target:
        return (yield from reading.no_room(rehearsal, model, revision, why, order.node))
    return CopyForecast(model, order.revision, Fate.NO_ROOM, order.node, reason=why)


def _fate(
    rehearsal: Rehearsal, model: str, order: Assignment, named: set[tuple[str, int]]
) -> Steps[CopyForecast]:
    """`named` has the new copies that stand for another of the node's copies already."""
    status, spec = rehearsal.fleet.statuses[model], rehearsal.fleet.specs[model]
    new = [a for a in reading.gained(rehearsal, model) if (model, a.ticket) not in named]
    new = [a for a in new if a.revision == order.revision or not status.revision(order.revision)]
    if heir := min(new, key=lambda each: each.replaces != order.ticket, default=None):
        named.add((model, heir.ticket))
        reason = "" if heir.revision == order.revision else f"as revision {heir.revision}"
        return CopyForecast(model, order.revision, Fate.MOVE, order.node, heir.node, reason)
    if holders := sorted({each.node for each in reading.kept(rehearsal.fleet, model)}):
        reason = f"the model is ready on {humanize.listed(holders, 3)}"
        if len(holders) < status.wanted and status.reason:
            reason += f"; {status.reason}"
    elif status.wanted:  # The drain does not wait for a copy that has yet to serve.
        return (yield from _no_room(rehearsal, model, order, status.reason))
    else:
        reason = "the model is unloaded" if spec.unloaded else "it is idle, and loads on demand"
    return CopyForecast(model, order.revision, Fate.DROP, order.node, "", reason)


def _doubts(rehearsal: Rehearsal, node: str, moves: list[CopyForecast]) -> Iterator[str]:
    """Yields what speaks against the rehearsal's assumptions."""
    before = rehearsal.before
    if before.nodes[node].pace is None:
        yield f"{node} runs an earlier release, so the planner's timeout and linger are assumed"
    for move in moves:
        status, heir = rehearsal.fleet.statuses[move.model], before.nodes[move.to]
        if (why := hindrance(before, move.model)) and not before.statuses[move.model].held_up:
            yield f"{move.model} is assumed to load, though {why}"
        revision = status.revision(move.revision)
        if name := formats.in_doubt(revision, heir) if revision else "":
            lacked = backends.named(name)
            yield f"{move.model} is assumed to load on {heir.id}, which lacks {lacked}"


def _in_another_order(
    fleet: Fleet, node: str, setting: Setting, held: Held, moved: list[str]
) -> Steps[list[str]]:
    """Busier models are placed first, and traffic changes. The worst case is the smallest first."""
    moving = set(moved)
    sizes = {
        m: (sum(a.footprint.gpu_bytes), a.footprint.host_bytes) for m, a in held if m in moving
    }
    if len(set(sizes.values())) < 2:
        return []
    order = sorted(sizes, key=sizes.__getitem__)
    if not (stranded := (yield from _until_timeout(Rehearsal(fleet, setting), node, order))):
        return []
    return [
        f"room is tight: if smaller models are busier when the drain begins, they are placed "
        f"first, and leave no room for {humanize.listed(sorted(stranded), 3)}"
    ]
