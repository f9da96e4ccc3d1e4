from dataclasses import replace

from mesh.fleet import Key, Kind
from tests.unit.mesh.stage import POLICY, MiB, Stage


def test_one_lost_lease_is_replaced_at_once_while_its_copy_is_still_tried():
    mesh = Stage("a")
    mesh.serve("m")
    mesh.join("b")
    mesh.lapse("a")

    assert mesh.said() == ["m: lost r1: a is gone", "m: load r1 on b: copy 1 of 1"]
    assert mesh.answers("m") == ["r1 on a"]


def test_leases_that_lapse_together_are_waited_for():
    mesh = Stage("a", "b")
    mesh.serve("m", copies=2)
    mesh.join("c")
    mesh.lapse("a", "b")

    mesh.elapse(2 * POLICY.lease_ttl_s - 0.1)
    assert mesh.said() == []
    mesh.elapse(0.2)
    assert mesh.loading("m") == ["c"]


def test_a_copy_found_loaded_is_adopted():
    mesh = Stage("a")
    mesh.serve("m")
    mesh.put(*mesh.lapse("a"))

    assert mesh.said() == ["m: lost r1: a is gone", "m: adopt r1 on a: it is already loaded"]
    assert (len(mesh.loads), mesh.state("m")) == (1, "ready")


def test_a_restarted_sidecar_keeps_what_its_triton_still_has():
    mesh = Stage("a")
    mesh.serve("m")
    (copy,) = mesh.fleet.copies("m")
    mesh.put(replace(copy, ticket=0), replace(mesh.fleet.nodes["a"], boot="2"))

    assert (mesh.said(), len(mesh.loads), mesh.state("m")) == ([], 1, "ready")


def test_a_load_that_an_adopted_copy_has_crowded_out_is_withdrawn():
    mesh = Stage("a", memory=400 * MiB)
    mesh.serve("kept")
    copy, this = mesh.lapse("a")
    mesh.apply("waiting")
    mesh.put(copy, this)

    assert (mesh.state("kept"), mesh.answers("kept")) == ("ready", ["r1 on a"])
    assert mesh.state("waiting").startswith("blocked")


def test_a_lapsed_node_is_forgotten_in_the_end():
    mesh = Stage("a")
    mesh.serve("m")
    mesh.lapse("a")

    assert mesh.fleet.forget_lapsed(mesh.now + 60).models == set()
    assert mesh.fleet.forget_lapsed(mesh.now + 600).models == {"m"}
    assert mesh.answers("m") == []


def test_giving_up_on_a_last_copy_holds_only_while_its_node_is_still_away():
    mesh = Stage("a")
    mesh.serve("m")
    before = len(mesh.plans)
    mesh.lapse("a")

    assert Key(Kind.NODE, node="a") in mesh.plans[before].relies_on


def test_an_idle_model_that_was_planned_with_no_node_about_is_judged_once_one_joins():
    mesh = Stage("a")
    mesh.apply("m", min_copies=0)
    mesh.drain("a")
    mesh.new_planner()
    mesh.join("b", memory=100 * MiB)

    assert mesh.state("m").startswith("blocked")
