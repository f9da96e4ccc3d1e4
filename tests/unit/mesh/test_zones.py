"""Where a model's copies go when nodes have zones. A node named a1 is in zone a, and u1 in none."""

from dataclasses import replace

import pytest

from mesh.dry_run import drains
from mesh.dry_run.rehearsal import Setting
from mesh.owners import ADMIN, ANYONE, Owner
from mesh.plan import filters, planner
from mesh.plan.explain import explain
from mesh.plan.fleet_size import FleetSizer
from mesh.plan.trickle import Trickle
from mesh.spec import RetryPolicy
from mesh.state import Pace
from tests.support.dry_runs import finished
from tests.unit.mesh.stage import POLICY, GiB, MiB, Stage


def join(mesh, *nodes, memory=GiB):
    for node in nodes:
        mesh.join(node, memory, labels=() if node[0] == "u" else (f"zone={node[0]}",))
    return mesh


def zoned(*nodes, memory=GiB):
    return join(Stage(), *nodes, memory=memory)


def zones_of(nodes):
    return "".join(node[0] for node in nodes)


def why_in_one_zone(mesh, model, reader=ANYONE):
    notes = explain(mesh.fleet, model, mesh.now, POLICY, reader).notes
    return next((note for note in notes if "zone" in note), "")


@pytest.mark.parametrize(("copies", "expected"), [(2, "ab"), (3, "aab"), (4, "aaab")])
def test_copies_spread_as_evenly_as_the_nodes_allow(copies, expected):
    mesh = zoned("a1", "a2", "a3", "a4", memory=8 * GiB)
    join(mesh, "b1").serve("m", copies=copies)
    assert zones_of(mesh.ready("m")) == expected
    assert len(mesh.loads) == copies


@pytest.mark.parametrize("size", [100, 800])
def test_a_zone_of_one_node_is_found_at_a_cost_that_does_not_grow(size, monkeypatch):
    mesh = join(zoned(*(f"a{n}" for n in range(size))), "b1")
    checked, check = [], filters.check
    monkeypatch.setattr(filters, "check", lambda *given: checked.append(1) or check(*given))
    for model in "vwxyz":
        mesh.serve(model, copies=2, memory_bytes=MiB)
        assert zones_of(mesh.ready(model)) == "ab"
    assert len(mesh.loads) == 10 and len(checked) < 5 * 50


def test_a_node_with_no_zone_is_used_after_an_empty_zone_and_before_a_crowded_one():
    mesh = zoned("a1", "a2", "b1", "b2", memory=GiB)
    join(mesh, "u1", memory=8 * GiB).serve("two", copies=2)
    mesh.serve("three", copies=3)
    mesh.serve("one")
    assert [zones_of(mesh.ready(m)) for m in ("two", "three", "one")] == ["ab", "abu", "u"]


def test_a_model_is_not_blocked_for_its_zones_and_explain_says_why_it_is_in_one():
    mesh = zoned("a1", "a2")
    mesh.serve("m", copies=2)
    assert why_in_one_zone(mesh, "m").endswith("in zone a: no node is in another zone")

    join(mesh, "b1", memory=100 * MiB).serve("n", copies=2)
    assert mesh.state("n") == "ready"
    assert "no node of another zone can take one now (b1: " in why_in_one_zone(mesh, "n")

    join(mesh, "b2").serve("pinned", copies=2, memory_bytes=MiB, node_labels=("zone=a",))
    assert why_in_one_zone(mesh, "pinned").endswith("node_labels ask for that")


def test_copies_spread_with_no_gap_and_one_at_a_time_when_a_zone_joins():
    mesh = zoned("a1", "a2")
    for model in "mn":
        mesh.serve(model, copies=2)
    join(mesh, "b1")
    assert mesh.said() == ["m: move r1 from a1 to b1: to spread it over zones"]
    assert mesh.ready("m") == ["a1", "a2"] and not mesh.loading("n")
    assert "one will move to b1" in why_in_one_zone(mesh, "n")

    mesh.finish("m")
    mesh.elapse(2)
    mesh.finish("n")
    assert [zones_of(mesh.ready(model)) for model in "mn"] == ["ab", "ab"]
    assert not why_in_one_zone(mesh, "m")


