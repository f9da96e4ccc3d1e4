"""Which node repairs a store that has lost records, and what it writes."""

from dataclasses import replace
from itertools import permutations

import pytest

from mesh import lineage, recovery
from mesh.fleet import Fleet, Key, Kind, key_of
from mesh.lineage import Bookmark, Landmark
from mesh.owners import Owner, OwnerDeletion
from mesh.recovery import Damage, OwnerRecords, Records
from mesh.spec import Deletion, Recipe, Spec
from mesh.state import Assignment, Memory, Node, Rejected, Status

OLD, NEW = Spec("m", Recipe("/old", uid="u")), Spec("m", Recipe("/new", uid="u"), generation=2)
SPEC, DELETION, STATUS = (Key(kind, "m") for kind in (Kind.SPEC, Kind.DELETION, Kind.STATUS))
PRIVATE, OWNER = Owner("ads", private=True), Key(Kind.OWNER, owner="ads")
REJECTED = (Rejected("f", "r2", "/new", "it failed", 1.0),)


def holding(*records, at=0.0):
    """Records of the model m and the owner ads, which were written at that time."""
    fleet = Fleet()
    fleet.apply([(key_of(record), record) for record in records], 0)
    of_owners = OwnerRecords(fleet.owners, fleet.owner_deletions, {"ads": at})
    return Records(fleet.specs, fleet.statuses, fleet.deletions, {"m": at}, of_owners)


def test_only_the_node_that_remembers_most_may_lead():
    def memory(mesh_id, revision):
        return lineage.recency(Bookmark(mesh_id, revision, Landmark(b"key", revision), 0, 0.0))

    memories = {"none": 0, "first store": memory(b"aa", 9000), "heir": memory(b"bb aa", 5)}
    nodes = [Node(name, "", Memory(), remembers=recency) for name, recency in memories.items()]
    fleet = Fleet()
    fleet.apply([(key_of(node), node) for node in nodes], 0)
    assert [recovery.may_lead(fleet, node) for node in nodes] == [False, False, True]


@pytest.mark.parametrize("damage", Damage)
def test_what_the_store_lacks_is_written_back(damage):
    status, deletion = Status("m", "u"), Deletion("m", 1.0)
    assert recovery.repairs(holding(NEW, status), holding(), damage) == {SPEC: NEW, STATUS: status}
    assert recovery.repairs(holding(deletion), holding(), damage) == {DELETION: deletion}


@pytest.mark.parametrize("damage", Damage)
def test_the_later_write_wins_and_a_deletion_is_a_write(damage):
    first, deleted, last = holding(OLD, at=1.0), holding(Deletion("m", 2.0)), holding(NEW, at=3.0)
    assert recovery.repairs(last, first, damage) == {SPEC: NEW}
    assert recovery.repairs(last, deleted, damage) == {SPEC: NEW}
    assert recovery.repairs(deleted, first, damage) == {SPEC: None, DELETION: Deletion("m", 2.0)}
    for ours, store in ((first, last), (deleted, last), (first, deleted), (holding(), first)):
        assert recovery.repairs(ours, store, damage) == {}


@pytest.mark.parametrize("last", [NEW, None], ids=["changed", "deleted"])
def test_nodes_that_return_in_any_order_leave_the_last_write(last):
    newest = holding(NEW, at=4.0) if last else holding(Deletion("m", 4.0))
    memories = holding(), holding(OLD, at=1.0), holding(Deletion("m", 2.0)), holding(OLD, at=3.0)
    for order in permutations((*memories, newest)):
        stored, at = {}, 0.0
        for ours in order:
            writes = recovery.repairs(ours, holding(*stored.values(), at=at), Damage.OUTDATED)
            stored = {key: record for key, record in (stored | writes).items() if record}
            at = ours.written_at["m"] if SPEC in writes else at
        assert stored.get(SPEC) == last


def test_a_change_by_a_clock_that_is_behind_still_follows_the_last_one():
    assert holding(OLD, at=100.0).next_time("m", now=99.0) > 100.0
    assert holding(Deletion("m", 100.0)).next_time("m", now=99.0) > 100.0
    assert holding().next_time("m", now=99.0) == 99.0


