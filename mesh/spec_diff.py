"""Describes what an `apply` did to one spec, in the words of a model file."""

from dataclasses import fields
from enum import StrEnum

from mesh.spec import Spec

_BOOKKEEPING = (
    "recipe",
    "generation",
    "rollback_to",
    "last_retry",
    "promoted",
    "undone",
    "admitted",
)
_NAMES_IN_FILES = {
    "schema": "schema_path",
    "min_copies": "copies.min",
    "max_copies": "copies.max",
    "concurrency": "copies.concurrency",
    "strategy": "rollout.strategy",
    "canary_percent": "rollout.canary",
    "shadow_percent": "rollout.shadow",
    "payload_percent": "log_payloads",
    "limits": "rollout limits",
}


class Effect(StrEnum):
    CREATED = "created"
    CHANGED = "changed"
    UNCHANGED = "unchanged"
    DELETED = "deleted"


def diff(before: Spec | None, after: Spec | None) -> tuple[Effect, list[str]]:
    """Returns the effect, and for a changed spec the fields that differ."""
    if before == after:
        return Effect.UNCHANGED, []
    if before is None or after is None:
        return Effect.DELETED if before else Effect.CREATED, []
    return Effect.CHANGED, [
        _NAMES_IN_FILES.get(field.name, field.name.removesuffix("_bytes"))
        for old, new in ((before.recipe, after.recipe), (before, after))
        for field in fields(old)
        if field.name not in _BOOKKEEPING and getattr(old, field.name) != getattr(new, field.name)
    ]
