"""Who may change an owner's record, and which changes are refused or warned of."""

from dataclasses import replace

import pytest

from mesh import owner_changes
from mesh.events.changes import owner_event
from mesh.fleet import Fleet, key_of
from mesh.owners import Owner
from mesh.ownership import Author
from mesh.spec import Recipe, Spec
from mesh.state import Memory, Node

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


def test_a_private_owner_with_models_is_deleted_only_by_force():
    fleet = fleet_of(PRIVATE, MODEL)
    assert "--force" in owner_changes.refusal(fleet, Author(), PRIVATE, None)
    assert owner_changes.refusal(fleet, Author(force=True), PRIVATE, None) == ""
    assert owner_changes.refusal(fleet_of(PRIVATE), Author(), PRIVATE, None) == ""
    assert owner_changes.refusal(fleet_of(ADS, MODEL), Author(), ADS, None) == ""
    for after in (None, ADS):
        assert "no longer private" in owner_changes.warnings(fleet, PRIVATE, after)[0]


@pytest.mark.parametrize("before", [None, ADS])
def test_no_owner_is_made_private_while_an_earlier_release_runs(before):
    mixed = fleet_of(OLD_NODE, NEW_NODE)
    assert "runs on old," in owner_changes.refusal(mixed, Author(force=True), before, PRIVATE)
    assert owner_changes.refusal(fleet_of(NEW_NODE), Author(), before, PRIVATE) == ""
    assert owner_changes.refusal(mixed, Author(), PRIVATE, replace(PRIVATE, share=2)) == ""
    assert "runs on old," in owner_changes.warnings(mixed, before, ADS)[0]
    assert owner_changes.warnings(fleet_of(NEW_NODE), before, ADS) == []


def test_an_event_names_the_fields_and_none_of_their_values():
    event = owner_event("ads", ADS, replace(ADS, sources=("s3://hidden/",)), 1.0)
    assert (event.owner, event.reason) == ("ads", "the owner ads was changed: sources")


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
