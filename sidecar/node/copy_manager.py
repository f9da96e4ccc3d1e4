"""The copies on this node: carries out `mesh.node.step`, and reports what is really here."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace

from mesh import node as rules
from mesh.fleet import Slot, key_of
from mesh.footprint import footprint
from mesh.notices import ModelNotice, NodeChanged, SpecChanged, StatusChanged
from mesh.spec import Spec
from mesh.state import Copy, CopyState, Part, Revision
from mesh.traffic.diagnosis import WITHDRAWALS, Verdict
from sidecar.base.concurrency import Pulse
from sidecar.base.log import log
from sidecar.base.metrics import Metrics
from sidecar.node.local_copy import CopyDependencies, LocalCopy
from sidecar.records.membership import Membership
from sidecar.records.view import View
from sidecar.storage import Storage
from sidecar.triton.control import Loaded, Triton
from sidecar.triton.loader import Loader
from sidecar.triton.names import triton_name
from sidecar.triton.repository import Repository


class CopyManager:
    def __init__(
        self,
        view: View,
        membership: Membership,
        repository: Repository,
        storage: Storage,
        triton: Triton,
        metrics: Metrics,
        *,
        max_loads: int,
        load_timeout_s: float,
        disk_cache_bytes: int,
    ) -> None:
        self.local_copies: dict[Slot, LocalCopy] = {}
        self.changed = Pulse()
        self._view, self._membership = view, membership
        self._max_loads, self._disk_cache_bytes = max_loads, disk_cache_bytes
        self._dependencies = CopyDependencies(
            repository,
            storage,
            triton,
            Loader(triton),
            metrics,
            load_timeout_s,
            report=self._report,
            reported=lambda: membership.flushed(timeout_s=2),
            correct=self._correct,
        )
        self._tasks = asyncio.TaskGroup()
        self._stale = asyncio.Event()
        self._untidy = asyncio.Event()
        self._untidy.set()
        view.subscribe(SpecChanged, self._on_model)
        view.subscribe(StatusChanged, self._on_model)
        view.subscribe(NodeChanged, self._on_node)

    async def run(self) -> None:
        async with self._tasks:
            self._tasks.create_task(self._tidy())
            await self._view.changed.until(lambda: self._view.synced)
            while True:
                await self._stale.wait()
                self._stale.clear()
                self._step()

    def held(self) -> dict[Slot, Copy]:
        return {slot: local.copy for slot, local in self.local_copies.items()}

    async def await_losses_noted(self, timeout_s: float) -> None:
        """The planner answers a lost copy with an order to unload. A copy that turns out to be
        there after all must not be adopted while such an order stands."""

        def noted() -> bool:
            orders = self._view.fleet.ledger(self._membership.node.id).orders
            return not self._view.current or not (self.local_copies or orders)

        if self._membership.has_registered:
            await self._view.changed.until(noted, timeout_s)

    async def adopt(self, index: Mapping[str, Loaded | None]) -> None:
        """Take over what Triton holds from before. The planner says whether it stays."""
        found = []
        for (model, _), staged in list(self._dependencies.repository.staged.items()):
            revision = staged.revision
            states = [index.get(triton_name(model, revision, part)) for part in revision.parts]
            if states[0]:
                whole = all(state is Loaded.READY for state in states)
                corrected = await self._correct(model, revision) if whole else ()
                found.append((model, revision, whole, corrected))

        node = self._membership.node
        for model, revision, whole, corrected in found:
            parts, gpu_count = corrected or revision.parts, len(node.capacity.gpu_bytes)
            size = footprint(self._spec(model, revision), parts, gpu_count)
            state = CopyState.READY if whole else CopyState.UNLOADING
            log.info("found a copy in Triton", model=model, revision=revision.id, state=state)
            self._dependencies.loader.claim(model, revision)
            copy = Copy(model, revision.id, node.id, state, 0, size, revision.helpers, whole)
            self._start(replace(copy, corrected=corrected), revision)

    def audit(self, ready: list[LocalCopy], index: Mapping[str, Loaded | None]) -> None:
        """Withdraw copies that were `ready` before the index was asked for, and are not in it."""
        for local in ready:
            model, revision = local.copy.model, local.revision
            if not all(index.get(triton_name(model, revision, part)) for part in revision.parts):
                local.withdraw(WITHDRAWALS[Verdict.UNLOADED])

    def _on_model(self, notice: ModelNotice) -> None:
        self._untidy.set()
        if self._stale.is_set():
            return
        me, status = self._membership.node.id, self._view.fleet.statuses.get(notice.model)
        failed = (c for c in self.local_copies.values() if c.copy.state is CopyState.FAILED)
        if status is None or any(order.node == me for order in status.assignments) or any(failed):
            self._stale.set()

    def _on_node(self, notice: NodeChanged) -> None:
        if notice.node == self._membership.node.id:
            self._stale.set()

    def _step(self) -> None:
        hung = [local.copy.model for local in self.local_copies.values() if local.hung]
        node = replace(
            self._membership.node, needs_restart=rules.needs_restart(hung, self._max_loads)
        )
        if node.needs_restart and node != self._membership.node:
            log.error(
                "this node can load nothing until Triton is restarted", cause=node.needs_restart
            )
        self._membership.describe(node)
        for action in rules.step(self._view.fleet, node, self.held(), self._max_loads):
            slot = action.copy.model, action.copy.revision
            match action:
                case rules.Load(copy, revision):
                    self._start(copy, revision)
                case rules.Unload(copy) | rules.Amend(copy):
                    self.local_copies[slot].become(copy)
                case rules.Forget():
                    self._forget(self.local_copies[slot])

    def _start(self, copy: Copy, revision: Revision) -> None:
        local = self.local_copies[copy.model, copy.revision] = LocalCopy(
            copy, revision, self._dependencies
        )
        self._report(local)
        self._tasks.create_task(self._host(local))

    async def _host(self, local: LocalCopy) -> None:
        await local.live()
        if local.copy.problem:
            local.become(rules.moved(local.copy, CopyState.FAILED))
        else:
            self._forget(local)

    def _report(self, local: LocalCopy) -> None:
        if self.local_copies.get((local.copy.model, local.copy.revision)) is local:
            self._membership.put(local.copy)
            self._stale.set()
            self.changed.fire()

    def _forget(self, local: LocalCopy) -> None:
        slot = local.copy.model, local.copy.revision
        if self.local_copies.get(slot) is not local:
            return
        del self.local_copies[slot]
        self._membership.delete(key_of(local.copy))
        if staged := self._dependencies.repository.staged.get(slot):
            staged.used_at = time.time()
        self._stale.set()
        self._untidy.set()
        self.changed.fire()

    async def _tidy(self) -> None:
        def wanted(slot: Slot) -> bool:
            status = self._view.fleet.status(slot[0])
            return status is not None and status.revision(slot[1]) is not None

        while True:
            await self._untidy.wait()
            # Until Triton has been asked, any folder may belong to a copy that it has loaded.
            if self._view.current and self._membership.node.triton_up:
                self._untidy.clear()
                try:
                    await self._dependencies.repository.tidy(
                        self.local_copies.__contains__, wanted, self._disk_cache_bytes
                    )
                except OSError as error:
                    log.warning("cannot clean up the model folder", cause=str(error))
            await asyncio.sleep(0.5)

    async def _correct(self, model: str, revision: Revision) -> tuple[Part, ...]:
        gpu_count = len(self._membership.node.capacity.gpu_bytes)
        return await self._dependencies.loader.corrected(
            self._spec(model, revision), revision, gpu_count
        )

    def _spec(self, model: str, revision: Revision) -> Spec:
        return self._view.fleet.specs.get(model) or Spec(model, revision.recipe)
