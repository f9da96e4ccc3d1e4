from dataclasses import replace

import pytest

from mesh.plan import retry
from mesh.spec import RetryPolicy
from mesh.state import Fault, Finding, Inspection, Problem
from tests.unit.mesh.stage import MiB, Stage

NO_BUCKET = Problem(Fault.ERROR, "no such bucket")


def fail_until_it_stops(mesh, model):
    while mesh.loading(model):
        mesh.fail(model)
        mesh.elapse(600)


def failed_model(attempts=2):
    mesh = Stage("a")
    mesh.apply("m", retry=RetryPolicy(attempts))
    fail_until_it_stops(mesh, "m")
    mesh.loads.clear()
    return mesh


@pytest.mark.parametrize(
    ("jitter", "waits_s"), [(0.0, [2, 4, 8, 16, 20, 20]), (0.5, [1.5, 3, 6, 12, 15, 15])]
)
def test_the_backoff_doubles_up_to_its_limit_less_jitter(jitter, waits_s):
    policy, failure, seen = RetryPolicy(10, backoff_s=2, max_backoff_s=20), None, []
    for _ in waits_s:
        failure = retry.failed(failure, NO_BUCKET, "a", "", policy, 100, jitter)
        seen.append(failure.next_try_at - 100)
    assert seen == waits_s


@pytest.mark.parametrize("attempts", [1, 2, 5])
@pytest.mark.parametrize("copies", [1, 3])
def test_a_model_that_always_fails_is_tried_exactly_as_often_as_asked(attempts, copies):
    mesh = Stage(*"abc")
    mesh.apply("m", copies=copies, retry=RetryPolicy(attempts))
    while mesh.loading("m"):
        mesh.fail("m")
        mesh.new_planner()
        mesh.elapse(600)

    assert len(mesh.loads) == attempts
    assert mesh.state("m").startswith("failed")


def test_each_try_prefers_a_node_where_it_has_not_failed():
    mesh = Stage(*"abc")
    mesh.apply("m", retry=RetryPolicy(attempts=3))
    fail_until_it_stops(mesh, "m")

    assert sorted(node for _, node in mesh.loads) == ["a", "b", "c"]


def test_a_success_resets_the_budget():
    mesh = Stage("a")
    mesh.apply("m", retry=RetryPolicy(attempts=2))
    mesh.fail("m")
    mesh.elapse(2)
    mesh.finish("m")
    mesh.fail("m", "Triton died", Fault.LOST)
    mesh.fail("m")

    assert "attempt 1 of 2" in mesh.state("m")


def test_a_changed_spec_starts_afresh():
    mesh = failed_model()
    mesh.apply("m", memory_bytes=500 * MiB)
    fail_until_it_stops(mesh, "m")

    assert len(mesh.loads) == 2


def test_a_request_earns_a_try_that_downloads_only_if_the_files_have_changed():
    mesh = failed_model()
    mesh.use("m")
    assert mesh.loads == []

    mesh.upload("m")
    mesh.elapse(599)
    mesh.use("m")
    assert mesh.loads == []
    mesh.elapse(1)
    assert mesh.loads == []
    mesh.use("m")
    assert mesh.loads == [("m", "a")]


def test_requests_earn_nothing_with_retries_off():
    mesh = failed_model(attempts=1)
    mesh.upload("m")
    mesh.use("m")

    assert mesh.loads == []


def test_a_request_revives_a_model_whose_bucket_was_away_for_longer_than_its_budget():
    mesh = Stage("a")
    mesh.apply("m", min_copies=0, retry=RetryPolicy(attempts=3))
    mesh.unreadable["m"] = NO_BUCKET
    mesh.wait_for("m")
    mesh.fail("m", NO_BUCKET.cause)
    mesh.use("m")
    mesh.elapse(3600)
    assert mesh.state("m").startswith("failed: no such bucket")

    mesh.unreadable.clear()
    mesh.use("m")
    assert mesh.loading("m") == ["a"]


def test_an_inspection_counts_even_if_its_node_leaves_before_the_planner_reads_it():
    mesh = Stage("a")
    mesh.unreadable["m"] = NO_BUCKET
    mesh.apply("m", retry=RetryPolicy(attempts=3))
    asked = Inspection("gone", 99, mesh.fleet.specs["m"].recipe, "")
    answer = Finding("m", asked.node, asked.ticket, asked.recipe, problem=NO_BUCKET)

    mesh.put(replace(mesh.status("m"), inspection=asked), answer)

    failure = mesh.status("m").failure
    assert (failure.attempts, failure.node) == (2, "gone")


def test_a_death_during_the_load_counts_from_the_second_time():
    mesh = Stage(*"abcde")
    mesh.apply("killer", retry=RetryPolicy(attempts=2))
    while mesh.loading("killer"):
        mesh.lapse(*mesh.loading("killer"))
        mesh.elapse(60)

    assert len(mesh.fleet.nodes) == 2
    assert mesh.state("killer").startswith("failed: the node died during the load")


def test_a_drain_during_the_load_never_counts():
    mesh = Stage(*"abcd")
    mesh.apply("m", retry=RetryPolicy(attempts=1))
    for _ in range(3):
        mesh.drain(*mesh.loading("m"))
    mesh.finish("m")

    assert (len(mesh.loads), mesh.state("m")) == (4, "ready")


def test_a_node_whose_triton_is_down_is_passed_over():
    mesh = Stage("a")
    mesh.serve("m", retry=RetryPolicy(attempts=1))
    mesh.join("b")
    mesh.put(replace(mesh.fleet.nodes["a"], triton_up=False))
    mesh.fail("m", "Triton died", Fault.LOST)

    assert mesh.said() == ["m: lost r1 on a: Triton died", "m: load r1 on b: copy 1 of 1"]


def died(mesh, after_s=0):
    mesh.elapse(after_s)
    mesh.fail("m", "it died", Fault.LOST, its_own=True)


def test_a_copy_that_keeps_dying_backs_off_and_stops():
    mesh = Stage("a")
    mesh.serve("m", retry=RetryPolicy(attempts=2))
    died(mesh)
    mesh.finish("m")
    died(mesh)
    assert mesh.state("m").startswith("retrying: it died, 2 times in a row (attempt 1 of 2")
    assert mesh.loading("m") == []
    mesh.elapse(2)
    mesh.finish("m")
    died(mesh)
    mesh.elapse(3600)
    assert mesh.state("m").startswith("failed: it died, 3 times in a row (attempt 2 of 2")
    assert len(mesh.loads) == 3


def test_deaths_that_are_far_apart_are_no_crash_loop():
    mesh = Stage("a")
    mesh.serve("m", retry=RetryPolicy(attempts=1))
    for _ in range(4):
        died(mesh, after_s=600)
        mesh.finish("m")
    assert mesh.state("m") == "ready"
