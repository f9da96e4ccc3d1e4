import random
from collections import Counter

import pytest

from mesh.fleet import Fleet
from mesh.traffic.affinity import BLOCK_BYTES, Affinity
from mesh.traffic.loads import Loads
from mesh.traffic.request import EntryNode, Head, Request
from mesh.traffic.routing import Holder, Route

KEYS = [Affinity(b"key-%d" % number) for number in range(2000)]


def entry(name="entry", copies="abcd"):
    route = Route(tuple(Holder(node, "", "r") for node in copies))
    return EntryNode(name, Fleet(), lambda _: route, random.Random(name).random, 1)


def send(node, affinity, stays=False):
    request = Request(node, "m", b"", lambda _: Head(), affinity)
    chosen = request.start(0).node
    if not stays:
        request.end()
    return chosen


def prompt(*blocks):
    return Affinity(b"".join(str(each).encode().ljust(BLOCK_BYTES) for each in blocks), True)


def test_every_node_sends_a_key_to_the_same_copy_and_keys_spread_evenly():
    one, other = entry("one"), entry("a", "dcba")
    homes = [send(one, key) for key in KEYS]

    assert homes == [send(other, key) for key in KEYS]
    assert max(Counter(homes).values()) < 1.1 * len(KEYS) / 4


def test_a_copy_that_leaves_moves_only_its_own_keys():
    before, after = entry(), entry(copies="abd")
    moves = Counter((send(before, key), send(after, key)) for key in KEYS)

    assert {move for move in moves if move[0] != move[1]} == {("c", "a"), ("c", "b"), ("c", "d")}


def test_one_hot_key_overflows_at_a_quarter_above_the_mean():
    node = entry()
    loads = Counter(send(node, KEYS[0], stays=True) for _ in range(400))

    assert loads[send(entry(), KEYS[0])] == max(loads.values()) == 125


def test_the_turns_of_a_chat_stay_together():
    node = entry()
    for chat in range(50):
        assert len({send(node, prompt(chat, *range(turns))) for turns in range(6)}) == 1


@pytest.mark.parametrize("blocks", [1, 5, 60])
def test_nodes_learn_alone_to_look_past_a_common_system_prompt(blocks):
    system, nodes = [f"rule {n}" for n in range(blocks)], [entry("one"), entry("other")]
    for node in nodes:
        for chat in range(100):
            send(node, prompt(*system, f"{node.id} {chat}"), stays=True)
        node.loads.own.clear()

    homes = [{send(n, prompt(*system, c, t)) for n in nodes for t in "xy"} for c in range(400)]
    assert all(len(copies) == 1 for copies in homes)
    assert max(Counter(map(min, homes)).values()) < 125


def test_a_short_prompt_goes_by_load():
    node = entry()
    assert len({send(node, Affinity(b"hello", True)) for _ in range(50)}) == 4


def test_a_report_adds_other_nodes_requests_for_as_long_as_a_request_takes():
    loads, holders = Loads("entry"), [Holder(node, "", "r") for node in "abc"]
    loads.own["m", "a"] = 3
    loads.report(("m", "a"), others=9, now=0, took_s=2)
    loads.report(("m", "b"), others=0, now=0, took_s=2)
    assert loads.of("m", holders, now=1) == [10, 1, 4]

    loads.own.clear()
    assert loads.of("m", holders, now=3) == [0, 0, 0]
