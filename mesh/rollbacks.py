"""Decides what a user's rollback does, or why it is refused."""

from typing import NamedTuple

from mesh import changes, rejections
from mesh.changes import Rollback
from mesh.fleet import Fleet
from mesh.packages import source_digest
from mesh.spec import Spec, Undone, rolled_back
from mesh.state import Revision, Status


class Refusal(NamedTuple):
    reason: str
    temporary: bool = False


def decide(fleet: Fleet, model: str, to: str) -> Rollback | Refusal | None:
    """`to` names a revision, or is empty. Returns None if the model is already headed there."""
    status = fleet.status(model)
    if status and status.target and to == status.target.id:
        if refusal := _if_rejected(status, status.target):
            return refusal
    if to and changes.aims_at(fleet, model, to):
        return None
    if status is None or status.generation != fleet.specs[model].generation:
        return Refusal(f"the planner has yet to see the latest spec of {model}. Try again.", True)
    if rollback := changes.rollback(fleet, model, to):
        if rollback.revision in status.earlier:
            if why := changes.outdated_node(fleet, "rollbacks beyond the previous revision"):
                return Refusal(why)
        return _if_rejected(status, rollback.revision) or rollback
    reason = f"{model} has no earlier revision"
    if to and (earlier := [r.id for r in (status.serving, *status.past) if r]):
        reason += f" {to[:40]}. It can go back to {' or '.join(earlier)}."
    return Refusal(reason)


def spec_after(fleet: Fleet, spec: Spec, back: Revision) -> Spec:
    """Returns the spec that a rollback stores. Giving up a rejected revision also gives up the
    memory and labels that came with it."""
    own = fleet.statuses[spec.name].spec_of(spec, back.id)
    return rolled_back(own, back.recipe, back.id, undone_by(fleet, spec.name))


def undone_by(fleet: Fleet, model: str) -> Undone | None:
    """Returns what a rollback would leave now, unless a rejection keeps that out anyway."""
    status = fleet.status(model)
    if status is None or rejections.of(rejections.known(status), status.target):
        return None
    target, recipe = status.target, fleet.specs[model].recipe
    return (
        Undone(target.id, recipe, source_digest(target.digest))
        if target
        else Undone("", recipe, "")
    )


def undoing(before: Spec | None, after: Spec | None, digest: str = "") -> str:
    """Returns the warning for an `apply` that brings back what a rollback has left, or "".
    `digest` is that of the files, if the `apply` reloads them."""
    if not (before and after and (undone := before.undone)) or after.recipe == before.recipe:
        return ""
    if not after.recipe.is_written_as(undone.recipe) or digest not in ("", undone.digest):
        return ""
    what = f"revision {undone.revision} from" if undone.revision else "the source"
    return f"this undoes a rollback, which took it off {what} {undone.recipe.source}"


def _if_rejected(status: Status, revision: Revision) -> Refusal | None:
    found = rejections.of(rejections.known(status), revision)
    if not found or revision is status.current:
        return None
    return Refusal(
        f"cannot roll {status.model} back to {revision.id}: {found.cause}. For another trial, "
        f"apply {revision.recipe.source}, and then run: triton-mesh retry {status.model}"
    )
