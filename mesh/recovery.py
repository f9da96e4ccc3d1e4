"""Who repairs an etcd that has lost records, and with what.

Every node remembers the owners, specs, deletions and statuses that it last saw, also on its disk.
A node that finds etcd wiped, or restored from a snapshot, says how recent its memory is. The node
with the most recent becomes the planner, and writes it back before it plans anything.

For each model and each owner, the later of two writes wins, and a deletion is a write. Repairs can
therefore be made in any order: a node that was down during one, and remembers more, makes another.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from mesh import rejections
from mesh.fleet import Fleet, Key, Kind, Record, key_of
from mesh.owners import Owner, OwnerDeletion
from mesh.spec import Deletion, Spec
from mesh.state import Node, Phase, Status

DELETIONS_KEPT_S = 90 * 86400.0
_TICK_S = 0.001


class Damage(Enum):
    """How the store relates to what a node remembers."""

    WIPED = auto()
    REWOUND = auto()  # It was restored from a snapshot.
    OUTDATED = auto()  # It was repaired from another memory than this node's.


@dataclass(frozen=True, slots=True)
class OwnerRecords:
    owners: Mapping[str, Owner] = field(default_factory=dict)
    deletions: Mapping[str, OwnerDeletion] = field(default_factory=dict)
    written_at: Mapping[str, float] = field(default_factory=dict)

    def changed_at(self, owner: str) -> float:
        """Returns when a user last wrote or deleted the owner's record, or -1 if none has."""
        if owner in self.owners:
            return self.written_at.get(owner, 0.0)
        return self.deletions[owner].at if owner in self.deletions else -1.0

    def next_time(self, owner: str, now: float) -> float:
        return max(now, self.changed_at(owner) + _TICK_S)


@dataclass(frozen=True, slots=True)
class Records:
    """The records that outlive every lease, as a node remembers them or as a store has them."""

    specs: Mapping[str, Spec]
    statuses: Mapping[str, Status]
    deletions: Mapping[str, Deletion]
    written_at: Mapping[str, float]  # When each spec was written. Release 0.1.0 leaves it at 0.
    of_owners: OwnerRecords = field(default_factory=OwnerRecords)

    def changed_at(self, model: str) -> float | None:
        """Returns when a user last wrote or deleted the model, or None if it is unknown."""
        if model in self.specs:
            return self.written_at.get(model, 0.0)
        return self.deletions[model].at if model in self.deletions else None

    def next_time(self, model: str, now: float) -> float:
        """Returns the time to give a change: after the last change, even if `now` is not."""
        return max(now, (self.changed_at(model) or 0.0) + _TICK_S)


def may_lead(fleet: Fleet, node: Node) -> bool:
    present = (other for other in fleet.nodes.values() if other.phase is not Phase.GONE)
    return all(other.remembers <= node.remembers for other in present)


def refuses_changes(fleet: Fleet, has_lost: bool) -> bool:
    """Whether a node turns users' changes away, because it knows that a repair is to come."""
    return has_lost or any(node.remembers for node in fleet.nodes.values())


def waits_for_others(fleet: Fleet, has_lost: bool) -> bool:
    """Whether a planner waits one lease before it gives a store its id, so that the other nodes can
    register and say whether they remember more. Copies in a store with no id were there before it.
    """
    return has_lost or any(fleet.ledger(node).copies for node in fleet.nodes)


def expired_deletions(fleet: Fleet, now: float) -> list[Key]:
    deletions: tuple[Deletion | OwnerDeletion, ...]
    deletions = (*fleet.deletions.values(), *fleet.owner_deletions.values())
    return [key_of(each) for each in deletions if each.at < now - DELETIONS_KEPT_S]


