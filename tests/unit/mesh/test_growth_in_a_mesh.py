"""Nodes and the planner together spare a model whose memory is bounded, and stop one that leaks."""

from dataclasses import replace

import pytest

from mesh.state import Phase
from tests.unit.mesh.live_stage import LiveStage
from tests.unit.mesh.stage import GiB, MiB


def cache(full, each=5):
    return lambda answered: min(60 + each * answered, full)


def lazy(full, fresh=60):
    return lambda answered: full if answered else fresh


def fixed(size):
    return lambda _: size


def learnt_bytes(mesh):
    return mesh.status("m").target.parts[0].measured_bytes


@pytest.mark.parametrize("full", [700, 850])
def test_a_cache_that_its_node_can_hold_is_never_replaced(full):
    mesh = LiveStage("a")
    mesh.deploy("m", cache(full))
    mesh.deploy("other", fixed(150), 200)
    mesh.run(150, "m")
    assert (mesh.starts["m"], mesh.state("m")) == (1, "ready")


def test_a_neighbour_that_has_room_elsewhere_makes_way_for_a_cache():
    mesh = LiveStage("a", "b")
    mesh.deploy("m", cache(600))
    for name in ("o", "p"):
        mesh.deploy(name, fixed(400), 500)
    mesh.run(150, "m", "o", "p")
    assert (mesh.starts["m"], mesh.starts.total(), mesh.state("m")) == (1, 4, "ready")
    assert not mesh.gap_s


def test_an_idle_on_demand_neighbour_makes_way_for_a_cache_and_one_in_use_does_not():
    mesh = LiveStage("a")
    mesh.deploy("m", cache(500))
    for name in ("idle", "used"):
        mesh.deploy(name, fixed(300), 400, min_copies=0)
        mesh.wait_for(name, "a")
        mesh.run(7)
        mesh.use(name)
    mesh.run(600)
    mesh.use("used")
    mesh.run(90, "m")
    assert (mesh.starts["m"], mesh.ready("idle"), mesh.ready("used")) == (1, [], ["a"])


def test_a_cache_whose_neighbour_cannot_move_is_moved_once_to_a_node_that_holds_it():
    mesh = LiveStage("a")
    mesh.deploy("m", cache(700))
    mesh.deploy("other", fixed(700), 800)
    mesh.join("b", 750 * MiB)
    mesh.join("c", 400 * MiB)
    mesh.run(200, "m", "other")
    assert (mesh.starts["m"], mesh.ready("m"), dict(mesh.gap_s)) == (2, ["b"], {})


def test_a_copy_is_not_unloaded_for_what_its_neighbour_has_taken():
    mesh = LiveStage("a")
    mesh.deploy("m", cache(300, each=1), 100)
    mesh.deploy("other", lazy(960, fresh=100), 200)
    mesh.run(40, "m")
    mesh.run(150, "m", "other")
    assert (mesh.starts.total(), dict(mesh.gap_s)) == (2, {})


def test_a_leak_is_stopped_even_where_a_fresh_copy_would_not_fit():
    mesh = LiveStage("a")
    mesh.deploy("m", cache(GiB, each=2), 100)
    mesh.deploy("other", lazy(960, fresh=100), 200)
    mesh.run(90, "m", "other")
    assert (mesh.ready("m"), mesh.gap_s["other"]) == ([], 0)


@pytest.mark.parametrize("nodes", ["a", "ab"])
@pytest.mark.parametrize(
    "size", [lazy(1100), lambda n: 1100 if 20 <= n % 60 < 24 else 60], ids=["lazy", "spikes"]
)
def test_one_step_past_the_capacity_and_within_the_servers_limit_costs_nothing(nodes, size):
    mesh = LiveStage(*nodes)
    mesh.deploy("m", size)
    mesh.run(100, "m")
    assert (mesh.starts["m"], mesh.state("m"), dict(mesh.gap_s)) == (1, "ready", {})


@pytest.mark.parametrize(("nodes", "starts"), [("a", 1), ("ab", 2)])
def test_one_step_far_past_the_node_is_named_and_moved_once_but_costs_no_gap(nodes, starts):
    mesh = LiveStage(*nodes)
    mesh.deploy("m", lazy(1600))
    mesh.run(100, "m")
    assert (mesh.starts["m"], dict(mesh.gap_s)) == (starts, {})
    assert "to 1.6 GiB" in mesh.state("m")


def test_a_model_that_is_just_above_the_capacity_when_fresh_can_be_drained():
    mesh = LiveStage("a")
    mesh.deploy("m", fixed(1100))
    mesh.run(20, "m")
    mesh.join("b")
    mesh.put(replace(mesh.fleet.nodes["a"], phase=Phase.HANDING_OFF))
    mesh.run(20, "m")
    assert "b" in mesh.ready("m") and learnt_bytes(mesh) == GiB
    reported = {(c.growth.size_bytes, c.is_growing) for c in mesh.fleet.copies("m")}
    assert reported == {(1100 * MiB, False)}


def test_late_weights_are_learnt_after_a_quiet_time_however_few_the_requests():
    mesh = LiveStage("a")
    mesh.deploy("m", lazy(700))
    mesh.run(4, "m")
    mesh.run(45)
    assert learnt_bytes(mesh) >= 700 * MiB


def test_a_planner_that_ignores_growth_still_sees_the_room_that_a_copy_takes():
    mesh = LiveStage("a")
    mesh.deploy("m", cache(700), 100)
    mesh.run(30, "m")
    (copy,) = mesh.fleet.copies("m")
    assert 100 * MiB + copy.extra.host_bytes == copy.reserved.host_bytes > 300 * MiB


@pytest.mark.parametrize(("nodes", "gaps"), [("a", 1), ("ab", 0)])
def test_a_leak_has_a_gap_at_most_once_and_fails_without_harm_to_others(nodes, gaps):
    mesh = LiveStage(*nodes)
    mesh.deploy("m", cache(GiB, each=25), 100)
    mesh.deploy("other", fixed(60), 200)
    mesh.run(100, "m", "other")
    assert mesh.starts["m"] > 4 and mesh.gap_s["m"] <= 4 * gaps
    mesh.run(200, "m", "other")
    assert mesh.state("m").startswith("failed") and not mesh.gap_s["other"]
