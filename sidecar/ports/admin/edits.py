"""Finds the models whose files were edited in place, for an `apply` that is to reload them."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from mesh import changes
from mesh.spec import Recipe, Spec
from sidecar.base.concurrency import in_slices
from sidecar.ports.admin.sources import Sources
from sidecar.records.view import View
from sidecar.storage import SourceError
from sidecar.storage.threads import in_parallel

_COMPARING_S = 200.0


class Edits(NamedTuple):
    """Both are by model. A model with another recipe than the stored one is read afresh anyway."""

    digests: dict[str, tuple[Recipe, str]]  # The recipe that was compared, and its new digest.
    doubts: dict[str, str]  # Why the files could not be compared.

    def digest_for(self, before: Spec | None) -> str:
        """Returns "" if someone else has reloaded the model since its files were compared."""
        found = self.digests.get(before.name) if before else None
        return found[1] if found and before and found[0] == before.recipe else ""


async def find(view: View, sources: Sources, asked: Iterable[Spec]) -> Edits:
    fleet = view.fleet

    def stored_alike(spec: Spec) -> Spec | None:
        stored = fleet.specs.get(spec.name)
        return stored if stored and stored.recipe.is_written_as(spec.recipe) else None

    same = list(filter(None, await in_slices(asked, stored_alike)))
    edits = Edits({}, {spec.name: "there was no time to look at them" for spec in same})

    async def compare(spec: Spec) -> None:
        await view.changed.until(lambda: changes.is_inspected(fleet, spec.name))
        try:
            if digest := await sources.edited(spec):
                edits.digests[spec.name] = spec.recipe, digest
            del edits.doubts[spec.name]
        except SourceError as error:
            edits.doubts[spec.name] = str(error).rstrip(".")

    with suppress(TimeoutError):
        async with asyncio.timeout(_COMPARING_S):
            await in_parallel(same, compare)
    return edits


def unchecked(model: str, why: str) -> str:
    return (
        f"this node cannot tell whether its files were edited: {why}. Ask a node that can read "
        f"them, or run: triton-mesh reload {model}"
    )
