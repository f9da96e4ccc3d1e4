"""Writes model specs, each by compare-and-swap."""

import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial

from grpc import StatusCode

from mesh import (
    changes,
    export,
    ownership,
    privacy,
    promotions,
    recovery,
    restores,
    rollbacks,
    spec_diff,
)
from mesh import spec as rules
from mesh.events.audit import cleaned
from mesh.fleet import Key, Kind
from mesh.owners import ADMIN, Caller, Owner
from mesh.ownership import Author, forbidden
from mesh.spec import Spec
from mesh.state import Status, TrialResult
from mesh.traffic import payloads
from sidecar import modelfile
from sidecar.base.concurrency import in_slices
from sidecar.modelfile.rules import flaws
from sidecar.ports.admin import edits, verdicts
from sidecar.ports.admin.auditor import InvalidSpec
from sidecar.ports.admin.limit_checks import Edited, LimitChecks
from sidecar.ports.admin.sources import Sources, warn
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.etcd.client import EtcdError
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.records import auditing, codec
from sidecar.records.view import View
from sidecar.records.writer import SPECS_AT_ONCE, Writer

_TRIES = 10
_PLANNER_S = 10.0
_REPEAT = "It is safe to repeat."

Edit = Callable[[str, Spec | None], Spec | None]


