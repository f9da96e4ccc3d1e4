"""An owner that is over its quota. Every model here takes 400 MiB unless it says otherwise."""

from dataclasses import replace

import pytest

from mesh.fleet import Key, Kind
from mesh.owners import Owner
from tests.unit.mesh.stage import POLICY, GiB, MiB
from tests.unit.mesh.test_leaks import Leaky
from tests.unit.mesh.test_quotas import NEEDS, OVER, Shared


def test_understating_memory_leaves_one_copy_and_nothing_new_starts():
    mesh = Shared(500, nodes="abc")
    mesh.apply("m", copies=3, memory_bytes=MiB)
    mesh.measure("m", 600, "a")
    mesh.apply("tiny", memory_bytes=MiB)

    assert (mesh.ready("m"), mesh.loading("m"), mesh.held) == (["a"], [], 600)
    assert mesh.state("m").startswith(
        f"blocked: {OVER} 500 MiB; it holds 600 MiB and was granted 3 MiB, so it unloads unless "
        "the quota gets room; 1 of 3 copies are ready"
    )
    assert "ads has 0 B left of its memory quota of 500 MiB" in mesh.state("tiny")


def test_a_new_revision_that_measures_larger_than_the_quota_does_not_take_over():
    mesh = Shared(500)
    mesh.serve("m")
    mesh.apply("m", "m2")
    mesh.measure("m", 900)
    mesh.elapse(100)
    assert (mesh.held, len(mesh.loads), mesh.answers("m")[0][:2]) == (400, 2, "r1")
    assert mesh.state("m").startswith("blocked: revision r2 needs 1 instance × 900 MiB (measured)")


def test_a_copy_that_limps_stays_if_no_new_one_could_start():
    mesh = Shared(400, nodes="a")
    mesh.serve("m")
    mesh.limit(100)
    mesh.report("m", "a", hung=True, overdue=True, limping=True, stalled_at=mesh.now)
    assert mesh.ready("m") == ["a"]
    mesh.limit(400)
    assert mesh.said()[0].startswith("m: lost r1 on a")


def test_a_lowered_quota_takes_an_on_demand_model_once_it_is_idle():
    mesh = Shared(500)
    mesh.serve("m", min_copies=0)
    mesh.use("m", busy=True)
    mesh.limit(100)
    mesh.elapse(300)
    assert mesh.state("m") == f"ready: {OVER} 100 MiB"
    mesh.use("m")
    mesh.elapse(POLICY.scale_down_after_s)
    assert mesh.held == 0
    assert "ads has a memory quota of 100 MiB" in mesh.route("m").refusal


@pytest.mark.parametrize("models", [("vip", "low"), ("low", "vip")])
def test_a_lowered_quota_takes_the_copies_of_the_lowest_priority_first(models):
    mesh = Shared(1600, max_priority=10)
    for model in models:
        mesh.serve(model, copies=2, priority=10 * (model == "vip"))
    mesh.limit(1200, max_priority=10)
    mesh.elapse(3600)
    assert (len(mesh.ready("vip")), len(mesh.ready("low")), len(mesh.loads)) == (2, 1, 4)
    mesh.limit(800, max_priority=10)
    assert (len(mesh.ready("vip")), len(mesh.ready("low"))) == (1, 1)
    assert f"{NEEDS}, and ads has 0 B left" in mesh.state("vip")


def test_a_model_that_gave_way_in_a_lowered_quota_takes_no_last_copy_in_its_turn():
    mesh = Shared(2000, max_priority=2)
    for model, copies, priority in (("vip", 2, 2), ("mid", 2, 1), ("low", 1, 0)):
        mesh.serve(model, copies=copies, priority=priority)
    mesh.limit(1600, max_priority=2)
    mesh.elapse(3600)
    assert [len(mesh.ready(model)) for model in ("vip", "mid", "low")] == [2, 1, 1]


def test_an_owner_that_is_over_its_quota_can_roll_back_but_not_to_something_larger():
    mesh = Shared(800)
    mesh.serve("x")
    mesh.serve("y")
    mesh.serve("x", source="bad")
    mesh.limit(790)
    mesh.serve("x", source="x")
    mesh.elapse(3600)
    assert (mesh.answers("x")[0][:2], mesh.held) == ("r1", 800)
    mesh.apply("x", "large", memory_bytes=401 * MiB)
    assert (mesh.state("x")[:7], mesh.held) == ("blocked", 800)


