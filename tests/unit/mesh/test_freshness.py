"""When a view counts as stale, and when callers stop waiting for a load."""

import pytest

from mesh.freshness import Contact, judge, why_no_load

SILENT = "etcd at 127.0.0.1:2379: no answer"


@pytest.mark.parametrize(
    "contact",
    [Contact(1.2), Contact(2.5, error="no leader"), Contact(0.1, without_planner_s=1)],
    ids=["a quiet mesh", "an election in etcd", "a change of planner"],
)
def test_an_ordinary_pause_is_not_reported(contact):
    assert (judge(contact).sound, judge(contact).warning, why_no_load(contact)) == (True, "", "")


@pytest.mark.parametrize(
    ("contact", "words"),
    [
        (Contact(3.5), "is 3.5 s old, because etcd has not confirmed it"),
        (Contact(300, error=SILENT), f"is 5 min old, because it is cut off from etcd ({SILENT})"),
        (Contact(0.5, lost_records=True), "etcd has lost the mesh's records"),
        (Contact(0.5, synced=False), "yet to read the mesh"),
    ],
)
def test_a_stale_view_says_how_old_it_is_and_why(contact, words):
    assert judge(contact).stale
    assert words in judge(contact).warning


def test_a_mesh_without_a_planner_is_fresh_but_not_sound():
    found = judge(Contact(0.1, without_planner_s=4))
    assert (found.stale, found.sound) == (False, False)
    assert "no node is the planner" in found.warning


def test_callers_wait_out_a_frozen_member_a_pause_of_their_node_and_a_repair():
    assert not why_no_load(Contact(4.5, error=SILENT))
    assert not why_no_load(Contact(60))
    assert not why_no_load(Contact(60, lost_records=True, without_planner_s=60))


def test_callers_are_told_why_no_load_will_come():
    assert SILENT in why_no_load(Contact(7, error=SILENT))
    assert why_no_load(Contact(0.1, without_planner_s=7)) == "no node is the planner"


def test_a_watcher_is_told_of_each_change_and_reminded_while_the_view_ages():
    fresh, stale = judge(Contact(0.1)), judge(Contact(3.1))
    assert not judge(Contact(1.1)).differs_from(fresh)
    assert stale.differs_from(fresh)
    assert not judge(Contact(9)).differs_from(stale)
    assert judge(Contact(14)).differs_from(stale)
    assert fresh.differs_from(stale)
