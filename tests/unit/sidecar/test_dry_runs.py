import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest
from grpc import StatusCode

from mesh.dry_run import drains
from mesh.dry_run.forecast import DrainForecast
from mesh.freshness import Freshness
from mesh.state import Pace, Phase
from sidecar.ports.admin import delegation
from sidecar.ports.admin.dry_runs import DryRuns
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.pb.admin_pb2 import NodeRequest
from sidecar.records.view import Election
from tests.unit.mesh.stage import POLICY, Stage


def ask(times=1, freshness=None):
    """Asks the node "a", which is the planner, for that many dry runs at once."""
    fleet, election = Stage("a").fleet, Election("a", 1, 1)
    view = SimpleNamespace(fleet=fleet, election=election, freshness=freshness or Freshness())
    dry_runs = DryRuns("a", view, None, POLICY, Pace(4, 110, 5), knows_usage=lambda: True)
    calls = (dry_runs.ask_planner("DryRunDrain", NodeRequest(node="a")) for _ in range(times))
    return asyncio.gather(*calls, return_exceptions=True)


def test_dry_runs_take_turns_share_the_event_loop_and_are_refused_past_a_bound(monkeypatch):
    running, released = [], []

    def held_open(fleet, node, setting):
        running.append(node)
        while not released:
            yield
        return DrainForecast(node, True, (), 0, False, 0, False, ())

    async def scenario():
        answers = ask(9)
        for _ in range(5):
            await asyncio.sleep(0)
        released.append(len(running))
        return await answers

    monkeypatch.setattr(drains, "drain", held_open)
    *answered, refused = asyncio.run(scenario())

    assert (released, [each.ok for each in answered]) == ([1], [True] * 8)
    assert (refused.code, "8 dry runs" in refused.details) == (StatusCode.UNAVAILABLE, True)


def test_a_stale_view_gives_no_verdict():
    async def scenario():
        return await ask(freshness=Freshness(40, stale=True, cause="etcd is away"))

    [error] = asyncio.run(scenario())
    assert "is 40 s old, because etcd is away" in error.details


def test_a_node_that_has_lapsed_or_exited_is_told_from_one_that_is_unknown():
    mesh = Stage("a", "b", "c")
    mesh.put(replace(mesh.fleet.nodes["c"], phase=Phase.GONE))
    mesh.lapse("b", "c")

    for name, words in {
        "b": "b has lapsed: its lease ended 20 s ago, .* --server b:8033",
        "c": "c has exited",
        "d": "no node named 'd'. The mesh has a$",
    }.items():
        with pytest.raises(CallError, match=words):
            delegation.registered(mesh.fleet, name, mesh.now + 20)
