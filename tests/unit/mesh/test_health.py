"""When the mesh counts as serving its callers, and what is said if it does not."""

from collections import defaultdict

import pytest

from mesh import health
from mesh.figures import UNSERVED, Portion, Series, SparseTally, Sums
from mesh.freshness import Freshness
from mesh.health import Ailment, Outlook
from mesh.spec import RetryPolicy
from tests.unit.mesh.stage import GiB, Stage


def alarms(stage, **outlook):
    """Severe ones end in an exclamation mark."""
    ailing = defaultdict(list)
    for model in stage.fleet.specs:
        for ailment in health.ailments(stage.fleet, model):
            ailing[ailment].append(model)
    found = health.alarms(stage.fleet, Outlook(**{"freshness": Freshness(), **outlook}), ailing)
    return [alarm.text + "!" * alarm.severe for alarm in found]


def verdict(stage, *counted):
    """Each item is a revision, and its calls, errors and callers' mistakes."""
    sums = Sums()
    for revision, calls, errors, mistakes in counted:
        sums.add(Portion(Series(revision), 0, SparseTally({0: calls}, errors, mistakes)))
    failing = health.failing(stage.fleet, "m", sums)
    return failing and failing.ailment


@pytest.fixture
def stage():
    stage = Stage("a", "b")
    stage.serve("m")
    return stage


def test_ordinary_work_raises_no_alarm(stage):
    stage.apply("idle", min_copies=0)
    stage.apply("off", unloaded=True)
    stage.wait_for("idle")
    stage.apply("m", "v2")
    assert stage.loading("idle") and stage.loading("m")
    assert alarms(stage) == []
    stage.drain("a")
    assert alarms(stage) == []


def test_a_first_load_is_a_mild_alarm_and_the_loss_of_the_only_copy_a_severe_one(stage):
    stage.apply("new")
    assert alarms(stage) == ["new has yet to load"]
    stage.finish("new")
    [holder] = stage.ready("m")
    stage.lapse(holder)
    assert f"the mesh has lost {holder}!" in alarms(stage)
    assert any("m has no copy that answers!" in alarm for alarm in alarms(stage))


def test_a_model_in_trouble_is_severe_only_if_nothing_answers_for_it(stage):
    stage.apply("m", "v2", retry=RetryPolicy(1))
    stage.fail("m")
    assert alarms(stage) == ["m serves, but not as its spec asks"]
    for name in "xyz":
        stage.apply(name, memory_bytes=8 * GiB, min_copies=int(name != "z"))
    assert alarms(stage)[0] == "3 models have no copy that answers!"


def test_a_mesh_whose_nodes_all_drain_says_so_and_then_what_is_stranded(stage):
    stage.drain("a", "b")
    assert alarms(stage) == ["every node is draining or drained!"]
    for _ in range(2):
        stage.elapse(120)
    assert "m is stranded by a drain!" in alarms(stage)


def test_a_mesh_with_no_node_cannot_serve_unless_it_is_only_the_view_that_is_empty():
    assert alarms(Stage()) == ["no node can serve!"]
    [alarm] = alarms(Stage(), freshness=Freshness(5, stale=True, cause="etcd is away"))
    assert alarm.endswith("5 s old, because etcd is away")


def test_a_silent_or_lost_node_is_an_alarm_unless_it_had_drained(stage):
    assert alarms(stage, silent_peers={"a", "gone"}) == ["no answer from a!"]
    [empty] = {"a", "b"} - set(stage.ready("m"))
    stage.drain(empty)
    stage.elapse(10)
    assert alarms(stage, silent_peers={empty}) == []
    stage.lapse(empty)
    assert alarms(stage) == []


def test_a_node_whose_writes_are_refused_says_so(stage):
    said = alarms(stage, writes_refused="etcd is full")
    assert said == ["this node cannot ask for loads: etcd is full"]


@pytest.mark.parametrize(
    ("calls", "errors", "mistakes", "failing"),
    [
        (100, 100, 0, True),
        (100, 51, 0, True),
        (100, 50, 0, False),
        (100, 100, 100, False),
        (100, 99, 95, True),
        (3, 3, 0, True),
        (2, 2, 0, False),
    ],
)
def test_a_model_is_failing_if_most_sound_calls_fail(stage, calls, errors, mistakes, failing):
    found = verdict(stage, (stage.status("m").current.id, calls, errors, mistakes))
    assert found == (Ailment.FAILING if failing else None)


def test_calls_that_reach_no_copy_count_and_those_of_a_replaced_revision_do_not(stage):
    served = stage.status("m").current.id, 10, 0, 0
    assert verdict(stage, served, (UNSERVED, 30, 30, 0)) is Ailment.FAILING
    assert verdict(stage, served, ("replaced", 30, 30, 0)) is None


def test_a_canary_that_fails_its_calls_is_named_though_most_callers_are_served(stage):
    stage.apply("m", "v2", canary_percent=10)
    old, new = stage.status("m").serving.id, stage.status("m").target.id
    assert verdict(stage, (old, 90, 0, 0), (new, 10, 10, 0)) is Ailment.CANARY_FAILING
