"""What a user's command does to a spec, and when the change has settled."""

import posixpath
from dataclasses import replace
from typing import NamedTuple

from mesh import export, rejections
from mesh import spec as specs
from mesh.fleet import Fleet
from mesh.packages import source_digest
from mesh.spec import Recipe, Spec, reloaded, revised
from mesh.state import Intent, ModelState, Revision, Status

TROUBLE = (ModelState.RETRYING, ModelState.FAILED, ModelState.BLOCKED)


class Rollback(NamedTuple):
    revision: Revision
    needs_files: bool  # No copy of it is loaded, so a node or its source must have the files.


def state_of(fleet: Fleet, model: str) -> tuple[ModelState, str]:
    """Returns the state and reason to show, also before the planner has seen the latest spec."""
    status = fleet.status(model)
    if status and status.generation == fleet.specs[model].generation:
        return status.state, status.reason
    serves = status is not None and status.current is not None
    return ModelState.UPDATING if serves else ModelState.LOADING, "waiting for the planner"


def canary_held(fleet: Fleet, model: str) -> bool:
    """Whether the new revision has all the traffic that the latest spec gives it."""
    spec, status = fleet.specs[model], fleet.status(model)
    if status is None or status.generation != spec.generation or status.rolled_back:
        return False
    if status.shadow_percent and status.target and status.state is ModelState.UPDATING:
        target = status.target.id
        orders = [a for a in status.assignments if a.revision == target and a.intent is Intent.KEEP]
        return bool(orders) and all(order.ready_at for order in orders)
    return 0 < spec.canary_percent == status.target_percent and not _is_promoted(spec, status)


def _is_promoted(spec: Spec, status: Status) -> bool:
    return status.target is not None and status.target.id == spec.promoted


def is_wanted(fleet: Fleet, model: str) -> bool:
    """Whether the planner has seen the latest spec, and means the model to have a copy."""
    status = fleet.status(model)
    return bool(status and status.wanted and status.generation == fleet.specs[model].generation)


def answering(fleet: Fleet, model: str) -> Revision | None:
    """Returns the revision that has the callers. If an idle model has been given a new one, the
    next call loads and gets that, although it takes over only then."""
    spec, status = fleet.specs.get(model), fleet.status(model)
    if not (spec and status):
        return None
    if status.state is ModelState.IDLE and status.serving and status.target:
        if not export.old_one_answers(spec, status):
            return status.target
    return status.current


def in_play(fleet: Fleet, model: str) -> list[Revision]:
    """Lists the revision that answers, and then the one that is to replace it."""
    status = fleet.status(model)
    found = (answering(fleet, model), status.target if status else None)
    return list({revision.id: revision for revision in found if revision}.values())


def role_of(fleet: Fleet, model: str, revision: str) -> str:
    """Names the role that a revision has in its model, such as "serving" or "canary"."""
    status = fleet.status(model)
    if (serving := answering(fleet, model)) and serving.id == revision:
        return "serving"
    if not (status and status.target and status.target.id == revision):
        return "replaced"
    if status.rolled_back:
        return "rolled back"
    if status.shadow_percent:
        return "shadow"
    spec = fleet.specs[model]
    is_canary = status.serving and spec.canary_percent and not _is_promoted(spec, status)
    return "canary" if is_canary else "target"


def settled(state: ModelState, held: bool, patient: bool, lasting: bool = False) -> bool:
    """Whether a command may stop waiting for a change. `held` is the result of `canary_held`. A
    `patient` command waits through a failing load's retries, unless the failure is `lasting`."""
    if state is ModelState.RETRYING and (lasting or not patient):
        return True
    return held or state not in (ModelState.LOADING, ModelState.UPDATING, ModelState.RETRYING)


def applied(stored: Spec | None, status: Status | None, asked: Spec, uid: str) -> Spec:
    """Extends `mesh.spec.applied` for a spec that names the serving revision during a rollout.

    That ends the rollout and loads nothing. An export that knew of the rollout leaves it alone.
    """
    serving = status.current.recipe if status and status.current else None
    if not (stored and status and serving and serving.is_written_as(asked.recipe)):
        return specs.applied(stored, asked, uid)
    if asked.under_way == stored.recipe.source and not export.is_failing(status):
        asked = export.needs_of(stored).given_to(replace(asked, recipe=stored.recipe))
    after = specs.applied(stored, asked, uid)
    return after if after.recipe == stored.recipe else replace(after, recipe=serving)


def refreshed(spec: Spec, status: Status | None, digest: str) -> Spec:
    """Returns the spec that rolls out files which were edited in place, and have this digest.
    If they are the serving revision's again, that ends the rollout and loads nothing."""
    serving = status.serving if status else None
    if serving and source_digest(serving.digest) == digest and serving.recipe != spec.recipe:
        if serving.recipe.is_written_as(spec.recipe):
            return specs.with_recipe(spec, serving.recipe)
    return reloaded(spec)


