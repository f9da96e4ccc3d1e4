"""Stands in for `sidecar.node`: carries out the effects of the shipped node machine on a simulated
Triton, disk and etcd, and gives the machine the events that result. It decides nothing.

Work that takes time is a generator, which is resumed once in each step of the world.
"""

from mesh import files
from mesh.fleet import Kind, key_of
from mesh.node import effects
from mesh.node.local_copy import Job
from mesh.node.machine import NodeMachine
from mesh.state import Copy, Fault, Finding, Problem
from tests.sim.sources import Hostility
from tests.sim.triton import NO_BACKEND, Is

_ANNOUNCE_S = 2.0


class Driver:
    def __init__(self, world, host, settings):
        self.world, self.host, self.triton = world, host, host.triton
        self.machine = NodeMachine(settings, host.view.fleet, host.record)
        self.held = {}  # The copies that it has published, by slot.
        self.reserving = {}  # What each copy that may be in Triton last said that it takes.
        self.triton_lost, self.used_before_models = True, 0
        self._work = {"watchdog": self._connect()}
        self._endless = set()  # The work that waits for a model which will never answer.
        self._woken = False

    @property
    def settled(self):
        """Whether the machine has no deadline ahead, and nothing to learn from Triton."""
        context = self.machine.context
        if context.effects or self._work.keys() - self._endless or not self.machine.meter.at_rest:
            return False
        for local in context.resident:
            copy, requests = local.copy, local.requests
            in_doubt = copy.stalled_at or requests.abandoned.in_doubt
            if requests.in_flight or (local.is_ready and in_doubt and not copy.overdue):
                return False
        return all(local.stuck for local in context.in_transit)

    def tick(self):
        for name in list(self._work):
            self._resume(name)
        self.advance()

    def advance(self):
        host, self._woken = self.host, True
        while self._woken:
            self._woken = False
            for effect in self.machine.advance(host.clock(), self.world.now, host.link):
                self._carry_out(effect)

    def notice_death(self):
        self.machine.triton_lost("Triton died", self.host.clock())
        self.triton_lost = True
        self._work["watchdog"] = self._connect()

    def _carry_out(self, effect):
        world, host, machine = self.world, self.host, self.machine
        match effect:
            case effects.Publish(record):
                if isinstance(record, Copy):
                    self._note(record)
                host.publish(key_of(record), record)
            case effects.Start(Job.KEEP_FILES):
                pass  # No file leaves the cache while a copy has it.
            case effects.Start(job, local):
                self._begin((job, local), self._job(job, local))
            case effects.Cancel(job, local):
                if self._work.pop((job, local), None) or job is Job.KEEP_FILES:
                    machine.lifecycle.job_ended(job, local)
                    self._woken = True
            case effects.Log(level, message, fields):
                host.say(message, fields)
                world.seen[message] += level != "info"
            case effects.ReadMemory(with_gpus):
                self._begin("memory", self._read_memory(with_gpus))
            case effects.AskStatistics(local, counts):
                executions = self.triton.statistics(local.slot)
                starves = False if executions else None
                machine.stalls.examined(executions if counts else None, starves, host.clock())
                self._woken = True
            case effects.AskReady(local):
                ready = bool(self.triton.ready(local.slot)) if self.triton.up else None
                machine.stalls.readiness_known(local, ready, host.clock())
            case effects.Retract(key):
                host.publish(key, None)
                if key.kind is Kind.COPY:
                    del self.held[key.model, key.revision]
                    if world.chance("files evicted", 0.3):
                        host.cache.pop((key.model, key.revision), None)
            case effects.Describe(fields):
                host.describe(**fields)
            case effects.Prepare(local):
                world.watch.load_starts(host, local.copy, local.revision)
                self._take_on(local)
            case effects.Release(local):
                del self.reserving[local]
                world.watch.released(host, local)
            case effects.GiveUp(use, details) if use in use.requests.inside:
                use.give_up(details)
            case effects.Inspect(model, asked):
                machine.inspections.answered(asked, self._finding(model, asked))
                self._woken = True

    def _take_on(self, local):
        self.reserving[local] = local.copy.reserved
        self.triton.failed.discard(local.slot)
        self.machine.lifecycle.staged(local, {"main": "/".join(local.slot)})

    def _note(self, copy):
        slot = copy.model, copy.revision
        before, self.held[slot] = self.held.get(slot), copy
        if before and before.fetched and not (copy.fetched or copy.slow):
            self.world.isolation.takes_slot(self.host, copy)
        if copy.is_growing and not (before and before.is_growing):
            self.world.leaks.named(self.host, copy)
        if copy.reserved.host_bytes:
            local = next(local for local in reversed(self.reserving) if local.slot == slot)
            self.reserving[local] = copy.reserved

    def _begin(self, name, work):
        self._work[name] = work
        self._resume(name)

    def _resume(self, name):
        if (work := self._work.get(name)) is None:
            return
        try:
            (self._endless.add if next(work) else self._endless.discard)(name)
        except StopIteration:
            del self._work[name]
            self._woken = True

    def _until(self, moment):
        while self.world.now < moment:
            yield

    def _connect(self):
        machine, triton, clock = self.machine, self.triton, self.host.clock
        while not triton.up or machine.triton_answers(triton.sample(True), 0, clock()):
            yield
        self.triton_lost, answered_at = False, clock()
        while not machine.may_adopt(clock() - answered_at):
            yield
        found = {}
        for slot, model in triton.index.items():
            self.world.seen["adopted copy"] += 1
            whole, loading = model.state is Is.READY, model.state is Is.LOADING
            facts = {"whole": whole, "loading": loading, "has_files": slot in self.host.cache}
            local = machine.found(model.name, model.revision, model.gpus, **facts)
            self._take_on(local)
            found[local] = ()
        self.used_before_models = 0 if found else triton.in_use().host_bytes
        machine.triton_is_up(found, triton.sample(True))

    def _read_memory(self, with_gpus):
        sample = self.triton.sample(with_gpus)
        if self.world.chance("slow reading", 0.03):
            yield
        self.machine.memory.sampled(sample)

    def _job(self, job, local):
        world, events = self.world, self.machine.lifecycle
        match job:
            case Job.FETCH:
                yield from self._fetch(local)
            case Job.ANNOUNCE:
                ends_at = world.now + _ANNOUNCE_S
                while self.host.outbox and world.now < ends_at:
                    yield
            case Job.CHECK_FILES if world.chance("damaged file", 0.01):
                self.host.cache.pop(local.slot, None)
                events.files_damaged(local, again=False)
            case Job.LOAD:
                yield from self._load(local)
            case Job.RENEW:
                yield from self._renew(local)
            case Job.AWAIT_LOAD:
                yield from self._while(self.triton.index.get(local.slot), Is.LOADING)
            case Job.UNLOAD:
                world.watch.unload_starts(self.host, local)
                while not self.triton.up:
                    yield
                if model := self.triton.ready(local.slot):
                    self.triton.unload(model)
                yield from self._while(self.triton.index.get(local.slot), Is.UNLOADING)
            case Job.RELEASE_HELPERS:
                events.helpers_released(local)
        events.job_ended(job, local)

    def _while(self, model, state):
        while model and model.state is state:
            yield True  # `Triton.at_work` says whether this will end.

    def _fetch(self, local):
        world, host, events, slot = self.world, self.host, self.machine.lifecycle, local.slot
        path, began_at = local.revision.recipe.source, world.now
        timeout_s = host.settings.load_timeout_s
        search = files.PeerSearch(host.view.fleet, local.copy, local.revision, timeout_s)
        while not (found := host.cache.get(slot) or self._from_a_peer(search, slot)):
            if not search.goes_on(world.now - began_at):
                break
            yield
        takes_s = 6 if world.chance("slow download", 0.05) else world.rng.uniform(-0.3, 0.6)
        if not found:
            events.downloading(local)
            if world.sources.files[path].hostility is Hostility.ENDLESS_DOWNLOAD:
                world.seen[Hostility.ENDLESS_DOWNLOAD] += 1
                yield from self._until(world.now + timeout_s)
                return events.failed(local, Problem(Fault.ERROR, "the download took too long"))
        yield from self._until(world.now + takes_s)
        if not found and (problem := world.sources.problem(path, host.id)):
            return events.failed(local, problem)
        found = found or world.sources.files[path]
        if found.digest != local.revision.digest:
            return events.failed(local, Problem(Fault.CHANGED, f"{path} has changed"))
        host.cache[slot] = host.staged[slot] = found
        return events.has_files(local)

    def _from_a_peer(self, search, slot):
        world = self.world
        while holder := search.next_peer():
            peer = world.hosts[holder.id]
            if peer.running and slot in peer.cache and not world.chance("broken transfer", 0.1):
                world.seen["files from a peer"] += 1
                return peer.cache[slot]
        return None

    def _load(self, local):
        events, copy = self.machine.lifecycle, local.copy
        if not self.triton.up:
            return events.load_broke(local, "no connection")
        staged = self.host.staged[local.slot]
        if backend := self.host.backend_lacking(staged.parts):
            self.world.seen["load without its backend"] += 1
            cause = f"{NO_BACKEND} for backend '{backend}', try specifying runtime"
            return events.load_failed(local, Problem(Fault.ERROR, cause, lasting=True))
        model = self.triton.load(copy.model, local.revision, copy.gpus, staged)
        yield from self._while(model, Is.LOADING)
        if model.state is Is.READY:
            return events.loaded(local, local.revision.parts)
        if model.state is Is.GONE:
            return events.load_broke(local, "the connection broke")
        lasting = staged.broken and staged.load_s < 1
        problem = Problem(Fault.ERROR, "the model did not start", lasting=lasting)
        return events.load_failed(local, problem)

    def _renew(self, local):
        world, events, model = self.world, self.machine.lifecycle, self.triton.ready(local.slot)
        world.leaks.renewal_starts(self.host, local)
        if model is None or world.chance("failed renewal", 0.15):
            return events.renewal_failed(local, "the model did not start")
        model.beside_bytes = model.fresh.host_bytes
        model.old_until = world.now + model.files.load_s + 1  # Also if this sidecar dies.
        yield from self._until(world.now + model.files.load_s)
        return self.triton.swap(model)

    def _finding(self, model, asked):
        question = model, self.host.id, asked.ticket, asked.recipe
        sources, path = self.world.sources, asked.recipe.source
        if problem := sources.problem(path, self.host.id):
            return Finding(*question, problem=problem)
        found = sources.files[path]
        parts = () if found.digest == asked.known_digest else found.parts
        return Finding(*question, found.digest, parts)
