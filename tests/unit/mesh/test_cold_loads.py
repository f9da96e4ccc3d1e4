"""Owners take turns wherever loads queue: at the planner, for room, for slots and to inspect."""

from dataclasses import replace

import pytest

from mesh.fleet import Fleet, Key, Kind, key_of
from mesh.node import effects, orders
from mesh.node.load_shares import LoadShares
from mesh.owners import Owner
from mesh.plan import planner
from mesh.plan.batch import Batch
from mesh.plan.supply import CALLER_WAITS, HAND_OFF
from mesh.plan.term import Term
from mesh.plan.work_queue import WorkQueue
from mesh.spec import Recipe, Spec
from mesh.state import (
    Assignment,
    Copy,
    CopyState,
    Finding,
    Inspection,
    Memory,
    Node,
    Revision,
    Status,
    Usage,
)
from tests.unit.mesh.stage import POLICY, GiB, MiB, Stage, files
from tests.unit.mesh.test_node_machine import Rig

FLOOD = [f"a{number:03}" for number in range(200)]


class Slots:
    """One node's load slots. A load lasts until the test ends it."""

    def __init__(self, *owners, max_loads=1):
        self.fleet, self.node = Fleet(), Node("n", "", Memory(1000 * GiB))
        self.shares, self.held, self.now, self.max_loads = LoadShares(self.fleet), {}, 0, max_loads
        self.put(self.node, *owners)

    def put(self, *records):
        self.fleet.apply([(key_of(record), record) for record in records], self.now)

    def order(self, *models, owner="", callers=(), urgency=CALLER_WAITS, priority=0):
        at = len(self.fleet.specs)
        order = Assignment("n", "r", 1, priority=urgency, assigned_at=at, callers=callers)
        for model in models:
            spec = Spec(model, Recipe(model), owner=owner, priority=priority)
            target = Revision("r", spec.recipe, "digest", files())
            self.put(spec, Status(model, target=target, assignments=(order,)))

    def step(self):
        actions = orders.step(self.fleet, self.node, self.held, self.max_loads, None, self.shares)
        self.held |= {(each.copy.model, "r"): each.copy for each in actions}
        return [each.copy.model for each in actions]

    def end(self, model, took_s=1):
        self.now += took_s
        self.shares.advance(self.held, self.now)
        self.held[model, "r"] = replace(self.held[model, "r"], state=CopyState.READY)

    def play(self, loads, took_s=lambda model: 1):
        begun = []
        while len(begun) < loads:
            [model] = self.step()
            begun.append(model)
            self.end(model, took_s(model))
        return begun


@pytest.mark.parametrize(
    ("flood", "one"),
    [
        ({"callers": ("ads",)}, {"callers": ("search",)}),
        ({"callers": ("ads",), "owner": "search"}, {"owner": "search"}),
        ({"callers": ("ads",)}, {"callers": ("ads", "search")}),
        ({"owner": "ads"}, {"owner": "search"}),
        ({"owner": "ads", "urgency": 0}, {"owner": "search", "urgency": 0}),
    ],
)
def test_one_owners_load_gets_the_next_slot_after_200_of_anothers(flood, one):
    node = Slots()
    node.order(*FLOOD, **flood)
    assert node.play(3) == FLOOD[:3]
    node.order("z", **one)
    assert node.play(2) == ["z", FLOOD[3]]


def test_with_no_owners_loads_begin_in_the_order_that_they_were_assigned():
    node = Slots()
    for model in "zyxw":
        node.order(model)
    assert node.play(4) == [*"zyxw"]


def test_slots_are_shared_by_time_and_by_share():
    node = Slots(Owner("ads", share=3))
    node.order(*FLOOD, owner="ads")
    node.order(*(f"b{number}" for number in range(200)), owner="search")
    begun = node.play(100, took_s=lambda model: 12 if model[0] == "a" else 4)
    assert 48 <= sum(model[0] == "a" for model in begun) <= 52  # So 3 to 1 in time.


def test_slots_that_are_free_at_once_are_shared():
    node = Slots(max_loads=4)
    node.order(*FLOOD, owner="ads")
    node.order("x", "y", "z", owner="search")
    assert node.step() == [FLOOD[0], "x", FLOOD[1], "y"]


def test_callers_drains_and_priorities_keep_their_precedence():
    node = Slots()
    node.order("used", owner="ads")
    node.play(1)
    node.order("applied", owner="search", urgency=0)
    node.order("drained", owner="ads", urgency=HAND_OFF)
    node.order("also-drained", owner="search", urgency=HAND_OFF)
    node.order("called", owner="search")
    node.order("high", owner="ads", priority=1)
    assert node.play(5) == ["high", "called", "drained", "also-drained", "applied"]


