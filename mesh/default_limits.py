"""Judges a change by the token of an owner that has no record.

No node checks what such an owner reads, and the planner does not cap its priority. These rules are
therefore stricter than `mesh.owner_limits` about a model that is already over the defaults.
"""

from math import inf

from mesh import files, owner_limits
from mesh.fleet import Fleet
from mesh.owner_limits import Excess
from mesh.owners import Owner
from mesh.spec import Spec
from mesh.state import Status


def excess(fleet: Fleet, before: Spec | None, after: Spec) -> Excess | None:
    owner, status = Owner(after.owner), fleet.status(after.name)
    found = owner_limits.excess(owner, before, after, status)
    if found or before is None or after.rollback_to:
        return found
    is_new = owner_limits.reads_anew(before, after, status)
    is_new |= _changes_format(before, after, status)
    # Any change makes a failing model read its source again, unless a copy pins its files.
    is_retried = status and status.failure and not files.pinned_since(fleet, status)
    if is_new or (is_retried and after.recipe == before.recipe):
        if found := owner_limits.of_recipe(owner, after.recipe):
            return found
    if after.priority > owner.max_priority:
        if more := "a new revision" if is_new else _more(before, after):
            return Excess(
                f"priority {after.priority} is above the max_priority of the owner {owner.name}, "
                f"which is {owner.max_priority} while it has no record, so it cannot get {more}",
                f"Set priority: 0, or have an admin apply an Owner {owner.name} with max_priority.",
            )
    return None


def _changes_format(before: Spec, after: Spec, status: Status | None) -> bool:
    """An upgraded controller's first format does not count, nor does a return to what serves."""
    if not before.recipe.format and before.manager and after.manager:
        return False
    if status and status.current and status.current.recipe == after.recipe:
        return False
    return before.recipe.format != after.recipe.format


def _more(before: Spec, after: Spec) -> str:
    """Names what the change could take from other models, or returns ""."""

    def rises(old: float, new: float) -> bool:
        return old != new and not 0 < new < (old or inf)  # 0 is no limit.

    def size_rises(old: float, new: float) -> bool:
        return old != new and not 0 < new < old  # 0 is an estimate, which may be any size.

    asked = {
        "a higher copies.min": after.min_copies > before.min_copies,
        "a higher copies.max": rises(before.max_copies, after.max_copies),
        "a lower copies.concurrency": size_rises(after.concurrency, before.concurrency),
        "more memory": size_rises(before.memory_bytes, after.memory_bytes),
        "more gpu_memory": size_rises(before.gpu_memory_bytes, after.gpu_memory_bytes),
        "a higher max_memory": rises(before.max_memory_bytes, after.max_memory_bytes),
        "other node_labels": after.node_labels != before.node_labels,
    }
    return next((what for what, is_asked in asked.items() if is_asked), "")
