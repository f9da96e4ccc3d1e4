"""The admin API dates its answers, and the client and the commands pass that on."""

import asyncio
import json
import math
import time
from functools import partial
from types import SimpleNamespace

import grpc
import pytest

from mesh.node.drain import Drain
from mesh.state import Phase
from sidecar.base.concurrency import Pulse
from sidecar.ports.admin import dating
from sidecar.ports.admin.drains import Drains
from sidecar.ports.admin.specs import unknown_model
from sidecar.ports.grpc.handlers import of_service
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.records.view import View
from triton_mesh import AsyncMesh, MeshError, StaleWarning
from triton_mesh.commands.cli import execute

SERVICE = pb.DESCRIPTOR.services_by_name["Admin"]


class Node:
    """The admin API of a node that lost etcd five minutes ago."""

    def __init__(self):
        self.view = View()
        self.view.synced, self.view.confirmed_at = True, time.monotonic() - 300
        self.view.trouble.cause = "no answer"

    def __getattr__(self, method):
        async def refuse(request, _):
            raise unknown_model("m")

        return refuse

    async def ListNodes(self, *_):
        return pb.NodesResponse()

    async def WatchStatus(self, *_):
        ready = [pb.ModelReport(name=name, state="ready") for name in ("changed", "same")]
        yield pb.StatusResponse(models=ready)
        self.view.confirmed_at = math.inf
        yield pb.StatusResponse(models=[pb.ModelReport(name="changed", state="blocked")])


@pytest.fixture
async def address():
    node, server = Node(), grpc.aio.server()
    server.add_generic_rpc_handlers(
        [of_service(SERVICE, node, amend=partial(dating.date, node.view))]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    yield f"127.0.0.1:{port}"
    await server.stop(0)


def test_every_reply_has_room_for_its_freshness():
    lacking = [m.name for m in SERVICE.methods if "freshness" not in m.output_type.fields_by_name]
    assert lacking == []


async def test_a_drain_that_stands_still_says_when_the_view_goes_stale():
    view, departure = Node().view, SimpleNamespace(drain=Drain(Phase.HANDING_OFF))
    runner = SimpleNamespace(departure=departure, changed=Pulse(), begin_drain=lambda: None)
    replies = Drains("a", view, runner, None).follow("a", pb.DrainRequest(wait=True), lambda: False)
    (await anext(replies)).freshness.stale = False  # As it was when this one was sent.
    assert (await anext(replies)).phase == Phase.HANDING_OFF
    await replies.aclose()


async def test_the_python_api_warns_of_a_stale_answer_and_so_does_an_error(address):
    async with AsyncMesh(address) as mesh:
        with pytest.warns(StaleWarning, match=r"5 min old, .* etcd \(no answer\)"):
            await mesh.nodes()
        assert mesh.freshness.stale
        assert mesh.freshness.age_s >= 300
        with pytest.raises(MeshError, match=r"no model named 'm'\nwarning: .* 5 min old"):
            await mesh.explain("m")


async def test_a_wait_believes_a_stale_view_only_once_etcd_has_confirmed_it(address):
    heard = []
    async with AsyncMesh(address, on_freshness=heard.append) as mesh:
        with pytest.raises(MeshError, match="changed is blocked") as failure:
            await mesh.wait("changed", "same")
    assert [status.state for status in failure.value.models] == ["blocked", "ready"]
    assert [freshness.stale for freshness in heard] == [True, False]


async def test_a_command_warns_on_standard_error_and_in_its_json(address, capsys):
    assert await asyncio.to_thread(execute, ["nodes", "--json", "--server", address]) == 0
    printed = capsys.readouterr()
    assert printed.err.startswith("warning: this node's view of the mesh is 5 min old")
    assert json.loads(printed.out)["freshness"]["stale"]