class Specs:
    def __init__(self, view: View, writer: Writer, sources: Sources, limits: LimitChecks) -> None:
        self._view, self._writer, self._sources, self._limits = view, writer, sources, limits

    async def apply(
        self,
        asked: Sequence[Spec],
        owner: str,
        prune: bool,
        dry_run: bool,
        author: Author,
        reload: bool = False,
        verify: bool = False,
        foreseen: Sequence[Owner] = (),
        restored: Collection[str] = (),
    ) -> tuple[list[Edited], list[pb.ApplyResponse.Change]]:
        """A dry run judges the specs as if the `foreseen` records had been written. The admin
        applies the records of the owners in `restored` with them."""
        if author.owner and owner not in ("", author.owner):
            details = f"this token is {author.owner}'s, and cannot act for {owner[:200]}"
            raise CallError(StatusCode.PERMISSION_DENIED, details)
        pruned = owner or author.owner
        if prune and not pruned:
            raise CallError(StatusCode.INVALID_ARGUMENT, "pruning needs an owner")
        wanted = await _checked(
            restores.as_restored(replace(spec, owner=owner or spec.owner or author.owner), restored)
            for spec in asked
        )
        fleet, stored = self._view.fleet, self._view.fleet.specs
        for spec in wanted.values():
            if why := changes.overlooked(fleet, spec):
                raise CallError(StatusCode.FAILED_PRECONDITION, why)
        if verify:
            verdicts.require_verifiable(fleet, wanted.values())
        found = edits.Edits({}, {})
        may_go = partial(ownership.prunes, author, pruned)
        unlisted = [n for n, spec in stored.items() if prune and n not in wanted and may_go(spec)]

        def edit(name: str, before: Spec | None) -> Spec | None:
            if name not in wanted:
                return None if before and may_go(before) else before
            asked, manager = wanted[name], wanted[name].manager
            acting = author._replace(manager=manager.name if manager else "")
            if why := privacy.name_taken(fleet, acting, before, asked):
                raise CallError(StatusCode.FAILED_PRECONDITION, why)
            released = replace(before, manager=None) if before and author.force else before
            after = changes.applied(released, fleet.status(name), asked, uid=secrets.token_hex(6))
            if digest := found.digest_for(before):
                after = changes.refreshed(after, fleet.status(name), digest)
            return _allowed(acting, before, after)

        async def refuse_all_or_none() -> None:
            tried = await in_slices(wanted, lambda n: (n, stored.get(n), edit(n, stored.get(n))))
            try:
                await limits.require(author, tried)
            except CallError:
                if call := auditing.CALL.get():  # The unchanged models were refused nothing.
                    call.models = [name for name, before, after in tried if before != after]
                raise

        limits = self._limits.after(foreseen)
        await refuse_all_or_none()
        if reload:
            found = await edits.find(self._view, self._sources, wanted.values())
            await refuse_all_or_none()

        unlogged = payloads.unlogged(fleet)

        def report(entry: Edited) -> pb.ApplyResponse.Change:
            (name, before, after), change = entry, _change(*entry)
            if undoing := rollbacks.undoing(before, after, found.digest_for(before)):
                change.warning = f"{change.warning}\n{undoing}".strip()
                change.undoes_rollback = True
            if after and name in wanted and (over := limits.warning(author, after)):
                warn(change, over)
            if unlogged and after and after.payload_percent:
                warn(change, unlogged)
            if name in found.doubts:
                change.error = edits.unchecked(name, found.doubts[name])
            if verify and after and name in wanted and not dry_run:
                change.verdict.model, change.verdict.generation = name, after.generation
                change.verdict.result = TrialResult.PENDING
            return change

        edited = await self._edit([*wanted, *sorted(unlisted)], edit, author, dry_run)
        return edited, await in_slices(edited, report)

    async def export(
        self, names: Iterable[str], as_serving: bool, caller: Caller
    ) -> pb.ExportResponse:
        fleet, response = self._view.fleet, pb.ExportResponse()

        def add(found: tuple[Spec, Status | None]) -> None:
            spec, note, warning = export.exported(*found)
            codec.fill(response.specs.add(), spec)
            response.notes.extend(filter(None, [note]))
            response.warnings.extend(filter(None, [warning]))

        names = sorted(privacy.visible(fleet, caller, names) if fleet.owners else names)
        specs = [(fleet.specs[n], fleet.status(n) if as_serving else None) for n in names]
        await in_slices(specs, add)
        return response

    async def delete(self, model: str, author: Author) -> str:
        before = await self.edit(model, lambda _: None, author)
        whose = f". It belonged to {before.owner}" if before.owner not in ("", author.owner) else ""
        return f"{model} deleted{whose}"

    async def retry(self, model: str, author: Author) -> str:
        await self.edit(model, rules.retried, author)
        return f"{model} has a fresh budget, and whatever failed or was rolled back is tried again"

    async def reload(self, model: str, author: Author) -> str:
        await self.edit(model, rules.reloaded, author)
        others = await self.reload_users(model, author)
        also = f", and so will what is built on it: {', '.join(others)}" if others else ""
        return f"{model} will be read from its source again{also}"

    async def reload_users(self, model: str, author: Author, caller: Caller = ADMIN) -> list[str]:
        """Reloads the ensembles and callers of a model whose files have changed, as Triton does.
        A `caller` on loopback is an author without a token, and leaves private models alone."""

        def follow(_: str, spec: Spec | None) -> Spec | None:
            return rules.reloaded(spec) if spec and not forbidden(author, spec, spec) else spec

        users, stored = [], self._view.fleet.specs
        for name in privacy.visible(
            self._view.fleet, caller, await self._sources.outdated_by(model)
        ):
            spec = stored.get(name)
            if await self._limits.allow(author, (name, spec, follow(name, spec))):
                users.append(name)
        edited = await self._edit(users, follow, author)
        return [name for name, before, after in edited if before != after]

    def require(self, model: str, author: Author) -> Spec:
        """Returns the model's spec, or raises if there is none or the author has no right to it."""
        self._hide(model, author)
        if (spec := self._view.fleet.specs.get(model)) is None:
            raise unknown_model(model)
        _allowed(author, spec, spec)
        return spec

    async def rollback(self, model: str, author: Author, to: str = "") -> str:
        seen, rollback = self.require(model, author), rollbacks.decide(self._view.fleet, model, to)
        if rollback is None:
            await self.edit(model, partial(_unchanged, seen), author)  # The view may be stale.
            return f"{model} is at revision {to} already, or on its way there"
        if isinstance(rollback, rollbacks.Refusal):
            raise _refused(rollback)
        back = rollback.revision
        after = rollbacks.spec_after(self._view.fleet, seen, back)
        if rollback.needs_files:
            await self._sources.require_files(model, back)

        def roll_back(spec: Spec) -> Spec:
            _unchanged(seen, spec)
            return after

        advice = (
            "It may have been made, and a second rollback would undo it. "
            f"Run: triton-mesh rollback {model} --to {back.id}"
        )
        await self.edit(model, roll_back, author, advice)
        going = f"{model} is going back to revision {back.id} from {back.recipe.source}"
        if seen.canary_percent or seen.shadow_percent:
            held = "canary" if seen.canary_percent else "shadow"
            going += f"\n  rollout.{held} is cleared until you apply the model's file again"
        return going

    async def promote(self, model: str, author: Author, revision: str) -> pb.PromoteResponse:
        """The write compares the status too, so it is made on the verdict that it reports."""
        self._hide(model, author)
        fleet, response = self._view.fleet, pb.PromoteResponse()
        await self._view.changed.until(lambda: changes.is_inspected(fleet, model), _PLANNER_S)

        def promoted(spec: Spec) -> Spec:
            _allowed(author, spec, spec)
            if isinstance(found := promotions.decide(fleet, spec, revision), rollbacks.Refusal):
                raise _refused(found)
            response.message = found.message
            response.verdict.CopyFrom(verdicts.verdict_report(fleet, model))
            return found.spec

        await self.edit(model, promoted, author, kinds=(Kind.SPEC, Kind.STATUS))
        return response

    async def edit(
        self,
        model: str,
        change: Callable[[Spec], Spec | None],
        author: Author,
        advice: str = _REPEAT,
        kinds: Sequence[Kind] = (Kind.SPEC,),
    ) -> Spec:
        """Returns the spec as it was. `advice` goes into the error if etcd's answer is lost.
        `kinds` are those of the model's records that `change` reads."""

        def edit(_: str, spec: Spec | None) -> Spec | None:
            self._hide(model, author)
            return spec and _allowed(author, spec, change(spec))

        [(_, before, _)] = await self._edit(
            [model],
            edit,
            author,
            False,
            advice,
            kinds,
        )
        if before is None:
            raise unknown_model(model)
        return before

    def _hide(self, model: str, author: Author) -> None:
        if not privacy.may_see(self._view.fleet, author.caller, model):
            raise unknown_model(model)

    async def _edit(
        self,
        names: list[str],
        edit: Edit,
        author: Author,
        dry_run: bool = False,
        advice: str = _REPEAT,
        kinds: Sequence[Kind] = (Kind.SPEC,),
    ) -> list[Edited]:
        require_no_loss(self._view)
        for name in names:
            if Key(Kind.SPEC, name) in self._view.stored.corrupt:
                details = f"the stored spec of {name} is corrupt, or from a later release"
                raise CallError(StatusCode.FAILED_PRECONDITION, details)
        edited: list[Edited] = []
        try:
            for start in range(0, len(names), SPECS_AT_ONCE):
                edited += await self._swap(
                    names[start : start + SPECS_AT_ONCE], edit, author, dry_run, kinds
                )
        except EtcdError as error:
            done = f" {len(edited)} of {len(names)} models were written." if edited else ""
            details = f"cannot make the change: {error}.{done} {advice}"
            raise CallError(StatusCode.UNAVAILABLE, details) from None
        return edited

    async def _swap(
        self, names: list[str], edit: Edit, author: Author, dry_run: bool, kinds: Sequence[Kind]
    ) -> list[Edited]:
        view = self._view
        for _ in range(_TRIES):
            # Unchanged specs are compared too: the view that calls them so may be stale.
            seen = view.stored.versions_of(Key(kind, name) for name in names for kind in kinds)
            stored = [(name, view.fleet.specs.get(name)) for name in names]
            edited = [(name, before, edit(name, before)) for name, before in stored]
            if not dry_run:
                await self._limits.require(author, edited)
            writes = {name: new for name, old, new in edited if new != old}
            for spec in () if dry_run else writes.values():
                if spec and view.stored.is_unreadable(spec.owner):
                    details = f"{unreadable(spec.owner)}. An admin must apply that owner again."
                    raise CallError(StatusCode.FAILED_PRECONDITION, details)
            if await self._writer.change({} if dry_run else writes, seen):
                return edited
        raise EtcdError("this node's view of etcd is behind, or others keep changing these models")


