"""What the queues of a copy mean for the rest of the node: the real `Host` on a made-up server."""

import asyncio
from dataclasses import replace
from time import monotonic
from types import SimpleNamespace

import pytest
from tritonclient.grpc import model_config_pb2
from tritonclient.grpc import service_pb2 as pb

from mesh.fleet import Fleet
from mesh.node.context import NodeSettings
from mesh.node.fair_queue import Level, QueuePolicy
from mesh.node.local_copy import LocalCopy
from mesh.node.machine import NodeMachine
from mesh.owners import Caller
from mesh.spec import Recipe
from mesh.state import NO_MEMORY, Copy, CopyState, Node, Part, Revision
from mesh.traffic.routing import Holder
from sidecar.base.concurrency import Pulse
from sidecar.front.caller_counts import CallerCounts
from sidecar.front.host import Host
from sidecar.front.queueing import Queues
from sidecar.node.serving import Serving
from sidecar.protocols.calls import costs, wire
from sidecar.protocols.calls.call import Attempt, Call
from sidecar.protocols.calls.envelope import Envelope
from sidecar.protocols.calls.errors import Full, Lost, NotOpen
from sidecar.protocols.calls.replies import Reply
from sidecar.protocols.calls.tensors import NeedsWhole, Tensors
from sidecar.runtimes.triton.checks import policy_of


class Rig:
    """The copy has room for two requests, and five have come."""

    def __init__(self):
        settings = NodeSettings(0, 1, 60, 15, 60, 1, False)
        self.machine = NodeMachine(settings, fleet := Fleet(), Node("a", "a:1", NO_MEMORY))
        revision = Revision("r", Recipe("m"), "", (Part("m", backend="python"),))
        self.local = local = LocalCopy(Copy("m", "r", "a", CopyState.READY), revision, 0)
        self.machine.copies[local.slot] = local
        workers = {local.slot: SimpleNamespace(local=local, names=(wire.name_field("m"),) * 2)}
        self.changed = changed = Pulse()
        node = SimpleNamespace(workers=workers, machine=self.machine, wake=int, changed=changed)
        self.serving = Serving(node)
        self.host = Host(self.serving, self, None, Queues(self.serving, fleet, CallerCounts()))
        self.inside, self.failures, self.loads = [], [], []
        self.calls = [self.call() for _ in range(5)]

    def call(self, method="ModelInfer", owner="ads", resent=False, **fields):
        call = Call(method, "m", wire.name_field("m"), caller=Caller(owner), **fields)
        return self.host.call(Attempt(call, Holder("a", "", "r"), (), resent), self)

    def send(self, call, metadata, suffix, receiver):
        self.inside.append(receiver)
        return SimpleNamespace(cancel=lambda: self.inside.remove(receiver))

    def answered(self, reply, rest, load, trailers):
        self.loads.append(load)

    def failed(self, error):
        self.failures.append(type(error))
        self.changed.fire()

    async def answer(self):
        self.inside.pop(0).answered(b"")
        await self.moved()

    async def moved(self):
        for _ in range(5):
            await asyncio.sleep(0)


@pytest.fixture
def clock(monkeypatch):
    """The queues' clock stands still, so that a slow machine lets no request in early."""
    now = monotonic()
    monkeypatch.setattr("sidecar.front.queueing.monotonic", lambda: now)
    return now


@pytest.fixture
async def rig(clock):
    rig = Rig()
    yield rig
    for call in rig.calls:
        call.cancel()


async def test_a_queued_request_is_load_but_is_not_inside_the_server(rig):
    requests = rig.local.requests
    assert (rig.serving.load("m"), requests.in_flight, len(requests.inside)) == (5, 2, 2)
    rig.calls[-1].cancel()
    assert (rig.serving.load("m"), requests.dropped, len(requests.timeouts)) == (4, 0, 0)
    rig.call("ModelMetadata", envelope=Envelope(hop="r"))
    rig.inside.pop().answered(b"")
    assert rig.loads == [4], "a question does not queue, and its reply tells a peer the load"


