"""Which copies a node names as growing, and what their revisions learn from them."""

import random
from dataclasses import replace

import pytest

from mesh.memory.trend import Trend
from mesh.node import effects
from mesh.node.local_copy import Job
from mesh.spec import Spec
from mesh.state import Assignment, Leak, Memory, Replacements, Status
from tests.unit.mesh.stage import GiB, MiB
from tests.unit.mesh.test_memory_in_triton import TAKES, Host
from tests.unit.mesh.test_node_machine import IDLE, Rig, revision

FRESH, DECLARED = 60 * MiB, 100 * MiB


class Python(Rig):
    """A node of 1 GiB with one Python model, which declares 100 MiB."""

    def __init__(self, fresh=FRESH, **settings):
        super().__init__(**{"memory_bytes": GiB} | settings)
        self.connect().weigh(fresh)
        self.local = self.serving(backend="python", size=DECLARED)

    def weigh(self, *sizes):
        self.sample = IDLE._replace(instances={"m": sizes})

    def serve(self, seconds, each=0, a_second=1):
        for _ in range(seconds):
            self.local.requests.answered += a_second
            self.weigh(self.sample.instances["m"][0] + each * a_second)
            self.elapse(1)

    def respecify(self, **fields):
        self.write(replace(self.fleet.specs["m"], **fields))

    def order_renewal(self):
        status = self.fleet.statuses["m"]
        leak = Leak(self.copy.growth.since, self.copy.growth.size_bytes, renew=True)
        self.write(replace(status, assignments=(replace(status.assignments[0], leak=leak),)))

    @property
    def copy(self):
        return self.local.copy

    @property
    def learnt_bytes(self):
        return self.local.parts[0].measured_bytes

    @property
    def was_named(self):
        records = (each.record for each in self.effects if isinstance(each, effects.Publish))
        return any(getattr(record, "is_growing", False) for record in records)


def test_a_fast_leak_is_named_within_seconds_and_its_revision_learns_nothing():
    node = Python()
    node.serve(12, each=50 * MiB)

    assert (node.copy.is_growing, node.copy.growth.size_bytes) == (True, FRESH + 600 * MiB)
    assert node.copy.reserved.host_bytes >= FRESH + 600 * MiB
    assert node.learnt_bytes < DECLARED


def test_a_copy_that_has_requests_is_read_within_two_seconds_and_an_idle_one_is_not():
    for requests, size_bytes in ((1, 300 * MiB), (0, FRESH)):
        node = Python()
        node.elapse(5.25)
        node.weigh(300 * MiB)
        node.serve(2, a_second=requests)
        assert node.local.size_bytes == size_bytes


def test_a_slow_leak_is_named_too_and_a_pause_in_its_traffic_proves_nothing():
    node = Python()
    node.serve(600, each=10 * 1024, a_second=10)
    assert node.copy.is_growing
    node.elapse(120)
    assert (node.copy.is_growing, node.learnt_bytes < DECLARED) == (True, True)


def test_a_leak_without_requests_is_named():
    node = Python()
    for _ in range(30):
        node.weigh(node.sample.instances["m"][0] + 10 * MiB)
        node.elapse(1)
    assert node.copy.is_growing


def test_a_copy_that_is_past_its_node_is_named_at_once_with_its_true_size():
    node = Python()
    node.weigh(1600 * MiB)
    node.elapse(5)

    assert (node.copy.is_growing, node.copy.growth.size_bytes) == (True, 1600 * MiB)
    assert (node.node.withheld.host_bytes, node.node.needs_restart) == (0, "")
    assert node.learnt_bytes < DECLARED


def test_a_request_that_grows_on_past_the_servers_limit_is_no_single_jump():
    node = Python()
    node.request(node.local)
    for size_bytes, jumped in ((1600 * MiB, True), (2000 * MiB, False)):
        node.weigh(size_bytes)
        node.elapse(7)
        assert (node.copy.is_growing, node.copy.growth.jumped) == (True, jumped)


def test_a_model_that_is_larger_than_declared_is_not_named():
    node = Python(fresh=500 * MiB)
    node.serve(60)
    assert (node.was_named, node.learnt_bytes) == (False, 512 * MiB)


