"""Copies that pass what they were granted, and so take their owner over its quota."""

from dataclasses import replace

import pytest

from mesh import spec as specs
from mesh.state import Device, Group, Growth, Memory
from tests.unit.mesh.stage import POLICY, GiB, MiB, files
from tests.unit.mesh.test_quotas import OVER, Shared

GRACE_S = POLICY.overgrown_for_s


class Understated(Shared):
    """Each model declares 100 MiB."""

    def __init__(self, mebibytes, nodes="abcdef", **priorities):
        super().__init__(mebibytes, nodes, max_priority=10)
        for model, priority in priorities.items():
            self.serve(model, memory_bytes=100 * MiB, priority=priority)

    def swell(self, **sizes):
        """The copies report these sizes in one write."""
        copies = []
        for model, mebibytes in sizes.items():
            parts = (replace(self.status(model).target.parts[0], measured_bytes=mebibytes * MiB),)
            copies += [replace(copy, corrected=parts) for copy in self.fleet.copies(model)]
        self.put(*copies)

    @property
    def serving(self):
        return "".join(model for model in sorted(self.fleet.specs) if self.ready(model))


def test_understated_last_copies_go_after_the_grace_and_are_not_loaded_again():
    mesh = Understated(1000, **dict.fromkeys("uvwxyz", 0))
    mesh.swell(**dict.fromkeys("uvwxyz", 3000))
    mesh.elapse(GRACE_S - 1)
    assert mesh.serving == "uvwxyz"
    assert mesh.state("u").startswith(
        f"ready: {OVER} 1000 MiB; it holds 2.9 GiB and was granted 100 MiB"
    )
    mesh.new_planner()
    mesh.elapse(1)
    assert mesh.held == 0
    mesh.elapse(3600)
    assert len(mesh.loads) == 6
    assert mesh.plain(mesh.route("u").refusal).startswith(
        "u is blocked: revision r1 needs 1 instance × 2.9 GiB (measured) = 2.9 GiB of memory, and "
        "ads has a memory quota of 1000 MiB"
    )


@pytest.mark.parametrize(("priority", "serving"), [(0, "yz"), (1, "xz")])
def test_the_lowest_priority_goes_first_and_then_the_most_overgrown(priority, serving):
    mesh = Understated(750, x=priority, y=0, z=0)
    mesh.swell(x=600)
    mesh.elapse(1)
    mesh.swell(y=550)
    mesh.elapse(2 * GRACE_S)
    assert (mesh.serving, len(mesh.loads)) == (serving, 3)


def test_a_model_within_its_grant_pays_nothing_for_one_that_is_not():
    mesh = Understated(1000, x=0)
    mesh.serve("y", copies=2)
    mesh.swell(x=300)
    mesh.elapse(3600)
    assert (mesh.serving, len(mesh.ready("y")), len(mesh.loads)) == ("y", 2, 3)


def test_an_overgrown_model_first_evicts_what_it_could_if_it_were_loading():
    mesh = Understated(500, x=1, y=0)
    mesh.swell(x=450)
    mesh.elapse(3600)
    assert (mesh.serving, len(mesh.loads)) == ("x", 2)


def test_a_quota_that_is_raised_within_the_grace_saves_the_copy():
    mesh = Understated(500, x=0)
    mesh.swell(x=600)
    mesh.limit(600)
    mesh.elapse(3600)
    assert mesh.state("x") == "ready"


@pytest.mark.parametrize("cause", ["lowering", "new record", "takeover"])
def test_what_stood_before_an_admins_change_stays_but_may_not_grow(cause):
    mesh = Understated({"lowering": 1000, "new record": None, "takeover": 200}[cause])
    mesh.serve("x", memory_bytes=100 * MiB, owner="web" if cause == "takeover" else "ads")
    mesh.swell(x=600)
    mesh.apply("x", owner="ads")
    mesh.limit(200)
    mesh.elapse(3600)
    assert mesh.state("x") == f"ready: {OVER} 200 MiB"
    mesh.swell(x=700)
    mesh.elapse(GRACE_S)
    assert mesh.held == 0


def test_a_replacement_does_not_turn_growth_into_a_grant():
    mesh = Understated(500, x=0)
    mesh.swell(x=600)
    mesh.drain(*mesh.ready("x"))
    mesh.finish("x")
    mesh.elapse(GRACE_S)
    assert mesh.held == 0


def test_a_new_revision_gets_what_the_old_one_was_granted_and_not_what_it_took():
    mesh = Understated(500, x=0)
    mesh.swell(x=600)
    mesh.apply("x", "x2", memory_bytes=600 * MiB)
    assert mesh.loading("x") == []
    mesh.serve("x", source="x3", memory_bytes=100 * MiB)
    mesh.elapse(3600)
    assert (mesh.state("x"), mesh.held) == ("ready", 100)


def test_a_drain_to_a_node_on_which_the_copy_is_larger_is_not_growth():
    mesh = Shared(400, nodes="")
    mesh.join("a", 4 * GiB, gpus=(GiB,))
    mesh.serve("m", parts=files(Group(Device.GPU, 1)))
    mesh.join("b", 4 * GiB, gpus=(GiB, GiB))
    mesh.drain("a")
    mesh.finish("m")
    mesh.elapse(3600)
    assert (mesh.ready("m"), mesh.held) == (["b"], 800)


@pytest.mark.parametrize("min_copies", [0, 1])
@pytest.mark.parametrize(
    "report",
    [
        {"growth": Growth(1.0, 100 * MiB, 700 * MiB, 700 * MiB)},
        {"extra": Memory(0, (600 * MiB,))},
    ],
)
def test_growth_that_no_measurement_keeps_blocks_the_next_copy_until_a_retry(report, min_copies):
    mesh = Shared(500, nodes="", gpu_memory_bytes=500 * MiB)
    mesh.join("a", 4 * GiB, gpus=(GiB,))
    mesh.serve("m", memory_bytes=100 * MiB, min_copies=min_copies)
    mesh.use("m", busy=True)
    mesh.report("m", "a", **report)
    mesh.elapse(GRACE_S)
    mesh.use("m")
    mesh.elapse(3600)
    mesh.wait_for("m")
    assert (mesh.held, len(mesh.loads)) == (0, 1)
    assert "and the 600 MiB that its last copy grew by" in mesh.route("m").refusal
    mesh.put(specs.retried(mesh.fleet.specs["m"]))
    assert mesh.loading("m") == ["a"]
