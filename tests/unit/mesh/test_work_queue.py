import math
from dataclasses import replace

from mesh.fleet import Touched, key_of
from mesh.plan.draft import Plan
from mesh.plan.work_queue import Agenda
from mesh.state import Phase, Usage
from tests.unit.mesh.stage import GiB, Stage


def three_models():
    mesh = Stage("a", memory=4 * GiB)
    for model in "xyz":
        mesh.serve(model)
    return mesh


def plan_for(model, wake_at=math.inf, needs_room=False):
    return Plan(model, {}, (), (), False, wake_at, needs_room)


def everything(agenda, now=0.0):
    return list(iter(lambda: agenda.pop(now), None))


def test_a_new_planner_looks_at_every_model_once():
    assert everything(Agenda(three_models().fleet)) == ["x", "y", "z"]


def test_waiting_callers_come_first_then_a_drain_busiest_first_then_the_rest():
    mesh = three_models()
    records = [
        Usage("changed", "a"),
        Usage("called", "a", waiting=True),
        Usage("y", "a", concurrency=5),
        Usage("z", "a", concurrency=1),
        replace(mesh.fleet.nodes["a"], phase=Phase.HANDING_OFF),
    ]
    mesh.agenda.notice(mesh.fleet.apply([(key_of(r), r) for r in records], mesh.now))

    assert everything(mesh.agenda) == ["called", "y", "z", "x", "changed"]


def test_a_model_is_planned_again_at_the_earliest_time_it_asked_for():
    agenda = Stage().agenda
    agenda.planned(plan_for("m", wake_at=20))
    agenda.planned(plan_for("m", wake_at=10))

    assert agenda.next_timer_at() == 10
    assert [everything(agenda, now) for now in (9, 10, 20)] == [[], ["m"], []]


def test_models_that_wait_for_room_cannot_starve_the_backlog():
    agenda, popped = Agenda(three_models().fleet), []
    for _ in range(6):
        agenda.planned(plan_for("blocked", needs_room=True))
        agenda.notice(Touched(room_freed=True))
        popped.append(agenda.pop(0))

    assert set(popped) == {"blocked", "x", "y", "z"}
