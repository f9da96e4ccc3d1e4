"""What counts against a revision whose copies come and go, and how the old one comes back."""

from dataclasses import replace

import pytest

from mesh import rollbacks
from mesh import spec as specs
from mesh.export import exported
from mesh.footprint import sizing_in
from mesh.node import orders
from mesh.state import CopyState, Fault, Problem
from mesh.state import Testimony as Witnessed
from mesh.tally import RECENT_S
from tests.unit.mesh.stage import POLICY, MiB, Stage
from tests.unit.mesh.test_canary import LIMITS, held
from tests.unit.mesh.test_verdicts import report, settle, standing
from tests.unit.mesh.test_watch import FAILING, answering, taken_over


def forget_outcomes(stage):
    stage.put(*(replace(usage, outcomes=()) for usage in stage.fleet.usage("m")))


def copy_of(stage, name):
    return next(c for c in stage.fleet.copies("m") if stage.plain(c.revision) == name)


def lose(stage, name="r2", its_own=True, **details):
    copy = orders.moved(orders.moved(copy_of(stage, name), CopyState.UNLOADING), CopyState.FAILED)
    stage.put(replace(copy, problem=Problem(Fault.LOST, "its process died", its_own, **details)))
    forget_outcomes(stage)
    stage.elapse(20)


def roll_back(stage, revision):
    stage.put(rollbacks.spec_after(stage.fleet, stage.fleet.specs["m"], revision))


def canary():
    return held(canary_percent=50, limits=LIMITS)


@pytest.mark.parametrize("way", ["death", "drain", "lost node"])
def test_the_requests_of_a_copy_that_has_gone_still_count(way):
    stage = canary()
    report(stage, (10, 10), (60, 0))
    stage.elapse(1)
    node = copy_of(stage, "r2").node
    if way == "death":
        lose(stage)
    else:
        stage.drain(node) if way == "drain" else stage.lapse(node)
    settle(stage)
    stage.elapse(60)
    forget_outcomes(stage)
    stage.new_planner()
    report(stage, (90, 0))
    assert standing(stage).startswith("failed: revision r2 was rolled back: 10% of its 100 ")


def test_they_stop_counting_after_five_minutes_if_there_are_enough_others():
    stage = canary()
    report(stage, (20, 0))
    lose(stage)
    settle(stage)
    stage.elapse(RECENT_S)
    assert "has had 20 of the 50" in standing(stage)
    report(stage, (50, 3))
    assert "6% of its 50 requests failed" in standing(stage)


@pytest.mark.parametrize("begin", [canary, taken_over])
def test_a_revision_that_keeps_dying_is_rolled_back_and_a_retry_starts_afresh(begin):
    stage = begin()
    for _ in range(3):
        assert standing(stage).startswith("pending")
        report(stage, (5, 5))
        lose(stage)
        settle(stage)
    assert "rolled back: its copies died or hung 3 times" in standing(stage)
    assert set(answering(stage)) == {"r1"}
    stage.put(specs.retried(stage.fleet.specs["m"]))
    settle(stage)
    assert standing(stage).startswith("pending: revision r2 has had 0 of")


@pytest.mark.parametrize("its_own", [False, True], ids=["a bystander", "both revisions"])
def test_deaths_that_are_not_the_new_revisions_doing_roll_nothing_back(its_own):
    stage = canary()
    for _ in range(3):
        for name in ("r1", "r2"):
            lose(stage, name, its_own)
            settle(stage)
    assert standing(stage).startswith("pending")


def test_a_revision_that_keeps_hanging_is_rolled_back():
    stage = canary()
    for _ in range(3):
        stage.put(replace(copy_of(stage, "r2"), stalled_at=stage.now, hung=True, overdue=True))
        stage.elapse(20)
        settle(stage)
    assert "rolled back: its copies died or hung 3 times" in standing(stage)


def test_a_revision_that_is_blamed_for_killing_its_server_is_rolled_back():
    stage = taken_over()
    for _ in range(3):
        lose(stage, its_own=False, testimony=Witnessed(inside=True, chance=0.04))
        settle(stage)
    assert "rolled back: its requests kill its server" in standing(stage)
    assert answering(stage) == ["r1"]
    stage.put(specs.retried(stage.fleet.specs["m"]))
    assert standing(stage).startswith("pending")


def test_the_watch_outlasts_the_tries_of_a_revision_that_has_no_copy_left():
    stage = taken_over()
    lose(stage)
    while stage.status("m").proven:
        assert stage.status("m").watched
        stage.fail("m", "it cannot start")
        stage.elapse(2 * POLICY.watch_s)
    assert "has no copy and no tries left: it cannot start" in standing(stage)
    assert stage.state("m").startswith("updating") and stage.state("m").endswith("r1 is loading")
    settle(stage)
    assert answering(stage) == ["r1"]


def edited_and_rolled_back(kept):
    stage = Stage("a", "b")
    stage.serve("m", copies=1)
    stage.upload("m")
    stage.put(specs.reloaded(stage.fleet.specs["m"]))
    settle(stage)
    back = replace(stage.status("m").previous, kept_on=("a",) if kept else ())
    stage.put(replace(stage.status("m"), previous=back))
    roll_back(stage, back)
    return stage


