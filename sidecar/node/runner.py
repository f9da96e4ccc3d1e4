"""Drives the node machine of `mesh.node`: gives it the time and its events, and carries out its
effects."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from mesh import files
from mesh.events import nodes
from mesh.fleet import Kind, Slot
from mesh.node import effects
from mesh.node.context import NodeSettings, StoreLink
from mesh.node.effects import Effect
from mesh.node.gpu_watch import GpuWatch
from mesh.node.local_copy import LocalCopy
from mesh.node.machine import NodeMachine
from mesh.notices import ModelNotice, NodeChanged, SpecChanged, StatusChanged
from mesh.tally import MARK_EVERY_S
from mesh.traffic.diagnosis import Evidence, Suspicion
from sidecar.base.concurrency import Pulse, in_slices
from sidecar.base.log import log
from sidecar.base.metrics import Metrics
from sidecar.node.books import Books
from sidecar.node.copy_worker import CopyWorker, Tools
from sidecar.node.inspector import Inspector
from sidecar.node.journal import Journal
from sidecar.records.view import View
from sidecar.runtimes.errors import ServerError

T = TypeVar("T")


class NodeRunner:
    def __init__(
        self,
        settings: NodeSettings,
        view: View,
        tools: Tools,
        inspector: Inspector,
        metrics: Metrics,
        disk_cache_bytes: int,
    ) -> None:
        self.machine = NodeMachine(settings, view.fleet, tools.membership.node)
        self.departure, self.tools, self.runtime = self.machine.departure, tools, tools.runtime
        self.workers: dict[Slot, CopyWorker] = {}  # For the copies that the node reports.
        self.journal, self.books = Journal(), Books(self.machine.context)
        self.changed = Pulse()  # The machine has advanced.
        self._view, self._inspector, self._metrics = view, inspector, metrics
        self._disk_cache_bytes, self._untidy = disk_cache_bytes, True
        self._resident: dict[LocalCopy, CopyWorker] = {}
        self._tasks, self._woken = asyncio.TaskGroup(), asyncio.Event()
        self._cancellable: dict[object, asyncio.Task[None]] = {}
        view.subscribe(SpecChanged, self._on_model)
        view.subscribe(StatusChanged, self._on_model)
        view.subscribe(NodeChanged, self._on_node)

    async def run(self) -> None:
        view, membership, loop = self._view, self.tools.membership, asyncio.get_running_loop()
        async with self._tasks:
            self._tasks.create_task(self._tidy())
            self._tasks.create_task(self._mark_histories())
            self._tasks.create_task(self.books.run())
            drain = self.departure.drain
            while True:
                self._woken.clear()
                link = StoreLink(view.synced, view.current, membership.has_registered)
                for effect in self.machine.advance(time.monotonic(), time.time(), link):
                    self._carry_out(effect)
                before, drain = drain, self.departure.drain
                exiting, now = bool(self.departure.terminated_at), time.time()
                told = nodes.of_drain(view.fleet, membership.node, before, drain, exiting, now)
                view.events.tell(*told)
                self.changed.fire()
                timer = loop.call_later(self.machine.pause_s, self.wake)
                await self._woken.wait()
                timer.cancel()

    def wake(self) -> None:
        """Call this after giving the machine an event."""
        self._woken.set()

    def begin_drain(self, terminate: bool = False) -> None:
        self.departure.begin(time.monotonic(), terminate)
        self.wake()

    def cancel_drain(self) -> bool:
        self.wake()
        return self.departure.cancel()

    def exit(self, requests_finished: bool) -> None:
        self.departure.exit(requests_finished, time.monotonic())
        self.changed.fire()

    async def look_for_gpus(self) -> GpuWatch:
        gpus = self.machine.memory.gpus
        sample = await self.runtime.memory.sample(with_gpus=not gpus.ruled_out)
        gpus.note(sample.gauges, sample.trouble)
        return gpus

    def take_on(self, worker: CopyWorker) -> None:
        self.workers[worker.local.slot] = self._resident[worker.local] = worker

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run work that ends in an event. If it raises, the sidecar stops."""
        task = self._tasks.create_task(work)
        task.add_done_callback(lambda _: self.wake())
        return task

    async def check_engine(self, worker: CopyWorker) -> Evidence:
        evidence = Evidence(engine_died=await worker.checks.engine_died())
        self.machine.conclude(worker.local, Suspicion.ENGINE_DIED, evidence)
        return evidence

    def _carry_out(self, effect: Effect) -> None:
        membership, repository = self.tools.membership, self.tools.repository
        match effect:
            case effects.Publish(record):
                membership.put(record)
            case effects.Retract(key):
                membership.delete(key)
                if key.kind is Kind.COPY:
                    del self.workers[key.model, key.revision]
                    repository.cache.touch((key.model, key.revision))
                    self._untidy = True
            case effects.Describe(fields):
                membership.describe(replace(membership.node, **fields))
            case effects.Prepare(local):
                hold = repository.sharing.hold(local.copy.model, local.revision, local.copy.gpus)
                self.take_on(CopyWorker(local, hold, self.machine, self.tools, self.wake))
            case effects.Start(job, local):
                task = self._spawn_as((job, local), self._resident[local].do(job))
                task.add_done_callback(lambda _: self.machine.lifecycle.job_ended(job, local))
            case effects.Cancel(job, local):
                self._cancel((job, local))
            case effects.StopSharing(local) if local in self._resident:
                self._resident[local].hold.spoil()
            case effects.Release(local):
                self._resident.pop(local).hold.end()
                self.books.read(local)
                self._untidy = True
            case effects.ReadMemory(with_gpus):
                self.spawn(self._read_memory(with_gpus))
            case effects.AskStatistics(local):
                self.spawn(self._ask_statistics(self._resident.get(local), effect))
            case effects.AskReady(local):
                self.spawn(self._ask_ready(self._resident[local]))
            case effects.CheckEngine(local):
                self.spawn(self.check_engine(self._resident[local]))
            case effects.GiveUp(use, details) if use in use.requests.inside:
                use.give_up(details)
            case effects.Inspect(model):
                self._spawn_as(model, self._inspect(effect))
            case effects.CancelInspection(model):
                self._cancel(model)
            case effects.NoteError(local, during, text):
                self.journal.note(local, during, text)
            case effects.CountLoad(took_s):
                self._metrics.loads.labels("failed" if took_s is None else "ready").inc()
                if took_s is not None:
                    self._metrics.load_time.observe(took_s)
            case effects.Log(level, message, fields):
                getattr(log, level)(message, **fields)

    def _spawn_as(self, name: object, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def forget(task: asyncio.Task[None]) -> None:
            if self._cancellable.get(name) is task:
                del self._cancellable[name]

        task = self._cancellable[name] = self.spawn(work)
        task.add_done_callback(forget)
        return task

    def _cancel(self, name: object) -> None:
        if task := self._cancellable.get(name):
            task.cancel()

    async def _read_memory(self, with_gpus: bool) -> None:
        self.machine.memory.sampled(await self.runtime.memory.sample(with_gpus))

    async def _ask_statistics(
        self, worker: CopyWorker | None, asked: effects.AskStatistics
    ) -> None:
        executions = starves = None
        with suppress(ServerError):
            if worker:
                executions = await worker.checks.executions() if asked.counts else None
                starves = asked.priorities and await worker.checks.has_priorities()
        self.machine.stalls.examined(executions, starves, time.monotonic())

    async def _ask_ready(self, worker: CopyWorker) -> None:
        ready = None
        with suppress(ServerError):
            ready = await worker.checks.all_ready()
        self.machine.stalls.readiness_known(worker.local, ready, time.monotonic())

    async def _inspect(self, effect: effects.Inspect) -> None:
        try:
            finding = await self._inspector.inspect(effect.model, effect.asked)
        finally:
            self._untidy = True  # It may leave part of an archive.
        self.machine.inspections.answered(effect.asked, finding)

    def _on_model(self, notice: ModelNotice) -> None:
        self._untidy = True
        if self.machine.model_changed(notice):
            self.wake()

    def _on_node(self, notice: NodeChanged) -> None:
        if self.machine.node_changed(notice):
            self.wake()

    async def _mark_histories(self) -> None:
        while True:
            await asyncio.sleep(MARK_EVERY_S)
            await in_slices([*self.machine.copies.values()], lambda c: c.requests.history.mark())

    async def _tidy(self) -> None:
        machine, repository = self.machine, self.tools.repository
        while True:
            await asyncio.sleep(0.5)
            # Until the server has been asked, any folder may belong to a copy that it has loaded.
            if not (self._untidy and self._view.current and machine.context.node.triton_up):
                continue
            self._untidy = False
            try:
                await repository.tidy(
                    machine.holds,
                    machine.wants_files,
                    self._disk_cache_bytes,
                    partial(files.awaits, self._view.fleet),
                )
            except OSError as error:
                log.warning("cannot clean up the model folder", cause=str(error))
            for slot, local in machine.copies.items():
                if local.copy.served and not local.copy.has_files:
                    if repository.cache.manifest(slot):  # An adopted copy's files were taken in.
                        machine.lifecycle.has_files(local)