@pytest.mark.parametrize("declared", [200 * MiB, 0], ids=["declared", "guessed"])
@pytest.mark.parametrize("adopted", [False, True], ids=["loaded", "adopted"])
def test_a_copy_that_begins_past_its_node_is_not_named_though_its_helper_has_room_to_spare(
    declared, adopted
):
    node = Rig(memory_bytes=GiB).connect()
    target = revision(backend="python")
    helper = replace(target.parts[0], name="helper", backend="onnxruntime", size_bytes=60 * MiB)
    target = replace(target, parts=(*target.parts, helper))
    order = Assignment("a", "r", 1, footprint=Memory(GiB))
    spec = Spec("m", target.recipe, memory_bytes=declared)
    node.write(spec, Status("m", target=target, assignments=(order,)))
    local = node.machine.copies["m", "r"]
    node.events.staged(local, {"main": "m", "helper": "h"})
    node.end(local, Job.FETCH, Job.ANNOUNCE, Job.CHECK_FILES)
    node.sample = IDLE._replace(
        triton_bytes=IDLE.triton_bytes + 70 * MiB, instances={"m": [1300 * MiB]}
    )
    node.end(local, Job.LOAD)
    if adopted:
        node.machine.memory.growth.forget(local)
        local.load_due_at = 0
    node.elapse(20)

    assert local.parts[1].settled
    assert (local.copy.is_growing, local.copy.growth.fresh_bytes) == (False, local.size_bytes)


def test_a_copy_that_declares_its_whole_node_is_named_for_a_leak_from_before_it_was_adopted():
    node = Python()
    node.respecify(memory_bytes=GiB)
    node.machine.memory.growth.forget(node.local)
    node.local.load_due_at = 0
    node.weigh(1600 * MiB)
    node.elapse(6)
    assert node.copy.is_growing


def test_a_warm_up_is_not_named_however_long_it_takes_and_is_learnt_once_it_is_over():
    node = Python()
    first = node.request(node.local)
    for step in range(20):
        node.weigh(FRESH + 25 * MiB * step)
        node.elapse(0.5)
    first.leave(None, node.now)
    assert node.learnt_bytes < DECLARED < 500 * MiB < node.copy.reserved.host_bytes

    node.serve(20)
    assert (node.was_named, node.copy.growth, node.learnt_bytes) == (False, None, 544 * MiB)


def test_what_requests_only_borrow_is_reserved_and_is_no_leak():
    node = Python()
    for borrowed in range(100, 800, 100):
        node.weigh(FRESH + borrowed * MiB)
        node.machine.memory.take_in(node.sample)
        node.weigh(FRESH)
        node.serve(6)
    assert not node.was_named and node.learnt_bytes >= FRESH + 700 * MiB


def test_a_copy_that_levels_off_loses_its_name_and_keeps_its_size_to_itself():
    node = Python()
    node.serve(12, each=30 * MiB)
    node.serve(30)
    assert (node.was_named, node.copy.is_growing) == (True, False)
    assert node.learnt_bytes < DECLARED < 400 * MiB < node.copy.reserved.host_bytes


def test_a_revision_that_has_leaked_is_named_sooner_and_learns_no_warm_up():
    node = Python()
    node.write(replace(node.fleet.statuses["m"], replacements=(Replacements("r", 1, 0, 0),)))
    node.serve(1, each=200 * MiB)
    node.serve(30)
    assert (node.was_named, node.learnt_bytes < DECLARED) == (False, True)
    node.serve(7, each=50 * MiB)
    assert node.copy.is_growing


def test_a_high_water_mark_under_varying_batches_is_seldom_named():
    def is_named(rng):
        trend, most = Trend(FRESH, 1, 0, 0), 0
        for second in range(1, 3600):
            most = max(most, *(min(rng.lognormvariate(2.5, 1), 300) for _ in range(2)))
            trend.note(FRESH + int(most * MiB), 2 * second, False, True, second)
            if trend.lasting_bytes > DECLARED and trend.keeps_growing(False, second):
                return True
        return False

    assert sum(is_named(random.Random(seed)) for seed in range(40)) <= 5


