"""When a generation moves, where to, and what it takes along."""

from dataclasses import replace
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mesh.fleet import Fleet, key_of
from mesh.spec import Recipe, Spec
from mesh.state import Memory, ModelState, Node, Phase, Status
from mesh.traffic import resends
from mesh.traffic.moves import (
    MOST_KEPT_BYTES,
    Kind,
    Move,
    MovedRequest,
    Moves,
    Transcript,
    remaining,
)
from mesh.traffic.request import EntryNode, Fail, Wait
from mesh.traffic.routing import Holder, Route

A, B = (Holder(node, f"{node}:1", "old") for node in "ab")
NEW = Holder("c", "c:1", "new")


@pytest.fixture
def routes():
    return {"m": Route((A, B), serving="old", latest="old")}


@pytest.fixture
def node(routes):
    return EntryNode("a", Fleet(), routes.get, draw=lambda: 0.0, max_wait_s=10)


class Answer:
    def __init__(self, node, streamed=True, guided=False):
        self.moves, self.written, self.kind = Moves(node, "m"), Transcript(), Kind(streamed, guided)

    def cut(self, after="", holder=A, broke=True, now=0):
        if after:
            self.written.add(after, 1)
        effect = self.moves.interrupted(holder, "it died", broke, self.written, self.kind, now)
        if isinstance(effect, Move) and not effect.revision:
            self.written = Transcript()
        return effect


def drain(node, holder):
    record = Node(holder.node, holder.address, Memory(), phase=Phase.DRAINED)
    node.fleet.apply([(key_of(record), record)], 0)


@pytest.mark.parametrize(
    ("streamed", "text", "revision"), [(True, "a", "old"), (True, "", ""), (False, "a", "")]
)
def test_only_an_answer_that_its_caller_has_seen_is_bound_to_its_revision(
    node, streamed, text, revision
):
    assert Answer(node, streamed).cut(text) == Move(A, revision, is_suspect=True)


def test_it_moves_three_times_and_a_fourth_death_suspends_its_like(node):
    answer = Answer(node)
    assert [type(answer.cut("a")) for _ in range(3)] == [Move] * 3
    why = "m on a: it died. The answer did not move to another copy: it has moved 3 times already."
    assert answer.cut("a") == Fail("UNAVAILABLE", why)
    assert "have crashed two servers" in Answer(node).cut("a").details
    assert isinstance(Answer(node).cut("a", now=resends.SUSPENDED_S), Move)


@pytest.mark.parametrize("text", ["", "a"])
def test_a_prompt_that_kills_at_once_reaches_two_copies_and_ends_no_other_answer(node, text):
    deadly = Answer(node)
    deadly.cut(text)
    assert "its prompt may be the cause" in deadly.cut(holder=B).details
    assert "have crashed two servers" in Answer(node).cut().details
    assert isinstance(Answer(node).cut("a"), Move)


def test_a_drain_counts_as_a_move_but_not_as_a_death(node):
    drain(node, B)
    node.resends.note_second_break("m", 0, has_written=True)
    answer = Answer(node)
    assert answer.cut(holder=B) == Move(B, "", is_suspect=False)
    assert [type(answer.cut(holder=holder)) for holder in (A, B, B)] == [Move, Move, Fail]
    assert isinstance(Answer(node).cut(), Move)


def test_one_death_after_three_drains_suspends_no_other_answer(node):
    drain(node, B)
    answer = Answer(node)
    assert [type(answer.cut("a", holder)) for holder in (B, B, B, A)] == [Move, Move, Move, Fail]
    assert isinstance(Answer(node).cut("a"), Move)


def test_only_a_broken_connection_makes_it_a_suspect(node):
    assert not Answer(node).cut(broke=False).is_suspect


def test_moves_are_paid_for_like_other_resends(node):
    effects = [Answer(node).cut("a") for _ in range(int(resends.RESERVE) + 1)]
    assert isinstance(effects[-2], Move)
    assert "too many requests" in effects[-1].details


