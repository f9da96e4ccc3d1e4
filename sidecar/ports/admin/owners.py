"""Writes owners' records, each by compare-and-swap, and lists and exports them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from grpc import StatusCode

from mesh import owner_changes, owner_limits, privacy, restores
from mesh.fleet import Key, Kind
from mesh.owners import Caller, Owner, exported_stand_in
from mesh.ownership import Author
from mesh.spec import Spec
from mesh.spec_diff import Effect
from sidecar.base.concurrency import in_slices
from sidecar.modelfile import owner as owner_file
from sidecar.modelfile.writer import changed_limits
from sidecar.ports.admin.limit_checks import Edited
from sidecar.ports.admin.sources import warn
from sidecar.ports.admin.specs import require_no_loss, unreadable
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.calls.owner_tokens import OwnerTokens
from sidecar.protocols.etcd.client import EtcdError
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.protocols.pb import records_pb2
from sidecar.records import codec
from sidecar.records.view import View
from sidecar.records.writer import OWNERS_AT_ONCE, Writer

_TRIES = 10
_PARTIAL = (
    "this export may be partial, and is no backup of the mesh. Without the admin token, it leaves "
    "out other owners' records and private models."
)

Change = pb.ApplyResponse.Change
Wanted = Mapping[str, Owner | None]  # None deletes a record.


class Owners:
    def __init__(self, view: View, writer: Writer, tokens: OwnerTokens | None) -> None:
        self._view, self._fleet, self._writer = view, view.fleet, writer
        self._tokens = tokens

    async def change(self, request: pb.ChangeOwnersRequest, author: Author) -> list[Change]:
        """Every write of an owner's record, and every refusal of one, passes through here."""
        wanted: Wanted = {**await checked(request.owners), **dict.fromkeys(request.deleted)}
        require_no_loss(self._view)
        names = list(wanted)
        # It refuses all or none. Whether there is a record to delete is left to etcd.
        await in_slices(names, lambda name: self._judged(name, wanted[name], author, False))
        made: list[Change] = []
        try:
            for start in range(0, len(names), OWNERS_AT_ONCE):
                batch = {name: wanted[name] for name in names[start : start + OWNERS_AT_ONCE]}
                made += await self._swap(batch, author, request.dry_run)
        except EtcdError as error:
            done = f" {len(made)} of {len(names)} owners were written." if made else ""
            details = f"cannot make the change: {error}.{done} It is safe to repeat."
            raise CallError(StatusCode.UNAVAILABLE, details) from None
        for change in made:
            if (owner := wanted[change.owner]) and change.outcome != Effect.UNCHANGED:
                if warning := await self._passed(owner):
                    warn(change, warning)
        return made

    async def _passed(self, owner: Owner) -> str:
        def judge(model: str) -> tuple[str, owner_limits.Excess | None]:
            spec = self._fleet.specs.get(model)
            return model, owner_limits.excess(owner, None, spec, None) if spec else None

        models = list(self._fleet.models_of(owner.name))
        return owner_changes.passed(dict(await in_slices(models, judge)))

    def require_not_displaced(
        self, specs: Iterable[Spec], given: str, foreseen: Iterable[Owner], author: Author
    ) -> None:
        """Refuses an admin's `--owner` that would take a model from the limits that its file names.
        An owner's token gets no answer that depends on another's record."""
        if not given or author.owner:
            return
        limited = {*self._fleet.owners, *(owner.name for owner in foreseen)} - {given}
        if spec := next((spec for spec in specs if spec.owner in limited), None):
            raise CallError(
                StatusCode.INVALID_ARGUMENT,
                f"{spec.name[:200]} names the owner {spec.owner}, and --owner would give it to "
                f"{given[:200]}, without the limits and privacy of {spec.owner}. Remove one.",
            )

    async def add_to_backup(self, backup: pb.ExportResponse, caller: Caller) -> None:
        """Adds the records that the caller may read, marks what their limits must let a restore
        bring back, and warns of what it would miss."""
        fleet = self._fleet

        def add(owner: Owner) -> None:
            if owner_changes.may_read(caller, owner.name):
                if self._view.stored.is_unreadable(owner.name):
                    owner = exported_stand_in(owner.name)
                    backup.warnings.append(
                        f"{unreadable(owner.name)}. It is exported as private, with no memory."
                    )
                codec.fill(backup.owners.add(), owner)

        def mark(message: records_pb2.Spec) -> None:
            spec = codec.read(Spec, message) if message.owner in fleet.owners else None
            message.ClearField("admitted")
            if spec and caller.is_admin:
                if admitted := restores.admitted_of(fleet, spec):
                    codec.fill(message.admitted, admitted)
                if not self._view.stored.is_unreadable(spec.owner):
                    backup.warnings.extend(filter(None, [restores.stranded(fleet, spec)]))

        await in_slices([owner for _, owner in sorted(fleet.owners.items())], add)
        await in_slices(backup.specs, mark)
        if not caller.is_admin and (self._tokens or self._fleet.owners):
            backup.warnings.append(_PARTIAL)

    async def listed(self, caller: Caller) -> pb.OwnersResponse:
        """Lists every owner that has a record or a model, and that the caller may see."""
        fleet, response = self._fleet, pb.OwnersResponse()

        def add(name: str) -> None:
            if not privacy.may_see_owner(fleet, caller, name):
                return
            report = response.owners.add(has_record=name in fleet.owners)
            report.models = len(fleet.models_of(name))
            reserved = fleet.reserved_by(name)
            report.reserved_bytes, report.reserved_gpu_bytes = reserved.host_bytes, reserved.on(0)
            report.is_partial = not owner_changes.may_read(caller, name)
            owner = fleet.owner(name)
            shown = replace(owner, sources=(), storage_keys=()) if report.is_partial else owner
            codec.fill(report.owner, shown)

        await in_slices(sorted({*fleet.owners, *fleet.owners_with_models()} - {""}), add)
        return response

    async def _swap(self, wanted: Wanted, author: Author, dry_run: bool) -> list[Change]:
        for _ in range(_TRIES):
            # Unchanged records are compared too: the view that calls them so may be stale.
            seen = self._view.stored.versions_of(Key(Kind.OWNER, owner=name) for name in wanted)
            made = [self._judged(name, after, author, dry_run) for name, after in wanted.items()]
            writes = {c.owner: wanted[c.owner] for c in made if c.outcome != Effect.UNCHANGED}
            if await self._writer.change_owners({} if dry_run else writes, seen):
                return made
        raise EtcdError("this node's view of etcd is behind, or others keep changing these owners")

    def _judged(self, name: str, after: Owner | None, author: Author, dry_run: bool) -> Change:
        """Returns what the change would be, or raises if it may not be made."""
        fleet, before = self._fleet, self._fleet.owners.get(name)
        if why := owner_changes.forbidden(author, name[:200], before, after):
            raise CallError(StatusCode.PERMISSION_DENIED, why)
        if self._view.stored.is_unreadable(name) and not author.force:
            details = (
                f"{unreadable(name)}. Upgrade this node, or overwrite the record with --force."
            )
            raise CallError(StatusCode.FAILED_PRECONDITION, details)
        if why := owner_changes.refusal(fleet, author, before, after):
            raise CallError(StatusCode.FAILED_PRECONDITION, why)
        effect, fields = owner_changes.diff(before, after)
        if effect is Effect.UNCHANGED and self._view.stored.is_unreadable(name):
            effect = Effect.CHANGED  # It equals only the stand-in.
        warning = "\n".join(owner_changes.warnings(fleet, before, after))
        change = Change(owner=name, outcome=effect, fields=fields, warning=warning)
        if effect is Effect.CREATED and self._tokens:
            if doubt := owner_changes.unknown(fleet, name, self._tokens.owners()):
                warn(change, doubt)
        if dry_run and before and after:
            for field, old, new in changed_limits(before, after):
                change.values.add(field=field, old=old, new=new)
        return change


def warn_of_unowned(
    owners: Sequence[records_pb2.Owner], edited: Sequence[Edited], made: Sequence[Change]
) -> None:
    specs = [after for _, _, after in edited if after]
    if warning := owner_changes.unclaimed((owner.name for owner in owners), specs):
        for (_, before, after), change in zip(edited, made, strict=True):
            if after and not (before or after.owner):
                warn(change, warning)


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
