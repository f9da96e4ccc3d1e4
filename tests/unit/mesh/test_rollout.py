from dataclasses import replace

import pytest

from mesh import spec as specs
from mesh.fleet import Key, Kind, key_of
from mesh.node.orders import moved
from mesh.plan import planner
from mesh.plan.draft import Draft
from mesh.spec import RetryPolicy, Strategy
from mesh.state import CopyState, Fault, Phase
from tests.unit.mesh.stage import LINGER_S, POLICY, MiB, Stage

ROOM_FOR_ONE = 400 * MiB


def roll_back(mesh, model):
    status = mesh.status(model)
    back = status.serving or status.previous
    mesh.put(specs.rolled_back(mesh.fleet.specs[model], back.recipe, back.id))


@pytest.mark.parametrize(
    "change", [{}, {"max_copies": 3}, {"memory_bytes": 500 * MiB}, {"retry": RetryPolicy(3)}]
)
def test_a_change_that_is_not_of_the_files_reloads_nothing(change):
    mesh = Stage("a", "b")
    mesh.serve("m")
    mesh.apply("m", **change)

    assert (mesh.said(), len(mesh.loads), mesh.state("m")) == ([], 1, "ready")


def test_applying_the_same_spec_again_changes_nothing():
    mesh = Stage("a")
    mesh.serve("m")
    stored = mesh.fleet.specs["m"]
    mesh.apply("m")

    assert mesh.fleet.specs["m"] is stored


def test_each_reload_makes_a_revision_even_after_a_rollback():
    mesh = Stage("a")
    mesh.serve("m")
    served = []
    for _ in range(2):
        mesh.put(specs.reloaded(mesh.fleet.specs["m"]))
        mesh.finish("m")
        served += mesh.answers("m")
        roll_back(mesh, "m")
        mesh.finish("m")
        served += mesh.answers("m")

    assert served == ["r2 on a", "r1 on a", "r3 on a", "r1 on a"]


def test_traffic_moves_only_as_the_new_revision_can_carry_it():
    mesh = Stage(*"abcd")
    mesh.serve("m", copies=4)
    mesh.apply("m", "v2")

    shares = [mesh.route("m").target_percent]
    for node_id in "abcd":
        mesh.finish("m", node_id)
        shares.append(mesh.route("m").target_percent)
    assert shares == [0, 25, 50, 75, 100]


def test_a_full_fleet_gives_up_old_copies_one_at_a_time_and_never_the_last():
    mesh = Stage(*"abc", memory=ROOM_FOR_ONE)
    mesh.serve("m", copies=3)
    mesh.apply("m", "v2")

    serving = []
    while mesh.loading("m"):
        serving.append(sorted(answer[:2] for answer in mesh.answers("m")))
        mesh.finish("m")
    assert serving == [["r1", "r1"], ["r1", "r2"], ["r2", "r2"]]
    assert mesh.state("m") == "ready"


def test_the_last_old_copy_blocks_a_rollout_unless_a_gap_is_allowed():
    mesh = Stage("a", memory=ROOM_FOR_ONE)
    mesh.serve("m")
    mesh.apply("m", "v2")
    assert mesh.state("m").endswith(
        "Revision r1 keeps serving. Add a node, or allow a gap with rollout.strategy: replace."
    )
    assert mesh.answers("m") == ["r1 on a"]

    mesh.apply("m", strategy=Strategy.REPLACE)
    assert (mesh.answers("m"), mesh.route("m").refusal) == ([], "")
    mesh.finish("m")
    assert mesh.answers("m") == ["r2 on a"]


def test_replace_makes_no_gap_where_there_is_room():
    mesh = Stage("a")
    mesh.serve("m", strategy=Strategy.REPLACE)
    mesh.apply("m", "v2")

    assert mesh.answers("m") == ["r1 on a"]


def test_the_old_revision_returns_if_its_replacement_fails_in_the_gap():
    mesh = Stage("a", memory=ROOM_FOR_ONE)
    mesh.serve("m", strategy=Strategy.REPLACE, retry=RetryPolicy(attempts=1))
    mesh.apply("m", "broken")
    mesh.fail("m")
    mesh.finish("m")

    assert mesh.answers("m") == ["r1 on a"]


