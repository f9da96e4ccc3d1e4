"""The node machine by itself. Each test gives it events and the time, and reads its effects."""

from dataclasses import replace

import pytest

from mesh.fleet import Fleet, key_of
from mesh.memory.devices import Gauge
from mesh.node import effects
from mesh.node.context import NodeSettings, StoreLink
from mesh.node.examiner import Executions
from mesh.node.local_copy import Job
from mesh.node.machine import NodeMachine
from mesh.node.memory_watch import UNLOADS_A_READING, Sample
from mesh.node.requests import ResendTurns, Unanswered, Use
from mesh.node.restart import Restart
from mesh.notices import StatusChanged
from mesh.spec import Recipe, Spec
from mesh.state import (
    Assignment,
    CopyState,
    Fault,
    Finding,
    Group,
    Inspection,
    Intent,
    Memory,
    Node,
    Part,
    Phase,
    Problem,
    Revision,
    Status,
    Usage,
)
from mesh.traffic.diagnosis import Evidence, Suspicion
from mesh.traffic.sequences import Step

GiB, EPOCH_S = 2**30, 1e9
SETTINGS = NodeSettings(10 * GiB, 2, 600, 15, 110, 5, restart_triton=True, gpu_memory_bytes=())
IDLE = Sample(GiB // 8, {})


class Request(Use):
    held_back, deadline_s = False, 0.0

    def give_up(self, details):
        raise AssertionError("only a driver carries out effects")


class Rig:
    """Answers readings of memory at once. Every job runs until the test ends it."""

    def __init__(self, **settings):
        self.fleet, self.now, self.sample = Fleet(), 100.0, IDLE
        node = Node("a", "", Memory(), triton_up=False)
        self.machine = NodeMachine(SETTINGS._replace(**settings), self.fleet, node)
        self.events, self.effects = self.machine.lifecycle, []
        self.statistics = Executions(0.0, 0.1, 0)
        self.advance()

    def connect(self, found=()):
        assert self.machine.triton_answers(self.sample, 0, self.now) == ""
        self.machine.triton_is_up(dict.fromkeys(found, ()), self.sample)
        self.advance()
        return self

    @property
    def node(self):
        return self.machine.context.node

    def advance(self):
        link = StoreLink(True, True, True)
        while new := self.machine.advance(self.now, self.now + EPOCH_S, link):
            self.effects += new
            for effect in new:
                if isinstance(effect, effects.ReadMemory):
                    self.machine.memory.sampled(self.sample)
                elif isinstance(effect, effects.AskStatistics):
                    self.machine.stalls.examined(self.statistics, False, self.now)

    def elapse(self, seconds):
        for _ in range(round(seconds * 4)):
            self.now += 0.25
            self.advance()

    def taken(self, kind):
        found = [effect for effect in self.effects if isinstance(effect, kind)]
        self.effects = [effect for effect in self.effects if not isinstance(effect, kind)]
        return found

    def write(self, *records):
        self.fleet.apply([(key_of(record), record) for record in records], self.now)
        for record in records:
            if isinstance(record, Status):
                self.machine.model_changed(StatusChanged(record.model))
        self.advance()

    def order(self, model="m", intent=Intent.KEEP, size=GiB, **part):
        status = self.fleet.statuses.get(model)
        target = status.target if status else revision(**part)
        order = Assignment("a", "r", 1, intent=intent, footprint=Memory(size))
        spec = Spec(model, target.recipe, memory_bytes=size)
        self.write(spec, Status(model, target=target, assignments=(order,)))
        return self.machine.copies.get((model, "r"))

    def end(self, local, *jobs):
        for job in jobs:
            if job is Job.LOAD and not local.load_failure:
                self.events.loaded(local, local.revision.parts)
            self.events.job_ended(job, local)
            self.advance()

    def loading(self, model="m", **fields):
        local = self.order(model, **fields)
        self.events.staged(local, {"main": model})
        self.end(local, Job.FETCH, Job.ANNOUNCE, Job.CHECK_FILES)
        return local

    def serving(self, model="m", **fields):
        self.end(local := self.loading(model, **fields), Job.LOAD)
        assert local.is_ready
        return local

    def leaving(self, local):
        self.order(local.copy.model, Intent.UNLOAD)
        self.end(local, Job.KEEP_FILES)

    def request(self, local, step=None, turns=None):
        assert self.machine.admits(local, step, False, self.now)
        request, counter = Request(), self.machine.meter.counter(local.copy.model)
        request.enter(local.requests, counter, step, True, turns, self.now)
        return request


def revision(**part):
    return Revision("r", Recipe("s"), "d", (Part("main", groups=(Group(count=1),), **part),))


@pytest.fixture
def rig():
    return Rig().connect()


def test_a_load_is_published_before_triton_begins_it(rig):
    local = rig.order()
    rig.end(local, Job.FETCH)

    assert rig.taken(effects.Publish)[-1].record.state is CopyState.LOADING
    assert list(local.jobs) == [Job.ANNOUNCE]
    rig.end(local, Job.ANNOUNCE)
    assert list(local.jobs) == [Job.CHECK_FILES, Job.LOAD]


def test_a_slow_download_gives_up_its_slot_and_waits_for_another():
    rig = Rig(max_loads=1).connect()
    slow = rig.order("slow")
    assert rig.order("next") is None

    rig.elapse(2)
    rig.end(slow, Job.FETCH)
    assert (slow.copy.state, slow.copy.fetched) == (CopyState.STAGING, True)
    rig.end(rig.machine.copies["next", "r"], Job.FETCH, Job.ANNOUNCE, Job.CHECK_FILES, Job.LOAD)
    assert slow.copy.state is CopyState.LOADING


@pytest.mark.parametrize(("again", "fault"), [(False, Fault.LOST), (True, Fault.ERROR)])
def test_damage_to_the_files_is_the_cause_of_a_failed_load(rig, again, fault):
    local = rig.order()
    rig.end(local, Job.FETCH, Job.ANNOUNCE)
    rig.events.load_failed(local, Problem(Fault.ERROR, "bad weights"))
    rig.end(local, Job.LOAD)
    assert local.copy.problem is None

    rig.events.files_damaged(local, again)
    rig.end(local, Job.CHECK_FILES, Job.UNLOAD)
    assert (local.copy.state, local.copy.problem.fault) == (CopyState.FAILED, fault)
    assert "damaged" in local.copy.problem.cause


def test_a_crash_in_a_load_is_published_after_the_copies_that_died_with_it(rig):
    loading = rig.loading("killer")
    rig.serving("bystander")
    rig.events.load_broke(loading, "reset")
    rig.end(loading, Job.LOAD)
    assert loading.copy.problem is None

    rig.effects.clear()
    rig.machine.triton_lost("it died", rig.now)
    rig.advance()
    faults = [(e.record.model, e.record.problem.fault) for e in rig.taken(effects.Publish)]
    assert faults[:2] == [("bystander", Fault.LOST), ("killer", Fault.CRASHED)]
    assert not rig.node.triton_up


def test_a_load_past_its_timeout_has_its_memory_withheld_until_it_ends(rig):
    local = rig.loading()
    rig.elapse(600)

    assert "--load-timeout" in local.copy.problem.cause
    assert (local.copy.stuck, rig.node.stuck, rig.node.withheld) == (True, ("m",), Memory(GiB))
    assert not rig.taken(effects.Cancel)
    rig.end(local, Job.LOAD, Job.UNLOAD)
    assert (local.copy.state, rig.node.capacity) == (CopyState.FAILED, Memory(10 * GiB))


def test_an_unload_waits_for_sequences_and_then_for_requests(rig):
    local = rig.serving(sequence_idle_s=60)
    rig.request(local, Step(7, True, False)).leave(None, rig.now)
    plain = rig.request(local)
    rig.leaving(local)

    assert not rig.machine.admits(local, None, False, rig.now)
    assert not rig.machine.admits(local, Step(8, True, False), False, rig.now)
    rig.request(local, Step(7, False, True)).leave(None, rig.now)
    rig.elapse(1)
    assert not local.jobs
    plain.leave(None, rig.now)
    rig.advance()
    rig.end(local, Job.UNLOAD)
    assert (rig.taken(effects.Release), rig.machine.copies) == ([(local,)], {})


def test_a_sequence_that_goes_idle_no_longer_holds_up_an_unload(rig):
    local = rig.serving(sequence_idle_s=5)
    rig.request(local, Step(7, True, False)).leave(None, rig.now)
    rig.leaving(local)

    rig.elapse(6)
    assert not local.jobs
    rig.elapse(0.25)
    assert list(local.jobs) == [Job.UNLOAD]


def test_a_copy_that_triton_cannot_unload_is_reported_gone_and_keeps_its_folder(rig):
    rig.leaving(local := rig.serving())
    rig.elapse(60.25)
    rig.events.helpers_released(local)
    rig.end(local, Job.RELEASE_HELPERS)

    assert (rig.machine.copies, rig.node.withheld) == ({}, Memory(GiB))
    assert rig.machine.holds(local.slot)
    rig.end(local, Job.UNLOAD)
    assert (rig.node.withheld, rig.machine.holds(local.slot)) == (Memory(), False)


def test_what_triton_already_has_is_adopted_or_cleared_away():
    rig = Rig()
    facts = {"gpus": (), "has_files": True}
    whole = rig.machine.found("whole", revision(), whole=True, loading=False, **facts)
    half = rig.machine.found("half", revision(), whole=False, loading=True, **facts)
    rig.connect([whole, half])

    assert (whole.is_ready, whole.copy.reserved.host_bytes > 0) == (True, True)
    assert list(half.jobs) == [Job.AWAIT_LOAD]
    rig.end(half, Job.AWAIT_LOAD, Job.UNLOAD)
    assert list(rig.machine.copies) == [whole.slot]


def test_nothing_is_adopted_while_the_planner_has_yet_to_see_a_loss(rig):
    rig.serving()
    rig.machine.triton_lost("it died", rig.now)

    assert [rig.machine.may_adopt(waited_s) for waited_s in (1.9, 2)] == [False, True]


def test_a_copy_that_triton_no_longer_lists_is_withdrawn(rig):
    kept, lost = rig.serving("kept"), rig.serving("lost")
    rig.machine.audited([kept, lost], {"kept"})

    assert (kept.copy.problem, lost.copy.problem.fault) == (None, Fault.LOST)


def test_a_process_that_grows_raises_its_copys_reservation(rig):
    local = rig.serving(backend="python")
    rig.sample = IDLE._replace(instances={"m": [3 * GiB]})
    rig.elapse(5)

    assert (local.copy.reserved, rig.node.withheld) == (Memory(3 * GiB), Memory())


def test_a_leak_gets_the_node_a_new_triton_once_it_has_drained(rig):
    rig.sample = Sample(5 * GiB, {})
    rig.elapse(20)
    assert "no copy accounts for it" in rig.node.needs_restart
    assert rig.machine.departure.restart is Restart.HANDING_OFF

    rig.write(rig.node)
    rig.elapse(1)
    assert rig.machine.departure.restart is Restart.DUE
    rig.machine.triton_lost("it was restarted", rig.now)
    rig.sample = IDLE
    rig.advance()
    rig.connect()
    assert (rig.node.takes_copies, rig.node.restarting) == (True, False)


def test_a_node_waits_for_gpus_that_triton_has_yet_to_poll():
    machine = Rig(gpu_memory_bytes=None, min_gpus=1).machine
    unpolled, polled = (IDLE._replace(gauges={"g": Gauge(size, 0)}) for size in (0, 10 * GiB))

    assert "--min-gpus" in machine.triton_answers(unpolled, 0, 100)
    assert machine.triton_answers(polled, 0, 101) == ""
    assert machine.context.node.capacity.gpu_bytes == (9 * GiB,)


def test_a_copy_on_which_callers_give_up_is_stalled_and_then_hung(rig):
    local = rig.serving()
    for _ in range(3):
        request = rig.request(local)
        rig.elapse(1)
        request.leave(Unanswered.DROPPED, rig.now)
    rig.elapse(0.25)

    assert (local.copy.stalled_at, local.copy.hung) == (rig.now + EPOCH_S, False)
    rig.elapse(15)
    assert local.copy.hung
    rig.request(local).leave(None, rig.now)
    rig.elapse(0.25)
    assert (local.copy.stalled_at, local.copy.hung) == (0, False)


def test_a_request_that_hangs_is_failed_once_its_copy_is_being_replaced(rig):
    local = rig.serving()
    rig.request(local).leave(None, rig.now)
    request = rig.request(local)
    rig.elapse(166)
    assert (local.copy.overdue, rig.taken(effects.GiveUp)) == (True, [])

    rig.leaving(local)
    rig.elapse(0.25)
    assert [effect.use for effect in rig.taken(effects.GiveUp)] == [request]


def test_time_in_which_the_node_stood_still_is_not_held_against_a_copy(rig):
    local = rig.serving()
    rig.request(local).leave(None, rig.now)
    rig.request(local)
    rig.elapse(1)
    rig.now += 1000
    rig.elapse(1)

    assert not local.copy.stalled_at


def test_a_copy_that_triton_calls_unready_is_stalled(rig):
    local = rig.serving(backend="python")
    rig.elapse(2)
    assert rig.taken(effects.AskReady) == [(local,)]

    rig.machine.stalls.readiness_known(local, False, rig.now)
    rig.elapse(0.25)
    assert local.copy.stalled_at


def test_a_terminated_node_exits_once_drained_and_cannot_go_back(rig):
    departure, local = rig.machine.departure, rig.serving()
    departure.begin(rig.now, terminate=True)
    rig.elapse(10)
    assert (departure.cancel(), departure.drain.waiting_for) == (False, ("m",))
    assert departure.needs_triton(rig.now)

    rig.leaving(local)
    rig.end(local, Job.UNLOAD)
    rig.elapse(5)
    assert (rig.node.phase, departure.may_exit) == (Phase.DRAINED, True)
    assert not departure.needs_triton(rig.now)


def test_a_waiting_caller_is_published_at_once_and_use_with_the_time_of_day(rig):
    with rig.machine.meter.waiting("m"):
        rig.machine.meter.asked_for("m", asked_at := rig.now)
        rig.advance()
        assert rig.taken(effects.Publish) == [(Usage("m", "a", waiting=True),)]
    rig.elapse(0.25)

    assert rig.taken(effects.Publish) == [(Usage("m", "a", last_used_at=asked_at + EPOCH_S),)]
    rig.elapse(80)
    assert rig.taken(effects.Retract) == [(key_of(Usage("m", "a")),)]


def test_slow_inspections_make_way_and_a_withdrawn_one_is_not_published(rig):
    asked = Inspection("a", 1, Recipe("s"))
    rig.write(*(Status(f"m{number}", inspection=asked) for number in range(5)))
    assert len(rig.taken(effects.Inspect)) == 4
    rig.elapse(2)
    assert rig.taken(effects.Inspect) == [("m4", asked)]

    rig.write(Status("m0"))
    finding = Finding("m0", "a", 1, asked.recipe)
    for model in ("m0", "m1"):
        rig.machine.inspections.answered(asked, replace(finding, model=model))
    rig.advance()
    assert rig.taken(effects.CancelInspection) == [("m0",)]
    assert [effect.record.model for effect in rig.taken(effects.Publish)] == ["m1"]


def test_resent_requests_enter_one_model_at_a_time():
    turns = ResendTurns()
    turns.enter(1, "a", decoupled=False, now=-60)
    assert (turns.is_turn_of("a", 0), turns.is_turn_of("b", 0)) == (True, False)

    turns.leave(1, broke=True, now=1)
    assert [turns.is_turn_of("b", now) for now in (1.2, 1.3)] == [False, True]

    turns.enter(2, "a", decoupled=True, now=10)
    assert [turns.is_turn_of("b", now) for now in (11.9, 12.1)] == [False, True]


def test_a_moved_generation_that_has_replied_holds_no_turn_and_is_no_suspect():
    rig = Rig().connect()
    local, turns = rig.serving(), rig.machine.resend_turns
    use = rig.request(local, turns=turns)
    assert not turns.is_turn_of("other", rig.now)
    use.end_turn(rig.now)
    assert turns.is_turn_of("other", rig.now)
    use.leave(Unanswered.BROKE, rig.now)
    assert not local.requests.presence(rig.now).resent


@pytest.mark.parametrize("work", ["none", "request", "sequence"])
def test_a_drain_that_timed_out_names_only_copies_with_work_as_unfinished(work):
    rig = Rig(drain_timeout_s=4).connect()
    departure, local = rig.machine.departure, rig.serving(sequence_idle_s=60)
    if work == "request":
        rig.request(local)
    elif work == "sequence":
        rig.request(local, Step(7, True, False)).leave(None, rig.now)
    departure.begin(rig.now)
    rig.elapse(5)
    assert departure.drain.stranded == ("m",)

    rig.leaving(local)
    assert local.copy.state is CopyState.UNLOADING
    assert departure.drain.stranded == ()
    assert departure.drain.unfinished == (() if work == "none" else ("m",))


def test_unloads_that_end_together_are_settled_a_few_at_a_time(rig):
    copies = [rig.serving(f"m{number}") for number in range(3 * UNLOADS_A_READING)]
    for local in copies:
        rig.leaving(local)
    for local in copies:
        rig.events.job_ended(Job.UNLOAD, local)
    moment = rig.now, rig.now + EPOCH_S, StoreLink(True, True, True)

    rig.machine.advance(*moment)
    for left in (2, 1, 0):
        rig.machine.memory.sampled(IDLE)
        rig.machine.advance(*moment)
        assert len(rig.machine.copies) == left * UNLOADS_A_READING


def test_a_sequence_that_has_gone_idle_does_not_excuse_a_start_that_hangs(rig):
    local = rig.serving(sequence_idle_s=5)
    hanging = rig.request(local, Step(1, True, False))
    rig.request(local, Step(2, True, False)).leave(None, rig.now)

    assert [hanging.waits_on_a_sequence(rig.now + later_s) for later_s in (1, 7)] == [True, False]


def test_requests_inside_a_decoupled_copy_whose_process_has_gone_are_failed():
    rig = Rig().connect()
    rig.sample = Sample(GiB // 8, {"m": [GiB // 2]})
    local = rig.serving(decoupled=True)
    use = rig.request(local)
    rig.elapse(6)
    assert local.is_ready
    rig.sample = Sample(GiB // 8, {"m": [0]})
    rig.elapse(7)
    assert local.copy.problem.cause == "the model's process has died"
    assert [effect.use for effect in rig.taken(effects.GiveUp)] == [use]


@pytest.mark.parametrize("instances", [1, 2])
def test_of_several_instances_only_streams_that_fall_silent_are_taken_for_the_dead_ones(instances):
    rig = Rig().connect()
    local = rig.serving(decoupled=True)
    local.copy = replace(local.copy, corrected=(replace(local.parts[0], versions=instances),))
    silent, talking, unstreamed, examined = (rig.request(local) for _ in range(4))
    silent.replied()
    examined.erred = True
    rig.machine.conclude(local, Suspicion.PROCESS_DIED, Evidence(process_died=True))
    for _ in range(2 if instances == 1 else 15):
        assert not rig.taken(effects.GiveUp)
        talking.replied()
        rig.elapse(1)
    failed = [effect.use for effect in rig.taken(effects.GiveUp)]
    assert failed == ([silent, unstreamed] if instances == 1 else [silent])
