"""Judges a model against its owner's `max_priority`, `sources`, `storage_keys` and `node_labels`.

A change is judged on what it changes, so a model that is over a later limit can still be applied,
scaled and moved. It cannot get a new revision, as that would read its source again.

These rules see only what a spec says. A node knows the rest, such as the bucket that a key names
and where a link leads, and applies `outside_sources` and `foreign_key` to all that it reads for a
new revision. A revision is pinned to its digest, so later copies need no check.
"""

from dataclasses import replace
from typing import NamedTuple

from mesh import engine_arguments, packages
from mesh.owners import Owner
from mesh.sources import PINNED_SCHEMES, SCHEME_BY_KEY_TYPE, is_allowed, located
from mesh.spec import Admitted, Recipe, Spec
from mesh.state import Revision, Status, revision_id

_DEFAULT_KEYS = ("default", *(f"default_{kind}" for kind in SCHEME_BY_KEY_TYPE))
# A source of these schemes is always read with credentials. The node's own count as this key.
_IMPLIED_KEYS = {
    "s3": "default_s3",
    "gs": "default_gcs",
    "az": "default_azure",
    "models": "default_mlflow",
}


class Excess(NamedTuple):
    """How a model passes a limit. Only the owner and the admin may see `allowed`."""

    cause: str
    way_out: str
    allowed: str = ""

    def __str__(self) -> str:
        return f"{self.cause}{self.allowed and f' ({self.allowed})'}. {self.way_out}"


def binding(record: Owner | None, token_owner: str) -> Owner | None:
    """A record binds whoever makes a change. Without one, the defaults bind an owner's token."""
    return record or (Owner(token_owner) if token_owner else None)


def excess(owner: Owner, before: Spec | None, after: Spec, status: Status | None) -> Excess | None:
    """Returns the first limit that the change passes. With no `before`, it judges all of a spec."""
    kept = None if before is None or _is_takeover(before, after) else before
    if after.priority > owner.max_priority and not (kept and after.priority <= kept.priority):
        return Excess(
            f"priority {after.priority} is above the max_priority of the owner {owner.name}, "
            f"which is {owner.max_priority}",
            f"Lower it, or have an admin raise max_priority in the Owner {owner.name}.",
        )
    if not (kept and after.rollback_to):  # A rollback can bring back the labels that serve.
        for label in after.node_labels:
            if not (kept and label in kept.node_labels) and (found := _contradiction(owner, label)):
                return found
    return of_recipe(owner, after.recipe) if reads_anew(before, after, status) else None


def reads_anew(before: Spec | None, after: Spec, status: Status | None) -> bool:
    """Whether the change gives the owner files that its model does not have yet."""
    if before is None or _is_takeover(before, after):
        return True
    # A format only chooses among the files, and an upgrade adds one to a Kubernetes object's spec.
    recipe = replace(after.recipe, format=before.recipe.format)
    if recipe == before.recipe or (after.rollback_to and recipe.is_written_as(before.recipe)):
        return False
    return not (status and status.current and status.current.recipe == after.recipe)


def admitted(spec: Spec | None, status: Status | None, recipe: Recipe) -> Admitted | None:
    """Returns the files that the model has from this recipe, in use or by a restore."""
    revisions = (status.target, status.serving) if status else ()
    if ours := next((r for r in revisions if r and r.id == revision_id(recipe, r.digest)), None):
        return files_of(ours)
    return spec.admitted if spec and spec.recipe == recipe else None


def files_of(revision: Revision) -> Admitted:
    commit = revision.parts[0].commit if revision.parts else ""
    return Admitted(packages.source_digest(revision.digest), commit)


def awaits_first_load(spec: Spec, status: Status | None) -> bool:
    """Whether the model served when it was exported, and has neither served nor changed since."""
    if not (spec.admitted and spec.admitted.loaded and spec.generation == 1):
        return False
    return not (status and status.uid == spec.recipe.uid and status.current)


def of_recipe(owner: Owner, recipe: Recipe) -> Excess | None:
    """Judges what a recipe shows. Only a node can complete a path under a storage key."""
    if recipe.storage_key and (found := foreign_key(owner, recipe.storage_key)):
        return found
    for source in filter(None, (recipe.source, recipe.schema)):
        try:
            where = located(source, recipe.storage_key)
        except ValueError:
            continue  # An earlier release has stored it, and no node will read it.
        address = f"{where.scheme}://{where.host}/{where.path}".rstrip("/")
        if where.scheme in ("file", *PINNED_SCHEMES):
            address = where.path if where.scheme == "file" else where.unpinned
        if where.scheme and not is_allowed(address, owner.sources):
            return outside_sources(owner, address)
        if not recipe.storage_key and (implied := _IMPLIED_KEYS.get(where.scheme)):
            if found := foreign_key(owner, implied, address):
                return found
    return unlisted_argument(owner, recipe)


def outside_sources(owner: Owner, address: str, is_link: bool = False) -> Excess:
    return Excess(
        f"{address} is {'a link that leads ' * is_link}outside the sources of the owner "
        f"{owner.name}",
        f"Put the files inside them, or have an admin add to sources in the Owner {owner.name}.",
        ", ".join(owner.sources),
    )


def foreign_key(owner: Owner, key: str, implied_by: str = "") -> Excess | None:
    """`implied_by` is the address for which the key was chosen, if the spec does not name it."""
    if key in (owner.storage_keys or (owner.name, *_DEFAULT_KEYS)):
        return None
    subject = f"the storage key {key}"
    if implied_by:
        subject = f"{implied_by} would be read with the credentials of {key}, which"
    return Excess(
        f"{subject} is not among the storage_keys of the owner {owner.name}",
        f"Use one of those, or have an admin add {key} to storage_keys in the Owner {owner.name}.",
        ", ".join(owner.storage_keys) or f"{owner.name} and the default keys",
    )


def unlisted_argument(owner: Owner, recipe: Recipe) -> Excess | None:
    if owner.sources and (unlisted := engine_arguments.unlisted(recipe.engine)):
        return Excess(
            f"engine.{unlisted[0]} could name files or code outside the sources of the owner "
            f"{owner.name}",
            "Put it in a model.json at the source, beside a config.pbtxt.",
        )
    return None


def _contradiction(owner: Owner, label: str) -> Excess | None:
    key = label.partition("=")[0]
    for required in owner.node_labels:
        if required != label and required.partition("=")[0] == key:
            return Excess(
                f"no node can have both its label {label} and {required}, which is among the "
                f"node_labels of the owner {owner.name}",
                f"Remove {key} from the model's node_labels.",
            )
    return None


def _is_takeover(before: Spec, after: Spec) -> bool:
    """A controller that gives an owner to its own model changes nothing else about it."""
    ours, theirs = after.manager, before.manager
    is_adopted = not before.owner and ours and theirs and ours.name == theirs.name
    return before.owner != after.owner and not is_adopted
