"""A model's figures: how they age, outlive a node, and show whether its latest calls failed."""

from typing import NamedTuple

import pytest

from mesh import figures
from mesh.figures import SLICE_S, Book, Latest, Portion, Series, SparseTally, Sums
from mesh.tally import RECENT_S, History

START = 1_700_000_000.0
R1 = Series("r1")


def called(book, at, ok=0, failed=0, mistaken=0, series=R1):
    calls = SparseTally({40: ok + failed + mistaken}, failed + mistaken, mistaken, 0.01)
    book.enter("m", Portion(series, 0, calls), START + at)
    return book


def summed(at, *books):
    sums = Sums()
    for book in books:
        for portion in book.portions("m", START + at):
            sums.add(portion)
    return sums


def handed_over(book, at, heirs_clock):
    heir = Book()
    for portion in book.portions("m", START + at, for_heir=True):
        heir.enter("m", portion, START + heirs_clock)
    return heir


def test_reading_a_copy_again_enters_only_what_is_new_and_its_calls_outlive_it():
    book, history = Book(), History()
    for at in range(3):
        history.total.note(0.01, failed=False)
        history.note_undecided(0.01)
        for _ in range(2):
            book.read("m", R1, history, START + at * SLICE_S)
    history.decide(0.01, its_own=True)
    book.read("m", R1, history, START + 30)
    del history
    total = summed(30, book).of(["r1"])
    assert (total.requests, total.errors, total.mistakes) == (6, 3, 2)
    assert total.tally().quantile_s(0.95) == pytest.approx(0.01, rel=0.1)


def test_calls_expire_after_five_minutes_and_leave_nothing_behind():
    book = called(called(Book(), 0, failed=7), 100, ok=50)
    assert summed(RECENT_S, book).of(["r1"]).requests == 57
    assert summed(RECENT_S + SLICE_S, book).of(["r1"]).errors == 0
    assert summed(RECENT_S + SLICE_S, book).of(["r1"]).requests == 50
    assert summed(RECENT_S + 110, book).revisions == set()
    assert book.models == {}


def test_a_clock_that_steps_back_does_not_keep_calls_for_longer():
    assert summed(-3600, called(Book(), 0, ok=5)).revisions == set()


@pytest.mark.parametrize("skew_s", [0, 86_400, -86_400])
def test_handed_over_they_expire_as_they_would_have_whatever_the_heirs_clock_says(skew_s):
    book = Book()
    for at in range(0, 300, 10):
        called(book, at, ok=30)
    heir = handed_over(book, 290, 290 + skew_s)
    assert summed(290 + skew_s, heir).of(["r1"]).requests == 900
    for at in range(300, 620, 10):
        own, inherited = summed(at, book), summed(at + skew_s, heir)
        assert 0 <= inherited.of(["r1"]).requests - own.of(["r1"]).requests <= 60
    assert heir.models == {}


def test_of_several_statements_of_one_book_only_the_newest_counts():
    class Stated(NamedTuple):
        origin: str
        taken_at: float

    stated = [Stated("a", 2), Stated("b", 1), Stated("a", 3), Stated("a", 1), Stated("a", 3)]
    assert sorted(figures.newest(stated)) == [("a", 3), ("b", 1)]


def test_a_shadows_requests_belong_to_its_revision_but_are_no_callers_calls():
    book = called(called(Book(), 0, ok=10), 0, failed=10, series=Series("r2", shadow=True))
    sums = summed(0, book)
    assert sums.of(["r2"]).errors == 10
    assert sums.of(["r1", "r2"], with_shadows=False).requests == 10
    assert sums.latest(["r1", "r2"]) == Latest(10, 0)


def test_the_latest_calls_show_an_outage_and_its_end_without_waiting_for_five_minutes():
    book = called(called(Book(), 0, ok=10_000), 20, failed=30)
    assert summed(20, book).latest(["r1"]) == Latest(30, 30)
    assert summed(200, book).latest(["r1"]) == Latest(20, 20)
    assert summed(200, called(book, 200, ok=15)).latest(["r1"]) == Latest(20, 5)


def test_the_latest_calls_are_those_of_all_nodes_without_the_callers_mistakes():
    gone, heir = called(Book(), 0, failed=1000), called(Book(), 60, ok=25, mistaken=500)
    assert summed(60, gone, heir).latest(["r1"]) == Latest(25, 0)
    assert summed(60, heir, called(gone, 55, failed=25)).latest(["r1"]) == Latest(50, 25)
