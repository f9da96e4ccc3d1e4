"""Judging a new revision: its tally, the limits that roll it back, and shadows."""

import pytest

from mesh import tally
from mesh.changes import canary_held
from mesh.spec import RolloutLimits
from mesh.state import Outcomes, Timeouts
from mesh.tally import History, Tally
from tests.unit.mesh.stage import MiB, Stage

LIMITS = RolloutLimits(error_percent=5, latency_s=0.2, min_requests=50)
SHORT, MANY = (Timeouts(0.05, 20),), (Timeouts(0.05, 50),)


def held(**rollout):
    stage = Stage("a", "b", "c")
    stage.serve("m", copies=2)
    stage.apply("m", source="v2", **rollout)
    stage.finish("m")
    stage.said()
    return stage


def report(stage, old, new):
    """Each is a revision's requests, errors and slow ones, and perhaps more of `Outcomes`."""
    status = stage.status("m")
    by_node = {}
    for revision, figures in ((status.serving, old), (status.target, new)):
        order = next(a for a in status.assignments if a.revision == revision.id)
        by_node.setdefault(order.node, []).append(Outcomes(revision.id, order.ticket, *figures))
    for node, outcomes in by_node.items():
        stage.use("m", node, outcomes=tuple(outcomes))


def test_a_canary_past_a_limit_is_rolled_back_and_stays_so():
    stage = held(canary_percent=50, limits=LIMITS)
    report(stage, old=(100, 1, 0), new=(100, 30, 0))
    assert stage.said()[0] == (
        "m: revision r2 was rolled back: 30% of its 100 requests failed, against 1% of the old "
        "one's (rollout.max_errors is 5%)"
    )
    assert [answer.split()[0] for answer in stage.answers("m", draw=0)] == ["r1", "r1"]
    assert stage.state("m").startswith("failed: ") and "Revision r1 serves" in stage.state("m")
    stage.elapse(3600)
    stage.use("m")
    stage.new_planner()
    assert stage.loading("m") == []


@pytest.mark.parametrize(
    ("old", "new", "rolled_back"),
    [
        pytest.param((100, 0, 0), (49, 49, 49), False, id="too few requests"),
        pytest.param((100, 0, 0), (100, 5, 5), False, id="at the limits"),
        pytest.param((100, 25, 25), (100, 30, 30), False, id="the old one does no better"),
        pytest.param((100, 0, 0), (100, 0, 6), True, id="slow"),
        pytest.param((0, 0, 0), (100, 6, 0), True, id="the old one has had no request"),
        pytest.param((2, 1, 0), (50, 50, 0), True, id="the old one failed one of two"),
        pytest.param((2, 2, 0), (50, 10, 0), True, id="the old one failed both of two"),
        pytest.param((2, 0, 2), (50, 0, 10), True, id="the old one was slow for both of two"),
        pytest.param((100, 60, 0), (50, 50, 0), True, id="the old one still answers some"),
        pytest.param((100, 0, 60), (50, 0, 50), True, id="the old one is still quick for some"),
        pytest.param((45, 45, 0), (50, 50, 0), False, id="both fail everything"),
        pytest.param((100, 0, 0, 0.1), (70, 20, 0, 0.1, SHORT), False, id="short deadlines"),
        pytest.param((0, 0, 0), (70, 20, 0, 0.1, SHORT), False, id="short for its own pace"),
        pytest.param((0, 0, 0), (50, 50, 0, 0, MANY), False, id="short by the limit on latency"),
        pytest.param((9, 0, 0, 0.04), (50, 50, 0, 0, MANY), True, id="enough for the old one"),
    ],
)
def test_what_rolls_it_back(old, new, rolled_back):
    stage = held(canary_percent=50, limits=LIMITS)
    report(stage, old, new)
    assert stage.status("m").rolled_back is rolled_back


def test_a_shadow_takes_no_callers_and_no_copy_from_the_old_revision():
    stage = held(shadow_percent=20)
    route = stage.route("m")
    assert [answer.split()[0] for answer in stage.answers("m", draw=0)] == ["r1", "r1"]
    assert (len(route.shadows), route.shadow_percent) == (1, 20)
    assert route.to_revision(route.revision_named("target")).holders == route.shadows
    assert canary_held(stage.fleet, "m")
    stage.apply("m", shadow_percent=0)
    stage.finish("m")
    assert (stage.state("m"), stage.route("m").shadows) == ("ready", ())


def test_quantiles_are_good_to_a_tenth_from_a_millisecond_to_a_quarter_of_an_hour():
    for longest_s in (0.002, 0.05, 7, 900):
        counted = Tally()
        for number in range(1, 1001):
            counted.note(longest_s * number / 1000, failed=False)
        for share in (0.5, 0.95, 0.99):
            assert counted.quantile_s(share) == pytest.approx(share * longest_s, rel=0.1)


def test_old_requests_leave_the_recent_figures_but_are_judged_by_if_those_are_too_few():
    history = History()
    for _ in range(60):
        history.total.note(1.0, failed=True)
    for _ in range(round(tally.RECENT_S / tally.MARK_EVERY_S) + 1):
        history.mark()
    history.total.note(0.01, failed=False)
    recent = history.outcomes("r", 1, RolloutLimits(min_requests=1))
    assert (recent.requests, recent.errors) == (1, 0)
    judged = history.outcomes("r", 1, LIMITS)
    assert (judged.requests, judged.errors, judged.slow) == (61, 60, 60)


def test_requests_that_could_not_be_sent_are_forgotten_unless_none_has_been_since():
    unsent = tally.Unsent("r", 1)
    for at in (0, 1000, 2000):
        unsent.note(sent=False, now=at)
    assert unsent.outcomes(now=2000) == Outcomes("r", 1, 3, 3)
    unsent.note(sent=True, now=2001)
    assert unsent.outcomes(now=2001) == Outcomes("r", 1, 1, 1)


def test_a_mistake_is_in_the_total_and_not_in_what_is_judged():
    history = History()
    history.total.note(0.1, failed=False)
    history.note_timeout(0.5)
    for _ in range(3):
        history.note_undecided(0.9)
    history.mark()
    history.decide(0.9, its_own=True)
    history.decide(0.9, its_own=False)
    assert (history.total.requests, history.total.errors) == (5, 4)
    judged = history.outcomes("r", 1, LIMITS)
    assert (judged.requests, judged.errors, judged.slow, judged.undecided) == (3, 2, 2, 1)
    assert judged.timeouts == (Timeouts(0.5, 1),)


def shadowed_with_no_room_to_spare():
    stage = Stage("a", memory=400 * MiB)
    stage.serve("m", copies=1)
    stage.join("b", memory=400 * MiB)
    stage.apply("m", source="v2", shadow_percent=50)
    stage.finish("m")
    return stage


def test_a_shadow_is_no_replacement_for_a_draining_copy():
    stage = shadowed_with_no_room_to_spare()
    stage.drain("a")
    stage.elapse(60)

    assert (stage.answers("m"), stage.drains["a"].waiting_for) == (["r1 on a"], ("m",))


def test_callers_are_told_why_a_model_that_has_only_its_shadow_cannot_serve():
    stage = shadowed_with_no_room_to_spare()
    stage.lapse("a")
    stage.elapse(60)

    assert stage.route("m").refusal.startswith("m is blocked: ")
    assert stage.plain(stage.route("m").refusal).count("r1") == 1
