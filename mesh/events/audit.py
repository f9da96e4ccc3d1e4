"""Decides what the audit record of a change or a refusal says, and who may read it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from mesh import humanize, privacy
from mesh.events.acts import UserAct
from mesh.fleet import Fleet
from mesh.owners import Caller
from mesh.sources import without_credentials
from mesh.spec import Spec
from mesh.state import Event

APPLY, PRUNE = "apply", "prune"
NAME_LENGTH = 128
DETAIL_LENGTH = 400
DETAILED = 200  # So many changes of one call get a record each. The rest share records.
_REFUSED_BY_NAME = 10  # A refused call that names more models gets one record.


class Token(StrEnum):
    ADMIN = "admin"
    OWNER = "owner"
    INFERENCE = "inference"
    WRONG = "wrong"
    NONE = "none"


class Door(StrEnum):
    """The way by which a change has come."""

    COMMAND = "command"  # The admin API, which the commands and the Python API call.
    CONTROLLER = "controller"  # The same, if the call names a Kubernetes object.
    PAGE = "page"
    TRITON_API = "triton-api"  # Triton's load or unload, over gRPC or REST.


@dataclass(frozen=True, slots=True)
class Actor:
    """Who has asked for a change, and from where. Only the client vouches for the claims."""

    token: str = ""  # admin, owner, inference, wrong or none
    owner: str = ""  # The owner whose token it was.
    fingerprint: str = ""  # It tells that owner's tokens apart.
    address: str = ""  # The other end of the connection.
    via: str = ""  # command, controller, page or triton-api
    node: str = ""  # The node that took the call.
    claimed_user: str = ""  # As in "alice@laptop".
    claimed_program: str = ""
    claimed_object: str = ""  # The Kubernetes object.


@dataclass(frozen=True, slots=True)
class AuditRecord:
    at: float
    act: str
    actor: Actor
    model: str = ""  # Empty if it is about a node, an owner's record, or many models.
    owner: str = ""  # The owner of that model, or the one whose record it is about.
    detail: str = ""
    refused: str = ""  # The gRPC status that the caller got. Empty if the change was made.
    count: int = 1  # The changes or calls that it stands for.
    models: tuple[str, ...] = ()  # If it stands for changes of several models, their names.
    former_owner: str = ""  # The owner from whom the change took the model.


@dataclass(slots=True)
class AuditedCall:
    """A call that asks for a change, while it runs."""

    actor: Actor
    act: str
    models: Sequence[str] = ()
    owners: Sequence[str] = ()  # Those whose records it is to change.
    objects: Mapping[str, str] = field(default_factory=dict)  # Kubernetes objects, by model.
    node: str = ""  # The node that it is to drain.
    secret: str = field(default="", repr=False)  # The token that it came with.
    changes: Counter[str] = field(default_factory=Counter)  # Those made so far, by their act.

    def actor_for(self, model: str) -> Actor:
        if not (claimed := self.objects.get(model)):
            return self.actor
        claimed = cleaned(claimed, self.secret)
        return replace(self.actor, via=Door.CONTROLLER, claimed_object=claimed)


def cleaned(text: str, secret: str = "", length: int = NAME_LENGTH) -> str:
    """Returns a caller's text as one short line, without its token or a URL's credentials."""
    if len(secret) >= 8:  # A shorter one could be part of any word.
        text = text.replace(secret, "[token]")
    if len(text) > 16 * length:  # A cut could part a password from the signs that give it away.
        return f"({len(text)} characters)"
    text = humanize.shortened(without_credentials(text), length)
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def of_changes(
    call: AuditedCall, events: Sequence[Event], fleet: Fleet, specs: Mapping[str, Spec | None]
) -> list[AuditRecord]:
    """Describes one transaction, from its events and the `specs` that it is about to write."""
    alike: dict[tuple[str, str, str, int], list[Event]] = {}
    for number, event in enumerate(events, call.changes.total()):
        before, after = fleet.specs.get(event.model), specs.get(event.model)
        owner = spec.owner if (spec := after or before) else event.owner
        former_owner = before.owner if before and before.owner != owner else ""
        act = call.act
        if act == APPLY:
            act = PRUNE if event.act == UserAct.DELETE else event.act
        alike.setdefault((act, owner, former_owner, min(number, DETAILED)), []).append(event)
    records = []
    for (act, owner, former_owner, _), (first, *others) in alike.items():
        detail = cleaned(first.reason, call.secret, DETAIL_LENGTH)
        actor = call.actor_for(first.model)
        record = AuditRecord(first.at, act, actor, first.model, owner, detail)
        if others:
            models = tuple(event.model for event in (first, *others))
            detail = f"{len(models)} models of one call, such as {first.model}: {detail}"
            record = replace(record, model="", detail=detail, count=len(models), models=models)
        records.append(replace(record, former_owner=former_owner) if former_owner else record)
    return records


def of_call(
    call: AuditedCall, fleet: Fleet, now: float, detail: str = "", refused: str = ""
) -> list[AuditRecord]:
    """Describes a call that was refused, or whose change is not stored, as that of a drain."""
    if call.node:
        detail = ": ".join(filter(None, (f"of {cleaned(call.node, call.secret)}", detail)))
    detail = cleaned(detail, call.secret, DETAIL_LENGTH)
    record = AuditRecord(now, call.act, call.actor, detail=detail, refused=refused)
    subjects = len(call.models) + len(call.owners)
    if refused and subjects > _REFUSED_BY_NAME:
        return [replace(record, detail=f"{subjects} at once: {detail}")]

    def about(model: str) -> AuditRecord:
        owner = spec.owner if (spec := fleet.specs.get(model)) else ""
        name = model if spec else cleaned(model, call.secret)
        return replace(record, actor=call.actor_for(model), model=name, owner=owner)

    of_owners = (replace(record, owner=cleaned(owner, call.secret)) for owner in call.owners)
    return [*map(about, call.models[:DETAILED]), *of_owners, *_rest(record, call)] or [record]


def _rest(record: AuditRecord, call: AuditedCall) -> Iterable[AuditRecord]:
    if (count := len(call.models) - DETAILED) > 0:
        yield replace(record, detail=f"{count} more models of one call", count=count)


def as_seen(record: AuditRecord, fleet: Fleet, caller: Caller) -> AuditRecord | None:
    """Returns what the admin or an owner may read of a record. An owner reads its own acts, and
    those on what was then its own."""
    if caller.is_admin:
        return record
    me, actor = caller.owner, record.actor
    if not me or me not in (actor.owner, record.owner, record.former_owner):
        return None
    if record.owner != me:  # Even an empty owner must not tell a private model from a missing one.
        detail = record.detail if actor.owner == me else "given to another owner"
        record = replace(record, owner="", detail=detail)
    if record.former_owner not in ("", me):
        record = replace(record, former_owner="")
    if record.refused and actor.owner != me:  # The reason may name the call's other models.
        record = replace(record, detail="")
    if not privacy.may_see_owner(fleet, caller, actor.owner):
        record = replace(record, actor=Actor(actor.token, via=actor.via, node=actor.node))
    return record
