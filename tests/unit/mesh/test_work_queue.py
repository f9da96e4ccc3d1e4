import math
from dataclasses import replace

from mesh.fleet import Touched, key_of
from mesh.plan.draft import Plan
from mesh.plan.work_queue import WorkQueue
from mesh.state import Phase, Usage
from tests.unit.mesh.stage import GiB, Stage


def three_models():
    mesh = Stage("a", memory=4 * GiB)
    for model in "xyz":
        mesh.serve(model)
    return mesh


def plan_for(model, wake_at=math.inf, needs_room=False):
    return Plan(model, {}, (), (), False, wake_at, needs_room)


def everything(work_queue, now=0.0):
    return list(iter(lambda: work_queue.pop(now), None))


def test_a_new_planner_looks_at_every_model_once():
    assert everything(WorkQueue(three_models().fleet)) == ["x", "y", "z"]


def test_waiting_callers_come_first_then_a_drain_busiest_first_then_the_rest():
    mesh = three_models()
    records = [
        Usage("changed", "a"),
        Usage("called", "a", waiting=True),
        Usage("y", "a", concurrency=5),
        Usage("z", "a", concurrency=1),
        replace(mesh.fleet.nodes["a"], phase=Phase.HANDING_OFF),
    ]
    mesh.work_queue.notice(mesh.fleet.apply([(key_of(r), r) for r in records], mesh.now))

    assert everything(mesh.work_queue) == ["called", "y", "z", "x", "changed"]


def test_a_model_is_planned_again_at_the_earliest_time_it_asked_for():
    work_queue = Stage().work_queue
    work_queue.planned(plan_for("m", wake_at=20))
    work_queue.planned(plan_for("m", wake_at=10))

    assert work_queue.next_timer_at() == 10
    assert [everything(work_queue, now) for now in (9, 10, 20)] == [[], ["m"], []]


def test_models_that_wait_for_room_cannot_starve_the_backlog():
    work_queue, popped = WorkQueue(three_models().fleet), []
    for _ in range(6):
        work_queue.planned(plan_for("blocked", needs_room=True))
        work_queue.notice(Touched(room_freed=True))
        popped.append(work_queue.pop(0))

    assert set(popped) == {"blocked", "x", "y", "z"}


def test_a_model_that_fails_backs_off_however_often_it_changes_and_is_not_forgotten():
    queue, now, waits = WorkQueue(Stage().fleet), 0.0, []
    for _ in range(8):
        queue.failed("m", now)
        queue.add(["m", "other"])
        assert everything(queue, now) == ["other"]
        waits.append(queue.next_timer_at() - now)
        now = queue.next_timer_at()
        assert everything(queue, now) == ["m"]
    assert waits == [0.25, 0.5, 1, 2, 4, 8, 10, 10]
    queue.succeeded("m")
    queue.failed("m", now)
    assert queue.next_timer_at() == now + 0.25


def test_a_stream_of_urgent_work_starves_neither_changes_nor_the_backlog():
    mesh = three_models()
    mesh.use("x", waiting=True)
    work_queue, popped = WorkQueue(mesh.fleet), []
    work_queue.add(["changed"])
    for _ in range(24):
        work_queue.add(["x"])
        popped.append(work_queue.pop(0.0))

    assert set(popped) == {"x", "y", "z", "changed"}
    assert popped.count("x") > 20


def test_a_resync_looks_at_every_model_again():
    work_queue = WorkQueue(three_models().fleet)
    everything(work_queue)
    work_queue.resync()

    assert everything(work_queue) == ["x", "y", "z"]
