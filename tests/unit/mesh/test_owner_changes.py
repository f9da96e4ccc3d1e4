"""Who may change an owner's record, and which changes are refused or warned of."""

from dataclasses import replace

import pytest

from mesh import owner_changes, owner_limits
from mesh.events.changes import owner_event
from mesh.fleet import Fleet, key_of
from mesh.owners import Owner
from mesh.ownership import Author
from mesh.spec import Recipe, Spec
from mesh.state import Memory, Node
from tests.unit.mesh import test_quotas as quotas

ADS, PRIVATE = Owner("ads", 2**30), Owner("ads", private=True)
MODEL = Spec("m", Recipe("/m"), owner="ads")
OLD_NODE, NEW_NODE = Node("old", "", Memory()), Node("new", "", Memory(), sets_up_engines=True)


def fleet_of(*records):
    fleet = Fleet()
    fleet.apply([(key_of(record), record) for record in records], 0)
    return fleet


def test_an_owner_may_only_repeat_its_own_record():
    def forbidden(before, after):
        return owner_changes.forbidden(Author(owner="ads", force=True), "ads", before, after)

    assert forbidden(ADS, ADS) == ""
    assert "differs in memory, share" in forbidden(ADS, Owner("ads", share=2))
    assert "not stored yet" in forbidden(None, Owner("ads"))
    assert forbidden(ADS, None)
    assert owner_changes.forbidden(Author(), "ads", ADS, None) == ""


def test_the_answer_about_anothers_record_is_the_same_whatever_is_stored():
    pairs = [(before, after) for before in (None, ADS, PRIVATE) for after in (None, ADS, PRIVATE)]
    [answer] = {owner_changes.forbidden(Author(owner="search"), "ads", *pair) for pair in pairs}
    assert "only the admin token" in answer


@pytest.mark.parametrize("after", [None, ADS])
def test_the_privacy_of_an_owner_with_models_ends_only_by_force(after):
    fleet = fleet_of(PRIVATE, MODEL)
    assert "--force" in owner_changes.refusal(fleet, Author(), PRIVATE, after)
    assert owner_changes.refusal(fleet, Author(force=True), PRIVATE, after) == ""
    assert owner_changes.refusal(fleet_of(PRIVATE), Author(), PRIVATE, after) == ""
    assert owner_changes.refusal(fleet_of(ADS, MODEL), Author(), ADS, after) == ""
    assert owner_changes.refusal(fleet, Author(), PRIVATE, replace(PRIVATE, share=2)) == ""
    assert "no longer private" in owner_changes.warnings(fleet, PRIVATE, after)[0]


@pytest.mark.parametrize("before", [None, ADS])
def test_no_owner_is_made_private_while_an_earlier_release_runs(before):
    mixed = fleet_of(OLD_NODE, NEW_NODE)
    assert "runs on old," in owner_changes.refusal(mixed, Author(force=True), before, PRIVATE)
    assert owner_changes.refusal(fleet_of(NEW_NODE), Author(), before, PRIVATE) == ""
    assert owner_changes.refusal(mixed, Author(), PRIVATE, replace(PRIVATE, share=2)) == ""
    assert "runs on old," in owner_changes.warnings(mixed, before, ADS)[0]
    assert owner_changes.warnings(fleet_of(NEW_NODE), before, ADS) == []


def test_an_event_gives_only_the_values_that_anybody_can_list():
    event = owner_event("ads", ADS, replace(ADS, sources=("s3://hidden/",)), 1.0)
    assert (event.owner, event.reason) == ("ads", "the owner ads was changed: sources")
    event = owner_event("ads", PRIVATE, ADS, 1.0)
    assert event.reason.endswith("changed: memory no limit -> 1.0 GiB, private true -> false")
    assert event.private_to == "ads"
    assert owner_event("ads", None, PRIVATE, 1.0).reason.endswith("created: private false -> true")


def test_a_deletion_warns_of_the_priorities_that_the_record_has_capped():
    fleet = fleet_of(ADS, MODEL, replace(MODEL, name="greedy", priority=100))
    [warning] = owner_changes.warnings(fleet, ADS, None)
    assert "no longer caps the priority of greedy," in warning
    assert owner_changes.warnings(fleet, Owner("ads", max_priority=100), None) == []


def test_a_private_owners_volumes_are_open_to_every_other_token_with_no_sources():
    fleet = fleet_of(PRIVATE, Owner("plain"), Owner("fenced", sources=("s3://fenced",)))
    said = owner_changes.exposure(fleet, ["ads"], ["ads", "fenced", "plain", "unrecorded"])
    assert said.startswith("private models of ads ") and "plain" in said and "unrecorded" in said
    assert "fenced" not in said and said.count("ads") == 1
    assert owner_changes.exposure(fleet, ["ads"], ["ads", "fenced"]) == ""
    assert owner_changes.exposure(fleet, [], ["plain"]) == ""


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({"memory_bytes": 399 * 2**20}, "it has reserved 400 MiB, which is over this memory"),
        ({"gpu_memory_bytes": 8}, "gpu_memory is only 8 B"),
        ({"node_labels": ("owner=ads",)}, "no node has the labels owner=ads"),
    ],
)
def test_a_limit_that_is_too_tight_is_warned_of_when_the_record_changes(limits, words):
    mesh, tight = quotas.Shared(None), Owner("ads", **limits)
    mesh.serve("m")
    [warning] = owner_changes.warnings(mesh.fleet, ADS, tight)
    assert words in warning
    assert owner_changes.warnings(mesh.fleet, tight, tight) == []
    assert owner_changes.warnings(mesh.fleet, tight, Owner("ads", 400 * 2**20)) == []


def test_the_models_that_are_over_a_new_limit_are_named():
    excess = owner_limits.excess(Owner("ads", sources=("/srv",)), None, MODEL, None)
    said = owner_changes.passed({"fine": None, "m": excess})
    assert "passed by m," in said and "/m is outside the sources" in said
    assert owner_changes.passed({"fine": None}) == ""


def test_a_name_that_no_token_and_no_model_has_is_doubted():
    fleet = fleet_of(MODEL)
    assert "Check its name" in owner_changes.unknown(fleet, "serach", {"search"})
    for name, with_tokens in (("search", {"search"}), ("ads", {"search"}), ("serach", set())):
        assert owner_changes.unknown(fleet, name, with_tokens) == ""
