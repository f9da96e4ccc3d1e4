"""What the planner does about a copy that its node names as growing."""

from dataclasses import replace

from mesh import changes, export
from mesh.spec import RetryPolicy
from mesh.state import Group, Growth, Memory
from tests.unit.mesh.stage import MiB, files
from tests.unit.mesh.test_fleet_size import Sized

HAS_GROWN = "its copy on a has grown from 60 MiB to"


class Leaky(Sized):
    """Nodes of 1 GiB. Node a holds m, which declares 100 MiB, and another model of 200 MiB."""

    def __init__(self, *others, **fields):
        super().__init__("a")
        self.serve("m", memory_bytes=100 * MiB, **fields)
        self.serve("other", memory_bytes=200 * MiB)
        for node_id in others:
            self.join(node_id)
        self.renewals = 0

    def grow(self, mebibytes, node_id="a", model="m", fresh=60, **fields):
        size_bytes, fields = mebibytes * MiB, {"growing": True, "renewable": True, **fields}
        growth = Growth(self.now + self.renewals, fresh * MiB, size_bytes, size_bytes, **fields)
        (copy,) = (copy for copy in self.fleet.copies(model) if copy.node == node_id)
        growth = replace(growth, since=copy.growth.since) if copy.growth else growth
        self.report(model, node_id, growth=growth, reserved=Memory(size_bytes))

    def overfill(self):
        """The first copy shows that the node cannot hold it, and a fresh one is loaded."""
        self.grow(900)
        self.finish("m")

    @property
    def renewing(self):
        return any(copy.growth and copy.growth.renewing for copy in self.fleet.copies("m"))

    def renew(self):
        assert self.renewing
        self.renewals += 1
        self.report("m", "a", growth=None)


def test_a_growing_copy_is_named_once_and_left_alone_while_there_is_room():
    mesh = Leaky("b")
    mesh.grow(300)
    mesh.grow(400)
    assert mesh.said() == [f"m: {HAS_GROWN} 300 MiB"]
    assert mesh.state("m") == f"ready: {HAS_GROWN} 400 MiB"
    mesh.grow(400, growing=False)
    assert (mesh.said(), mesh.state("m")) == (["m: its copy on a has stopped growing"], "ready")


def test_a_model_declared_at_100mi_that_grows_to_1600mi_is_replaced_and_wants_no_node():
    mesh = Leaky("b", "c")
    mesh.grow(1640)
    assert mesh.said() == [
        f"m: {HAS_GROWN} 1.6 GiB",
        f"m: {HAS_GROWN} 1.6 GiB, and the node is out of room; load a fresh one on another node "
        "(9 tries left)",
        "m: load r1 on b: its copy on a has outgrown its memory",
    ]
    assert (mesh.ready("m"), mesh.size().wanted) == (["a"], 3)
    assert mesh.fleet.ledger("b").kept == Memory(100 * MiB)
    mesh.finish("m")
    assert (mesh.ready("m"), mesh.ready("other"), mesh.loading("other")) == (["b"], ["a"], [])
    assert mesh.state("m") == "ready: revision r1 has been replaced 1 time for growing"


def test_with_no_room_for_both_the_copy_unloads_first_and_no_node_is_wanted():
    mesh = Leaky()
    mesh.grow(1640)
    assert (mesh.loading("m"), mesh.route("m").refusal, mesh.size().wanted) == (["a"], "", 1)
    assert mesh.ready("other") == ["a"]


def test_a_cache_that_fills_a_packed_node_and_levels_off_costs_no_gap():
    mesh = Leaky()
    mesh.grow(860)
    assert (mesh.ready("m"), mesh.status("m").replacements, mesh.size().wanted) == (["a"], (), 1)
    mesh.grow(860, growing=False)
    mesh.join("b")
    assert (mesh.loading("m"), mesh.loading("other")) == ([], ["b"])


def test_once_a_copy_has_overfilled_the_node_the_next_is_renewed_while_there_is_room_for_both():
    mesh = Leaky()
    mesh.grow(700, bytes_a_second=50 * MiB)
    assert not mesh.renewing
    mesh.overfill()
    mesh.grow(500, bytes_a_second=50 * MiB)
    assert not mesh.renewing
    mesh.grow(600, bytes_a_second=50 * MiB)
    assert mesh.fleet.ledger("a").kept == Memory(900 * MiB)
    mesh.renew()
    assert (mesh.ready("m"), mesh.fleet.ledger("a").kept) == (["a"], Memory(300 * MiB))


def test_max_memory_is_for_each_instance_and_needs_no_new_revision():
    mesh = Leaky("b", parts=files(Group(count=2)))
    mesh.grow(500)
    mesh.apply("m", max_memory_bytes=250 * MiB)
    assert mesh.loading("m") == []
    mesh.apply("m", max_memory_bytes=200 * MiB)
    assert "past the 400 MiB that max_memory allows" in mesh.said()[1]
    mesh.finish("m")
    assert mesh.answers("m") == ["r1 on b"]


