"""The state that the parts of the node machine share, and the effects that they have asked for."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

from mesh.fleet import Fleet, Slot
from mesh.footprint import Sizing
from mesh.node import effects
from mesh.node.effects import Effect
from mesh.node.local_copy import LocalCopy
from mesh.node.orders import moved
from mesh.spec import Spec
from mesh.state import Copy, CopyState, Node, Problem


class NodeSettings(NamedTuple):
    """The flags of `triton-mesh run` that the node's rules depend on."""

    memory_bytes: int  # 0 takes it from Triton's limit.
    max_loads: int
    load_timeout_s: float
    hung_after_s: float
    drain_timeout_s: float
    drain_linger_s: float
    restart_triton: bool
    gpu_memory_bytes: tuple[int, ...] | None = None  # None takes them from Triton's metrics.
    min_gpus: int = 0
    triton_metrics: str = ""


class StoreLink(NamedTuple):
    """How the node stands with etcd."""

    synced: bool = False  # Its view has been whole at least once.
    current: bool = False  # Its view follows etcd now.
    has_registered: bool = False


class Context:
    def __init__(self, settings: NodeSettings, fleet: Fleet, node: Node) -> None:
        self.settings, self.fleet, self.node = settings, fleet, node
        self.now = self.epoch_s = 0.0  # `now + epoch_s` is the time since the Unix epoch.
        self.link = StoreLink()
        self.effects: list[Effect] = []
        self.copies: dict[Slot, LocalCopy] = {}  # The copies that the node reports.
        self.held: dict[Slot, Copy] = {}  # Their records.
        self.resident: dict[LocalCopy, None] = {}  # The copies that Triton may have, also if stuck.
        self.in_transit: dict[LocalCopy, None] = {}  # Those of them that are coming or going.
        self.changed_slots: dict[Slot, None] = {}  # To be compared with their orders.
        self.orders_due = False

    def emit(self, effect: Effect) -> None:
        self.effects.append(effect)

    def log(self, level: Literal["info", "warning", "error"], message: str, **fields: Any) -> None:
        self.emit(effects.Log(level, message, fields))

    def describe(self, **fields: Any) -> None:
        """Change fields of the node's record."""
        if changed := {
            name: new for name, new in fields.items() if getattr(self.node, name) != new
        }:
            self.node = replace(self.node, **changed)
            self.emit(effects.Describe(changed))
            self.recheck_all()

    def recheck(self, *slots: Slot) -> None:
        """Have these slots compared with their orders, along with all that wait for a turn."""
        self.changed_slots.update(dict.fromkeys(slots))
        self.orders_due = True

    def recheck_all(self) -> None:
        self.recheck(*self.held, *self.fleet.ledger(self.node.id).orders)

    def report(self, local: LocalCopy, copy: Copy) -> None:
        """Give a copy a new record, and publish it unless the copy was reported gone."""
        if copy.state is not local.copy.state:
            self.log("info", f"copy is {copy.state}", model=copy.model, revision=copy.revision)
            if copy.state is CopyState.UNLOADING:
                self.in_transit[local] = None
        before, local.copy = local.copy, copy
        if copy.corrected != before.corrected:
            local.requests.learn(local.parts)
        if self.copies.get(local.slot) is local:
            self.held[local.slot] = copy
            self.emit(effects.Publish(copy))
            self.recheck(local.slot)

    def amend(self, local: LocalCopy, **fields: Any) -> None:
        if any(getattr(local.copy, name) != new for name, new in fields.items()):
            self.report(local, replace(local.copy, **fields))

    def withdraw(self, local: LocalCopy, problem: Problem, in_full: str = "") -> None:
        """Report a copy as failed, and have it cleared away. Its first failure stands."""
        copy = local.copy
        if copy.state in (CopyState.UNLOADING, CopyState.FAILED):
            return
        fault, cause = problem.fault, problem.cause
        self.log("warning", "copy has failed", model=copy.model, fault=fault, cause=cause)
        self.emit(effects.NoteError(local, "serving" if copy.served else "load", in_full or cause))
        self.emit(effects.StopSharing(local))
        if not copy.served:
            self.emit(effects.CountLoad(None))
        self.report(local, replace(moved(copy, CopyState.UNLOADING), problem=problem))

    def sizing(self, local: LocalCopy, copy: Copy | None = None) -> Sizing:
        """Size a copy with all that the mesh has learnt of its revision since the copy began."""
        model, revision = local.copy.model, local.revision
        spec = self.fleet.specs.get(model) or Spec(model, revision.recipe)
        if status := self.fleet.status(model):
            revision = status.revision(revision.id) or revision
            spec = status.spec_of(spec, revision.id)
        return Sizing.of_copy(spec, revision, self.node, copy or local.copy)
