"""What the token of an owner with no record may do to a model that is over the defaults."""

from dataclasses import replace

import pytest

from mesh import default_limits
from mesh.spec import Manager, Recipe, Spec, reloaded, retried, rolled_back
from mesh.state import Failure, Status
from tests.unit.mesh.test_owner_changes import fleet_of

FOREIGN = Spec("m", Recipe("s3://models/m", "search"), owner="ads")
HIGH = Spec("m", Recipe("/m"), 100, 100, 2, 4, 8.0, owner="ads", priority=9, max_memory_bytes=200)


def refusal(before, after, *records):
    return str(default_limits.excess(fleet_of(before, *records), before, after) or "")


def as_onnx(spec):
    return replace(spec, recipe=replace(spec.recipe, format="onnx"))


def test_a_format_reads_no_foreign_key_again_unless_it_is_an_objects_first():
    managed = replace(FOREIGN, manager=Manager("Predictor ads/m"))
    assert "storage key search" in refusal(FOREIGN, as_onnx(FOREIGN))
    assert "storage key search" in refusal(as_onnx(managed), managed)
    assert "storage key search" in refusal(FOREIGN, as_onnx(managed))
    assert not refusal(managed, as_onnx(managed))


@pytest.mark.parametrize("after", [retried(FOREIGN), replace(FOREIGN, min_copies=2)])
def test_no_change_makes_a_failed_model_read_a_foreign_key_again(after):
    failed = Status("m", failure=Failure(1, "it is broken", "a", 1.0, 0.0))
    assert "storage key search" in refusal(FOREIGN, after, failed)
    assert not refusal(FOREIGN, after, Status("m"))
    assert not refusal(FOREIGN, replace(after, recipe=Recipe("s3://models/m", "ads")), failed)


@pytest.mark.parametrize(
    "after",
    [
        *(replace(HIGH, recipe=Recipe("/other")), reloaded(HIGH), as_onnx(HIGH)),
        *(replace(HIGH, min_copies=3), replace(HIGH, concurrency=1.0)),
        *(replace(HIGH, max_copies=n) for n in (0, 5)),
        *(replace(HIGH, memory_bytes=n) for n in (0, 101)),
        *(replace(HIGH, gpu_memory_bytes=101), replace(HIGH, max_memory_bytes=0)),
        replace(HIGH, node_labels=("gpu=h100",)),
    ],
)
def test_a_priority_above_0_is_spent_on_nothing_more(after):
    assert "while it has no record" in refusal(HIGH, replace(after, priority=1))
    assert not refusal(HIGH, replace(after, priority=0))


@pytest.mark.parametrize(
    "after",
    [
        replace(HIGH, min_copies=1, max_copies=3, memory_bytes=50, concurrency=9.0),
        replace(HIGH, labels=("tier=paid",), unloaded=True),
        retried(HIGH),
        rolled_back(HIGH, Recipe("/earlier"), "id"),
    ],
)
def test_it_keeps_its_priority_for_what_it_has(after):
    assert not refusal(HIGH, after)