def outdated_node(fleet: Fleet, feature: str) -> str:
    """Says which node must be upgraded before `feature` can be relied on, or returns "". Any node
    may become the planner."""
    found = next((node.id for node in fleet.nodes.values() if node.is_outdated), "")
    return found and f"{found} runs a release without {feature}. Upgrade it first."


def overlooked(fleet: Fleet, spec: Spec) -> str:
    """Says why a spec must wait for an upgrade, or returns "". A node of an earlier release would
    plan it without its `engine` or `response_template`, and so serve something else. It would
    also let a copy grow past `max_memory`."""
    stored = fleet.specs.get(spec.name)
    if spec.max_memory_bytes not in (0, stored and stored.max_memory_bytes):
        if earlier := next((n.id for n in fleet.nodes.values() if not n.watches_growth), ""):
            return f"{spec.name}: {earlier} runs a release without max_memory. Upgrade it first."

    def is_new(field: str) -> bool:
        return getattr(spec.recipe, field) not in ("", stored and getattr(stored.recipe, field))

    if not (field := next(filter(is_new, ("engine", "response_template")), "")):
        return ""
    earlier = next((node.id for node in fleet.nodes.values() if not node.sets_up_engines), "")
    return earlier and f"{spec.name}: {earlier} runs a release without {field}. Upgrade it first."


def may_be_rejected(fleet: Fleet, model: str) -> bool:
    """Whether any revision of the model is known to have been rolled back."""
    if status := fleet.status(model):
        return bool(status.rejected) or status.rolled_back
    return model in fleet.specs and bool(fleet.specs[model].rejected)


def is_inspected(fleet: Fleet, model: str) -> bool:
    """Whether the planner has seen the latest spec, and has looked at its source."""
    spec, status = fleet.specs.get(model), fleet.status(model)
    if spec is None or status is None:
        return spec is None
    looked = not status.inspection and bool(status.target or status.failure)
    return looked and status.generation == spec.generation


def rejection(fleet: Fleet, model: str) -> str:
    """Says why the latest spec will not serve if its revision was rolled back, or returns ""."""
    spec, status = fleet.specs.get(model), fleet.status(model)
    if spec is None or status is None:
        return ""
    if is_inspected(fleet, model):
        cause = status.failure.cause if status.failure and status.failure.rolled_back else ""
        if status.is_falling_back and (rejected := rejections.of(status, status.target)):
            cause = rejected.cause
    else:  # The source's name is all that there is to go by.
        earlier = (r for r in rejections.known(status).rejected if r.source == spec.recipe.source)
        doubt = "its source has yet to be inspected, and the last time"
        cause = next((f"{doubt}, {each.cause}" for each in earlier), "")
    return cause and f"{cause}. {rejections.way_out(model)}"


def loaded(spec: Spec, state: ModelState, files_changed: bool) -> Spec:
    """Returns the spec after Triton's load call, or `spec` itself if nothing changes."""
    pinned = replace(spec, unloaded=False, min_copies=max(spec.min_copies, 1))
    if files_changed:
        return reloaded(pinned)
    return revised(pinned) if state in TROUBLE or pinned != spec else spec


def unloaded(spec: Spec) -> Spec:
    return spec if spec.unloaded else revised(replace(spec, unloaded=True))


def rollback(fleet: Fleet, model: str, to: str = "") -> Rollback | None:
    """Finds the revision to roll back to: the serving one during a rollout, else the previous one.
    `to` may name either of the two, or an earlier one."""
    status = fleet.status(model)
    known = (status.serving, *status.past) if status else ()
    back = next((revision for revision in known if revision and to in ("", revision.id)), None)
    if not (status and back):
        return None
    resident = any(copy.revision == back.id for copy in fleet.copies(model))
    return Rollback(back, needs_files=not (back is status.serving and resident))


def built_on(fleet: Fleet, model: str) -> list[str]:
    """Lists the models that use this model's folder as a step or a helper."""

    def place(recipe: Recipe, name: str) -> tuple[str, str]:
        return posixpath.join(
            posixpath.dirname(recipe.source.rstrip("/")), name
        ), recipe.storage_key

    recipe = fleet.specs[model].recipe
    folder = place(recipe, posixpath.basename(recipe.source.rstrip("/")))
    return sorted(
        name
        for name, status in fleet.statuses.items()
        if status.target and name in fleet.specs
        if any(place(status.target.recipe, p.name) == folder for p in status.target.parts[1:])
    )


def aims_at(fleet: Fleet, model: str, revision: str) -> bool:
    """Whether the latest spec already leads to this revision."""
    spec, status = fleet.specs[model], fleet.status(model)
    if status and status.generation == spec.generation:
        return status.target is not None and status.target.id == revision
    return spec.rollback_to == revision
