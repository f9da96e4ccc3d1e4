"""Who may change a model."""

from dataclasses import replace
from typing import NamedTuple

from mesh.owners import ADMIN, Caller
from mesh.spec import Spec, label_value

NAMESPACE_LABEL = "triton-mesh/namespace"  # Its value is the namespace of the spec's object.


class Author(NamedTuple):
    manager: str = ""  # The Kubernetes object for which the controller is writing.
    force: bool = False
    owner: str = ""  # The owner whose token came with the call. Empty for an admin.

    @property
    def caller(self) -> Caller:
        return Caller(self.owner) if self.owner else ADMIN


def forbidden(author: Author, before: Spec | None, after: Spec | None) -> str:
    """Says why an owner's token does not allow this change, or returns ""."""
    if not author.owner:
        return ""
    only = f"this token may change only the models of {author.owner}"
    if before and before.owner != author.owner and not _adopts(author, before):
        whose = f"belongs to {before.owner}" if before.owner else "has no owner"
        return f"the model {before.name} {whose}, and {only}"
    if after and after.owner != author.owner:
        return f"{after.name} cannot be given to {after.owner}: {only}"
    if author.force and before and before.manager:
        return "only an admin may overrule a Kubernetes object"
    return ""


def refusal(author: Author, before: Spec | None, after: Spec | None) -> str:
    """Says why this change needs force, or returns ""."""
    if before is None or author.force:
        return ""
    if after and author.manager and not _may_claim(before, after):
        # The object's namespace can read this, so it does not name the other owner.
        return (
            f"the name {before.name} is taken by a model of another owner. Rename the object, or "
            f"have an admin run: triton-mesh apply -f OBJECT --owner {after.owner} --force"
        )
    if before.manager is None:
        ours, theirs = _namespace(after), _namespace(before)
        if ours and theirs and ours != theirs:
            way_out = "Delete that model" if author.manager else "Replace it with --force"
            return (
                f"the model {before.name} was made from an object in the namespace {theirs}, and "
                f"this one is in {ours}. {way_out}, or rename one of the two."
            )
        return ""
    if author.manager == before.manager.name or (after and _settings(after) == _settings(before)):
        return ""
    reason = f"the model {before.name} is managed by {before.manager.name}"
    if author.manager:
        return reason
    return f"{reason}. Change that object, or use --force if no controller serves it any more."


def prunes(author: Author, owner: str, spec: Spec) -> bool:
    """Whether pruning `owner`'s models may delete this one. Its Kubernetes object protects it."""
    return spec.owner == owner and (spec.manager is None or (author.force and not author.owner))


def takeover(before: Spec | None, after: Spec | None) -> str:
    """Returns the warning for an admin who gives a model to another owner, or ""."""
    if before and after and before.owner not in ("", after.owner):
        return (
            f"{after.owner} takes it over from {before.owner}, whose token can then not change it"
        )
    return ""


def _adopts(author: Author, spec: Spec) -> bool:
    """An earlier release's controller gave its models no owner. They count as the namespace's."""
    manager = None if spec.owner else spec.manager
    return bool(manager and (manager.name, manager.namespace) == (author.manager, author.owner))


def _may_claim(before: Spec, after: Spec) -> bool:
    """Any owner can name any object as its model's manager, so that alone proves nothing."""
    ours, theirs = after.manager, before.manager
    by_default = ours.namespace if ours and theirs and ours.name == theirs.name else ""
    return before.owner in ("", after.owner, by_default)


def _namespace(spec: Spec | None) -> str:
    return label_value(spec.labels, NAMESPACE_LABEL) if spec else ""


def _settings(spec: Spec) -> Spec:
    """Strips what a retry or a reload changes, since neither contradicts a Kubernetes object."""
    recipe = replace(spec.recipe, reload=0)
    spec = replace(spec, recipe=recipe, admitted=None)
    return replace(spec, generation=0, rollback_to="", last_retry=0, undone=None)
