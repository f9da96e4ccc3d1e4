"""What an `apply` would do. Its models are played together, so they compete for the same room."""

from collections.abc import Sequence
from dataclasses import dataclass

from mesh import changes
from mesh.dry_run import reading
from mesh.dry_run.forecast import CopyForecast, Fate, ModelForecast
from mesh.dry_run.reading import Evictions
from mesh.dry_run.rehearsal import Rehearsal, Setting, Steps
from mesh.fleet import Fleet, Key, Kind
from mesh.owners import Owner
from mesh.plan import placement, wording
from mesh.plan.eviction import Entitlement
from mesh.plan.filters import Unfit
from mesh.spec import Spec
from mesh.state import Finding, ModelState, Revision, Usage


@dataclass(frozen=True, slots=True)
class Proposal:
    specs: tuple[Spec, ...]  # The new and changed ones, as they would be stored.
    findings: tuple[Finding, ...]  # What their sources hold.
    pruned: tuple[str, ...] = ()
    warm: bool = False  # On-demand models are to be loaded too.
    owners: tuple[Owner, ...] = ()  # They are stored before the specs.


def apply(fleet: Fleet, proposal: Proposal, setting: Setting) -> Steps[list[ModelForecast]]:
    fleet = fleet.detached()
    yield
    rehearsal = Rehearsal(fleet, setting, proposal.findings)
    yield from rehearsal.take_up()
    for owner in proposal.owners:
        rehearsal.put(owner)
        yield
    for spec in proposal.specs:
        rehearsal.put(spec)
        if proposal.warm and not (spec.min_copies or spec.unloaded):
            rehearsal.put(Usage(spec.name, "", waiting=True, last_used_at=setting.now))
        yield
    names = [spec.name for spec in proposal.specs]
    yield from rehearsal.play()
    short = set()
    if proposal.pruned:  # As in the real `apply`, the deletions come last.
        for model in names:
            short |= {model} if _lacks_room(rehearsal.fleet, model) else set()
            yield
        for model in proposal.pruned:
            rehearsal.write([(Key(Kind.SPEC, model), None)])
            yield
        yield from rehearsal.play()

    evictions, forecasts = Evictions(rehearsal), []
    for model in names:
        forecasts.append((yield from _forecast(rehearsal, model, evictions, model in short)))
        yield
    return forecasts


def _lacks_room(fleet: Fleet, model: str) -> bool:
    """Whether `apply --wait` would find the model blocked, or wait for it without end."""
    status = fleet.statuses[model]
    if status.inspection or status.failure:
        return False  # Its files are at fault, and the caller has read those.
    is_over = changes.settled(status.state, changes.canary_held(fleet, model), patient=True)
    return status.state is ModelState.BLOCKED or not is_over


def _forecast(
    rehearsal: Rehearsal, model: str, evictions: Evictions, was_short: bool
) -> Steps[ModelForecast]:
    status, new = rehearsal.fleet.statuses[model], reading.gained(rehearsal, model)
    copies = [CopyForecast(model, order.revision, Fate.LOAD, to=order.node) for order in new]
    warnings = []
    for evicted, warning in evictions.caused_by(model):
        copies.append(evicted)
        warnings += [warning] if warning else []
    lacks_room, target = _lacks_room(rehearsal.fleet, model), status.target
    if lacks_room and target:
        reason = _why_no_room(rehearsal, model, target)
        copies.append((yield from reading.no_room(rehearsal, model, target, reason)))
    elif lacks_room:
        copies.append(CopyForecast(model, "", Fate.NO_ROOM, reason=status.reason))
    elif target and not (status.wanted or rehearsal.fleet.specs[model].unloaded):
        copies.append(first := _first_request(rehearsal, model, target))
        if not first.to:
            warnings.append(f"a request for it would find no room at present: {first.reason}")
    return ModelForecast(
        model,
        tuple(copies),
        duration_s=round(_last_ready_s(rehearsal, [order.ready_at for order in new]), 2),
        is_guess=model in rehearsal.guessed,
        needs_pruning=was_short and not lacks_room,
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _last_ready_s(rehearsal: Rehearsal, times: Sequence[float]) -> float:
    return max([rehearsal.setting.now, *times]) - rehearsal.setting.now


def _why_no_room(rehearsal: Rehearsal, model: str, target: Revision) -> str:
    """Only a `blocked` status has the numbers. The planner expects other obstacles to pass."""
    draft = reading.draft_of(rehearsal, model)
    if draft.status.state is not ModelState.BLOCKED:
        if isinstance(found := placement.find(draft, target, Entitlement.REQUIRED), Unfit):
            return wording.no_place(draft, target, found)
    return draft.status.reason


def _first_request(rehearsal: Rehearsal, model: str, target: Revision) -> CopyForecast:
    draft = reading.draft_of(rehearsal, model)
    found = placement.find(draft, target, Entitlement.REQUIRED)
    if isinstance(found, Unfit):
        reason = wording.no_place(draft, target, found)
        return CopyForecast(model, target.id, Fate.ON_DEMAND, reason=reason)
    victims = wording.listed(draft, found.victims)
    reason = victims and f"after evicting {victims}"
    return CopyForecast(model, target.id, Fate.ON_DEMAND, to=found.node.id, reason=reason)
