"""Which copy a request at node a0 goes to. A node named a1 is in zone a."""

import random
from collections import Counter

import pytest

from mesh.fleet import Fleet
from mesh.traffic.affinity import Affinity
from mesh.traffic.request import EntryNode, Head, Request
from mesh.traffic.routing import Holder, Rank, Route
from mesh.traffic.sequences import Step


def entry(*nodes, here="a0", ranks=None, **fields):
    holders = (Holder(n, "", "r", (ranks or {}).get(n, Rank.READY), zone=n[0]) for n in nodes)
    route = Route(tuple(holders), **fields)
    return EntryNode(here, Fleet(), lambda _: route, random.Random(1).random, 1, zone=here[0])


def request(node, affinity=None, step=None):
    return Request(node, "m", b"", lambda _: Head(step=step), affinity)


def first(node, **options):
    made = request(node, **options)
    holder = made.start(0.0)
    made.end()
    return holder.node


@pytest.mark.parametrize(
    ("busy", "expected"),
    [
        ({}, "a0"),
        ({"a0": 1}, "a0"),
        ({"a0": 3, "a1": 1}, "a1"),
        ({"a0": 3, "a1": 3}, "b1"),
        ({"a0": 24, "a1": 22, "b1": 20}, "a0"),
    ],
)
def test_the_local_copy_comes_first_and_then_the_zone_unless_they_are_busier(busy, expected):
    node = entry("a0", "a1", "b1")
    node.loads.own |= {("m", name): count for name, count in busy.items()}
    assert first(node) == expected


def test_requests_spread_over_the_copies_of_their_zone_and_use_others_if_it_has_none():
    node = entry("a1", "a2", "b1", "b2", "c1")
    assert {first(node) for _ in range(50)} == {"a1", "a2"}
    node = entry("a1", "b1", "c1", ranks={"a1": Rank.STALLED})
    assert {first(node) for _ in range(50)} == {"b1", "c1"}


@pytest.mark.parametrize(("far_load", "least", "most"), [(0, 40, 100), (9, 1, 3)])
def test_a_copy_that_other_nodes_keep_busy_is_left_only_for_an_idler_one(far_load, least, most):
    node, went_to = entry("a1", "b1"), Counter()
    for number in range(100):
        made = request(node)
        holder = made.start(now := number * 0.06)
        made.load_reported(9 if holder.node == "a1" else far_load, now + 0.06)
        made.end()
        went_to[holder.node] += 1
    assert least <= went_to["b1"] <= most


def test_a_refused_request_tries_the_rest_of_its_zone_first():
    made = request(entry("b1", "b2", "c1", "c2", "c3", here="c0"))
    tried = [made.start(0.0), *(made.refused("", False, (), 0.0) for _ in range(4))]
    assert "".join(holder.node[0] for holder in tried) == "cccbb"


def test_a_key_and_a_sequence_find_the_same_copy_from_every_zone():
    nodes = [entry("a1", "b1", "c1", here=here, stateful=True) for here in ("a0", "b0", "c1")]
    for number in range(20):
        assert len({first(node, affinity=Affinity(b"%d" % number)) for node in nodes}) == 1
        assert len({first(node, step=Step(number + 1, True, False)) for node in nodes}) == 1
