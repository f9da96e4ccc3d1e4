"""A backup brings back what served, whatever limits came later, and gives nothing more."""

from dataclasses import replace

from mesh import restores
from mesh.owners import Owner
from mesh.spec import Admitted, Recipe, Spec, applied, reloaded
from tests.unit.mesh.test_quotas import Shared

MARKED = Spec("m", Recipe("/m"), owner="ads", admitted=Admitted("digest"))


def mark(mesh, model):
    return restores.admitted_of(mesh.fleet, mesh.fleet.specs[model])


def test_only_a_model_that_a_limit_could_stop_is_marked():
    mesh = Shared(None)
    mesh.serve("plain")
    mesh.serve("high", priority=1)
    assert (mark(mesh, "plain"), mark(mesh, "high")) == (None, Admitted("high"))
    mesh.limit(None, sources=("/",))
    assert mark(mesh, "plain") == Admitted("plain")


def test_the_models_that_served_over_a_quota_serve_again_with_one_copy_each():
    before, after = Shared(2000), Shared(100)
    before.serve("one")
    before.serve("two", copies=2)
    before.limit(100)
    before.serve("blocked")
    after.serve("blocked", admitted=mark(before, "blocked"))
    after.serve("one", admitted=mark(before, "one"))
    after.serve("two", copies=2, admitted=mark(before, "two"))
    assert [len(after.ready(model)) for model in ("one", "two", "blocked")] == [1, 1, 0]
    assert after.held == before.held == 800


def test_a_change_before_the_first_load_is_held_to_the_quota():
    mesh = Shared(100, nodes="")
    mesh.apply("m", admitted=Admitted("m", loaded=True))
    mesh.apply("m", copies=2)
    mesh.join("a")
    assert "quota" in mesh.state("m") and mesh.held == 0


def test_a_mark_counts_only_beside_its_owners_record_and_for_a_new_model():
    assert restores.as_restored(MARKED, {"ads"}) == MARKED
    plain = restores.as_restored(MARKED, {"search"})
    assert plain.admitted is None
    assert applied(plain, MARKED, "") is plain and applied(MARKED, plain, "") is MARKED
    assert reloaded(MARKED).admitted is None
    assert applied(MARKED, replace(MARKED, recipe=Recipe("/other")), "").admitted is None


def test_an_export_warns_of_a_model_that_no_node_of_its_owners_could_take():
    mesh = Shared(None)
    mesh.put(Owner("ads", node_labels=("pool=ads",)))
    assert "no node has the labels pool=ads" in restores.stranded(mesh.fleet, MARKED)
    mesh.join("c", labels=("pool=ads",))
    assert restores.stranded(mesh.fleet, MARKED) == ""