@pytest.mark.parametrize("fetched", [False, True])
def test_one_owners_slow_downloads_keep_no_other_owner_waiting(fetched):
    node = Slots()
    node.order(*FLOOD, owner="ads")
    for _ in range(16):
        [model] = node.step()
        node.held[model, "r"] = Copy(model, "r", "n", CopyState.STAGING, 1, slow=True)
    assert node.step() == []
    node.held = {slot: replace(copy, fetched=fetched) for slot, copy in node.held.items()}
    node.order("z", owner="search")
    assert node.step() == ["z"]


def ask_to_inspect(rig, owner, *models):
    for model in models:
        asked = Inspection("a", 1, Recipe(model))
        rig.write(Spec(model, asked.recipe, owner=owner), Status(model, inspection=asked))


def test_owners_take_turns_to_inspect():
    rig = Rig().connect()
    ask_to_inspect(rig, "ads", *FLOOD)
    ask_to_inspect(rig, "search", "z")
    first, *_ = rig.taken(effects.Inspect)
    rig.machine.inspections.answered(first.asked, Finding(first.model, "a", 1, first.asked.recipe))
    rig.advance()
    assert [each.model for each in rig.taken(effects.Inspect)] == ["z"]


def test_one_owners_endless_inspections_keep_no_other_owner_waiting():
    rig = Rig().connect()
    ask_to_inspect(rig, "ads", *FLOOD)
    rig.elapse(20)
    assert len(rig.taken(effects.Inspect)) == 20
    ask_to_inspect(rig, "search", "z")
    assert [each.model for each in rig.taken(effects.Inspect)] == ["z"]


def test_a_node_tells_the_planner_at_once_who_else_waits():
    rig = Rig().connect()
    meter = rig.machine.meter
    with meter.waiting("m"), meter.waiting("m", "ads"), meter.waiting("m", "ads"):
        rig.advance()
    rig.elapse(0.5)
    told = [each.record for each in rig.taken(effects.Publish) if isinstance(each.record, Usage)]
    assert [(u.waiting, u.callers) for u in told] == [(True, ()), (True, ("", "ads")), (False, ())]


def test_the_planner_names_the_waiting_owners_in_the_order_until_it_has_loaded():
    mesh = Stage("a")
    mesh.apply("m", min_copies=0)
    mesh.use("m", waiting=True, callers=("ads",))
    assert mesh.status("m").assignments[0].callers == ("ads",)
    mesh.finish("m")
    assert mesh.status("m").assignments[0].callers == ()


def waiting(models, owner):
    usages = (Usage(model, "a", waiting=True, callers=(owner,)) for model in models)
    return [(key_of(usage), usage) for usage in usages]


def test_the_planner_looks_at_one_owners_model_before_200_of_anothers():
    queue = WorkQueue(fleet := Fleet())
    queue.notice(fleet.apply(waiting(FLOOD, "ads"), 0))
    assert [queue.pop(0) for _ in range(3)] == FLOOD[:3]
    queue.notice(fleet.apply(waiting(["z"], "search"), 0))
    assert [queue.pop(0) for _ in range(2)] == ["z", FLOOD[3]]


def test_room_that_comes_free_goes_to_the_owner_that_has_had_less_and_not_to_the_first_to_look():
    mesh = Stage("a", memory=500 * MiB)
    for model in (*FLOOD[:5], "z"):
        mesh.apply(model, min_copies=0)
    fleet, term = mesh.fleet, Term(mesh.fleet, POLICY, lambda _: True)

    def play(changes):
        term.queue.notice(fleet.apply(changes, mesh.now))
        while model := term.queue.pop(mesh.now):
            term.take(batch := Batch({}), planner.plan(fleet, model, mesh.now, POLICY), mesh.now)
            term.queue.notice(fleet.apply(batch.writes.items(), mesh.now))
            term.finish(batch, True, mesh.now)
        return [model for model, _ in fleet.ledger("a").orders]

    assert play(waiting(FLOOD[:5], "ads")) == [FLOOD[0]]
    assert play(waiting(["z"], "search")) == [FLOOD[0]]
    term.queue.add(FLOOD[1:5])
    fleet.apply([(Key(kind, FLOOD[0]), None) for kind in (Kind.SPEC, Kind.STATUS)], mesh.now)
    assert play([]) == ["z"]