def test_spreading_evicts_only_a_copy_that_is_long_idle():
    mesh = zoned("b1", memory=500 * MiB)
    mesh.serve("cached", min_copies=0)
    join(mesh, "a1", "a2").serve("m", copies=2)
    mesh.use("cached", busy=True)
    mesh.elapse(POLICY.idle_after_s + 1)
    assert mesh.ready("cached") == ["b1"] and mesh.ready("m") == ["a1", "a2"]

    mesh.use("cached")
    mesh.elapse(2 * POLICY.idle_after_s)
    mesh.finish("m")
    assert not mesh.ready("cached") and zones_of(mesh.ready("m")) == "ab"


def test_explain_names_no_private_model_that_fills_the_other_zone():
    mesh = zoned("b1", memory=500 * MiB)
    mesh.put(Owner("ads", private=True))
    mesh.serve("secret", min_copies=0, owner="ads")
    join(mesh, "a1", "a2").serve("m", copies=2)
    mesh.elapse(2)
    assert "after evicting secret" in why_in_one_zone(mesh, "m", ADMIN)
    assert "after evicting" in (note := why_in_one_zone(mesh, "m", ANYONE))
    assert "secret" not in note


def test_a_zone_that_cannot_load_a_model_never_uses_up_its_tries():
    mesh = zoned("a1", "a2", "b1", "b2", "b3", "b4", "b5")
    mesh.apply("m", copies=2, retry=RetryPolicy(attempts=4))
    for _ in range(20):
        for node in mesh.loading("m"):
            if node[0] == "a":
                mesh.finish("m", node)
        if zones_of(mesh.loading("m")) == "b":
            mesh.fail("m")
        mesh.elapse(60)
    assert mesh.ready("m") == ["a1", "a2"] and not mesh.loading("m")
    assert mesh.status("m").failure.attempts == 2
    assert "a load has failed on b" in why_in_one_zone(mesh, "m")


def test_a_drain_and_its_dry_run_keep_a_copy_in_the_zone():
    mesh = zoned("a1", "b1")
    mesh.serve("m", copies=2)
    join(join(mesh, "a2", memory=8 * GiB), "b2")
    setting = Setting(mesh.now, POLICY, Pace(4, 110, 5))
    [foreseen] = finished(drains.drain(mesh.fleet, "b1", setting)).copies
    mesh.drain("b1")
    assert [foreseen.to] == mesh.loading("m") == ["b2"]


def test_a_rollout_on_a_full_fleet_serves_from_two_zones_throughout():
    mesh = zoned("a1", "a2", "b1", "b2", memory=500 * MiB)
    mesh.serve("m", copies=4)
    mesh.apply("m", source="v2")
    while mesh.loading("m"):
        assert set(zones_of(mesh.ready("m"))) == {"a", "b"}
        mesh.finish("m")
    assert mesh.state("m") == "ready" and len(mesh.loads) == 8


def test_a_new_revision_is_spread_on_its_own():
    mesh = zoned("a1", "b1")
    mesh.serve("m", copies=2)
    join(mesh, "a2", "a3", memory=8 * GiB).apply("m", source="v2")
    assert zones_of(mesh.loading("m")) == "ab"


def test_scaling_down_keeps_the_only_copy_in_a_zone_though_its_node_is_fullest():
    mesh = join(zoned("a1", "a2", memory=8 * GiB), "b1")
    mesh.serve("m", copies=3)
    mesh.apply("m", copies=2)
    assert zones_of(mesh.ready("m")) == "ab" and not mesh.loading("m")


def test_a_canary_that_shrinks_keeps_its_copy_in_the_zone_that_the_old_revision_lacks():
    mesh = zoned("a1", "a2", "a3", memory=8 * GiB)
    mesh.serve("m", copies=3)
    join(mesh, "b1").serve("m", source="v2", copies=3, canary_percent=60)
    new = mesh.fleet.status("m").target.id

    def canaries():
        return zones_of(
            sorted(a.node for a in mesh.fleet.status("m").assignments if a.revision == new)
        )

    assert canaries() == "ab"
    mesh.apply("m", source="v2", copies=3, canary_percent=10)
    assert canaries() == "b"


