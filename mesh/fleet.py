"""One node's picture of the mesh: the frozen records, indexed for the decisions that read them.

Only `Fleet.apply` and the two `forget` methods change it. Decisions take it as read-only.
"""

from bisect import insort
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping
from copy import copy as shallow_copy
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from mesh.ledgers import Holding, NodeLedger, OwnerLedger, quota_of
from mesh.ledgers import Slot as Slot
from mesh.owners import Owner, OwnerDeletion
from mesh.spec import Deletion, Spec
from mesh.state import Copy, Finding, Memory, ModelState, Node, Phase, Status, Usage

LAPSED_KEPT_S = 300.0
_FORGOTTEN_AT_ONCE = 16

Record = Spec | Deletion | Status | Node | Copy | Usage | Finding | Owner | OwnerDeletion

Shape = tuple[
    tuple[int, ...], int
]  # A node's GPUs and processes, which decide a copy's size there.


class Kind(StrEnum):
    SPEC = "spec"
    DELETION = "deletion"
    STATUS = "status"
    NODE = "node"
    COPY = "copy"
    USAGE = "usage"
    FINDING = "finding"
    OWNER = "owner"
    OWNER_DELETION = "owner_deletion"


OF_OWNERS = (Kind.OWNER, Kind.OWNER_DELETION)
LASTING = (*OF_OWNERS, Kind.SPEC, Kind.DELETION, Kind.STATUS)  # These outlive every lease.


class Key(NamedTuple):
    kind: Kind
    model: str = ""
    node: str = ""
    revision: str = ""
    owner: str = ""

    @property
    def name(self) -> str:
        """The model or the owner that a record of a `LASTING` kind is about."""
        return self.model or self.owner


Change = tuple[Key, Record | None]


def key_of(record: Record) -> Key:
    match record:
        case Spec():
            return Key(Kind.SPEC, record.name)
        case Deletion():
            return Key(Kind.DELETION, record.model)
        case Status():
            return Key(Kind.STATUS, record.model)
        case Node():
            return Key(Kind.NODE, node=record.id)
        case Copy():
            return Key(Kind.COPY, record.model, record.node, record.revision)
        case Usage():
            return Key(Kind.USAGE, record.model, record.node)
        case Finding():
            return Key(Kind.FINDING, record.model, record.node)
        case Owner():
            return Key(Kind.OWNER, owner=record.name)
        case OwnerDeletion():
            return Key(Kind.OWNER_DELETION, owner=record.owner)


@dataclass(frozen=True, slots=True)
class Lapse:
    """A node that is no longer registered, with the copies that it may still be serving."""

    node: Node
    at: float
    copies: tuple[Copy, ...]


@dataclass(slots=True)
class Touched:
    """The models and nodes that a batch of changes affects."""

    models: set[str] = field(default_factory=set)
    nodes: set[str] = field(default_factory=set)  # They joined, left, changed or are overfull.
    owners: set[str] = field(default_factory=set)  # Their limits have changed.
    crossed: set[str] = field(default_factory=set)  # Owners that went over or under their quotas.
    room_freed: bool = False
    only_used: set[str] = field(default_factory=set)  # Those `models` of which only usage changed.


_EMPTY_LEDGER = NodeLedger()
_NO_MODELS = OwnerLedger()


class Demand(NamedTuple):
    """A model's usage on all nodes together."""

    concurrency: float = 0.0
    waiting: int = 0  # Nodes at which callers wait.


_NO_DEMAND = Demand()


