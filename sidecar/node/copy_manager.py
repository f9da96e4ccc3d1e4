"""The copies on this node: carries out `mesh.node.step`, and reports what is really here."""

import asyncio
import time
from collections.abc import Mapping

from mesh import node as rules
from mesh.fleet import Slot, Touched, key_of
from mesh.footprint import footprint
from mesh.spec import Spec
from mesh.state import Copy, CopyState, Fault, Part, Revision
from sidecar.base.concurrency import Pulse
from sidecar.base.log import log
from sidecar.node.local_copy import CopyDependencies, LocalCopy
from sidecar.records.membership import Membership
from sidecar.records.view import View
from sidecar.settings import Settings
from sidecar.storage import Storage
from sidecar.triton.control import Loaded
from sidecar.triton.loader import Loader
from sidecar.triton.names import triton_name
from sidecar.triton.repository import Repository


class CopyManager:
    def __init__(
        self,
        settings: Settings,
        view: View,
        membership: Membership,
        repository: Repository,
        storage: Storage,
        loader: Loader,
    ) -> None:
        self.local_copies: dict[Slot, LocalCopy] = {}
        self.changed = Pulse()
        self._settings, self._view, self._membership = settings, view, membership
        self._dependencies = CopyDependencies(
            repository,
            storage,
            loader,
            settings.load_timeout_s,
            report=self._report,
            reported=lambda: membership.flushed(timeout_s=2),
            correct=self._correct,
        )
        self._tasks = asyncio.TaskGroup()
        self._stale = asyncio.Event()
        self._untidy = asyncio.Event()
        view.listeners.append(self._notice)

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

    def adopt(self, index: Mapping[str, Loaded | None]) -> None:
        """Take over what Triton holds from before. The planner says whether it stays."""
        node = self._membership.node
        for (model, _), staged in self._dependencies.repository.staged.items():
            revision = staged.revision
            states = [index.get(triton_name(model, revision, part)) for part in revision.parts]
            if not states[0]:
                continue
            whole = all(state is Loaded.READY for state in states)
            size = footprint(
                self._spec(model, revision), revision.parts, len(node.capacity.gpu_bytes)
            )
            state = CopyState.READY if whole else CopyState.UNLOADING
            log.info("found a copy in Triton", model=model, revision=revision.id, state=state)
            self._dependencies.loader.claim(model, revision)
            copy = Copy(model, revision.id, node.id, state, 0, size, revision.helpers, served=whole)
            self._start(copy, revision)

    def audit(self, ready: list[LocalCopy], index: Mapping[str, Loaded | None]) -> None:
        """Withdraw copies that were `ready` before the index was asked for, and are not in it."""
        for local in ready:
            model, revision = local.copy.model, local.revision
            if not all(index.get(triton_name(model, revision, part)) for part in revision.parts):
                local.fail(Fault.LOST, "Triton no longer has it loaded")

    def _notice(self, touched: Touched) -> None:
        me = self._membership.node.id
        fleet = self._view.fleet
        for model in touched.models:
            status = fleet.statuses.get(model)
            if status is None or any(order.node == me for order in status.assignments):
                self._stale.set()
                break
        failed = (r for r in self.local_copies.values() if r.copy.state is CopyState.FAILED)
        if me in touched.nodes or any(failed):
            self._stale.set()
        self._untidy.set()

    def _step(self) -> None:
        node = self._membership.node
        for action in rules.step(self._view.fleet, node, self.held(), self._settings.max_loads):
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
            self._untidy.clear()
            # Until Triton has been asked, any folder may belong to a copy that it has loaded.
            if self._view.current and self._membership.node.triton_up:
                try:
                    await self._dependencies.repository.tidy(
                        self.local_copies.__contains__, wanted, self._settings.disk_cache_bytes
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
