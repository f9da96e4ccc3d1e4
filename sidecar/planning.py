"""Stands for election, and while elected writes what `mesh.plan.planner` decides."""

import asyncio
import random
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from mesh import lineage, recovery
from mesh.events import nodes
from mesh.events.acts import NodeAct
from mesh.fleet import Touched
from mesh.plan import moves, planner
from mesh.plan.batch import Batch
from mesh.plan.draft import Policy
from mesh.plan.term import Term, stands
from mesh.state import FleetSize
from sidecar.base.log import log
from sidecar.base.metrics import Metrics
from sidecar.protocols.etcd.client import Etcd, EtcdError
from sidecar.records import codec, repair
from sidecar.records.keys import Keys
from sidecar.records.membership import Membership
from sidecar.records.usage_follower import UsageFollower
from sidecar.records.view import View
from sidecar.records.writer import Writer

_RESYNC_S = 300.0
_SIZE_EVERY_S = 3.0
_PAUSE_S = 0.05  # The pause after a failed write, in case etcd is in trouble.
_SLICE_S = 0.002  # After planning for so long, inference gets the event loop back.


class Planning:
    def __init__(
        self,
        etcd: Etcd,
        keys: Keys,
        view: View,
        membership: Membership,
        policy: Policy,
        metrics: Metrics,
    ) -> None:
        self._etcd, self._keys, self._view = etcd, keys, view
        self._membership, self._policy, self._metrics = membership, policy, metrics
        self._writer, self._usage = Writer(etcd, keys, view), UsageFollower(etcd, keys, view)

    async def run(self) -> None:
        view, key = self._view, self._keys.election
        while True:
            # The view says who leads, so a new planner has caught up to its own election.
            election, lease = view.election, self._membership.lease
            node, connected = self._membership.node, view.current and lease
            with suppress(EtcdError):
                if connected and election is None and stands(view.fleet, node):
                    await self._etcd.commit({key: node.id.encode()}, [(key, 0)], lease)
                elif connected and election and election.lease == lease:
                    if not stands(view.fleet, node):
                        await self._etcd.commit({key: None}, [(key, election.revision)])
                    elif view.loss or not view.mesh_id:
                        await self._establish(election.revision)
                        if view.mesh_id and not view.loss:
                            continue
                    else:
                        log.info("elected planner")
                        self._tell(NodeAct.ELECT, "became the planner")
                        async with asyncio.TaskGroup() as tasks:
                            following = tasks.create_task(self._usage.run())
                            await self._lead(election.revision)
                            following.cancel()
                        log.info("no longer the planner")
                        continue
            if view.election == election:
                await view.changed.wait(0.25 if election is None or not lease else 1.0)

    def knows_usage(self) -> bool:
        """Whether the view has every node's usage, which is so only on the planner's node."""
        return self._usage.current

    def _leads(self, fence: int) -> bool:
        election, node = self._view.election, self._membership.node
        elected = election is not None and election.revision == fence
        return elected and stands(self._view.fleet, node)

    async def _establish(self, fence: int) -> None:
        """Gives a new store its id, after writing back any records that it has lost."""
        view, loss = self._view, self._view.loss
        if recovery.waits_for_others(view.fleet, has_lost=loss is not None):
            if await view.changed.until(lambda: not self._leads(fence), self._policy.lease_ttl_s):
                return
        if view.loss is not loss:
            return
        if loss and not await repair.write_back(self._etcd, self._keys, view, loss, fence):
            return
        new_id = lineage.new_id(secrets.token_hex(8).encode(), view.stored_id, loss, time.time())
        if await self._etcd.commit({self._keys.identity: new_id}, [(self._keys.election, fence)]):
            if loss:
                self._tell(NodeAct.ETCD_REPAIR, "wrote back the records that etcd had lost")
            await view.changed.until(lambda: view.mesh_id == new_id, timeout_s=5)

    def _tell(self, act: NodeAct, predicate: str) -> None:
        self._view.events.tell(nodes.told(self._membership.node.id, act, predicate, time.time()))

    async def _lead(self, fence: int) -> None:
        view, term = self._view, Term(self._view.fleet, self._policy, self._view.stored.readable)
        rebalance_at = time.monotonic() + self._policy.rebalance_every_s
        resync_at, size_at = time.monotonic() + _RESYNC_S, 0.0
        unsubscribe = view.subscribe(Touched, term.queue.notice)
        try:
            while self._leads(fence) and view.mesh_id and not view.loss:
                if not (view.current and self._usage.current):
                    await view.changed.wait(0.25)
                    continue
                if time.monotonic() >= resync_at:
                    resync_at = time.monotonic() + _RESYNC_S
                    term.queue.resync()
                    with suppress(EtcdError):
                        await repair.drop_old_deletions(self._writer, view, time.time(), fence)
                batch, idle = self._gather(term)
                if idle and not batch.plans and time.monotonic() >= rebalance_at:
                    rebalance_at = time.monotonic() + self._policy.rebalance_every_s
                    with self._guarded(term, ""):
                        if move := moves.rebalance(view.fleet, time.time(), self._policy):
                            term.take(batch, move, time.time())
                # Wait until every model is planned, or this could ask for room that has just come.
                if idle and not batch.plans and time.monotonic() >= size_at:
                    size_at = time.monotonic() + _SIZE_EVERY_S
                    with self._guarded(term, ""):
                        self._publish(term.sizer.size(time.time()))
                if batch.plans:
                    await self._write(batch, term, fence)
                elif idle:
                    timer_s = term.queue.next_timer_at() - time.time()
                    wait_s = min(timer_s, rebalance_at - time.monotonic(), 1.0)
                    await view.changed.wait(max(wait_s, 0.001))
                else:
                    await asyncio.sleep(0)
        finally:
            unsubscribe()
            self._publish(None)

    def _publish(self, size: FleetSize | None) -> None:
        self._membership.describe(replace(self._membership.node, fleet_size=size))

    def _gather(self, term: Term) -> tuple[Batch, bool]:
        """Plans for one slice of time. Returns the batch, and whether the queue is empty."""
        view, started, idle = self._view, time.monotonic(), False
        batch = Batch(view.stored.versions, lambda status: len(codec.encode(status)))
        while not (idle or batch.closed) and time.monotonic() < started + _SLICE_S:
            now = time.time()
            if (model := term.queue.pop(now)) is None:
                idle = True
            elif view.stored.readable(model):
                with self._guarded(term, model):
                    plan = planner.plan(view.fleet, model, now, self._policy, random.random())
                    term.take(batch, plan, now)
        self._metrics.planning_slice.observe(time.monotonic() - started)
        return batch, idle

    async def _write(self, batch: Batch, term: Term, fence: int) -> None:
        try:
            written = await self._writer.commit(batch.writes, batch.seen, fence)
        except EtcdError as error:
            log.warning("cannot write a plan", cause=str(error))
            for plan in batch.plans:
                self._failed(term, plan.model)
            await asyncio.sleep(_PAUSE_S)
            return
        term.finish(batch, written, time.time())
        for plan in batch.plans if written else ():
            for decision in plan.decisions:
                self._metrics.decisions.labels(decision.act).inc()
                log.info(decision.reason, model=decision.model, act=decision.act)

    @contextmanager
    def _guarded(self, term: Term, model: str) -> Iterator[None]:
        """A model that trips the planner must not bring down one node after another."""
        try:
            yield
        except Exception:
            log.exception("cannot plan", model=model)
            self._failed(term, model)

    def _failed(self, term: Term, model: str) -> None:
        self._metrics.plan_failures.inc()
        if model:
            term.queue.failed(model, time.time())
