"""The life of a request, event by event."""

from dataclasses import replace

import pytest

from mesh.fleet import Fleet
from mesh.traffic.request import EntryNode, Fail, Head, Request, Wait
from mesh.traffic.routing import Holder, Rank, Route
from mesh.traffic.sequences import Step

A, B, C = (Holder(node, f"{node}:1", "r") for node in "abc")


@pytest.fixture
def routes():
    return {"m": Route((A, B))}


@pytest.fixture
def node(routes):
    return EntryNode("a", Fleet(), routes.get, draw=lambda: 0.0, max_wait_s=10)


def request(node, **head):
    return Request(node, "m", b"", lambda _: Head(**head))


def test_it_counts_as_in_flight_at_the_copy_that_has_it_and_nowhere_once_it_ends(node):
    life = request(node)
    assert (life.start(0), node.loads.own) == (A, {("m", "a"): 1})
    assert (life.refused("gone", True, (), 0), node.loads.own) == (B, {("m", "b"): 1})
    life.end()
    life.end()
    assert node.loads.own == {}


def test_a_nodes_own_requests_overflow_to_a_copy_that_it_has_never_heard_from(routes):
    offers = []
    node = EntryNode("a", Fleet(), routes.get, lambda: 0.0, 10, load_here=lambda _: offers.count(A))
    for _ in range(3):
        offers.append(request(node).start(0))
    assert offers == [A, A, B]


def test_a_refusal_adds_the_copies_that_it_names_once(node):
    life = request(node)
    life.start(0)
    assert [life.refused("gone", True, (A, C), 0) for _ in range(2)] == [B, C]
    assert isinstance(life.refused("gone", True, (A, C), 0), Wait)


def test_if_a_copy_was_full_and_none_takes_it_it_fails_without_waiting(node):
    life = request(node)
    life.start(0)
    assert life.full("UNAVAILABLE", "queue full", 0) == B
    assert life.refused("down", False, (), 0) == Fail("UNAVAILABLE", "queue full")


def test_it_is_sent_again_once_after_a_broken_connection(node, routes):
    routes["m"] = Route((A, B, C))
    life = request(node)
    life.start(0)
    assert life.lost("broke", 0) == B
    assert "second copy to die" in life.lost("broke", 0).details
    (later := request(node)).start(1)
    assert "have crashed two servers" in later.lost("broke", 1).details


@pytest.mark.parametrize(
    "event", [("lost", "x"), ("full", "UNAVAILABLE", "x"), ("refused", "x", True, ())]
)
def test_once_its_replies_have_begun_it_goes_to_no_other_copy(node, event):
    life = request(node)
    life.start(0)
    life.replied()
    assert "its replies had begun" in getattr(life, event[0])(*event[1:], 0).details


def test_it_waits_for_a_load_until_the_limit_and_is_then_told_why(node, routes):
    routes["m"] = cold = Route(())
    life = request(node)
    assert life.start(100) == Wait(cold, 10)
    assert life.resume(104) == Wait(cold, 6)
    details = "m had no ready copy for 10 s (--max-wait): waiting for the planner"
    assert life.resume(110) == Fail("UNAVAILABLE", details, demand=True)


def test_a_route_that_changed_during_an_offer_is_tried_without_a_wait(node, routes):
    routes["m"] = Route((A,))
    life = request(node)
    life.start(0)
    routes["m"] = Route((C,))
    assert life.refused("gone", True, (), 0) == C


@pytest.mark.parametrize(
    ("route", "code"),
    [
        (None, "NOT_FOUND"),
        (Route((), unloaded=True), "NOT_FOUND"),
        (Route((), refusal="m is failed"), "UNAVAILABLE"),
    ],
)
def test_it_stops_waiting_when_that_becomes_pointless(node, routes, route, code):
    routes["m"] = Route(())
    (life := request(node)).start(0)
    routes["m"] = route
    assert life.resume(1).code == code


@pytest.mark.parametrize(("reached", "words"), [(True, "START flag"), (False, "is lost")])
def test_a_later_step_never_waits(node, routes, reached, words):
    routes["m"] = Route((A,), stateful=True)
    (life := request(node, step=Step(5, False, False))).start(0)
    assert words in life.refused("no", reached, (), 0).details


def test_a_step_is_never_sent_again(node, routes):
    routes["m"] = Route((A, B), stateful=True)
    (life := request(node, step=Step(5, True, False))).start(0)
    assert "is lost: broke" in life.lost("broke", 0).details


def test_a_version_goes_only_to_copies_that_have_it_or_to_any_if_none_has(node, routes):
    old, new = A._replace(versions=(1,)), B._replace(versions=(1, 2))
    routes["m"] = mixed = Route((old, new), mixed=True)
    life = request(node, version=2)
    assert life.start(0) == new
    assert isinstance(life.refused("down", False, (), 0), Wait)
    assert request(node, version=9).start(0) == old
    routes["m"] = replace(mixed, holders=(old, new._replace(rank=Rank.CLOSING)))
    assert request(node, version=2).start(0) == old


def test_the_message_is_not_read_where_the_route_does_not_depend_on_it(node):
    assert Request(node, "m", b"", read=None).start(0) == A
