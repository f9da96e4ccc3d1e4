import pytest

from mesh import stalls
from mesh.stalls import Health, Silence
from tests.unit.mesh.stage import POLICY, Stage


@pytest.mark.parametrize(
    ("silence", "usual_s", "expected"),
    [
        (Silence((1, 1)), 0.01, Health.ANSWERING),
        (Silence((1, 1, 1)), 0.01, Health.STALLED),
        (Silence((1, 1, 1)), 0.8, Health.ANSWERING),  # A slow model.
        (Silence((0.01,) * 16), 0.001, Health.ANSWERING),  # An impatient caller.
        (Silence(pending_s=899), 0.01, Health.ANSWERING),
        (Silence(pending_s=900), 0.01, Health.STALLED),
        (Silence((1, 1, 1), stalled_s=15), 0.01, Health.HUNG),
        (Silence((9, 9, 9), stalled_s=15), 4, Health.STALLED),
    ],
)
def test_health(silence, usual_s, expected):
    assert stalls.health(silence, usual_s, hung_after_s=15, longest_s=900) is expected


def with_hung_copy(*nodes):
    mesh = Stage(*nodes)
    mesh.serve("m", copies=len(nodes))
    mesh.report("m", "a", stalled_at=mesh.now, hung=True)
    mesh.elapse(2)
    return mesh


def test_a_hung_copy_is_tried_last_and_replaced_once_its_sibling_answers():
    mesh = with_hung_copy("a", "b")
    assert mesh.answers("m") == ["r1 on b", "r1 on a"]
    assert mesh.state("m") == "loading: 1 of 2 copies are ready; not answering on a"

    mesh.use("m", "b", answered_at=mesh.now)
    assert mesh.said() == ["m: lost r1 on a: it stopped answering", "m: load r1 on a: copy 2 of 2"]


def test_timeouts_that_the_sibling_has_too_replace_nothing():
    mesh = with_hung_copy("a", "b")
    mesh.use("m", "b", answered_at=mesh.now, timed_out_at=mesh.now - 1)
    assert mesh.said() == []


def test_the_only_copy_keeps_its_traffic_and_goes_only_once_another_is_ready():
    mesh = with_hung_copy("a")
    mesh.elapse(POLICY.hung_alone_s)
    assert mesh.answers("m") == ["r1 on a"]
    assert mesh.state("m").startswith("blocked: its copy on a is hung")

    mesh.join("b")
    assert mesh.ready("m") == ["a"]
    mesh.finish("m")
    assert mesh.ready("m") == ["b"]


def test_a_drain_does_not_count_on_a_hung_copy():
    mesh = with_hung_copy("a", "b")
    mesh.drain("b")
    assert not [line for line in mesh.said() if "release" in line]


def test_a_copy_gets_ten_times_as_long_as_its_sibling_takes_to_answer():
    mesh = with_hung_copy("a", "b")
    mesh.use("m", "b", answered_at=mesh.now, usual_s=6)
    mesh.elapse(57)
    assert mesh.said() == []

    mesh.elapse(2)
    assert mesh.loading("m") == ["a"]