async def test_cancelling_a_request_that_the_server_has_makes_no_room_at_once(rig):
    rig.calls[0].cancel()
    await rig.moved()
    assert (len(rig.inside), rig.local.requests.queued) == (1, 3)
    await rig.answer()
    assert (len(rig.inside), rig.local.requests.queued) == (2, 1)


async def test_the_wait_is_a_part_of_the_revisions_latency(rig, clock):
    await rig.answer()
    assert [use.arrived_at for use in rig.local.requests.inside] == [clock, clock]
    assert all(use.entered_at > clock for use in rig.local.requests.inside)


@pytest.mark.parametrize("change", [{"stalled_at": 1.0}, {"state": CopyState.UNLOADING}, {}])
async def test_queued_requests_are_refused_unrun_when_their_copy_stops_serving(rig, change):
    rig.local.copy = replace(rig.local.copy, **change)
    if not change:
        rig.inside.pop().failed(Lost("the connection broke"))
    await rig.changed.until(lambda: NotOpen in rig.failures, 60)
    assert rig.failures == [Lost] * (not change) + [NotOpen] * 3
    assert rig.serving.load("m") == len(rig.inside) == 2 - (not change)


async def test_a_shadow_is_shed_and_a_large_request_waits_to_be_whole(rig):
    with pytest.raises(Full, match="shadow"):
        rig.call(envelope=Envelope(shadow=True))
    with pytest.raises(NeedsWhole):
        rig.call(tensors=Tensors(100))
    while rig.inside:
        await rig.answer()
    rig.calls = [rig.call(tensors=Tensors(100)), rig.call(envelope=Envelope(shadow=True))]
    assert len(rig.inside) == 2


async def test_a_resent_request_queues_and_then_waits_for_its_models_turn(rig):
    rig.machine.resend_turns.enter("another", "other-model", False, monotonic())
    rig.calls.append(rig.call(owner="search", resent=True))
    await rig.answer()
    assert len(rig.inside) == 1
    rig.machine.resend_turns.leave("another", False, monotonic())
    rig.changed.fire()
    await rig.moved()
    assert [bool(use.turns) for use in rig.local.requests.inside] == [False, True]


def test_callers_past_the_twentieth_share_a_label():
    counts = CallerCounts()
    for number in range(100):
        counts.of(Caller(str(number))).refused += 1
    *_, refused = families = list(counts.collect())
    assert (refused.samples[-1].labels, refused.samples[-1].value) == ({"caller": "(other)"}, 80)
    assert sum(len(family.samples) for family in families) == 189


def test_a_policy_is_read_from_an_ensembles_step():
    step = model_config_pb2.ModelConfig(max_batch_size=8)
    step.dynamic_batching.default_queue_policy.max_queue_size = 3
    step.dynamic_batching.default_queue_policy.default_timeout_microseconds = 500_000
    ensemble = model_config_pb2.ModelConfig(max_batch_size=16)
    assert policy_of([ensemble, step]) == QueuePolicy(most_rows=8, usual=Level(3, 0.5))
    assert policy_of([ensemble]) == QueuePolicy()


def test_rows_and_tokens_are_read_from_the_messages():
    inputs = [{"name": "text_input", "shape": [5, 1], "contents": {"bytes_contents": [b"x" * 400]}}]
    payload = pb.ModelInferRequest(inputs=inputs).SerializeToString()
    assert [costs.rows_in(payload, most) for most in (1, 4, 8)] == [1, 4, 5]
    assert costs.rows_in(b"\xff", 8) == 1
    assert costs.input_tokens_in(Call("ModelInfer", "m", payload)) == 100

    def tokens(**outputs):
        named = {"outputs": [{"name": name, "datatype": "UINT32"} for name in outputs]}
        response = named | {"raw_output_contents": list(outputs.values())}
        message = pb.ModelStreamInferResponse(infer_response=response).SerializeToString()
        return costs.output_tokens_in(Reply(message))

    assert (tokens(), tokens(text_output=b"x" * 44)) == (0, 10)
    assert tokens(text_output=b"x" * 40, num_output_tokens=b"\7\0\0\0" * 2) == 14
