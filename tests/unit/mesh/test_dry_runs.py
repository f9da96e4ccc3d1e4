import pickle
from dataclasses import replace

from mesh import spec as specs
from mesh.dry_run import applies, drains
from mesh.dry_run.rehearsal import Setting
from mesh.plan import placement
from mesh.plan.eviction import MIN_STAY_S
from mesh.spec import Recipe, Spec, Strategy
from mesh.state import Fault, Finding, Pace, Problem
from tests.support.dry_runs import finished
from tests.unit.mesh.stage import DRAIN_TIMEOUT_S, LINGER_S, POLICY, GiB, MiB, Stage, files

PACE = Pace(4, DRAIN_TIMEOUT_S, LINGER_S)


def with_models(*models, memory=GiB, pace=PACE, **fields):
    """The node "a" holds these models, of 400 MiB each unless `fields` says otherwise."""
    mesh = Stage()
    mesh.join("a", memory, pace=pace)
    for model in models:
        mesh.serve(model, **fields)
    return mesh


def drain(mesh, node="a"):
    return finished(drains.drain(mesh.fleet, node, Setting(mesh.now, POLICY, PACE)))


def new(name, memory=400 * MiB, **fields):
    return Spec(name, Recipe(name), memory_bytes=memory, **fields)


def apply(mesh, *asked, parts=None, unread=False, **options):
    stored = [specs.applied(mesh.fleet.specs.get(each.name), each, "new") for each in asked]
    problem = Problem(Fault.ERROR, "not read") if unread else None
    found = [Finding(s.name, "", 0, s.recipe, "d", parts or files(), problem) for s in stored]
    proposal = applies.Proposal(tuple(stored), tuple(found), **options)
    return finished(applies.apply(mesh.fleet, proposal, Setting(mesh.now, POLICY, PACE)))


def fates(forecast):
    return [(each.model, each.fate, each.to) for each in forecast.copies]


def test_a_dry_run_says_what_moves_what_is_evicted_and_what_is_dropped():
    mesh = with_models("sole", memory=2 * GiB)
    mesh.serve("stale", min_copies=0)
    mesh.join("b", 800 * MiB, labels=("n=b",))
    mesh.serve("twice", copies=2)
    mesh.serve("cached", min_copies=0, node_labels=("n=b",))
    mesh.elapse(3600)

    forecast = drain(mesh)

    assert (forecast.ok, forecast.warnings) == (True, ())
    assert [(c.model, c.fate, c.to, c.reason.partition(";")[0]) for c in forecast.copies] == [
        ("sole", "move", "b", ""),
        ("cached", "evict", "", "sole needs its room, and it loads on demand"),
        ("stale", "drop", "", "it is idle, and loads on demand"),
        ("twice", "drop", "", "the model is ready on b"),
    ]


def test_what_has_no_room_is_explained_with_the_numbers():
    mesh = with_models("m")
    mesh.join("b", 500 * MiB, labels=("n=b",))
    mesh.serve("other", node_labels=("n=b",))
    mesh.join("c", 100 * MiB)

    forecast = drain(mesh)

    [copy] = forecast.copies
    assert (forecast.ok, forecast.duration_s, copy.fate) == (False, DRAIN_TIMEOUT_S, "no room")
    assert "400 MiB of memory, and no node has that much free. Add a node" in copy.reason
    needs = "needs 1 instance × 400 MiB = 400 MiB of memory"
    assert copy.nodes == (
        f"b: 100 MiB free after evicting idle models, {needs}",
        f"c: has 100 MiB in all, {needs}",
    )


def test_a_dry_run_leaves_the_fleet_as_it_was():
    mesh = with_models("m", "n", min_copies=0)
    mesh.join("b", 400 * MiB)
    mesh.wait_for("m")
    before = pickle.dumps(mesh.fleet)

    drain(mesh)
    apply(mesh, new("x"), new("y", min_copies=0), pruned=("n",), warm=True)

    assert repr(vars(pickle.loads(before))) == repr(vars(mesh.fleet))


