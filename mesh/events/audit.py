"""Decides what the audit record of a change or a refusal says, and who may read it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import chain, islice, zip_longest

from mesh import humanize, privacy
from mesh.events.acts import UserAct
from mesh.fleet import Fleet
from mesh.owners import Caller
from mesh.sources import without_credentials
from mesh.spec import Spec
from mesh.state import Event

APPLY, PRUNE = "apply", "prune"
DROPPED, MERGED = "dropped", "merged"  # The acts of records that only count others.
NAME_LENGTH = 128
DETAIL_LENGTH = 400
DETAILED = 200  # So many changes of one call get a record each. The rest share records.
NAMED = 200  # The models that the record of a refusal or a `warm` can name.
_ONE_BY_ONE = 10  # Such a call gets a record for each model only if it has no more than these.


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
    models: tuple[str, ...] = ()  # If it stands for several models, their names.
    former_owner: str = ""  # The owner from whom the change took the model.
    owners: tuple[str, ...] = ()  # Those of the `models`, in step, or of the ones that it counts.


@dataclass(slots=True)
class AuditedCall:
    """A call that asks for a change, while it runs."""

    actor: Actor
    act: str
    models: Sequence[str] = ()
    owners: Sequence[str] = ()  # Those whose records it is to change.
    objects: Mapping[str, str] = field(default_factory=dict)  # Kubernetes objects, by model.
    asked_owners: Mapping[str, str] = field(default_factory=dict)  # By model.
    node: str = ""  # The node that it is to drain.
    secret: str = field(default="", repr=False)  # The token that it came with.
    changes: Counter[str] = field(default_factory=Counter)  # Those made so far, by their act.
    is_in_doubt: bool = False  # It has sent etcd a change, and has had no answer.

    def owner_of(self, fleet: Fleet, model: str) -> str:
        """Only the admin's word counts for the owner of a model that does not exist."""
        if spec := fleet.specs.get(model):
            return spec.owner
        return self.asked_owners.get(model, "") if self.actor.token == Token.ADMIN else ""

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
            record = replace(record, actor=replace(actor, claimed_object=""))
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
    if len(call.models) + len(call.owners) > _ONE_BY_ONE:
        return _of_many(call, fleet, record)

    def about(model: str) -> AuditRecord:
        name, owner = _names(call, fleet, model)
        return replace(record, actor=call.actor_for(model), model=name, owner=owner)

    of_owners = (replace(record, owner=cleaned(owner, call.secret)) for owner in call.owners)
    return [*map(about, call.models), *of_owners] or [record]


def _of_many(call: AuditedCall, fleet: Fleet, record: AuditRecord) -> list[AuditRecord]:
    """Makes one record, which `as_seen` narrows for each owner. One for each would show the caller
    which of its names are private models. The owners take turns at the room for names."""
    by_owner: dict[str, list[str]] = {}
    for model in call.models:
        by_owner.setdefault(call.owner_of(fleet, model), []).append(model)
    in_turns = filter(None, chain.from_iterable(zip_longest(*by_owner.values())))
    named = sorted(_names(call, fleet, model) for model in islice(in_turns, NAMED))
    models, owners = tuple(name for name, _ in named), tuple(owner for _, owner in named)
    subjects = len(call.models) + len(call.owners)
    detail = ": ".join(filter(None, (f"{subjects} at once", record.detail)))
    record = replace(record, owner=owners[0] if owners and len(by_owner) == 1 else "")
    records = [replace(record, detail=detail, models=models, owners=owners)]
    if left := len(call.models) - len(models):
        detail = f"more models of one {call.act} than its record names"
        counts = Counter(owners)
        cut = (owner for owner, theirs in by_owner.items() if len(theirs) > counts[owner])
        owners = tuple(map(cleaned, islice(cut, NAMED)))
        records.append(replace(record, act=MERGED, detail=detail, count=left, owners=owners))
    return records


def _names(call: AuditedCall, fleet: Fleet, model: str) -> tuple[str, str]:
    """Returns the names of the model and of its owner, fit to be stored."""
    owner = call.owner_of(fleet, model)
    if model in fleet.specs:
        return model, owner
    return cleaned(model, call.secret), cleaned(owner, call.secret)


def as_seen(record: AuditRecord, fleet: Fleet, caller: Caller) -> AuditRecord | None:
    """Returns what the admin or an owner may read of a record. An owner reads its own acts, and
    those on what was then its own."""
    if caller.is_admin:
        return record
    me, actor = caller.owner, record.actor
    if not me or me not in (actor.owner, record.owner, record.former_owner, *record.owners):
        return None
    if record.owners:
        pairs = zip(record.models, record.owners, strict=False)
        mine = tuple(model for model, owner in pairs if owner == me)
        detail = record.detail if actor.owner == me else ""
        owner = me if me in record.owners else ""
        record = replace(record, owner=owner, detail=detail, models=mine, owners=())
    if actor.owner != me and (record.refused or record.owner != me):
        # The object may be another owner's, and its namespace would say whose.
        record = replace(record, actor=replace(actor, claimed_object=""))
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