class Fleet:
    def __init__(self, since: float = 0.0) -> None:
        self.since = since  # When the view began. Nothing is known of earlier times.
        self.specs: dict[str, Spec] = {}
        self.deletions: dict[str, Deletion] = {}
        self.statuses: dict[str, Status] = {}
        self.owners: dict[str, Owner] = {}
        self.owner_deletions: dict[str, OwnerDeletion] = {}
        # Until a node has read the mesh, the only models that it knows to be public. Then None.
        self.known_public: frozenset[str] | None = None
        self.nodes: dict[str, Node] = {}
        self.node_ids: list[str] = []
        self.zones: dict[str, tuple[str, ...]] = {}  # Sorted node ids. Those with none are in "".
        self.shapes: dict[Shape, tuple[str, ...]] = {}  # Sorted node ids.
        self.overfull_nodes: set[str] = set()
        self.restarting_nodes: dict[str, Node] = {}  # They are getting a new Triton.
        self.installing_nodes: set[str] = set()  # They have --package-index.
        self.guarded_nodes: set[str] = set()  # They have --owner-tokens.
        self.outdated_nodes: set[str] = set()  # They run 0.1.0. Those that have lapsed count too.
        self.lapsed: dict[str, Lapse] = {}
        self.lapse_times: deque[float] = deque(maxlen=8)
        self.lowest_priority = 0
        self.model_states: Counter[ModelState] = Counter()
        self._priorities: Counter[int] = Counter()
        self._suited: dict[tuple[object, ...], tuple[str, ...]] = {}
        self._ledgers: dict[str, NodeLedger] = {}
        self._owner_ledgers: dict[str, OwnerLedger] = {}
        self._charged_to: dict[str, str] = {}  # The owner whose ledger has each model's holding.
        self._copies: dict[str, dict[Key, Copy]] = {}
        self._lapsed_copies: dict[str, dict[Key, Copy]] = {}
        self._usage: dict[str, dict[Key, Usage]] = {}
        self._demand: dict[str, Demand] = {}
        self._findings: dict[str, dict[Key, Finding]] = {}

    def detached(self) -> "Fleet":
        """Returns a fleet with the same records. A change of one does not show in the other."""
        other = Fleet()
        vars(other).update((name, shallow_copy(value)) for name, value in vars(self).items())
        other._ledgers = {node: ledger.detached() for node, ledger in self._ledgers.items()}
        other._owner_ledgers = {name: each.detached() for name, each in self._owner_ledgers.items()}
        return other

    @property
    def has_zones(self) -> bool:
        """Whether the registered nodes name at least two zones."""
        return len(self.zones) - ("" in self.zones) > 1

    def zone_of(self, node: str) -> str:
        return found.zone if (found := self.last_known(node)) else ""

    def suited_in(self, zone: str, spec: Spec, gpu_count: int, format: str) -> tuple[str, ...]:
        """Lists the zone's nodes that may run the model, and have so many GPUs and any `format`.
        Models that ask for the same share one list, until a node or an owner changes."""
        key = zone, spec.node_labels, spec.owner, gpu_count, format
        if key not in self._suited:
            self._suited[key] = tuple(
                node.id
                for node in map(self.nodes.__getitem__, self.zones[zone])
                if self.may_run(spec, node) and len(node.capacity.gpu_bytes) >= gpu_count
                if not format or format in node.formats
            )
        return self._suited[key]

    def ledger(self, node: str) -> NodeLedger:
        return self._ledgers.get(node, _EMPTY_LEDGER)

    def owner(self, name: str) -> Owner:
        """Returns the owner's record, or the defaults if it has none."""
        return self.owners.get(name) or Owner(name)

    def owner_ledger(self, owner: str) -> OwnerLedger:
        return self._owner_ledgers.get(owner, _NO_MODELS)

    def reserved_by(self, owner: str) -> Memory:
        """Pools the assignments of an owner's models, but for those that are ordered to unload."""
        return self.owner_ledger(owner).reserved

    def models_of(self, owner: str) -> Collection[str]:
        return self.owner_ledger(owner).models.keys()

    def owners_with_models(self) -> list[str]:
        """Lists them whether or not they have a record. "" stands for the models with no owner."""
        return sorted(name for name, ledger in self._owner_ledgers.items() if ledger.models)

    def priority_of(self, spec: Spec) -> int:
        """Returns the priority that counts, which is at most what the owner's record allows."""
        record = self.owners.get(spec.owner)
        return int(min(spec.priority, record.priority_cap)) if record else spec.priority

    def labels_of(self, spec: Spec) -> list[str]:
        """Lists the labels that a node must have to run the model: its own and its owner's."""
        return sorted({*spec.node_labels, *self.owner(spec.owner).node_labels})

    def kept_for(self, node: Node) -> str:
        """A node labelled owner=NAME runs only that owner's models, if the owner has a record."""
        return name if self.owners and (name := node.named_owner) in self.owners else ""

    def may_run(self, spec: Spec, node: Node) -> bool:
        """Whether the labels of the model, of its owner and of the node let the model run there."""
        return node.matches(spec) and (not self.owners or self.is_open_to(spec.owner, node))

    def is_open_to(self, owner: str, node: Node) -> bool:
        record = self.owners.get(owner)
        if record and not all(label in node.labels for label in record.node_labels):
            return False
        return self.kept_for(node) in ("", owner)

    def last_known(self, node: str) -> Node | None:
        lapse = self.lapsed.get(node)
        return lapse.node if lapse else self.nodes.get(node)

    def copy(self, model: str, node: str, revision: str) -> Copy | None:
        """Returns a copy only if its node is registered, which a node does after its copies."""
        return self.ledger(node).copies.get((model, revision)) if node in self.nodes else None

    def copies(self, model: str) -> list[Copy]:
        nodes = self.nodes
        return [c for c in _values(self._copies, model) if c.node in nodes]

    def lapsed_copies(self, model: str) -> Iterable[Copy]:
        return _values(self._lapsed_copies, model)

    def usage(self, model: str) -> Iterable[Usage]:
        return _values(self._usage, model)

    def demand(self, model: str) -> Demand:
        return self._demand.get(model, _NO_DEMAND)

    def usage_keys(self) -> list[Key]:
        return [key for entries in self._usage.values() for key in entries]

    def forget_usage(self) -> None:
        self._usage, self._demand = {}, {}

    def findings(self, model: str) -> Iterable[Finding]:
        return _values(self._findings, model)

    def status(self, model: str) -> Status | None:
        """Returns the model's status, unless that is left from a deleted model of the same name."""
        spec, status = self.specs.get(model), self.statuses.get(model)
        return status if spec and status and status.uid == spec.recipe.uid else None

    def models(self) -> list[str]:
        """Lists every model that the planner may have to act on. A name may repeat."""
        return [*self.specs, *self.statuses, *self._copies]

    def lasting(self, kind: Kind) -> Mapping[str, Record]:
        """Returns the records of one of the `LASTING` kinds, by `Key.name`."""
        kinds: dict[Kind, Mapping[str, Record]] = {
            Kind.SPEC: self.specs,
            Kind.DELETION: self.deletions,
            Kind.STATUS: self.statuses,
            Kind.OWNER: self.owners,
            Kind.OWNER_DELETION: self.owner_deletions,
        }
        return kinds[kind]

    def lasting_keys(self) -> list[Key]:
        return [
            Key(kind, owner=name) if kind in OF_OWNERS else Key(kind, name)
            for kind in LASTING
            for name in self.lasting(kind)
        ]

    def pools(self) -> dict[str, list[Node]]:
        pools: dict[str, list[Node]] = {}
        for node in self.nodes.values():
            pools.setdefault(node.pool, []).append(node)
        return pools

    def are_at_rest(self, nodes: Iterable[Node]) -> bool:
        """Whether each of these nodes takes copies and none is loading one."""
        return all(node.takes_copies and not self.ledger(node.id).loading for node in nodes)

    def apply(self, changes: Iterable[Change], now: float) -> Touched:
        """Applies the changes of one etcd transaction."""
        touched = Touched()
        # A lease takes a node and its copies at once: note the lapse while they are still here.
        for key, record in sorted(changes, key=_order):
            if key.kind is Kind.NODE:
                assert record is None or isinstance(record, Node)
                self._set_node(key.node, record, now)
                self._check_room(key.node)
                touched.nodes.add(key.node)
                touched.room_freed = True
                continue
            if key.kind is Kind.OWNER:
                assert record is None or isinstance(record, Owner)
                self._set_owner(key.owner, record, touched)
                continue
            if key.kind is Kind.OWNER_DELETION:
                assert record is None or isinstance(record, OwnerDeletion)
                _store(self.owner_deletions, key.owner, record)
                continue
            if key.kind is not Kind.USAGE:
                touched.only_used.discard(key.model)
            elif key.model not in touched.models:
                touched.only_used.add(key.model)
            touched.models.add(key.model)
            self._set(key, record, touched)
        return touched

    def forget_lapsed(self, now: float) -> Touched:
        touched = Touched()
        for node, lapse in list(islice(self.lapsed.items(), _FORGOTTEN_AT_ONCE)):  # Oldest first.
            if now - lapse.at > LAPSED_KEPT_S:
                self._end_lapse(node)
                self.guarded_nodes.discard(node)
                self.outdated_nodes.discard(node)
                touched.models.update(copy.model for copy in lapse.copies)
                touched.room_freed = True  # Models that only it could run have waited for it.
                if not self.ledger(node).models():
                    self._ledgers.pop(node, None)
        return touched

    def _set(self, key: Key, record: Any, touched: Touched) -> None:
        """Stores a record of the key's kind, or removes it if `record` is None."""
        match key.kind:
            case Kind.SPEC:
                self._set_spec(key.model, record, touched)
            case Kind.DELETION:
                _store(self.deletions, key.model, record)
            case Kind.STATUS:
                self._set_status(key.model, record, touched)
            case Kind.COPY:
                _index(self._copies, key, record)
                ledger = self._open_ledger(key.node) if record else self.ledger(key.node)
                _store(ledger.copies, (key.model, key.revision), record)
            case Kind.USAGE:
                self._set_usage(key, record)
            case Kind.FINDING:
                _index(self._findings, key, record)

    def _set_usage(self, key: Key, usage: Usage | None) -> None:
        concurrency, waiting = self.demand(key.model)
        if old := self._usage.get(key.model, {}).get(key):
            concurrency, waiting = concurrency - old.concurrency, waiting - old.waiting
        if usage:
            concurrency, waiting = concurrency + usage.concurrency, waiting + usage.waiting
        _index(self._usage, key, usage)
        if key.model in self._usage:
            self._demand[key.model] = Demand(round(concurrency, 6), waiting)
        else:
            self._demand.pop(key.model, None)

    def _set_spec(self, model: str, spec: Spec | None, touched: Touched) -> None:
        old = self.specs.get(model)
        _store(self.specs, model, spec)
        if old:
            del self._owner_ledgers[old.owner].models[model]
        if spec:
            self._open_owner_ledger(spec.owner).models[model] = None
        if old:
            self._close_if_empty(old.owner)
        self._charge(model, touched)
        self._rank(model, self.priority_of(old) if old else None, touched)

    def _set_owner(self, name: str, record: Owner | None, touched: Touched) -> None:
        old, before = self.owners.get(name), {}
        if (old and old.priority_cap) != (record and record.priority_cap):
            before = {model: self.priority_of(self.specs[model]) for model in self.models_of(name)}
        _store(self.owners, name, record)
        self._suited.clear()
        for model, priority in before.items():
            if priority != self.priority_of(self.specs[model]):
                self._rank(model, priority, touched)
        if (old is None) != (record is None):
            touched.nodes.update(n.id for n in self.nodes.values() if n.named_owner == name)
        touched.owners.add(name)
        touched.room_freed = True

    def _rank(self, model: str, before: int | None, touched: Touched) -> None:
        """Notes a model's priority. `before` is None if it had no spec."""
        spec = self.specs.get(model)
        after = self.priority_of(spec) if spec else None
        if after is not None:
            self._priorities[after] += 1
        if before is not None:
            self._priorities -= Counter([before])
            touched.room_freed |= after not in (None, before)
        self.lowest_priority = min(self._priorities, default=0)
        if after not in (None, before or 0):
            self._set_status(model, self.statuses.get(model), touched)  # The ledgers note it.

    def _set_status(self, model: str, status: Status | None, touched: Touched) -> None:
        before: dict[str, tuple[Memory, int, int]] = {}
        if old := self.statuses.pop(model, None):
            self.model_states[old.state] -= bool(old.uid)
            for order in old.assignments:
                ledger = self._ledgers[order.node]
                before.setdefault(order.node, (ledger.kept, len(ledger.spare), ledger.loading))
                ledger.strike(model, order)
            if old.inspection:
                del self._ledgers[old.inspection.node].inspections[model]
        if status:
            self.statuses[model] = status
            self.model_states[status.state] += bool(status.uid)
            spec = self.specs.get(model)
            spare = spec is not None and status.wanted > spec.min_copies
            for order in status.assignments:
                ledger = self._open_ledger(order.node)
                ledger.enter(model, order, spare, self.priority_of(spec) if spec else 0)
                if not order.ready_at:
                    touched.models.update(ledger.clashes_with(order))
                if self._check_room(order.node):
                    touched.nodes.add(order.node)
            if status.inspection:
                self._open_ledger(status.inspection.node).inspections[model] = status.inspection
        self._charge(model, touched)
        for node, (kept, spares, loading) in before.items():
            ledger = self._ledgers[node]
            self._check_room(node)
            touched.room_freed |= not kept.fits(ledger.kept) or len(ledger.spare) > spares
            touched.room_freed |= (
                ledger.loading < loading
            )  # A finished load may make a copy evictable.
            if node in self.nodes and not kept.fits(self.nodes[node].capacity):
                touched.nodes.add(node)

    def _charge(self, model: str, touched: Touched) -> None:
        """Enters what a model reserves in its owner's ledger. The copies of a deleted model count
        for the owner that it had."""
        status, before = self.statuses.get(model), self._charged_to.pop(model, "")
        spec = self.specs[model] if self.status(model) else None
        owner = spec.owner if spec else before
        priority = self.priority_of(spec) if spec else 0
        holding = Holding.of(status, spec, priority) if status else None
        if owner != before:
            self._hold(before, model, None, touched)
        self._hold(owner, model, holding, touched)
        if holding:
            self._charged_to[model] = owner

    def _hold(self, owner: str, model: str, holding: Holding | None, touched: Touched) -> None:
        if self.owner_ledger(owner).holdings.get(model) == holding:
            return
        quota = quota_of(record) if (record := self.owners.get(owner)) else None
        before = quota and self.owner_ledger(owner).fit(quota)
        self._open_owner_ledger(owner).enter(model, holding)
        self._close_if_empty(owner)
        if quota:
            touched.room_freed = True  # If it is less, a blocked model's numbers have changed.
            if self.owner_ledger(owner).fit(quota) != before:
                touched.crossed.add(owner)

    def _set_node(self, node_id: str, node: Node | None, now: float) -> None:
        self._suited.clear()
        old = self.nodes.get(node_id)
        _regroup(self.zones, node_id, old.zone if old else None, node.zone if node else None)
        _regroup(self.shapes, node_id, _shape(old), _shape(node))
        self.restarting_nodes.pop(node_id, None)
        self.installing_nodes.discard(node_id)
        if node:
            _mark(self.guarded_nodes, node_id, node.has_owner_tokens)
            _mark(self.outdated_nodes, node_id, node.is_outdated and node.phase is not Phase.GONE)
        if node and node.installs_packages:
            self.installing_nodes.add(node_id)
        if node and node.restarting:
            self.restarting_nodes[node_id] = node
        if node:
            if node_id not in self.nodes:
                insort(self.node_ids, node_id)
            self.nodes[node_id] = node
            self._end_lapse(node_id)
        elif last := self.nodes.pop(node_id, None):
            self.node_ids.remove(node_id)
            copies: tuple[Copy, ...] = ()
            if last.phase is not Phase.GONE:
                copies = tuple(self.ledger(node_id).copies.values())
                self.lapse_times.append(now)
            self.lapsed[node_id] = Lapse(last, now, copies)
            for copy in copies:
                _index(self._lapsed_copies, key_of(copy), copy)

    def _check_room(self, node_id: str) -> bool:
        """Updates `overfull_nodes`, and returns whether this node is among them."""
        node = self.nodes.get(node_id)
        if node and not self.ledger(node_id).kept.fits(node.capacity):
            self.overfull_nodes.add(node_id)
            return True
        self.overfull_nodes.discard(node_id)
        return False

    def _end_lapse(self, node: str) -> None:
        if lapse := self.lapsed.pop(node, None):
            for copy in lapse.copies:
                _index(self._lapsed_copies, key_of(copy), None)

    def _open_ledger(self, node: str) -> NodeLedger:
        if node not in self._ledgers:
            self._ledgers[node] = NodeLedger()
        return self._ledgers[node]

    def _open_owner_ledger(self, owner: str) -> OwnerLedger:
        if owner not in self._owner_ledgers:
            self._owner_ledgers[owner] = OwnerLedger()
        return self._owner_ledgers[owner]

    def _close_if_empty(self, owner: str) -> None:
        ledger = self._owner_ledgers[owner]
        if not (ledger.models or ledger.holdings):
            del self._owner_ledgers[owner]