def test_a_change_of_the_fleet_does_not_reach_a_dry_run_that_has_begun():
    mesh = with_models("m")
    mesh.join("b")
    steps = drains.drain(mesh.fleet, "a", Setting(mesh.now, POLICY, PACE))
    next(steps)
    mesh.lapse("b")
    mesh.delete("m")

    assert fates(finished(steps)) == [("m", "move", "b")]


def test_the_time_follows_from_measured_loads_the_receivers_slots_and_the_linger():
    mesh = with_models(*"uvwxyz", memory_bytes=MiB)
    mesh.join("b", pace=replace(PACE, max_loads=2))
    assert drain(mesh).is_guess

    for model in "uvwxyz":
        mesh.report(model, "a", load_s=20)
    forecast = drain(mesh)

    unload_s = 1
    assert (forecast.duration_s, forecast.is_guess) == (3 * 20 + LINGER_S + unload_s, False)
    assert not forecast.times_out


def test_a_drain_that_would_outlast_its_nodes_timeout_says_so():
    mesh = with_models("m", pace=replace(PACE, drain_timeout_s=30))
    mesh.report("m", "a", load_s=200)
    mesh.join("b")

    forecast = drain(mesh)

    assert (forecast.ok, forecast.times_out, fates(forecast)) == (True, True, [("m", "move", "b")])
    assert forecast.duration_s > 200
    assert "within the --drain-timeout of a, 30 s" in forecast.warnings[0]


def test_a_model_in_use_is_not_counted_on_to_fall_idle_during_a_long_drain():
    mesh = with_models("m", min_copies=0, pace=replace(PACE, drain_timeout_s=3600))
    assert fates(drain(mesh)) == [("m", "no room", "")]


def test_room_that_a_busy_model_holds_is_no_room():
    mesh = with_models("m", min_copies=0)
    mesh.join("b", 400 * MiB, labels=("n=b",))
    mesh.serve("busy", min_copies=0, node_labels=("n=b",))
    assert fates(drain(mesh)) == [("m", "move", "b"), ("busy", "evict", "")]

    mesh.use("busy", busy=True)
    assert "It waits for a copy that can be evicted" in drain(mesh).copies[0].reason


def test_a_model_of_lower_priority_that_would_lose_its_last_copy_is_warned_of():
    mesh = with_models("m", priority=1)
    mesh.join("b", 400 * MiB, labels=("n=b",))
    mesh.serve("low", node_labels=("n=b",))

    assert drain(mesh).warnings == (
        "low would be evicted for m, of higher priority, and be left with no copy",
    )


def test_a_drain_that_is_stuck_on_a_failed_load_is_not_played_as_a_success():
    mesh = with_models("m", retry=specs.RetryPolicy(attempts=1))
    mesh.join("b")
    mesh.drain("a")
    mesh.fail("m", "no such package")

    [copy] = drain(mesh).copies
    assert (copy.fate, copy.reason) == ("no room", "its load has failed on b: no such package")


def test_a_verdict_that_depends_on_which_model_is_busier_is_warned_of():
    mesh = with_models("large", memory_bytes=600 * MiB)
    mesh.serve("small", memory_bytes=300 * MiB)
    mesh.join("b", 600 * MiB)
    mesh.join("c", 300 * MiB)
    forecast = drain(mesh)
    assert (forecast.ok, forecast.warnings[0][:13]) == (True, "room is tight")

    mesh.use("small", concurrency=1)
    assert fates(drain(mesh)) == [("large", "no room", ""), ("small", "move", "b")]


