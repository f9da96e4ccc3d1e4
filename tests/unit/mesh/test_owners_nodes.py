"""An owner's `node_labels` and `max_priority` in the planner, and nodes that are kept for one."""

from mesh.fleet import Key, Kind
from mesh.owner_changes import warnings
from mesh.owners import Owner, unreadable
from mesh.plan import explain
from tests.unit.mesh import test_dry_runs as dry_runs
from tests.unit.mesh.stage import POLICY, GiB, MiB, Stage
from tests.unit.mesh.test_fleet_size import Sized

IN_POOL = Owner("ads", node_labels=("pool=ads",))


def test_an_owners_labels_are_added_to_the_models_own():
    mesh = Stage()
    mesh.join("a", labels=("gpu=l4",))
    mesh.join("b", labels=("pool=ads",))
    mesh.put(IN_POOL)
    mesh.apply("m", owner="ads", node_labels=("gpu=l4",))

    assert mesh.state("m").startswith(
        "blocked: no free node has the labels gpu=l4, pool=ads (the node_labels of the owner ads "
        "are pool=ads)"
    )
    lines = explain.explain(mesh.fleet, "m", mesh.now, POLICY).nodes
    assert lines == (("a", "lacks pool=ads"), ("b", "lacks gpu=l4"))
    mesh.join("c", labels=("gpu=l4", "pool=ads"))
    assert mesh.loading("m") == ["c"]


def test_sources_are_inspected_on_the_owners_nodes_and_dry_runs_place_copies_there():
    mesh = Stage(*"abcd")
    mesh.join("e", labels=("pool=ads",))
    mesh.put(IN_POOL)
    mesh.serve("m", owner="ads")
    [forecast] = dry_runs.apply(mesh, dry_runs.new("n", owner="ads"))
    assert (mesh.status("m").target.seen_by, forecast.copies[0].to) == ("e", "e")
    assert not dry_runs.drain(mesh, "e").ok


def test_a_copy_on_another_node_stays_until_it_can_move_with_no_gap():
    mesh = Stage("a")
    mesh.serve("m", owner="ads")
    mesh.put(IN_POOL)
    assert (mesh.ready("m"), mesh.route("m").ready) == (["a"], True)
    mesh.join("b", labels=("pool=ads",))
    assert (mesh.ready("m"), mesh.loading("m")) == (["a"], ["b"])
    mesh.finish("m")
    assert (mesh.ready("m"), mesh.state("m")) == (["b"], "ready")
    assert mesh.status("m").served_with.node_labels == ()  # So an export does not write them.


def test_an_unreadable_record_takes_no_copy_away_and_allows_no_new_one():
    mesh = Stage("a", "b")
    mesh.serve("m", owner="ads", copies=2)
    mesh.put(unreadable("ads"))
    mesh.apply("new", owner="ads")
    mesh.elapse(100)
    assert (mesh.ready("m"), mesh.loading("new")) == (["a", "b"], [])
    assert "quota" not in repr(explain.explain(mesh.fleet, "new", mesh.now, POLICY))


def test_an_unreadable_record_takes_no_priority_away():
    mesh = Stage("a", memory=400 * MiB)
    mesh.put(Owner("ads", max_priority=10))
    mesh.serve("m", owner="ads", priority=10)
    mesh.apply("waiting", priority=1)
    mesh.put(unreadable("ads"))
    mesh.elapse(100)
    assert mesh.ready("m") == ["a"]
    mesh.put(Owner("ads"))
    assert mesh.loading("waiting") == ["a"]


def test_a_record_that_keeps_or_opens_labelled_nodes_comes_with_a_warning():
    mesh, ads = Stage(), Owner("ads", share=2)
    mesh.join("a", labels=("owner=ads",))
    mesh.serve("ours", owner="ads")
    mesh.serve("unowned")
    assert warnings(mesh.fleet, None, ads) == [
        "the label owner=ads on a now admits only its models, so 1 other model must move. To "
        "share a node, remove the label."
    ]
    assert warnings(mesh.fleet, ads, None) == [
        "the label owner=ads on a no longer keeps other owners' models away"
    ]
    assert warnings(mesh.fleet, ads, Owner("ads")) == warnings(mesh.fleet, None, Owner("web")) == []


def test_only_the_owners_pool_grows_for_it():
    mesh = Sized()
    mesh.join("a", 400 * MiB, pool="a-shared")
    mesh.join("b", 400 * MiB, labels=("pool=ads",), pool="b-ads")
    mesh.put(IN_POOL)
    mesh.serve("m", owner="ads", copies=2)
    assert [pool.wanted for pool in mesh.size().pools] == [1, 2]


def test_a_node_labelled_with_an_owner_that_has_a_record_runs_only_its_models():
    mesh = Stage()
    mesh.join("a", 4 * GiB, labels=("owner=ads",))
    mesh.serve("early", owner="web")
    mesh.put(Owner("ads"))
    mesh.serve("ours", owner="ads")
    mesh.apply("unowned")
    mesh.apply("sly", owner="web", node_labels=("owner=ads",))

    assert mesh.ready("early") == mesh.ready("ours") == ["a"]
    assert mesh.state("unowned").startswith("blocked: every free node is kept for another owner")
    lines = explain.explain(mesh.fleet, "sly", mesh.now, POLICY).nodes
    assert lines == (("a", "is kept for another owner"),)
    mesh.join("b")
    mesh.finish("early")
    assert (mesh.ready("early"), mesh.loading("unowned"), mesh.loading("sly")) == (["b"], ["b"], [])
    mesh.write([(Key(Kind.OWNER, owner="ads"), None)])
    assert mesh.loading("sly") == ["a"]


def test_a_models_priority_counts_only_up_to_its_owners_max_priority():
    mesh = Stage("a", memory=400 * MiB)
    mesh.serve("modest", priority=2)
    mesh.put(Owner("ads", max_priority=2))
    mesh.apply("greedy", owner="ads", priority=9)
    assert mesh.state("greedy").startswith("blocked")
    notes = explain.explain(mesh.fleet, "greedy", mesh.now, POLICY).notes
    assert "its priority counts as 2, which is the max_priority of ads" in notes

    mesh.put(Owner("ads", max_priority=3))
    mesh.finish("greedy")
    mesh.put(Owner("ads", max_priority=1))
    assert (mesh.ready("greedy"), mesh.loading("modest")) == ([], ["a"])
