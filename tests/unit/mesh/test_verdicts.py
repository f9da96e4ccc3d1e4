"""The verdict that the planner stores on a new revision, and the promotion that follows it."""

from dataclasses import replace

import pytest

from mesh import changes, ownership, promotions
from mesh import spec as specs
from mesh.export import exported
from mesh.plan.canary import SETTLES_S
from mesh.rollbacks import Refusal
from mesh.spec import Manager, RolloutLimits
from mesh.state import Figures, Outcomes
from tests.unit.mesh.stage import Stage
from tests.unit.mesh.test_canary import LIMITS, held


def report(stage, new=(), old=(), **more):
    """Each is a revision's requests and errors, and perhaps its slow ones, on one of its copies."""
    status, by_node = stage.status("m"), {}
    for revision, figures, extra in ((status.rival, old, {}), (status.target, new, more)):
        if figures:
            order = next(a for a in status.assignments if a.revision == revision.id)
            extra = {"slow_after_s": LIMITS.latency_s} | extra
            found = Outcomes(revision.id, order.ticket, *figures, **extra)
            by_node.setdefault(order.node, []).append(found)
    for node, outcomes in by_node.items():
        stage.use("m", node, outcomes=tuple(outcomes))


def standing(stage):
    found = promotions.standing(stage.fleet, "m")
    return stage.plain(f"{found.result}: {found.reason}")


def passed(**rollout):
    stage = held(limits=LIMITS, **rollout or {"canary_percent": 50})
    report(stage, new=(50, 1), old=(60, 0))
    stage.elapse(SETTLES_S)
    return stage


def promote(stage, revision=""):
    found = promotions.decide(stage.fleet, stage.fleet.specs["m"], revision)
    if isinstance(found, Refusal):
        return stage.plain(f"refused: {found.reason}")
    stage.put(found.spec)
    return stage.plain(found.message)


def settle(stage):
    while stage.loading("m"):
        stage.finish("m")


def test_a_canary_with_no_requests_is_pending_for_good_and_says_how_many_it_needs():
    stage = held(canary_percent=50, limits=LIMITS)
    stage.elapse(3600)
    assert standing(stage).startswith("pending: revision r2 has had 0 of the 50 requests")
    report(stage, new=(49, 0))
    stage.elapse(3600)
    assert standing(stage).startswith("pending: revision r2 has had 49 of the 50 requests")


@pytest.mark.parametrize("rollout", ["canary_percent", "shadow_percent"])
def test_it_passes_within_its_limits_and_can_still_fail(rollout):
    stage = passed(**{rollout: 50})
    assert standing(stage).startswith("passed: revision r2 passed with 50 requests, 2% errors")
    assert "the old one had 60 requests, 0% errors" in stage.said()[-1]
    stage.new_planner()
    assert standing(stage).startswith("passed")
    report(stage, new=(100, 30), old=(100, 0))
    assert standing(stage).startswith("failed: revision r2 was rolled back: 30% of its 100")
    found = promotions.standing(stage.fleet, "m")
    assert (found.new.errors, found.old.requests) == (30, 100)


def test_a_node_that_reports_its_failures_a_moment_later_is_heard_before_a_pass():
    stage = held(canary_percent=50, limits=LIMITS)
    report(stage, new=(50, 0))
    stage.elapse(SETTLES_S / 2)
    assert standing(stage).startswith("pending")
    report(stage, new=(60, 10))
    results = {plan.writes["m"].trial.result for plan in stage.plans if plan.writes["m"].trial}
    assert results == {"pending", "failed"}


@pytest.mark.parametrize(
    ("new", "old", "more"),
    [
        pytest.param((50, 50), (50, 50), {}, id="both revisions fail everything"),
        pytest.param((50, 0), (), {"undecided": 3}, id="failures that may be its own"),
        pytest.param((50, 0), (), {"overdue": 3}, id="slow requests that have not ended"),
        pytest.param((50, 0), (), {"slow_after_s": 9.0}, id="counted by an earlier limit"),
        pytest.param((50, 0, 50), (), {"slow_after_s": 0.01}, id="slow by an earlier limit"),
    ],
)
def test_what_neither_passes_nor_fails(new, old, more):
    stage = held(canary_percent=50, limits=LIMITS)
    report(stage, new, old, **more)
    stage.elapse(3600)
    assert standing(stage).startswith("pending")


def test_a_pass_is_not_that_of_a_later_spec_or_revision():
    stage = passed()
    stage.fleet.specs["m"] = specs.revised(stage.fleet.specs["m"])  # The planner has not seen it.
    assert standing(stage).startswith("pending")
    stage.apply("m", limits=replace(LIMITS, min_requests=500))
    assert standing(stage).startswith("pending: revision r2 has had 50 of the 500")
    stage.apply("m", source="v3", limits=LIMITS)
    settle(stage)
    stage.elapse(60)
    assert standing(stage).startswith("pending: revision r3 has had 0 of the 50")