def test_past_max_memory_a_copy_that_has_no_way_without_a_gap_serves_on():
    mesh = Leaky(max_memory_bytes=200 * MiB)
    mesh.grow(300, renewable=False)
    assert (mesh.ready("m"), mesh.size().wanted) == (["a"], 1)
    mesh.join("b")
    assert mesh.loading("m") == ["b"]


def test_copies_on_every_node_take_turns_if_they_cannot_be_renewed():
    mesh = Leaky("b", max_memory_bytes=200 * MiB)
    mesh.serve("m", copies=2)
    mesh.grow(300, "a", renewable=False)
    mesh.grow(300, "b", renewable=False)
    mesh.elapse(10)
    assert (mesh.loading("m"), mesh.ready("m")) == (["a"], ["b"])
    mesh.finish("m")
    assert (mesh.loading("m"), mesh.ready("m")) == (["b"], ["a"])


def test_a_copy_does_not_unload_counting_on_a_sibling_that_must_go_too():
    mesh = Leaky("b", max_memory_bytes=200 * MiB)
    mesh.serve("m", copies=2)
    sizes = {"a": 300 * MiB, "b": 1100 * MiB}
    growth = {node: Growth(1, 60 * MiB, size, size, growing=True) for node, size in sizes.items()}
    mesh.put(*(replace(copy, growth=growth[copy.node]) for copy in mesh.fleet.copies("m")))
    assert (mesh.ready("m"), mesh.loading("m")) == (["a"], ["b"])


def test_a_fresh_copy_above_max_memory_is_not_replaced():
    mesh = Leaky("b", max_memory_bytes=200 * MiB)
    mesh.grow(300, fresh=300, growing=False)
    mesh.elapse(3600)
    assert mesh.said() == []
    assert "max_memory allows a copy 200 MiB and is not applied" in mesh.state("m")


def test_a_replacement_that_can_wait_backs_off():
    mesh = Leaky(max_memory_bytes=200 * MiB, retry=RetryPolicy(backoff_s=30))
    mesh.grow(300)
    mesh.renew()
    mesh.grow(300)
    mesh.elapse(29)
    assert not mesh.renewing
    mesh.elapse(1)
    assert mesh.renewing


def test_a_slow_leak_is_replaced_for_ever():
    mesh = Leaky(max_memory_bytes=200 * MiB, retry=RetryPolicy(attempts=2))
    for _ in range(30):
        mesh.grow(300)
        mesh.renew()
        mesh.elapse(601)
    assert mesh.state("m") == "ready"


def test_a_fast_leak_spends_its_budget_serves_while_it_fits_and_then_fails():
    mesh = Leaky(retry=RetryPolicy(attempts=3))
    mesh.overfill()
    for _ in range(2):
        mesh.grow(700)
        mesh.renew()
    mesh.grow(850)
    assert mesh.state("m").endswith("3 times for growing, which is all that retry allows")
    mesh.grow(900)
    assert (mesh.ready("m"), mesh.ready("other"), mesh.size().wanted) == ([], ["a"], 1)
    assert f"{HAS_GROWN} 900 MiB, and the node is out of room" in mesh.route("m").refusal
    mesh.elapse(7200)
    assert mesh.state("m").startswith("failed")
    mesh.apply("m", priority=1)
    assert mesh.loading("m") == ["a"]


def test_a_copy_that_runs_away_while_its_replacement_loads_is_unloaded():
    mesh = Leaky("b")
    mesh.grow(850, bytes_a_second=150 * MiB)
    mesh.grow(900)
    assert mesh.ready("m") == ["a"]
    mesh.grow(1000)
    assert (mesh.ready("m"), mesh.loading("m"), mesh.ready("other")) == ([], ["b"], ["a"])


def test_a_slight_leak_pays_nothing_for_a_worse_one_beside_it():
    mesh = Leaky("b")
    mesh.grow(220, model="other", fresh=150)
    mesh.grow(900)
    assert (mesh.loading("m"), mesh.loading("other")) == (["b"], [])
    assert mesh.status("other").replacements == ()


def test_a_drain_moves_a_grown_copy_at_its_fresh_size_and_costs_no_try():
    mesh = Leaky("b")
    mesh.grow(700)
    mesh.drain("a")
    assert mesh.fleet.ledger("b").kept == Memory(300 * MiB)
    mesh.grow(850)
    assert (mesh.ready("m"), mesh.status("m").replacements) == (["a"], ())


def test_max_memory_waits_for_an_upgrade_and_is_exported_with_the_revision_that_serves():
    mesh = Leaky(max_memory_bytes=200 * MiB)
    spec = mesh.fleet.specs["m"]
    assert changes.overlooked(mesh.fleet, spec) == ""
    changed = replace(spec, max_memory_bytes=300 * MiB)
    assert "a runs a release without max_memory" in changes.overlooked(mesh.fleet, changed)

    mesh.apply("m", "smaller", memory_bytes=50 * MiB, max_memory_bytes=60 * MiB)
    assert (
        export.exported(mesh.fleet.specs["m"], mesh.status("m")).spec.max_memory_bytes == 200 * MiB
    )