@pytest.mark.parametrize("then", ["nothing", "retry", "label", "source gone"])
def test_a_rollback_keeps_its_files_through_a_failed_load(then):
    stage = edited_and_rolled_back(kept=True)
    if then == "source gone":
        stage.unreadable["m"] = Problem(Fault.ERROR, "there is no such folder")
    stage.fail("m")
    if then == "retry":
        stage.put(specs.retried(stage.fleet.specs["m"]))
    elif then == "label":
        stage.apply("m", labels=("a=b",))
    stage.elapse(30)
    settle(stage)
    assert (stage.state("m"), answering(stage)) == ("ready", ["r1"])


def test_a_rollback_whose_files_are_lost_says_so_and_a_reload_goes_on():
    stage = edited_and_rolled_back(kept=False)
    stage.fail("m")
    stage.elapse(3600)
    assert stage.state("m").startswith("failed: a rollback chose revision r1, but no node has")
    stage.put(specs.reloaded(stage.fleet.specs["m"]))
    settle(stage)
    assert (stage.state("m"), answering(stage)) == ("ready", ["r3"])


@pytest.mark.parametrize("ending", ["newer revision", "no limits"])
def test_a_watch_that_has_ended_does_not_come_back(ending):
    stage = taken_over(old=(100, 40))
    if ending == "no limits":
        stage.apply("m", limits=None)
    else:
        stage.apply("m", source="v3", canary_percent=50)
        settle(stage)
        roll_back(stage, stage.status("m").serving)
    forget_outcomes(stage)
    stage.apply("m", canary_percent=50, limits=LIMITS)
    report(stage, (100, 40))
    assert (stage.state("m"), answering(stage)) == ("ready", ["r2"])


def test_a_fall_back_is_stored_as_every_release_stores_a_rollback():
    stage = taken_over()
    before = len(stage.plans)
    report(stage, FAILING)
    stage.apply("m", labels=("a=b",))
    settle(stage)
    assert {plan.writes["m"].rolled_back for plan in stage.plans[before:]} == {True}


def test_the_old_revision_comes_back_and_is_exported_with_its_own_memory_and_labels():
    stage = Stage()
    for node in ("old", "new"):
        stage.join(node, labels=(f"k={node}",))
    stage.serve("m", copies=1, memory_bytes=800 * MiB, node_labels=("k=old",))
    stage.apply("m", source="v2", limits=LIMITS, memory_bytes=50 * MiB, node_labels=("k=new",))
    settle(stage)
    report(stage, FAILING)
    assert copy_of(stage, "r2").reserved.host_bytes == 50 * MiB
    assert copy_of(stage, "r1").reserved.host_bytes == 800 * MiB
    settle(stage)
    stage.elapse(600)
    assert stage.answers("m") == ["r1 on old"] and not stage.loading("m")
    copy = copy_of(stage, "r1")
    assert copy.reserved.host_bytes == sizing_in(stage.fleet, copy).memory().host_bytes == 800 * MiB
    backup = exported(stage.fleet.specs["m"], stage.status("m")).spec
    assert (backup.memory_bytes, backup.node_labels) == (800 * MiB, ("k=old",))
    roll_back(stage, stage.status("m").serving)
    assert (stage.state("m"), stage.loading("m")) == ("ready", [])
    assert stage.fleet.specs["m"].memory_bytes == 800 * MiB


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize(("old_p95_s", "result"), [(0.1, "pending"), (0.005, "failed")])
def test_a_tighter_max_latency_goes_by_the_old_p95(watched, old_p95_s, result):
    old = (100, 0, 0, old_p95_s)
    stage = taken_over(old=old) if watched else canary()
    report(stage, old=() if watched else old)
    stage.apply("m", limits=replace(LIMITS, latency_s=0.01))
    report(stage, (100, 0, 100, 0.1), slow_after_s=0.01)
    assert standing(stage).startswith(result)
    assert " 0% too slow" not in standing(stage) and "against 0%" not in standing(stage)


def test_stand_ins_and_their_requests_go_as_old_copies_become_ready():
    stage = taken_over(Stage(*"abcdef"), copies=6)
    report(stage, FAILING)
    for back, percent in enumerate((83, 66, 50, 33, 16, 0), 1):
        stage.finish("m", stage.loading("m")[0])
        assert sorted(answering(stage)) == ["r1"] * back + ["r2"] * (6 - back)
        assert stage.route("m").target_percent == percent
    assert "Revision r1 serves" in stage.state("m")


def test_stand_ins_do_not_wait_for_old_copies_that_are_not_coming():
    stage = taken_over(Stage(*"abc"), copies=2)
    report(stage, FAILING)
    stage.finish("m", stage.loading("m")[0])
    assert sorted(answering(stage)) == ["r1", "r2"]
    stage.fail("m")
    assert answering(stage) == ["r1"]
