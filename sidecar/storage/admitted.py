"""Inspects a source within an owner's limits, which do not take away the files that a model has."""

from collections.abc import Awaitable, Callable

from mesh.owners import Owner
from mesh.spec import Admitted, Recipe
from sidecar.storage.errors import OverLimit
from sidecar.storage.service import Inspected, Storage

Inspect = Callable[[Storage, str, bool], Awaitable[Inspected]]  # With a commit and `as_before`.


async def inspect_within(
    storage: Storage,
    owner: Owner | None,
    recipe: Recipe,
    kept: Admitted | None,
    inspect: Inspect,
    commit: str = "",
    as_before: bool = False,
) -> Inspected:
    """Raises `OverLimit` for a source past a limit, unless it still holds the `kept` files."""
    try:
        return await inspect(storage.within(owner), commit, as_before)
    except OverLimit:
        if kept and kept.digest and await storage.holds(recipe, kept.digest, kept.commit):
            for way in sorted({as_before, True}):  # Release 0.1.0 may have taken the digest.
                if (found := await inspect(storage, kept.commit, way)).digest == kept.digest:
                    return found
        raise