@pytest.mark.parametrize("mebibytes", [500, 200])
def test_a_first_quota_far_below_what_is_held_lets_a_model_roll_back(mebibytes):
    mesh = Shared(None)
    mesh.write([(Key(Kind.OWNER, owner="ads"), None)])
    mesh.serve("x")
    mesh.serve("y")
    mesh.serve("x", source="bad")
    mesh.elapse(2)
    mesh.limit(mebibytes)
    mesh.serve("x", source="x")
    mesh.elapse(3600)
    assert (mesh.answers("x")[0][:2], mesh.held) == ("r1", 800)
    mesh.apply("x", "large", memory_bytes=401 * MiB)
    assert mesh.state("x").startswith("blocked")
    assert ("and the copy that this one replaces" in mesh.state("x")) == (mebibytes == 500)


def test_the_grants_that_an_earlier_releases_planner_carries_along_size_nothing():
    mesh = Shared(GiB)
    mesh.serve("m")
    status, spec = mesh.status("m"), replace(mesh.fleet.specs["m"], memory_bytes=GiB)
    assert status.spec_of(spec, status.target.id).memory_bytes == 400 * MiB
    answered = replace(status, generation=status.generation + 1)
    assert answered.spec_of(spec, status.target.id) == spec


def test_a_lowered_quota_takes_idle_copies_then_extra_ones_and_no_models_last():
    mesh = Shared(None)
    mesh.serve("twice", copies=2)
    mesh.serve("once")
    mesh.serve("idle", min_copies=0)
    mesh.elapse(100)

    def copies():
        return [len(mesh.ready(model)) for model in ("twice", "once", "idle")]

    mesh.limit(1200)
    assert (copies(), mesh.state("once")) == ([2, 1, 0], "ready")
    mesh.limit(100)
    assert (copies(), mesh.state("once")) == ([1, 1, 0], f"ready: {OVER} 100 MiB")
    mesh.limit(1200)
    assert (len(mesh.loading("twice")), mesh.state("once")) == (1, "ready")


def test_the_copies_that_a_lowered_quota_leaves_are_still_in_different_zones():
    mesh = Shared(None, nodes="")
    for node_id in ("x1", "x2", "y1", "y2"):
        mesh.join(node_id, labels=(f"zone={node_id[0]}",))
    mesh.serve("m", copies=4)
    mesh.limit(800)
    assert [node_id[0] for node_id in mesh.ready("m")] == ["x", "y"]


def test_a_copy_that_a_lowered_quota_took_does_not_come_back_at_the_cost_of_another_model():
    mesh = Shared(1200, max_priority=1)
    mesh.serve("high", copies=2, priority=1)
    mesh.serve("low")
    mesh.limit(800, max_priority=1)
    mesh.elapse(100)
    assert (len(mesh.ready("high")), len(mesh.ready("low"))) == (1, 1)


def test_a_copy_that_grew_past_the_quota_is_not_loaded_again_and_again():
    mesh = Leaky("b", owner="ads")
    mesh.serve("m", copies=2)
    mesh.put(Owner("ads", 300 * MiB))
    mesh.grow(250)
    assert (mesh.ready("m"), mesh.loading("m")) == (["b"], [])
    assert "and the 150 MiB that its last copy grew by" in mesh.state("m")


def test_declaring_more_memory_for_a_loaded_model_is_no_way_past_the_quota():
    mesh = Shared(800, nodes="a")
    mesh.serve("m")
    mesh.serve("idle", min_copies=0)
    mesh.serve("theirs", owner="web", min_copies=0)
    mesh.elapse(5)

    mesh.apply("m", memory_bytes=4 * GiB)
    assert (mesh.said(), mesh.held, mesh.route("m").ready) == ([], 800, True)
    assert mesh.state("m").startswith(
        "blocked: the new memory would have the copies of revision r1 reserve 3.6 GiB more, and "
        "ads has 400 MiB left of its memory quota of 800 MiB"
    )
    mesh.apply("m", memory_bytes=800 * MiB)
    assert (mesh.state("m"), mesh.ready("idle"), mesh.held) == ("ready", [], 800)