def test_a_spec_with_no_time_is_new_in_a_wiped_store_and_old_in_a_snapshot():
    assert recovery.repairs(holding(NEW), holding(OLD), Damage.WIPED) == {}
    assert recovery.repairs(holding(), holding(OLD), Damage.WIPED) == {}
    assert recovery.repairs(holding(NEW), holding(OLD), Damage.REWOUND) == {SPEC: NEW}
    assert recovery.repairs(holding(), holding(OLD), Damage.REWOUND) == {SPEC: None}


def test_a_status_that_is_in_use_keeps_its_copies_and_learns_what_was_rejected():
    remembered = Status("m", "u", assignments=(Assignment("a", "r1", 1),), rejected=REJECTED)
    in_use = Status("m", "u", assignments=(Assignment("b", "r1", 2),))
    ours, store = holding(NEW, remembered, at=1.0), holding(NEW, in_use, at=1.0)
    expected = {STATUS: replace(in_use, rejected=REJECTED)}
    assert recovery.repairs(ours, store, Damage.OUTDATED) == expected
    assert recovery.repairs(ours, store, Damage.REWOUND) == {STATUS: remembered}


def test_a_rejection_that_a_retry_had_lifted_does_not_come_back():
    retried = Status("m", "u", last_retry=2)
    store = holding(OLD, Status("m", "u", rejected=REJECTED), at=1.0)
    writes = recovery.repairs(holding(NEW, retried, at=2.0), store, Damage.OUTDATED)
    assert writes == {SPEC: NEW, STATUS: retried}


def test_a_deletion_is_kept_for_ninety_days():
    fleet = Fleet()
    fleet.apply([(DELETION, Deletion("m", 0.0))], 0)
    assert recovery.expired_deletions(fleet, 89 * 86400) == []
    assert recovery.expired_deletions(fleet, 91 * 86400) == [DELETION]


def test_a_remembered_status_does_not_answer_a_newer_spec_of_the_same_generation():
    old, new = (Spec("m", Recipe(source), generation=3) for source in ("old", "new"))
    ours = Records({"m": old}, {"m": Status("m", generation=3)}, {}, {"m": 10.0})
    store = Records({"m": new}, {}, {}, {"m": 20.0})

    writes = recovery.repairs(ours, store, Damage.REWOUND)
    assert writes == {Key(Kind.STATUS, "m"): Status("m", generation=0)}


@pytest.mark.parametrize("damage", Damage)
@pytest.mark.parametrize("last", [PRIVATE, None], ids=["changed", "deleted"])
def test_the_last_write_of_an_owner_stays_in_whatever_order_nodes_return(last, damage):
    newest = holding(last, at=4.0) if last else holding(OwnerDeletion("ads", 4.0))
    older = holding(Owner("ads"), at=1.0), holding(OwnerDeletion("ads", 2.0))
    for order in permutations((holding(), *older, holding(Owner("ads", 1), at=3.0), newest)):
        stored, at = {}, 0.0
        for ours in order:
            writes = recovery.repairs(ours, holding(*stored.values(), at=at), damage)
            stored = {key: record for key, record in (stored | writes).items() if record}
            at = ours.of_owners.changed_at("ads") if OWNER in writes else at
        assert stored.get(OWNER) == last


@pytest.mark.parametrize("damage", Damage)
def test_no_step_of_a_repair_leaves_a_private_model_without_its_owner(damage):
    assert list(recovery.repairs(holding(NEW, PRIVATE), holding(), damage)) == [OWNER, SPEC]
    for published in (Owner("ads"), OwnerDeletion("ads", 3.0)):
        ours, store = holding(Deletion("m", 2.0), published, at=3.0), holding(OLD, PRIVATE, at=1.0)
        order = list(recovery.repairs(ours, store, damage))
        assert order.index(SPEC) < order.index(OWNER)


def test_an_owners_deletion_expires_too():
    fleet, deletion = Fleet(), OwnerDeletion("ads", 0.0)
    fleet.apply([(key_of(deletion), deletion)], 0)
    assert recovery.expired_deletions(fleet, 91 * 86400) == [key_of(deletion)]