def test_a_pass_outlasts_a_move_of_the_canary_unless_the_new_copy_fails():
    stage = passed()
    status = stage.status("m")
    stage.drain(next(a.node for a in status.assignments if a.revision == status.target.id))
    settle(stage)
    stage.elapse(60)
    assert standing(stage).startswith("passed")
    report(stage, new=(5, 5))
    assert standing(stage).startswith("failed: revision r2 was rolled back: 10.9% of its 55")


def test_figures_that_decide_nothing_are_stored_once_a_second_and_then_not_at_all():
    stage = held(canary_percent=50, limits=replace(LIMITS, min_requests=100))
    before = len(stage.plans)
    for requests in range(1, 1001):
        report(stage, new=(requests, 0), old=(requests, 0))
        stage.elapse(0.1)
    assert len(stage.plans) - before <= 12 and standing(stage).startswith("passed")


def test_what_has_nothing_to_be_judged_by_says_so_once_it_serves():
    stage = Stage("a", "b")
    stage.apply("m", canary_percent=10, limits=LIMITS)
    assert standing(stage) == "pending: revision r1 has yet to serve"
    stage.finish("m")
    assert standing(stage).endswith("is not being judged, as it is the model's first")
    stage.apply("m", source="v2", canary_percent=0, limits=None)
    assert standing(stage).startswith("pending")
    stage.finish("m")
    assert standing(stage).startswith("unjudged") and "neither" in standing(stage)


@pytest.mark.parametrize("limits", [None, RolloutLimits(min_requests=5)])
def test_a_canary_that_no_limit_could_fail_cannot_be_verified(limits):
    spec = held(canary_percent=50, limits=limits).fleet.specs["m"]
    assert "Set rollout.max_errors" in promotions.unverifiable(spec)
    assert not promotions.unverifiable(replace(spec, canary_percent=0))


@pytest.mark.parametrize("rollout", ["canary_percent", "shadow_percent"])
def test_a_promotion_finishes_it_once_and_the_same_file_then_holds_the_next_revision(rollout):
    stage = passed(**{rollout: 50})
    asked = stage.fleet.specs["m"]
    assert promote(stage).startswith("m is going to revision r2 from v2\n  revision r2 passed")
    stored = stage.fleet.specs["m"]
    assert not changes.canary_held(stage.fleet, "m")
    for _ in range(2):  # On its way, and there.
        assert "is at revision r2 already" in promote(stage)
        assert changes.applied(stored, stage.status("m"), asked, uid="") is stored
        assert stage.fleet.specs["m"] is stored
        settle(stage)
    assert (stage.state("m"), standing(stage)[:6]) == ("ready", "passed")
    backup = exported(stored, stage.status("m")).spec
    assert (backup.recipe.source, getattr(backup, rollout)) == ("v2", 50)
    assert specs.applied(None, backup, uid="").promoted == ""

    stage.put(specs.reloaded(stored))
    settle(stage)
    assert changes.canary_held(stage.fleet, "m")


def test_a_promotion_does_not_pass_to_other_files_that_turn_up_at_the_source():
    stage = held(canary_percent=50, limits=LIMITS)
    promote(stage)
    stage.upload("v2")
    stage.fail("m")
    stage.elapse(60)
    settle(stage)
    assert stage.plain(stage.status("m").target.id) == "r3"
    assert changes.canary_held(stage.fleet, "m")


def test_a_promotion_says_that_it_is_unverified_and_refuses_another_revision():
    stage = passed()
    verified = stage.status("m").target.id
    stage.apply("m", source="v3")
    settle(stage)
    assert promote(stage, verified).endswith("its latest revision is r3 from v3, and not r2")
    assert "warning: it has not been verified: revision r3 has had 0 of" in promote(stage)


def test_what_a_promotion_refuses():
    stage = held(canary_percent=50, limits=LIMITS)
    stage.join("d", sets_up_engines=False)
    assert "d runs a release without promote" in promote(stage)
    report(stage, new=(100, 30), old=(100, 0))
    assert "30% of its 100 requests failed" in promote(stage)
    back = stage.status("m").serving
    stage.put(specs.rolled_back(stage.fleet.specs["m"], back.recipe, back.id))
    assert promote(stage).endswith("a rollback has returned it to revision r1")
    stage.apply("m", source="v3", canary_percent=50)
    stage.fail("m", "it cannot start")
    assert promote(stage).startswith("refused: cannot promote m: it is retrying: it cannot start")


def test_a_kubernetes_object_and_an_owner_stand_in_the_way_of_a_promotion():
    stored = replace(passed().fleet.specs["m"], owner="ads", manager=Manager("Predictor a/m"))
    after = specs.promoted(stored, "r2")
    assert "managed by Predictor a/m" in ownership.refusal(ownership.Author(), stored, after)
    assert "belongs to ads" in ownership.forbidden(ownership.Author(owner="web"), stored, after)


def test_a_rejection_keeps_the_figures_that_it_was_judged_on():
    stage = held(canary_percent=50, limits=LIMITS)
    report(stage, new=(100, 30, 2, 0.25))
    stage.elapse(3600)
    [rejected] = stage.status("m").rejected
    assert rejected.new == Figures(rejected.revision, 100, 30, 2, 0.25)
