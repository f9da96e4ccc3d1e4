"""The planner's clock steps back an hour, and nothing waits that long."""

from mesh.spec import RetryPolicy
from tests.unit.mesh.stage import MiB, Stage


def step_back(mesh):
    mesh.now -= 3600
    mesh.put()


def test_eviction_goes_on():
    mesh = Stage("a", memory=500 * MiB)
    mesh.serve("idle", min_copies=0)
    step_back(mesh)
    mesh.apply("wanted", min_copies=0)
    mesh.wait_for("wanted")
    assert mesh.loading("wanted") == ["a"]


def test_a_backoff_keeps_its_length():
    mesh = Stage("a")
    mesh.apply("m", retry=RetryPolicy(backoff_s=30))
    mesh.fail("m")
    step_back(mesh)
    mesh.elapse(29)
    assert mesh.loading("m") == []
    mesh.elapse(1)
    assert mesh.loading("m") == ["a"]


def test_a_surplus_copy_still_goes():
    mesh = Stage("a", "b")
    mesh.serve("m")
    mesh.use("m", concurrency=4)
    mesh.finish("m")
    mesh.use("m", "a")
    mesh.use("m", "b")
    assert len(mesh.ready("m")) == 2
    step_back(mesh)
    mesh.elapse(120)
    assert len(mesh.ready("m")) == 1