def repairs(ours: Records, store: Records, damage: Damage) -> dict[Key, Record | None]:
    """Returns the records to write back, in order. None deletes a record.

    A node that remembers nothing serves what it sees arrive. Owners therefore come before models,
    and a write that ends an owner's privacy comes after the deletions of its models.
    """
    first: dict[Key, Record | None] = {}
    last: dict[Key, Record | None] = {}
    for key, record in owner_repairs(ours.of_owners, store.of_owners).items():
        kept, stored = (each.of_owners.owners.get(key.owner) for each in (ours, store))
        publishes = stored and stored.private and not (kept and kept.private)
        (last if publishes else first)[key] = record
    return first | _model_repairs(ours, store, damage) | last


def owner_repairs(ours: OwnerRecords, store: OwnerRecords) -> dict[Key, Record | None]:
    writes: dict[Key, Record | None] = {}
    for name in sorted({*ours.owners, *ours.deletions}):
        if ours.changed_at(name) > store.changed_at(name):
            if name not in ours.owners:
                writes[Key(Kind.OWNER_DELETION, owner=name)] = ours.deletions[name]
            if name in ours.owners or name in store.owners:
                writes[Key(Kind.OWNER, owner=name)] = ours.owners.get(name)
    return writes


def _model_repairs(ours: Records, store: Records, damage: Damage) -> dict[Key, Record | None]:
    writes: dict[Key, Record | None] = {}
    for model in sorted({*ours.specs, *ours.deletions, *store.specs}):
        stored = store.statuses.get(model)
        if ours_wins := _ours_wins(ours, store, damage, model):
            spec, deletion = ours.specs.get(model), ours.deletions.get(model)
            if deletion and not spec and deletion != store.deletions.get(model):
                writes[Key(Kind.DELETION, model)] = deletion
            if (spec, ours.changed_at(model)) != (store.specs.get(model), store.changed_at(model)):
                if spec or model in store.specs:
                    writes[Key(Kind.SPEC, model)] = spec
            status = _status(ours.statuses.get(model), stored, damage) if spec else stored
        else:
            status = stored or (ours.statuses.get(model) if model in store.specs else None)
        kept, lost = (ours, store) if ours_wins else (store, ours)
        if status and _answers_another_spec(status, kept, lost):
            status = replace(status, generation=0)
        if status != stored:
            writes[Key(Kind.STATUS, model)] = status
    return writes


def _answers_another_spec(status: Status, kept: Records, lost: Records) -> bool:
    """Two histories can give one generation to different specs. The planner would then take the
    status of the spec that has lost for an answer to the one that is kept."""
    spec, theirs = kept.specs.get(status.model), lost.statuses.get(status.model)
    if not (spec and theirs) or lost.specs.get(status.model) in (None, spec):
        return False
    return status != kept.statuses.get(status.model) and status.generation == spec.generation


def _ours_wins(ours: Records, store: Records, damage: Damage, model: str) -> bool:
    """The later write wins. Without times, a wiped store's spec wins and a snapshot's loses."""
    our_time, their_time = ours.changed_at(model), store.changed_at(model)
    if their_time is None:
        return True
    if our_time is None:
        return damage is Damage.REWOUND and not their_time
    if their_time and their_time != our_time:
        return our_time > their_time
    return damage is not Damage.WIPED or ours.specs.get(model) == store.specs.get(model)


def _status(remembered: Status | None, stored: Status | None, damage: Damage) -> Status | None:
    """Picks the status to keep. One that was planned after the loss shows where copies are, so it
    stays, and only gains the remembered rejections."""
    if stored is None or damage is Damage.REWOUND:
        return remembered
    if remembered is None or remembered.uid != stored.uid:
        return stored
    if remembered.last_retry > stored.last_retry:  # It may have lifted one of the stored ones.
        return replace(stored, rejected=remembered.rejected, last_retry=remembered.last_retry)
    known = {each.fingerprint for each in stored.rejected}
    missed = (each for each in remembered.rejected if each.fingerprint not in known)
    return replace(stored, rejected=(*missed, *stored.rejected)[-rejections.REMEMBERED :])