K = TypeVar("K")
T = TypeVar("T")


def _order(change: Change) -> int:
    key, record = change
    if key.kind is Kind.NODE:
        return 0 if record is None else 3
    return 1 if key.kind is Kind.SPEC else 2


def _values(index: Mapping[str, Mapping[Key, T]], model: str) -> Iterable[T]:
    records = index.get(model)
    return records.values() if records else ()


def _shape(node: Node | None) -> Shape | None:
    return (node.whole.gpu_bytes, node.processes) if node else None


def _regroup(groups: dict[K, tuple[str, ...]], node: str, old: K | None, new: K | None) -> None:
    if old == new:
        return
    if old is not None:
        _store(groups, old, tuple(each for each in groups[old] if each != node))
    if new is not None:
        groups[new] = tuple(sorted((*groups.get(new, ()), node)))


def _mark(names: set[str], name: str, is_member: bool) -> None:
    names.add(name) if is_member else names.discard(name)


def _store(records: dict[K, T], key: K, record: T | None) -> None:
    if record:
        records[key] = record
    else:
        records.pop(key, None)


def _index(index: dict[str, dict[Key, T]], key: Key, record: T | None) -> None:
    """Stores or removes a record under its model. A model with no records has no entry.

    The model's entry is replaced and never changed, as a detached fleet may share it.
    """
    records = index[key.model] = index.get(key.model, {}).copy()
    _store(records, key, record)
    if not records:
        del index[key.model]
