"""A model's figures as `describe` gets them, while nodes leave."""

import pytest

from mesh.figures import UNSERVED
from mesh.fleet import Key, Kind, key_of
from mesh.state import Copy, CopyState, Memory, Node, Phase
from sidecar.records.view import View
from tests.support.made_up_peers import MadeUpPeers


class Fleet:
    def __init__(self):
        self.view = View()
        self.peers = MadeUpPeers(self.view)
        for name in "abcd":
            self.put(name)

    def put(self, name, **fields):
        self.peers.put(Node(name, "", Memory(), **fields))

    async def exit(self, name):
        self.put(name, phase=Phase.GONE)
        await self.peers[name].bequest.at_exit()
        self.view.apply([(Key(Kind.NODE, node=name), None)], 0)

    async def requests(self, revision="r1"):
        tallies, unanswered = await self.peers["d"].fan_out.tallies(["m"], timeout_s=60)
        assert unanswered == []
        return tallies["m", revision].requests


@pytest.fixture
def fleet():
    return Fleet()


async def test_they_pass_from_node_to_node_in_a_rolling_restart_and_count_once(fleet):
    for name in "abc":
        fleet.peers[name].ran("m", "r1", 100)
        fleet.peers[name].books.note_unserved("m", 0.1)
    for name in "abc":
        await fleet.peers[name].bequest.at_exit()  # As at the end of its drain.
        assert await fleet.requests() == 300
        await fleet.exit(name)
        assert (await fleet.requests(), await fleet.requests(UNSERVED)) == (300, 3)


async def test_a_node_that_serves_on_after_its_drain_is_believed_before_its_heir(fleet):
    fleet.peers["a"].ran("m", "r1", 100)
    await fleet.peers["a"].bequest.at_exit()
    fleet.peers["a"].ran("m", "r1", 5)
    assert await fleet.requests() == 105
    fleet.put("b", phase=Phase.HANDING_OFF)  # So that a has a second heir.
    await fleet.exit("a")
    assert await fleet.requests() == 105
    await fleet.exit("b")  # It hands the older statement to the heir of the newer one.
    assert await fleet.requests() == 105


async def test_a_node_with_no_copy_can_be_left_unasked(fleet):
    copy = Copy("m", "r1", "a", CopyState.READY)
    fleet.view.apply([(key_of(copy), copy)], 0)
    fleet.peers["a"].ran("m", "r1", 100)
    fleet.peers["b"].frozen = True
    tallies, unanswered = await fleet.peers["d"].fan_out.tallies(["m"], 60, holders_only=True)
    assert (tallies["m", "r1"].requests, unanswered) == (100, [])
    assert [name for name, peer in fleet.peers.items() if peer.asked] == ["a"]
