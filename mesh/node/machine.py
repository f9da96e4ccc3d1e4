"""Puts the parts of the node together, and handles the events that bear on several of them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from mesh import killers
from mesh.files import UNFINISHED
from mesh.fleet import Fleet, Slot
from mesh.node import orders
from mesh.node.context import Context, NodeSettings, StoreLink
from mesh.node.departure import Departure
from mesh.node.effects import Effect, Prepare
from mesh.node.engines import EngineWatch
from mesh.node.inspections import Inspections
from mesh.node.lifecycle import Lifecycle
from mesh.node.load_shares import LoadShares
from mesh.node.local_copy import LocalCopy
from mesh.node.memory_watch import MemoryWatch, Sample
from mesh.node.meter import Meter
from mesh.node.orphans import Orphans
from mesh.node.requests import ResendTurns
from mesh.node.stall_watch import StallWatch
from mesh.notices import ModelNotice, NodeChanged, StatusChanged
from mesh.state import Copy, CopyState, Node, Part, Phase, Revision
from mesh.traffic import diagnosis
from mesh.traffic.diagnosis import Evidence, Suspicion, Verdict
from mesh.traffic.sequences import Step

_BUSY_PAUSE_S, _QUIET_PAUSE_S = 0.05, 0.1
_LOSSES_NOTED_S = 2.0


class NodeMachine:
    def __init__(self, settings: NodeSettings, fleet: Fleet, node: Node) -> None:
        self.context = context = Context(settings, fleet, node)
        self.copies = context.copies
        self.memory = MemoryWatch(context)
        self.lifecycle = Lifecycle(context, self.memory)
        self.stalls = StallWatch(context)
        self.engines = EngineWatch(context, self.memory)
        self.orphans = Orphans(context, self.memory)
        self.departure = Departure(context)
        self.meter = Meter(context)
        self.inspections = Inspections(context)
        self.load_shares = LoadShares(fleet)
        self.resend_turns = ResendTurns()

    def advance(self, now: float, since_epoch_s: float, link: StoreLink) -> list[Effect]:
        """Call this after any event, and otherwise after `pause_s`."""
        context = self.context
        context.now, context.epoch_s, context.link = now, since_epoch_s - now, link
        self.load_shares.advance(context.held, now)
        self.stalls.advance()
        self.lifecycle.advance()
        self.departure.advance()
        while context.orders_due and link.synced:
            self._follow_orders()
            self.lifecycle.advance()
        self.memory.advance()
        self.engines.advance()
        self.orphans.advance()
        self.inspections.advance()
        self.meter.advance()
        effects, context.effects = context.effects, []
        return effects

    @property
    def pause_s(self) -> float:
        if self.meter.has_backlog:
            return 0.0
        busy = self.context.in_transit or self.context.node.phase is not Phase.SERVING
        return _BUSY_PAUSE_S if busy else _QUIET_PAUSE_S

    # The planner's orders.

    def model_changed(self, notice: ModelNotice) -> bool:
        """A spec or a status has changed. Returns whether that bears on this node."""
        context, model = self.context, notice.model
        me, status = context.node.id, context.fleet.statuses.get(model)
        revisions = [a.revision for a in status.assignments if a.node == me] if status else []
        revisions += sorted(self.lifecycle.revisions.get(model, ()))
        if revisions or context.fleet.ledger(me).loading_alone:
            context.recheck(*((model, revision) for revision in revisions))
        if revisions:
            self.meter.model_changed(model)
        asked = isinstance(notice, StatusChanged) and self.inspections.status_changed(model)
        return asked or context.orders_due

    def node_changed(self, notice: NodeChanged) -> bool:
        """A node's record has changed. Returns whether that bears on this node."""
        context = self.context
        if notice.node == context.node.id:
            context.recheck_all()
        elif context.fleet.ledger(context.node.id).loading_alone:
            context.recheck()  # Whether a suspect may load depends on other nodes too.
        return context.orders_due

    def _follow_orders(self) -> None:
        context = self.context
        fleet, node, held = context.fleet, context.node, context.held
        slots, given = context.changed_slots, fleet.ledger(node.id).orders
        waiting = (slot for slot in slots if orders.unsettled(held.get(slot), given.get(slot)))
        context.changed_slots, context.orders_due = dict.fromkeys(waiting), False
        max_loads = context.settings.max_loads
        for action in orders.step(fleet, node, held, max_loads, slots, self.load_shares):
            copy = action.copy
            if isinstance(action, orders.Load):
                local = LocalCopy(copy, action.revision, context.now)
                context.emit(Prepare(local))
                self.lifecycle.begin(local)
            elif isinstance(action, orders.Renew):
                self.lifecycle.renew(self.copies[copy.model, copy.revision], copy)
            elif isinstance(action, orders.DropFailed):
                self.lifecycle.forget(self.copies[copy.model, copy.revision])
            else:
                context.report(self.copies[copy.model, copy.revision], copy)

    # Requests.

    def admits(self, local: LocalCopy, step: Step | None, joining: bool, now: float) -> bool:
        """Whether a copy takes a request. One that is leaving still takes the later steps of its
        sequences, and a request that is `joining` another which it has."""
        if step is None:
            return local.copy.state is CopyState.READY or joining
        if not step.start:
            return not local.copy.problem and local.requests.sequences.has(step.sequence, now)
        if not (local.is_ready or joining):
            return False
        model, own = local.slot
        for revision in self.lifecycle.revisions.get(model, set()) - {own}:
            self.copies[model, revision].requests.sequences.forget(step.sequence, now)
        return True

    def conclude(self, local: LocalCopy, suspicion: Suspicion, evidence: Evidence) -> Verdict:
        """Triton has been asked about an error. Withdraws the copy if that shows it to be lost."""
        verdict = diagnosis.verdict(suspicion, evidence)
        if problem := diagnosis.withdrawal(verdict, local.parts):
            self.context.withdraw(local, problem)
        if verdict is Verdict.BROKEN:
            self.orphans.process_died(local)
        return verdict

    # Triton's comings and goings.

    def triton_answers(self, sample: Sample, limit_bytes: int, now: float) -> str:
        """Learn the node's capacity, with Triton's limit unless `--memory` is set. Returns why the
        node must wait and ask again, if it must."""
        memory = self.memory
        memory.host_bytes = self.context.settings.memory_bytes or limit_bytes
        memory.gpus.note(sample.gauges, sample.trouble)
        if not (why_wait := memory.gpus.why_wait(now)):
            memory.describe()
        return why_wait

    def may_adopt(self, waited_s: float) -> bool:
        """Whether to look for copies in a Triton that has answered for so long.

        The planner answers a lost copy with an order to unload. A copy that turns out to be there
        after all must not be adopted while that order stands.
        """
        context, link = self.context, self.context.link
        unnoted = self.copies or context.fleet.ledger(context.node.id).orders
        return not (unnoted and link.has_registered and link.current) or waited_s >= _LOSSES_NOTED_S

    def found(
        self,
        model: str,
        revision: Revision,
        gpus: tuple[int, ...],
        *,
        whole: bool,
        loading: bool,
        has_files: bool,
    ) -> LocalCopy:
        """Describe a copy that Triton has from before, for `triton_is_up`. Unless it is `whole`,
        with every part ready and its files checked, it is to be unloaded."""
        state = CopyState.READY if whole else CopyState.UNLOADING
        copy = Copy(model, revision.id, self.context.node.id, state, helpers=revision.helpers)
        copy = replace(copy, served=whole, still_loading=loading, gpus=gpus, has_files=has_files)
        return LocalCopy(copy, revision, self.context.now)

    def triton_is_up(self, found: Mapping[LocalCopy, tuple[Part, ...]], sample: Sample) -> None:
        """Adopt the copies found, each with its parts as Triton has loaded them. The planner
        decides whether they stay."""
        context = self.context
        for local, corrected in found.items():
            context.report(local, copy := replace(local.copy, corrected=corrected))
            local.copy = replace(copy, reserved=context.sizing(local).memory())
            fields = {"model": copy.model, "revision": copy.revision, "state": copy.state}
            context.log("info", f"found a copy in {context.node.server_name}", **fields)
            self.lifecycle.begin(local)
        self.memory.take_in(sample)
        context.describe(triton_up=True)
        self.memory.describe()

    def audited(self, ready: Iterable[LocalCopy], loaded: Collection[str]) -> None:
        """Withdraw the copies that were `ready` before Triton listed its models, and lack one."""
        for local in ready:
            if not all(name in loaded for name in local.names.values()):
                self.conclude(local, Suspicion.NOT_SERVING, Evidence(loaded=False))

    def triton_lost(self, cause: str, now: float) -> None:
        context = self.context
        context.describe(triton_up=False)
        present = {
            local.slot: presence
            for local in context.resident
            if (presence := local.requests.presence(now))
        }
        loading = [copy for copy in context.held.values() if copy.state is CopyState.LOADING]
        inquest = killers.inquest(context.fleet, present, loading)
        server = context.node.server_name
        # The ready copies come first, so that the planner never tries a load again beside them.
        for local in sorted(context.resident, key=lambda local: not local.is_ready):
            self.lifecycle.triton_lost(local, inquest.problem(local.copy, cause, server))
        self.memory.start_afresh()

    # The model folder.

    def holds(self, slot: Slot) -> bool:
        """Whether a copy's folders must stay. Triton stops listing a model whose folder is gone."""
        leaving = (local.slot for local in self.context.in_transit)
        return slot in self.copies or slot in leaving

    def wants_files(self, slot: Slot) -> bool:
        """Whether a revision's files are worth keeping. While the source is being inspected all
        are, as the inspection may have brought files that the status has yet to name."""
        if (status := self.context.fleet.status(slot[0])) is None:
            return False
        known = (status.target, status.serving, *status.past)
        is_known = slot[1] == UNFINISHED or any(r and r.id == slot[1] for r in known)
        return is_known or bool(status.inspection)