def require_no_loss(view: View) -> None:
    if recovery.refuses_changes(view.fleet, bool(view.loss)):
        details = "etcd has lost the mesh's records, and they are being written back. Try again."
        raise CallError(StatusCode.UNAVAILABLE, details)


def unreadable(owner: str) -> str:
    return f"the record of the owner {owner} is corrupt, or from a later release"


def unknown_model(model: str) -> CallError:
    return CallError(StatusCode.NOT_FOUND, f"there is no model named {model[:200]!r}")


def _allowed(author: Author, before: Spec | None, after: Spec | None) -> Spec | None:
    if why_not := forbidden(author, before, after):
        raise CallError(StatusCode.PERMISSION_DENIED, why_not)
    if why_not := ownership.refusal(author, before, after):
        raise CallError(StatusCode.FAILED_PRECONDITION, why_not)
    return after


def _refused(refusal: rollbacks.Refusal) -> CallError:
    code = StatusCode.UNAVAILABLE if refusal.temporary else StatusCode.FAILED_PRECONDITION
    return CallError(code, refusal.reason)


def _unchanged(seen: Spec, spec: Spec) -> Spec:
    if spec != seen:
        raise CallError(StatusCode.ABORTED, f"{spec.name} was changed meanwhile. Try again.")
    return spec


async def _checked(specs: Iterable[Spec]) -> dict[str, Spec]:
    by_name: dict[str, Spec] = {}

    def check(spec: Spec) -> None:
        try:
            modelfile.check(spec)
            if by_name.setdefault(spec.name, spec) is not spec:
                raise ValueError("it is listed twice")
        except ValueError as error:
            fields = ", ".join(sorted({str(flaw.field[0]) for flaw in flaws(spec)})) or "name"
            summary = f"{cleaned(spec.name)} has an invalid {fields}"
            raise InvalidSpec(f"{spec.name[:200]!r}: {error}", summary) from None

    await in_slices(specs, check)
    return by_name


def _change(name: str, before: Spec | None, after: Spec | None) -> pb.ApplyResponse.Change:
    effect, changed = spec_diff.diff(before, after)
    warning = ownership.takeover(before, after)
    return pb.ApplyResponse.Change(model=name, outcome=effect, fields=changed, warning=warning)
