"""Pools of different runtimes are each sized by their own demand."""

import pytest

from mesh.plan.fleet_size import THRASHING
from mesh.state import FleetSize, PoolSize
from tests.unit.mesh.stage import MiB, files
from tests.unit.mesh.test_fleet_size import Sized

TRITON = {"formats": ("ensemble", "onnx", "python")}
WORKERS = {"formats": ("model-settings", "sklearn"), "pool": "classical"}
WORKERS |= {"server": "MLServer", "processes": 2}
# Each takes 700 MiB of a node's 1,024, as the first two have two instances.
SKLEARN = {"parts": files(backend="sklearn", needs_format="sklearn"), "memory_bytes": 350 * MiB}
ONNX = {"parts": files(backend="onnxruntime", needs_format="onnx"), "memory_bytes": 350 * MiB}
OWN_BACKEND = {"parts": files(backend="home_made"), "memory_bytes": 700 * MiB}


@pytest.fixture
def mesh():
    mesh = Sized()
    mesh.join("t", **TRITON)
    mesh.join("w", **WORKERS)
    mesh.size()
    return mesh


def wanted(mesh):
    return {pool.name: pool.wanted for pool in mesh.size().pools}


@pytest.mark.parametrize("min_copies", [0, 1], ids=["callers wait", "blocked"])
@pytest.mark.parametrize(
    ("model", "grows"),
    [(SKLEARN, "classical"), (ONNX, ""), (OWN_BACKEND, "")],
    ids=["sklearn", "onnx", "its own backend"],
)
def test_a_model_asks_only_for_a_node_that_serves_it(mesh, model, grows, min_copies):
    mesh.serve("first", **model)
    mesh.apply("second", min_copies=min_copies, **model)
    mesh.wait_for("second")
    assert wanted(mesh) == {"": 1, "classical": 1, grows: 2}


def test_a_triton_that_cannot_tell_its_formats_is_not_asked_for_by_a_sklearn_model(mesh):
    mesh.join("t")
    mesh.serve("m", copies=2, **SKLEARN)
    assert wanted(mesh) == {"": 1, "classical": 2}


def test_the_pool_grows_by_what_all_of_a_copys_processes_take(mesh):
    for model in "mnop":
        mesh.serve(model, **SKLEARN)
    assert wanted(mesh) == {"": 1, "classical": 4}


def test_room_in_another_pool_makes_no_node_spare(mesh):
    mesh.join("x", **WORKERS)
    mesh.serve("m", **SKLEARN)
    mesh.serve("n", **SKLEARN)
    assert wanted(mesh) == {"": 1, "classical": 2}
    [emptied] = mesh.ready("n")
    mesh.delete("n")
    size = mesh.size().of_pool("classical")
    assert (size.wanted, size.spare_node) == (1, emptied)


def test_a_shortage_in_one_pool_does_not_keep_another_from_shrinking(mesh):
    mesh.join("u", **TRITON)
    mesh.serve("m", copies=2, **SKLEARN)
    assert wanted(mesh) == {"": 1, "classical": 2}


def test_a_pool_whose_only_node_drains_is_still_wanted(mesh):
    mesh.serve("m", **SKLEARN)
    mesh.drain("w")
    assert mesh.size().of_pool("classical") == PoolSize("classical", 1)


def test_a_pool_with_no_node_is_not_sized_and_no_other_grows_in_its_place():
    mesh = Sized()
    mesh.join("t", **TRITON)
    mesh.serve("m", **SKLEARN)
    assert mesh.size() == FleetSize(1)
    assert mesh.size().of_pool("classical") is None


def test_only_a_new_node_of_their_own_pool_answers_models_that_evict_each_other(mesh):
    for turn, model in enumerate("mn" * THRASHING):
        mesh.serve(model, min_copies=0, **SKLEARN)
        mesh.elapse(5)
        mesh.join(f"t{turn}", **TRITON)
        mesh.size()
    assert wanted(mesh)["classical"] == 2
    mesh.join("x", **WORKERS)
    assert wanted(mesh)["classical"] == 2
