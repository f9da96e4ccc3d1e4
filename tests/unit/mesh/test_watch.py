"""The limits keep watch after a takeover, and the old revision comes back with no gap."""

from dataclasses import replace

import pytest

from mesh import changes, files
from mesh import spec as specs
from mesh.export import exported
from mesh.spec import Strategy
from mesh.state import Fault, Part
from tests.unit.mesh.stage import POLICY, MiB, Stage
from tests.unit.mesh.test_canary import LIMITS
from tests.unit.mesh.test_verdicts import promote, report, settle, standing

FAILING = (50, 50)


def taken_over(stage=None, old=(100, 0), parts=None, **fields):
    stage = stage or Stage("a", "b", "c")
    stage.serve("m", parts=parts, **{"copies": 1} | fields)
    stage.apply("m", source="v2", limits=LIMITS)
    report(stage, old=old)
    settle(stage)
    assert stage.status("m").watched
    stage.said()
    return stage


def answering(stage):
    return [answer.split()[0] for answer in stage.answers("m")]


def test_a_revision_that_fails_after_its_takeover_answers_until_the_old_one_has_loaded():
    stage = taken_over()
    stage.new_planner()
    stage.elapse(POLICY.watch_s - 1)
    report(stage, FAILING)
    assert "100% of its 50 requests failed, against 0% of the old one's" in stage.said()[0]
    assert stage.state("m").endswith("Revision r1 is loading, so r2 still answers")
    assert standing(stage).startswith("failed") and promote(stage).startswith("refused")
    assert "was rolled back" in changes.rejection(stage.fleet, "m")
    backup = exported(stage.fleet.specs["m"], stage.status("m")).spec
    assert (backup.recipe.source, backup.under_way) == ("m", "")
    stage.new_planner()
    stage.elapse(30)
    assert (answering(stage), stage.route("m").refusal) == (["r2"], "")

    stage.finish("m")
    assert answering(stage) == ["r1"] and stage.status("m").rolled_back
    assert stage.state("m").startswith("failed") and "Revision r1 serves" in stage.state("m")
    assert stage.status("m").past == []


def test_the_watch_ends_after_five_minutes():
    stage = taken_over()
    report(stage, (3, 0))
    stage.elapse(POLICY.watch_s)
    assert standing(stage).startswith("expired") and "has had 3 of the 50" in standing(stage)
    report(stage, FAILING)
    assert (stage.state("m"), stage.status("m").watch) == ("ready", None)


def test_a_fault_that_the_old_revision_had_too_rolls_nothing_back_when_its_copies_are_gone():
    stage = taken_over(old=(100, 40))
    stage.put(*(replace(usage, outcomes=()) for usage in stage.fleet.usage("m")))
    stage.new_planner()
    report(stage, (100, 45))
    stage.elapse(60)
    assert stage.state("m") == "ready" and "not clearly worse" in standing(stage)


def test_a_promoted_shadow_keeps_its_callers_while_the_old_revision_loads():
    stage = Stage("a", "b")
    stage.serve("m", copies=1, shadow_percent=50, limits=LIMITS)
    stage.apply("m", source="v2")
    settle(stage)
    promote(stage)
    stage.apply("m", shadow_percent=100, labels=("a=b",))
    report(stage, FAILING)
    assert answering(stage) == ["r2"]
    stage.finish("m")
    assert answering(stage) == ["r1"]


def test_a_revision_that_a_user_has_gone_back_to_is_not_watched():
    stage = taken_over()
    back = stage.status("m").previous
    stage.put(specs.rolled_back(stage.fleet.specs["m"], back.recipe, back.id))
    settle(stage)
    assert not stage.status("m").watch and standing(stage).endswith("a rollback has chosen it")


def test_on_a_full_fleet_the_rejected_copies_make_way_but_for_the_last():
    stage = taken_over(Stage("a", "b", memory=400 * MiB), copies=2)
    report(stage, FAILING)
    assert (answering(stage), len(stage.loading("m"))) == (["r2"], 1)
    settle(stage)
    assert answering(stage) == ["r1", "r1"]


def test_with_no_room_the_rejected_revision_answers_on_unless_a_gap_is_allowed():
    stage = taken_over(Stage("a", memory=400 * MiB), old=(), strategy=Strategy.REPLACE)
    stage.apply("m", strategy=Strategy.SURGE)
    report(stage, FAILING)
    assert stage.state("m").startswith("blocked") and answering(stage) == ["r2"]
    assert "Revision r1 cannot load, so r2 still answers" in stage.state("m")
    stage.apply("m", strategy=Strategy.REPLACE)
    settle(stage)
    assert answering(stage) == ["r1"]


def test_if_the_old_revision_cannot_load_a_drain_still_moves_the_rejected_one():
    stage = taken_over()
    report(stage, FAILING)
    while not stage.state("m").startswith("failed"):
        stage.fail("m", "its files are gone", Fault.ERROR)
        stage.elapse(600)
    [node] = stage.ready("m")
    stage.drain(node)
    stage.finish("m")
    stage.elapse(60)
    assert answering(stage) == ["r2"] and stage.ready("m") != [node]


@pytest.mark.parametrize("rollout", [{}, {"canary_percent": 10}])
def test_a_newer_spec_does_not_leave_the_rejected_revision_serving(rollout):
    stage = taken_over()
    report(stage, FAILING)
    stage.apply("m", source="v3", **rollout)
    assert answering(stage) == ["r2"]
    settle(stage)
    assert set(answering(stage)) == ({"r1", "r3"} if rollout else {"r3"})


def test_a_retry_gives_it_another_takeover_and_another_watch():
    stage = taken_over()
    report(stage, FAILING)
    settle(stage)
    stage.put(specs.retried(stage.fleet.specs["m"]))
    settle(stage)
    assert stage.status("m").watched and answering(stage) == ["r2"]
    assert standing(stage).startswith("pending: revision r2 has had 0 of")


def test_the_old_files_are_kept_whatever_the_cache_may_hold_until_the_watch_ends():
    stage = taken_over()
    slot = "m", stage.status("m").previous.id
    assert files.awaits(stage.fleet, slot)
    stage.elapse(POLICY.watch_s)
    assert not files.awaits(stage.fleet, slot)


@pytest.mark.parametrize("ending", ["time", "drain", "newer spec", "failure"])
def test_a_model_in_workers_keeps_an_old_copy_with_no_callers_through_the_watch(ending):
    stage = Stage()
    for node in "abc":
        stage.join(node, formats=("sklearn",), processes=1)
    stage.join("triton")
    taken_over(stage, parts=(Part("main", backend="sklearn", needs_format="sklearn"),))
    route = stage.route("m")
    [kept] = route.to_revision(route.rival).holders
    assert (answering(stage), stage.state("m"), route.shadow_percent) == (["r2"], "ready", 0)
    if ending == "time":
        stage.elapse(POLICY.watch_s)
    elif ending == "drain":
        stage.drain(kept.node)
        settle(stage)
    elif ending == "newer spec":
        stage.apply("m", source="v3")
    else:
        report(stage, FAILING)
    [left] = (copy for copy in stage.fleet.copies("m") if copy.state == "ready")
    assert stage.plain(left.revision) == ("r1" if ending == "failure" else "r2")
