"""Nodes whose server loads every model into each of its processes, beside nodes with Triton."""

import pytest

from mesh.footprint import Sizing
from mesh.memory.account import Account, Reading, Share
from mesh.memory.devices import Pairing
from mesh.plan.explain import explain
from mesh.spec import Recipe, Spec
from mesh.state import Memory
from tests.unit.mesh.stage import POLICY, GiB, MiB, Stage, files

TREES = files(backend="sklearn", needs_format="sklearn", size_bytes=2 * MiB)


def join_with_workers(mesh, node, processes, formats=("model-settings", "sklearn")):
    mesh.join(node, GiB, formats=formats, processes=processes, server="MLServer")


@pytest.mark.parametrize("formats", [(), ("ensemble", "python")])
def test_such_a_model_is_never_tried_on_triton(formats):
    mesh = Stage()
    mesh.join("triton", formats=formats)
    mesh.apply("m", parts=TREES, memory_bytes=0)
    assert "needs the sklearn backend, which no node has" in mesh.state("m")
    join_with_workers(mesh, "other", 2)
    assert mesh.loads == [("m", "other")]


@pytest.mark.parametrize("backend", ["", "home_made"])
def test_a_model_that_names_no_format_is_tried_only_on_triton(backend):
    mesh = Stage()
    join_with_workers(mesh, "other", 2)
    mesh.apply("m", parts=files(backend=backend))
    assert mesh.state("m").startswith("blocked")
    mesh.join("triton")
    assert mesh.loads == [("m", "triton")]


def test_a_node_without_the_library_is_left_out():
    mesh = Stage()
    join_with_workers(mesh, "other", 2, formats=("model-settings", "xgboost"))
    mesh.apply("m", parts=TREES)
    assert explain(mesh.fleet, "m", mesh.now, POLICY).nodes == (
        ("other", "lacks the sklearn backend"),
    )


def test_a_copy_is_counted_once_for_each_process_of_its_node():
    mesh = Stage()
    join_with_workers(mesh, "five", 5)
    mesh.apply("m", parts=TREES, memory_bytes=220 * MiB)
    assert mesh.state("m") == (
        "blocked: revision r1 needs 5 instances × 220 MiB = 1.1 GiB of memory, and the largest "
        "node has 1.0 GiB. Add a larger node, or lower memory or MLServer's parallel workers."
    )
    join_with_workers(mesh, "two", 2)
    assert mesh.loads == [("m", "two")]
    assert [copy.reserved.host_bytes for copy in mesh.fleet.copies("m")] == [440 * MiB]


def test_a_small_model_is_not_guessed_at_the_size_of_a_process():
    mesh = Stage()
    join_with_workers(mesh, "two", 2)
    mesh.apply("m", parts=TREES, memory_bytes=0)
    assert [copy.reserved.host_bytes for copy in mesh.fleet.copies("m")] == [8 * MiB]


def test_a_triton_backend_of_the_same_name_stays_on_triton():
    mesh = Stage()
    join_with_workers(mesh, "other", 2)
    mesh.join("triton", formats=("sklearn",))
    mesh.apply("m", parts=files(backend="sklearn", needs_format="sklearn", version_numbers=(1,)))
    assert mesh.loads == [("m", "triton")]


def measured_load(grown_bytes, busy=()):
    """Returns the parts after one load by itself, on a node with one worker."""
    account, whole = Account(Pairing()), Memory(8 * GiB)
    sizing = Sizing(Spec("m", Recipe("m")), TREES, (), processes=2)
    for slot, used_bytes in ((("first", "r"), MiB), (("m", "r"), MiB + grown_bytes)):
        account.note(Reading(triton_bytes=MiB), [], whole, now=0)
        account.load_begins(slot)
        account.grown_to(busy, reading := Reading(triton_bytes=used_bytes))
        account.note(reading, [Share(slot, Memory(GiB))], whole, now=0)
        parts = account.load_ends(slot, sizing).parts
    return parts


def test_a_size_that_was_measured_with_one_worker_holds_for_four():
    sizing = Sizing(Spec("m", Recipe("m")), measured_load(400 * MiB), (), processes=5)
    assert sizing.arithmetic() == "4 instances × 400 MiB (measured) = 1.6 GiB of memory"


def test_a_neighbours_requests_are_not_taken_for_a_small_models_size():
    assert measured_load(30 * MiB)[0].measured_bytes == 30 * MiB
    assert measured_load(30 * MiB, busy=[("neighbour", "r")]) == TREES
    assert measured_load(400 * MiB, busy=[("neighbour", "r")])[0].measured_bytes == 400 * MiB
