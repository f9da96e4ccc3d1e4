"""Writes owners' records, each by compare-and-swap, and lists them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from grpc import StatusCode

from mesh import owner_changes, privacy
from mesh.fleet import Key, Kind
from mesh.owners import Caller, Owner
from mesh.ownership import Author
from sidecar.base.concurrency import in_slices
from sidecar.modelfile import owner as owner_file
from sidecar.ports.admin.specs import require_no_loss
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.etcd.client import EtcdError
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.protocols.pb import records_pb2
from sidecar.records import codec
from sidecar.records.view import View
from sidecar.records.writer import SPECS_AT_ONCE, Writer

_TRIES = 10

Change = pb.ApplyResponse.Change
Wanted = Mapping[str, Owner | None]  # None deletes a record.


class Owners:
    def __init__(self, view: View, writer: Writer) -> None:
        self._view, self._fleet, self._writer = view, view.fleet, writer

    async def change(self, request: pb.ChangeOwnersRequest, author: Author) -> list[Change]:
        """Every write of an owner's record, and every refusal of one, passes through here."""
        wanted: Wanted = {**await checked(request.owners), **dict.fromkeys(request.deleted)}
        require_no_loss(self._view)
        names = list(wanted)
        # It refuses all or none. Whether there is a record to delete is left to etcd.
        await in_slices(names, lambda name: self._judged(name, wanted[name], author))
        made: list[Change] = []
        try:
            for start in range(0, len(names), SPECS_AT_ONCE):
                batch = {name: wanted[name] for name in names[start : start + SPECS_AT_ONCE]}
                made += await self._swap(batch, author, request.dry_run)
        except EtcdError as error:
            done = f" {len(made)} of {len(names)} owners were written." if made else ""
            details = f"cannot make the change: {error}.{done} It is safe to repeat."
            raise CallError(StatusCode.UNAVAILABLE, details) from None
        return made

    async def listed(self, caller: Caller) -> pb.OwnersResponse:
        """Lists every owner that has a record or a model, and that the caller may see."""
        fleet, response = self._fleet, pb.OwnersResponse()

        def add(name: str) -> None:
            if not privacy.may_see_owner(fleet, caller, name):
                return
            report = response.owners.add(has_record=name in fleet.owners)
            report.models = len(fleet.models_of(name))
            report.reserved_bytes, report.reserved_gpu_bytes = fleet.reserved_by(name)
            report.is_partial = not (caller.is_admin or caller.owner == name)
            owner = fleet.owner(name)
            shown = replace(owner, sources=(), storage_keys=()) if report.is_partial else owner
            codec.fill(report.owner, shown)

        await in_slices(sorted({*fleet.owners, *fleet.owners_with_models()} - {""}), add)
        return response

    async def _swap(self, wanted: Wanted, author: Author, dry_run: bool) -> list[Change]:
        for _ in range(_TRIES):
            # Unchanged records are compared too: the view that calls them so may be stale.
            seen = self._view.stored.versions_of(Key(Kind.OWNER, owner=name) for name in wanted)
            made = [self._judged(name, after, author) for name, after in wanted.items()]
            writes = {n: after for n, after in wanted.items() if after != self._fleet.owners.get(n)}
            if await self._writer.change_owners({} if dry_run else writes, seen):
                return made
        raise EtcdError("this node's view of etcd is behind, or others keep changing these owners")

    def _judged(self, name: str, after: Owner | None, author: Author) -> Change:
        """Returns what the change would be, or raises if it may not be made."""
        fleet, before = self._fleet, self._fleet.owners.get(name)
        if why := owner_changes.forbidden(author, name[:200], before, after):
            raise CallError(StatusCode.PERMISSION_DENIED, why)
        if why := owner_changes.refusal(fleet, author, before, after):
            raise CallError(StatusCode.FAILED_PRECONDITION, why)
        effect, fields = owner_changes.diff(before, after)
        warning = "\n".join(owner_changes.warnings(fleet, before, after))
        return Change(owner=name, outcome=effect, fields=fields, warning=warning)


async def checked(messages: Sequence[records_pb2.Owner]) -> dict[str, Owner]:
    """Returns the owners by name, as they are stored. It raises unless all are valid."""
    by_name: dict[str, Owner] = {}

    def check(message: records_pb2.Owner) -> None:
        try:
            if message.name in by_name:
                raise ValueError("it is listed twice")
            by_name[message.name] = owner_file.checked(codec.read(Owner, message))
        except ValueError as error:
            details = f"the owner {message.name[:200]!r}: {error}"
            raise CallError(StatusCode.INVALID_ARGUMENT, details) from None

    await in_slices(messages, check)
    return by_name
