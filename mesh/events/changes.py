"""Describes a user's change as an event. Of a spec's values, it gives only the source."""

from dataclasses import replace

from mesh import humanize, owner_changes, spec_diff
from mesh.events.acts import UserAct
from mesh.events.retention import storable
from mesh.fleet import Fleet
from mesh.owners import Owner
from mesh.sources import without_credentials
from mesh.spec import Spec
from mesh.state import Event

_SOURCE_LENGTH = 200


def event_of(model: str, before: Spec | None, after: Spec | None, at: float) -> Event:
    return Event(at, model, *_told(before, after))


def owner_event(name: str, before: Owner | None, after: Owner | None, at: float) -> Event:
    effect, _ = owner_changes.diff(before, after)
    reason, was = f"the owner {name} was {effect}", before or Owner(name)
    if after and (fields := owner_changes.diff(was, after)[1]):
        old, new = _open_limits(was), _open_limits(after)
        told = (f"{each} {old[each]} -> {new[each]}" if each in old else each for each in fields)
        reason += f": {', '.join(told)}"
    is_private = any(record and record.private for record in (before, after))
    return Event(at, "", UserAct.OWNER, reason, owner=name, private_to=name if is_private else "")


def _open_limits(owner: Owner) -> dict[str, str]:
    """Returns the short values that anybody who may see the owner can list."""
    quotas = {"memory": owner.memory_bytes, "gpu_memory": owner.gpu_memory_bytes}
    return {
        **{name: "no limit" if q is None else humanize.size(q) for name, q in quotas.items()},
        "max_priority": str(owner.max_priority),
        "private": str(owner.private).lower(),
        "share": f"{owner.share:g}",
    }


def last_of(fleet: Fleet, model: str) -> list[Event]:
    """Lists what a model's own records say of it, which outlasts a flood of other events."""
    status, deletion = fleet.statuses.get(model), fleet.deletions.get(model)
    deleted = [event_of(model, None, None, deletion.at)] if deletion else []
    return [*deleted, *map(storable, status.events if status else ())]


def _told(before: Spec | None, after: Spec | None) -> tuple[UserAct, str]:
    if after is None:
        return UserAct.DELETE, "deleted"
    source = humanize.shortened(without_credentials(after.recipe.source), _SOURCE_LENGTH)
    if before is None:
        return UserAct.CREATE, f"created from {source}"
    if after.rollback_to:
        return UserAct.ROLLBACK, f"rolled back to revision {after.rollback_to} from {source}"
    if after.promoted not in ("", before.promoted):
        return UserAct.PROMOTE, f"promoted revision {after.promoted} to take all requests"
    as_before = replace(after, recipe=replace(after.recipe, reload=before.recipe.reload))
    _, fields = spec_diff.diff(before, as_before)
    changed = f"changed {', '.join(fields)}" if fields else ""
    if after.recipe.source != before.recipe.source:
        changed += f"; the source is {source}"
    if after.recipe.reload != before.recipe.reload:
        return UserAct.RELOAD, "; ".join(filter(None, ("asked to read its source again", changed)))
    if after.last_retry == after.generation or not fields:
        return UserAct.RETRY, "; ".join(filter(None, ("given a fresh budget of tries", changed)))
    was_held = (before.canary_percent or before.shadow_percent) and not before.promoted
    if was_held and after.recipe == before.recipe:
        if not (after.canary_percent or after.shadow_percent):
            return UserAct.PROMOTE, f"promoted to take all requests; {changed}"
    return UserAct.CHANGE, changed
