"""Which node installs a revision's packages, and which nodes are given them."""

from dataclasses import replace

import pytest

from mesh import packages, rejections
from mesh.packages import Python
from mesh.spec import Recipe
from mesh.state import Fault, Finding, Problem, Revision
from tests.unit.mesh.stage import Stage, files

PYTHON = Python("3.12.3", "x86_64", "2.35", "2")
INSTALLED = packages.digest_with("m", PYTHON, "abc")


def with_packages(**nodes):
    mesh = Stage()
    for name, fields in nodes.items():
        mesh.join(name, **fields)
    mesh.sources["m"] = INSTALLED, files()
    return mesh


@pytest.mark.parametrize(
    ("other", "loads"),
    [
        ({"version": "3.12.0", "glibc": "2.39", "numpy": "3"}, True),
        ({"version": "3.13.3"}, False),
        ({"machine": "aarch64"}, False),
        ({"glibc": "2.4"}, False),
        ({"numpy": "1"}, False),
    ],
)
def test_packages_need_the_same_python_and_no_older_libraries(other, loads):
    assert Python.of(PYTHON._replace(**other).tag).loads(PYTHON) is loads


def test_a_node_with_an_index_inspects_unless_the_labels_rule_it_out():
    nodes = {name: {"labels": ("pool=plain",)} for name in "abcde"}
    mesh = with_packages(**nodes, flagged={"installs_packages": True})
    for name in ("m", "n", "o"):
        mesh.apply(name)
        assert mesh.status(name).target.seen_by == "flagged"
    mesh.apply("plain", node_labels=("pool=plain",))
    assert mesh.status("plain").target.seen_by != "flagged"


def test_trouble_at_the_index_never_sends_a_model_to_a_node_that_would_skip_its_packages():
    mesh = with_packages(a={}, flagged={"installs_packages": True})
    mesh.unreadable["m", "flagged"] = Problem(Fault.ERROR, "the index is down")
    mesh.apply("m")
    mesh.elapse(60)
    assert mesh.state("m").startswith("retrying: the index is down") and not mesh.loads


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ({"python": "3.10.1-x86_64-2.35-2"}, f"has packages for {PYTHON}, which no free node has"),
        ({"loads_packages": False}, "needs a newer sidecar"),
    ],
)
def test_no_copy_goes_to_a_node_that_cannot_load_them(node, words):
    mesh = with_packages(a=node)
    mesh.apply("m")
    assert mesh.state("m").startswith("blocked") and words in mesh.state("m")
    mesh.join("b")  # Its Python is not known yet.
    assert mesh.loading("m") == ["b"]


def test_a_node_that_sees_only_the_source_does_not_take_the_packages_away():
    mesh = with_packages(a={})
    mesh.apply("m")
    target = mesh.status("m").target
    mesh.sources["m"] = packages.source_digest(INSTALLED), files()
    mesh.fail("m")
    mesh.elapse(5)
    assert mesh.loading("m") and mesh.status("m").target.id == target.id


def test_files_that_were_rolled_back_stay_out_whatever_they_resolve_to():
    revision = Revision("r", Recipe("m"), INSTALLED, files())
    assert rejections.fingerprint_of(revision) == rejections.fingerprint(revision.recipe, "m")


def test_a_failed_install_is_remembered_with_its_files():
    mesh, problem = with_packages(a={}), Problem(Fault.ERROR, "no such version", lasting=True)
    answer = Finding("m", "a", 0, None, packages.pending("m"), problem=problem)
    mesh._inspect = lambda _, asked: replace(answer, ticket=asked.ticket, recipe=asked.recipe)
    mesh.apply("m")
    failure = mesh.status("m").failure
    assert (failure.digest, failure.lasting) == (packages.pending("m"), True)
