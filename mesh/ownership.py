"""Who may change a model."""

from dataclasses import replace
from typing import NamedTuple

from mesh.spec import Spec


class Author(NamedTuple):
    manager: str = ""  # The Kubernetes object for which the controller is writing.
    force: bool = False


def refusal(author: Author, before: Spec | None, after: Spec | None) -> str:
    """Why this change may not be made. Empty if it may."""
    if before is None or author.force:
        return ""
    if before.manager is None:
        foreign = author.manager and before.owner
        return f"the model {before.name} belongs to the owner {before.owner}" if foreign else ""
    if author.manager == before.manager.name or (after and _settings(after) == _settings(before)):
        return ""
    reason = f"the model {before.name} is managed by {before.manager.name}"
    if author.manager:
        return reason
    return f"{reason}. Change that object, or use --force if no controller serves it any more."


def _settings(spec: Spec) -> Spec:
    """A retry or a reload changes none of these, and so contradicts no object."""
    return replace(spec, recipe=replace(spec.recipe, reload=0), generation=0, rollback_to="")