def test_under_a_broken_revision_the_old_one_can_still_be_moved_and_scaled():
    mesh = Stage("a")
    mesh.serve("m", retry=RetryPolicy(attempts=1))
    mesh.apply("m", "broken")
    mesh.fail("m")
    mesh.join("b")
    mesh.drain("a")
    mesh.finish("m")
    mesh.elapse(LINGER_S)
    assert mesh.answers("m") == ["r1 on b"]

    mesh.join("c")
    mesh.use("m", concurrency=4)
    mesh.finish("m")
    assert sorted(mesh.answers("m")) == ["r1 on b", "r1 on c"]
    assert mesh.state("m").startswith("failed")


def test_rolling_back_from_a_broken_revision_loads_nothing():
    mesh = Stage("a")
    mesh.serve("m")
    mesh.apply("m", "broken")
    mesh.fail("m")
    roll_back(mesh, "m")

    assert (mesh.state("m"), mesh.answers("m"), len(mesh.loads)) == ("ready", ["r1 on a"], 2)


def test_a_canary_holds_its_share_until_the_spec_changes():
    mesh = Stage("a")
    mesh.serve("m")
    mesh.apply("m", "v2", canary_percent=10)
    mesh.finish("m")
    mesh.elapse(3600)
    assert mesh.state("m") == "updating: revision r2 is held at 10% of requests"
    first = [mesh.answers("m", draw / 100)[0] for draw in range(100)]
    assert first.count("r2 on a") == 10

    mesh.apply("m", canary_percent=0)
    assert (mesh.state("m"), mesh.answers("m")) == ("ready", ["r2 on a"])


def test_files_found_changed_roll_out_as_a_new_revision_and_status_says_so():
    mesh = Stage("a")
    mesh.serve("m", copies=2)
    mesh.upload("m")
    mesh.join("b")
    mesh.fail("m", "the files have changed", Fault.CHANGED)
    mesh.finish("m")
    mesh.finish("m")

    assert sorted(mesh.answers("m")) == ["r2 on a", "r2 on b"]
    assert mesh.state("m") == "ready: the files of r1 changed at the source"


def test_a_ready_shadow_is_no_reason_to_cancel_the_only_other_copy_unseen():
    mesh = Stage("a", "b")
    mesh.serve("m")
    mesh.apply("m", "v2", shadow_percent=50)
    mesh.finish("m")
    serving = mesh.status("m").serving.id
    mesh.kill_triton(next(c.node for c in mesh.fleet.copies("m") if c.revision == serving))
    (copy,) = (c for c in mesh.fleet.copies("m") if c.state is CopyState.LOADING)
    draft = Draft(mesh.fleet, mesh.fleet.specs["m"], mesh.now, POLICY, jitter=0.0)
    draft.unload(mesh.status("m").assignment(copy.node, serving), "its node is too full")
    assert key_of(copy) in draft.plan().relies_on


def test_superseding_a_first_load_is_conditional_on_its_not_having_finished():
    mesh = Stage("a")
    mesh.apply("m")
    (copy,) = mesh.fleet.copies("m")
    mesh.fleet.apply([(Key(Kind.SPEC, "m"), specs.reloaded(mesh.fleet.specs["m"]))], mesh.now)
    assert key_of(copy) in planner.plan(mesh.fleet, "m", mesh.now, POLICY).relies_on

    mesh.put(moved(copy, CopyState.READY))
    assert mesh.answers("m") == ["r1 on a"]
    assert mesh.state("m").startswith("updating")


def test_a_deleted_model_leaves_nothing_behind():
    mesh = Stage("a", "b")
    mesh.serve("m", copies=2)
    mesh.apply("m", "v2")
    mesh.delete("m")

    assert (mesh.fleet.models(), mesh.route("m")) == ([], None)


def test_a_namesake_never_gets_the_copies_of_a_deleted_model():
    mesh = Stage("a")
    mesh.serve("m")
    mesh.slow_unloads = True
    mesh.delete("m")
    mesh.apply("m")

    assert (mesh.answers("m"), mesh.loading("m")) == ([], ["a"])


def test_a_revision_that_has_served_only_on_a_draining_node_is_the_one_to_fall_back_on():
    mesh = Stage("a")
    mesh.apply("m")
    (copy,) = mesh.fleet.copies("m")
    mesh.put(moved(copy, CopyState.READY), replace(mesh.fleet.nodes["a"], phase=Phase.HANDING_OFF))
    returning = mesh.lapse("a")
    mesh.apply("m", "v2")
    mesh.put(*returning)

    assert mesh.answers("m") == ["r1 on a"]