def test_an_eviction_takes_a_surplus_copy_from_the_crowded_zone():
    mesh = zoned("a1", "a2", "b1", memory=500 * MiB)
    mesh.serve("m", copies=3)
    mesh.apply("m", min_copies=2)
    mesh.elapse(2)
    for node in ("a1", "a2"):
        mesh.use("m", node)
    mesh.serve("new")
    assert zones_of(mesh.ready("m")) == "ab" and zones_of(mesh.ready("new")) == "a"


def test_on_a_full_fleet_the_evictions_are_made_in_different_zones():
    nodes = [*(f"a{n}" for n in range(8)), "b1"]
    mesh = zoned(*nodes, memory=500 * MiB)
    for node in nodes:
        mesh.serve(f"idle-{node}", min_copies=0, node_labels=(f"zone={node[0]}",))
        mesh.elapse(2)
    mesh.apply("m", copies=2)
    assert zones_of(mesh.loading("m")) == "ab"


def test_rebalancing_moves_no_copy_into_the_zone_of_its_sibling():
    mesh = zoned("a1", "b1", memory=2 * GiB)
    for model in "wxyz":
        mesh.serve(model, copies=2)
    join(mesh, "a2", memory=2 * GiB)
    while mesh.rebalance():
        mesh.finish("")
    assert {zones_of(mesh.ready(model)) for model in "wxyz"} == {"ab"}
    assert len(mesh.fleet.ledger("a2").orders) == 2


def test_the_last_node_of_a_zone_is_not_the_one_to_spare():
    mesh = join(zoned("a1", "a2"), "b1", memory=8 * GiB)
    mesh.serve("m", copies=2)
    mesh.serve("n", node_labels=("zone=a",))
    assert FleetSizer(mesh.fleet, POLICY).size(mesh.now).spare_node[0] == "a"


def test_half_of_a_large_fleet_is_lost_with_its_planner_and_returns():
    nodes = [f"{zone}{n}" for zone in "ab" for n in range(12)]
    mesh, models = zoned(*nodes), [f"m{n}" for n in range(10)]
    for model in models:
        mesh.serve(model, copies=2)
    mesh.lapse(*nodes[12:])
    mesh.new_planner()
    assert all(" on a" in mesh.answers(model)[0] for model in models)

    mesh.elapse(2 * POLICY.lease_ttl_s)  # Until then, etcd may be what has failed.
    mesh.finish("")
    assert {zones_of(mesh.ready(model)) for model in models} == {"aa"}

    join(mesh, *nodes[12:])
    while mesh.loading(""):
        mesh.finish("")
        mesh.elapse(2)
    assert {zones_of(mesh.ready(model)) for model in models} == {"ab"}


def test_an_owner_at_its_quota_spreads_one_model_at_a_time():
    mesh = zoned("a1", "a2")
    mesh.put(Owner("ads", memory_bytes=1600 * MiB))
    for model in "mn":
        mesh.serve(model, copies=2, owner="ads")
    join(mesh, "b1", "b2")
    assert len(mesh.loading("")) == 1 and "quota" in why_in_one_zone(mesh, "n")

    mesh.finish("m")
    mesh.elapse(2)
    mesh.finish("n")
    assert [zones_of(mesh.ready(model)) for model in "mn"] == ["ab", "ab"]


def test_a_node_that_changes_its_label_changes_its_zone():
    mesh = zoned("a1", "a2")
    mesh.put(replace(mesh.fleet.nodes["a2"], labels=("zone=b",)))
    assert mesh.fleet.zones == {"a": ("a1",), "b": ("a2",)}
    mesh.lapse("a2")
    assert mesh.fleet.zones == {"a": ("a1",)}


def test_a_model_that_cannot_spread_writes_nothing_and_is_looked_at_slowly():
    mesh = join(zoned("a1", "a2"), "b1", memory=MiB)
    mesh.serve("m", copies=2)
    plan = planner.plan(mesh.fleet, "m", mesh.now, POLICY)
    assert plan.is_uneven and not (plan.writes or plan.needs_room)

    trickle = Trickle()
    for model in "xy":
        trickle.note(model, waits=True)
    assert trickle.pop(0) is None
    trickle.changed()
    assert [trickle.pop(now) for now in (0, 0.001, 0.02, 5)] == ["x", None, "y", None]