def test_what_a_copy_had_leaked_before_it_was_adopted_is_not_learnt():
    node = Python()
    node.serve(6)
    node.write(
        replace(
            node.fleet.statuses["m"], target=replace(node.local.revision, parts=node.local.parts)
        )
    )
    node.machine.memory.growth.forget(node.local)
    node.local.load_due_at = 0  # This sidecar has not loaded it.
    node.weigh(556 * MiB)
    node.serve(60, each=MiB // 2)
    assert node.learnt_bytes < DECLARED < 556 * MiB < node.copy.reserved.host_bytes
    node.serve(200, each=MiB // 2)
    assert node.copy.is_growing


def test_max_memory_applies_to_a_copy_that_is_loaded_and_not_to_one_that_began_above_it():
    grown, large = Python(), Python(fresh=300 * MiB)
    grown.serve(1, each=240 * MiB)
    for node in (grown, large):
        node.serve(20)
        node.respecify(max_memory_bytes=200 * MiB)
        node.serve(6)
    assert (grown.copy.is_growing, large.was_named) == (True, False)
    assert large.copy.growth.fresh_bytes == 300 * MiB


@pytest.fixture
def renewing():
    node = Python(load_timeout_s=20)
    node.serve(12, each=50 * MiB)
    node.order_renewal()
    assert Job.RENEW in node.local.jobs
    return node


def test_a_renewal_reserves_both_copies_until_the_old_processes_are_gone(renewing):
    node, old_bytes = renewing, FRESH + 600 * MiB
    node.weigh(old_bytes, FRESH)
    node.end(node.local, Job.RENEW)
    node.elapse(3)
    assert node.local.is_ready and node.copy.reserved.host_bytes >= old_bytes + DECLARED

    node.weigh(FRESH)
    node.elapse(1)
    assert (node.copy.growth, node.copy.reserved.host_bytes) == (None, DECLARED)
    node.serve(12, each=50 * MiB)
    assert Job.RENEW not in node.local.jobs  # One order is one renewal.


@pytest.mark.parametrize("fails", [True, False], ids=["fails", "frees nothing"])
def test_after_a_vain_renewal_the_copy_serves_on_and_is_not_renewed_again(renewing, fails):
    if fails:
        renewing.events.renewal_failed(renewing.local, "it did not start")
    renewing.end(renewing.local, Job.RENEW)
    renewing.serve(2, each=50 * MiB)
    assert (renewing.copy.is_growing, renewing.copy.growth.renewable) == (True, False)
    assert Job.RENEW not in renewing.local.jobs


def test_the_renewal_of_a_shared_part_is_no_growth_of_the_other_copy():
    node = Python()
    node.sample = IDLE._replace(instances={"m": [FRESH], "o": [FRESH], "shared": [FRESH]})
    other = node.serving("o", backend="python", size=DECLARED)
    node.local.names, other.names = {"main": "m", "helper": "shared"}, {"main": "shared"}
    for size in range(100, 600, 50):
        node.local.requests.answered += 1
        node.sample.instances["m"] = [size * MiB]
        node.elapse(1)
    node.order_renewal()
    node.sample.instances["shared"] = [FRESH, FRESH]
    node.elapse(6)
    assert node.local.is_renewing and other.copy.growth is None


def test_a_renewal_has_the_deadline_of_a_load(renewing):
    renewing.elapse(22)
    assert "took more than 20 s" in renewing.copy.problem.cause
    assert renewing.node.stuck == ("m",)


def test_a_renewal_waits_for_room():
    node = Python()
    node.serve(18, each=50 * MiB)
    node.order_renewal()
    assert Job.RENEW not in node.local.jobs


@pytest.mark.parametrize(("busy", "named"), [("a", "a"), ("ab", "")])
def test_inside_triton_only_a_copy_that_alone_has_requests_is_named(busy, named):
    host = Host()
    copies = {name: host.load(name, TAKES) for name in "ab"}
    for _ in range(8):
        host.serve(*map(copies.get, busy), grown=50 * MiB)
    assert "".join(name for name, local in copies.items() if local.copy.is_growing) == named


def test_inside_triton_one_jump_names_nobody():
    host = Host()
    host.serve(local := host.load("m", TAKES), grown=20 * GiB)
    host.serve(local, grown=0)
    assert not local.copy.is_growing


@pytest.mark.parametrize(("models", "named"), [("a", True), ("ab", False)])
def test_in_shared_workers_a_copy_is_named_only_if_no_other_model_could_be_the_cause(models, named):
    host, part = Host(fresh=True), {"backend": "mlflow", "needs_format": "mlflow"}
    local, *_ = [host.load(name, 80 * MiB, **part) for name in models]
    for _ in range(10):
        host.serve(local, grown=50 * MiB)
    assert local.copy.is_growing is named
    assert local.parts[0].measured_bytes < 100 * MiB
