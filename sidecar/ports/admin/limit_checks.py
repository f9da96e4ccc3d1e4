"""Refuses the changes that pass an owner's limits, by `mesh.owner_limits` and this node's keys."""

from collections import ChainMap
from collections.abc import Iterable

from grpc import StatusCode

from mesh import default_limits, owner_limits
from mesh.fleet import Fleet
from mesh.owners import Owner
from mesh.ownership import Author
from mesh.spec import Spec
from sidecar.base.concurrency import in_slices
from sidecar.protocols.calls.errors import CallError
from sidecar.storage import Inspected, SourceError, Storage
from sidecar.storage.admitted import inspect_within
from sidecar.storage.errors import OverLimit
from sidecar.storage.threads import in_parallel

Edited = tuple[str, Spec | None, Spec | None]  # A name, and its spec before and after.


class LimitChecks:
    def __init__(self, fleet: Fleet, storage: Storage, foreseen: Iterable[Owner] = ()) -> None:
        self._fleet, self._storage = fleet, storage
        self._records = ChainMap({owner.name: owner for owner in foreseen}, fleet.owners)

    def after(self, owners: Iterable[Owner]) -> "LimitChecks":
        """Returns the checks that would apply once these records are written."""
        return LimitChecks(self._fleet, self._storage, owners)

    async def require(self, author: Author, edited: Iterable[Edited]) -> None:
        unresolved: list[tuple[Owner, Spec]] = []

        def judge(entry: Edited) -> None:
            name, before, after = entry
            if after is None or after == before or not (owner := self._binding(author, after)):
                return
            if before is None and after.admitted:
                return  # The admin restores it. The node that reads its files holds it to those.
            status = self._fleet.status(name)
            if after.owner in self._records:
                found = owner_limits.excess(owner, before, after, status)
            else:
                found = default_limits.excess(self._fleet, before, after)
            if found:
                raise over_limit(name, found)
            is_fenced = owner.sources or owner.storage_keys  # Otherwise the spec shows it all.
            if is_fenced and owner_limits.reads_anew(before, after, status):
                unresolved.append((owner, after))

        await in_slices(edited, judge)
        for error in filter(None, await in_parallel(unresolved, lambda it: self._resolve(*it))):
            raise error

    async def allow(self, author: Author, entry: Edited) -> bool:
        try:
            await self.require(author, [entry])
        except CallError:
            return False
        return True

    def warning(self, author: Author, spec: Spec) -> str:
        """Tells of a limit that came after the model, which an accepted change leaves passed."""
        owner = self._binding(author, spec)
        found = owner and owner_limits.excess(owner, None, spec, None)
        return f"it may stay as it is, but {found}" if found else ""

    async def inspect(self, spec: Spec) -> Inspected:
        """Reads a source for a dry run, within the limits that a node would keep to."""
        name, recipe = spec.name, spec.recipe
        return await inspect_within(
            self._storage,
            self._records.get(spec.owner),
            recipe,
            owner_limits.admitted(spec, self._fleet.status(name), recipe),
            lambda storage, commit, way: storage.inspect(
                name, recipe, as_before=way, commit=commit, check_syntax=True
            ),
        )

    def _binding(self, author: Author, spec: Spec) -> Owner | None:
        return owner_limits.binding(self._records.get(spec.owner), author.owner)

    async def _resolve(self, owner: Owner, spec: Spec) -> CallError | None:
        """Completes the addresses with this node's keys, and contacts no store. If that fails, a
        new revision is left to the node that inspects it. No node inspects one that exists."""
        storage, status = self._storage.within(owner), self._fleet.status(spec.name)
        known = (status.target, status.serving, *status.past) if status else ()
        revision = next((r for r in known if r and r.recipe == spec.recipe), None)
        try:
            await (storage.permit(revision) if revision else storage.permit_recipe(spec.recipe))
        except OverLimit as error:
            return over_limit(spec.name, error.excess)
        except SourceError as error:
            if revision:
                details = f"{spec.name}: this node cannot tell whether revision {revision.id} is "
                details += f"within the limits of the owner {owner.name}: {error}"
                return CallError(StatusCode.FAILED_PRECONDITION, details)
        return None


def over_limit(subject: str, excess: owner_limits.Excess) -> CallError:
    return CallError(StatusCode.PERMISSION_DENIED, f"{subject}: {excess}")