def test_the_one_copy_that_can_be_evicted_in_a_large_fleet_is_found_by_both(monkeypatch):
    monkeypatch.setattr(placement, "_COPIES_SEARCHED_FOR_VICTIMS", 4)
    mesh = with_models("m", min_copies=0)
    for number in range(12):
        mesh.join(f"n{number}", 4 * 400 * MiB, labels=(f"n={number}",))
        for model in range(4):
            mesh.serve(name := f"{number}-{model}", node_labels=(f"n={number}",), min_copies=0)
            mesh.use(name, busy=name != "7-2")
    mesh.elapse(MIN_STAY_S)

    assert fates(drain(mesh)) == [("m", "move", "n7"), ("7-2", "evict", "")]
    mesh.drain("a")
    mesh.elapse(placement.sweep_s(mesh.fleet))
    assert mesh.loading("m") == ["n7"]


def test_a_model_that_is_larger_than_any_node_has_no_room_also_on_demand():
    for spec in (new("m", 8 * GiB), new("m", 8 * GiB, min_copies=0)):
        [forecast] = apply(with_models(), spec)
        [copy] = forecast.copies
        assert copy.fate == "no room"
        assert "8.0 GiB of memory, and the largest node has 1.0 GiB" in copy.reason


def test_the_models_of_one_apply_compete_for_room_and_an_autoscaler_is_mentioned():
    mesh = Stage()
    mesh.join("a", pool="cpu")

    forecasts = apply(mesh, new("x"), new("y"), new("z"))

    assert [each.copies[0].fate for each in forecasts] == ["load", "load", "no room"]
    assert "A new node in the pool cpu would hold it" in forecasts[2].copies[0].reason
    assert (forecasts[0].is_guess, forecasts[0].duration_s) == (True, 2)


def test_a_kind_of_node_that_the_fleet_lacks_is_named():
    [forecast] = apply(with_models(), new("m", node_labels=("gpu=h100",)))
    assert forecast.copies[0].reason.startswith("no free node has the labels gpu=h100")
    assert forecast.copies[0].nodes == ("a: lacks gpu=h100",)


def test_a_fleet_whose_nodes_all_drain_has_no_room():
    mesh = with_models()
    mesh.drain("a")
    [forecast] = apply(mesh, new("m"))
    assert [(c.fate, c.reason) for c in forecast.copies] == [
        ("no room", "no node is taking copies")
    ]


def test_pruning_frees_room_but_only_after_the_wait():
    mesh = with_models("x", "y")
    [forecast] = apply(mesh, new("z"), pruned=("x",))
    assert (fates(forecast), forecast.needs_pruning) == ([("z", "load", "a")], True)


def test_an_on_demand_model_takes_no_room_unless_it_is_warmed():
    mesh, spec = with_models("x", "y"), new("z", min_copies=0)

    [cold], [warmed] = apply(mesh, spec), apply(mesh, spec, warm=True)

    assert fates(cold) == [("z", "on demand", "")]
    assert "would find no room at present" in cold.warnings[0]
    assert fates(warmed) == [("z", "no room", "")]


def test_a_rollout_needs_room_beside_the_old_copy_unless_it_may_replace_that():
    mesh = with_models("x", "y")
    mesh.report("x", "a", load_s=7)
    changed = replace(mesh.fleet.specs["x"], recipe=Recipe("v2"))

    [surging] = apply(mesh, changed)
    [replacing] = apply(mesh, replace(changed, strategy=Strategy.REPLACE))

    assert "allow a gap with rollout.strategy: replace" in surging.copies[0].reason
    assert (fates(replacing), replacing.duration_s) == ([("x", "load", "a")], 8)


def test_a_canary_that_is_held_has_its_room():
    mesh = with_models("m")
    [forecast] = apply(mesh, replace(mesh.fleet.specs["m"], recipe=Recipe("2"), canary_percent=10))
    assert fates(forecast) == [("m", "load", "a")]


def test_a_size_that_outgrows_the_node_of_a_loaded_copy_has_no_room():
    mesh = with_models("m")
    [forecast] = apply(mesh, replace(mesh.fleet.specs["m"], memory_bytes=8 * GiB))
    assert fates(forecast) == [("m", "no room", "")]


def test_nothing_is_foreseen_for_a_source_that_could_not_be_read():
    [forecast] = apply(with_models(), new("m", 8 * GiB), unread=True)
    assert forecast.copies == ()
