"""How many nodes the planner would like."""

from mesh.plan import planner
from mesh.plan.fleet_size import THRASHING, WINDOW_S, FleetSizer
from mesh.state import FleetSize
from tests.unit.mesh.stage import POLICY, GiB, MiB, Stage


class Sized(Stage):
    def __init__(self, *node_ids):
        super().__init__(*node_ids)
        self.sizer = FleetSizer(self.fleet, POLICY)

    def size(self):
        for model in self.fleet.specs:
            self._commit(planner.plan(self.fleet, model, self.now, POLICY))
        return self.sizer.size(self.now)

    def _commit(self, plan):
        super()._commit(plan)
        self.sizer.planned(plan, self.now)


def test_copies_with_no_place_ask_for_as_many_nodes_as_would_hold_them():
    stage = Sized("a")
    for model in "mnopq":
        stage.serve(model, memory_bytes=400 * MiB)
    assert stage.size() == FleetSize(3, ("no place for 3 copies of o, p, q",))
    stage.join("b")
    stage.join("c")
    assert stage.size() == FleetSize(3)


def test_each_copy_of_one_model_needs_a_node_of_its_own():
    stage = Sized("a")
    stage.serve("m", copies=3, memory_bytes=MiB)
    assert stage.size().wanted == 3


def test_what_no_such_node_could_hold_asks_for_none():
    stage = Sized("a")
    stage.serve("huge", memory_bytes=2 * GiB)
    stage.serve("picky", node_labels=("gpu=h100",))
    assert stage.size() == FleetSize(1)


def test_the_cheapest_node_is_spare_only_if_the_rest_have_room_for_its_copies():
    stage = Sized("a", "b")
    stage.serve("large", memory_bytes=700 * MiB)
    stage.serve("small", memory_bytes=400 * MiB)
    assert stage.size() == FleetSize(2)
    stage.apply("small", memory_bytes=200 * MiB)
    size = stage.size()
    assert (size.wanted, [size.spare_node]) == (1, stage.ready("small"))


def test_no_node_is_spare_while_a_model_needs_a_copy_on_each():
    stage = Sized("a", "b")
    stage.serve("m", copies=2, memory_bytes=MiB)
    assert stage.size() == FleetSize(2)


def test_a_drain_that_strands_a_copy_asks_for_its_node_back():
    stage = Sized("a", "b")
    stage.serve("m", memory_bytes=700 * MiB)
    stage.serve("n", memory_bytes=700 * MiB)
    stage.drain("a")
    assert stage.size().wanted == 2


def test_models_that_keep_evicting_each_other_ask_for_a_node_until_that_has_long_stopped():
    stage = Sized("a")
    assert stage.size() == FleetSize(1)
    for model in "mn" * THRASHING:
        stage.serve(model, min_copies=0, memory_bytes=700 * MiB)
        stage.elapse(5)
    assert stage.size() == FleetSize(2, ("callers wait for m, n, evicted while still in use",))
    stage.elapse(WINDOW_S)
    assert stage.size() == FleetSize(1)