def test_two_models_do_not_evict_each_other_to_spread():
    mesh = zoned("a1", "a2", "a3", memory=500 * MiB)
    for model in "xy":
        mesh.serve(model, min_copies=1, max_copies=2, concurrency=1)
    used = {model: mesh.ready(model)[0] for model in "xy"}
    join(mesh, "b1", memory=500 * MiB)
    for _ in range(60):
        for model, node in used.items():
            mesh.use(model, node, concurrency=2, busy=True)
        while mesh.loading(""):
            mesh.finish("")
        mesh.elapse(30)
    assert len(mesh.loads) == 4
    assert sorted(zones_of(mesh.ready(model)) for model in "xy") == ["aa", "ab"]


def test_a_move_for_zones_says_so_until_the_old_copy_has_gone():
    mesh = zoned("a1", "a2")
    mesh.serve("m", copies=2)
    join(mesh, "b1").finish("m")
    assert mesh.said()[-1] == "m: unload r1 from a1: its copy on a1 moves to another zone"


@pytest.mark.parametrize("asked", [{"node_labels": ("pool=g",)}, {"memory_bytes": 2 * GiB}])
@pytest.mark.parametrize("quota", [None, 100 * GiB])
def test_a_model_that_cannot_spread_tries_few_nodes_of_a_large_zone(asked, quota, monkeypatch):
    mesh = zoned(*(f"b{n}" for n in range(400)))
    mesh.put(Owner("ads", memory_bytes=quota))
    for node in ("a1", "a2"):
        mesh.join(node, 4 * GiB, labels=("zone=a", "pool=g"))
    mesh.serve("m", copies=2, owner="ads", **asked)
    checked, check = [], filters.check
    monkeypatch.setattr(filters, "check", lambda *given: checked.append(1) or check(*given))
    assert planner.plan(mesh.fleet, "m", mesh.now, POLICY).is_uneven
    assert len(checked) < 100


def test_a_model_that_no_other_zone_suits_waits_for_a_node_and_for_nothing_else(monkeypatch):
    mesh = zoned(*(f"b{n}" for n in range(400)))
    for node in ("a1", "a2"):
        mesh.join(node, labels=("zone=a", "pool=g"))
    mesh.serve("m", copies=2, node_labels=("pool=g",))
    mesh.elapse(2)
    planned, plan = [], planner.plan
    monkeypatch.setattr(planner, "plan", lambda *given: planned.append(given[1]) or plan(*given))
    mesh.serve("other")
    mesh.elapse(10)
    assert set(planned) == {"other"}

    mesh.join("b400", labels=("zone=b", "pool=g"))
    mesh.elapse(2)
    assert mesh.loading("m") == ["b400"]


def test_later_looks_find_the_one_node_with_room_in_a_large_zone():
    mesh = zoned("a1", "a2")
    mesh.serve("m", copies=2)
    join(join(mesh, *(f"b{n}" for n in range(200)), memory=MiB), "b200")
    for _ in range(30):
        mesh.elapse(1)
        mesh.new_planner()
    assert mesh.loading("m") == ["b200"]


@pytest.mark.parametrize("second", ["a2", "u1"])
def test_a_model_that_its_quota_keeps_short_of_copies_spreads_those_that_it_has(second):
    mesh = zoned("a1", second)
    mesh.put(Owner("ads", memory_bytes=800 * MiB))
    mesh.serve("m", copies=3, owner="ads")
    join(mesh, "b1", "b2").elapse(2)
    assert zones_of(mesh.loading("m")) == "b" and mesh.ready("m") == ["a1", second]
    mesh.finish("m")
    mesh.elapse(60)
    assert zones_of(mesh.ready("m")) == "ab" and len(mesh.loads) == 3


def test_no_copy_moves_for_zones_while_its_owner_is_over_its_quota():
    mesh = zoned("u1")
    mesh.serve("m", copies=2, owner="ads")
    mesh.put(Owner("ads", memory_bytes=100 * MiB))
    for node in ("a1", "b1"):
        join(mesh, node).elapse(2)
    assert mesh.ready("m") == ["u1"] and len(mesh.loads) == 1