def test_a_guided_answer_fails_only_if_its_caller_has_seen_some(node):
    assert "guided decoding cannot" in Answer(node, guided=True).cut("{").details
    assert isinstance(Answer(node, guided=True).cut(), Move)
    assert Answer(node, streamed=False, guided=True).cut("{").revision == ""


def test_a_text_is_kept_only_up_to_a_size(node):
    answer = Answer(node)
    for _ in range(8):
        answer.written.add("x" * (MOST_KEPT_BYTES // 2), 1)
    assert len(answer.written.text) < 2 * MOST_KEPT_BYTES
    assert "it is longer than 2" in answer.cut().details


def test_the_limits_go_down_by_the_tokens_written():
    sampling = {"max_tokens": 9, "min_tokens": 3, "seed": 7}
    assert remaining(sampling, 4) == {"max_tokens": 5, "min_tokens": 0, "seed": 7}
    assert remaining({}, 4) == {}


@given(st.lists(st.integers(1, 6), min_size=1), st.integers(0, 9))
def test_tokens_whose_text_an_engine_holds_back_are_not_counted(sizes, held):
    written, ends = Transcript(held), list(accumulate(sizes))
    for end in ends:
        written.add("x" * (end - held - len(written.text)), 1)
    written.rewind()
    if len(written.text) >= held + 6 or not written.text:
        assert written.tokens == sum(end <= len(written.text) for end in ends)
    assert written.tokens < len(sizes) or not held
    assert written.tokens_in_text() == written.tokens


def test_a_token_that_ends_inside_a_character_is_not_counted():
    written = Transcript()
    for text, is_whole in (("a", True), ("b", False), ("", False)):
        written.add(text, 1, is_whole)
    assert written.tokens_in_text() == 1
    written.add("🥞", 1)
    assert written.tokens_in_text() == 4


def moved(node, away_from=A, revision="old"):
    return MovedRequest(node, "m", None, Move(away_from, revision, is_suspect=True))


def test_it_avoids_the_copy_that_has_failed_until_that_may_be_a_new_one(node, routes):
    request = moved(node)
    assert request.start(0) == B
    request.end()
    routes["m"] = replace(routes["m"], holders=(A,))
    request = moved(node)
    assert isinstance(request.start(0), Wait)
    assert node.loads.own == {}
    assert request.resume(1) == A


def test_it_waits_for_room_as_for_a_load(node):
    (request := moved(node, NEW)).start(0)
    for _ in range(2):
        effect = request.full("UNAVAILABLE", "queue full", 0)
    assert isinstance(effect, Wait)
    request.resume(10)
    request.full("UNAVAILABLE", "queue full", 10)
    assert "(--max-wait): queue full" in request.full("UNAVAILABLE", "queue full", 10).details


@pytest.mark.parametrize(("own", "other"), [(A, NEW), (NEW, A)])
def test_in_a_rollout_it_waits_for_a_copy_of_its_own_revision(node, routes, own, other):
    routes["m"] = Route((other,), target="new", target_percent=50, serving="old", latest="new")
    assert isinstance(moved(node, own, own.revision).start(0), Wait)
    assert moved(node, own, "").start(0) == other


@pytest.mark.parametrize(
    ("state", "kind"), [("retrying", Wait), ("blocked", Wait), ("failed", Fail)]
)
def test_it_waits_for_a_model_in_trouble_unless_that_has_no_tries_left(node, routes, state, kind):
    records = Spec("m", Recipe("source")), Status("m", state=ModelState(state))
    node.fleet.apply([(key_of(record), record) for record in records], 0)
    routes["m"] = replace(routes["m"], holders=(), refusal=f"m is {state}")
    assert isinstance(moved(node).start(0), kind)


def test_it_fails_if_its_revision_is_gone(node, routes):
    routes["m"] = Route((NEW,), serving="new", latest="new")
    assert moved(node).start(0) == Fail(
        "UNAVAILABLE", "its revision, old, has been replaced by new"
    )
