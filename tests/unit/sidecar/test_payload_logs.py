"""The queue of logged payloads, their bodies, and what the sink counts."""

import asyncio
import json
import random
import struct
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import CollectorRegistry
from tritonclient.grpc import service_pb2 as pb
from yarl import URL

from mesh.fleet import Fleet, key_of
from mesh.spec import Recipe, Spec
from mesh.state import Memory, Node, Revision, Status
from mesh.traffic import payloads
from mesh.traffic.payloads import LARGEST_BYTES, LEAST_BYTES, SENDERS, Origin, PayloadQueue
from sidecar import modelfile
from sidecar.app.parts import AppPart, running
from sidecar.app.settings import Settings
from sidecar.base import flags
from sidecar.modelfile.writer import fields_of
from sidecar.ports.payloads import bodies, sampling, sink
from sidecar.ports.payloads.sampling import Form, Payload, Sample, SampledAdmission
from sidecar.protocols.calls.envelope import Envelope
from sidecar.protocols.calls.tensors import Tensors
from sidecar.protocols.pb.peer_pb2 import HttpResponse
from tests.support.entry import entry_to
from tests.support.payload_sink import PayloadSink
from triton_mesh.commands.local.process import wait_until

SMALL = Payload(Form.JSON, [b"{}"])
SAMPLE = Sample("m", "r1", "", 1.0, 2.0, SMALL, SMALL)


def test_a_model_that_floods_the_queue_leaves_room_and_senders_for_another():
    queue = PayloadQueue(100 * LEAST_BYTES)
    assert sum(queue.add(Origin("loud"), number, 1) for number in range(1000)) == 50
    taken = list(iter(queue.take, None))
    assert [item for _, item, _ in taken] == list(range(SENDERS // 2))
    assert queue.add(Origin("quiet"), "a", 1) and queue.add(Origin("quiet"), "b", 1)
    queue.done(Origin("loud"), LEAST_BYTES)
    assert [item for _, item, _ in iter(queue.take, None)] == [SENDERS // 2, "a", "b"]
    assert sum(queue.add(Origin(f"m{number}"), None, 1) for number in range(1000)) == 49
    assert (len(queue), queue.held_bytes) == (100, 100 * LEAST_BYTES)


def test_the_largest_request_and_reply_fit_in_the_queue():
    assert PayloadQueue().add(Origin("m", "ads"), None, 2 * LARGEST_BYTES)


def test_an_owner_with_many_busy_models_takes_no_more_than_one_model_would():
    queue = PayloadQueue(100 * LEAST_BYTES)
    taken_in = [sum(queue.add(Origin(f"m{n}", "loud"), n, 1) for _ in range(99)) for n in range(20)]
    assert sum(taken_in) <= 50 and all(taken_in[:3])
    assert [item for _, item, _ in iter(queue.take, None)] == list(range(SENDERS // 2))
    assert queue.add(Origin("loud"), "a", 1) and queue.add(Origin("m", "quiet"), "b", 1)
    assert [item for _, item, _ in iter(queue.take, None)] == ["a", "b"]


def test_apply_is_told_which_nodes_log_nothing():
    fleet, new = Fleet(), Node("a", "", Memory(1), sets_up_engines=True, logs_payloads=True)
    fleet.apply([(key_of(new), new)], 0)
    assert not payloads.unlogged(fleet)
    nodes = (replace(new, id="b", logs_payloads=False), Node("c", "", Memory(1)))
    fleet.apply([(key_of(node), node) for node in nodes], 0)
    assert "b (no --payload-sink) or c (a release without" in payloads.unlogged(fleet)


def logged_input(datatype, raw=None, **contents):
    request = pb.ModelInferRequest(raw_input_contents=[] if raw is None else [raw])
    request.inputs.add(name="x", datatype=datatype, shape=[2], contents=contents)
    return json.loads(bodies.of(Payload(Form.REQUEST, [request.SerializeToString()])))["inputs"][0]


def strings(*values):
    return b"".join(struct.pack("<I", len(value)) + value for value in values)


@pytest.mark.parametrize(
    ("datatype", "given", "data"),
    [
        ("FP32", {"raw": np.float32([0.5, -2]).tobytes()}, [0.5, -2]),
        ("FP16", {"raw": np.float16([0.5, -2]).tobytes()}, [0.5, -2]),
        ("BF16", {"raw": b"\x00\x3f\x00\xc0"}, [0.5, -2]),
        ("BOOL", {"raw": b"\1\0"}, [True, False]),
        ("BYTES", {"raw": strings("é".encode(), b"")}, ["é", ""]),
        ("BYTES", {"bytes_contents": [b"a", b"b"]}, ["a", "b"]),
        ("INT64", {"int64_contents": range(10_000)}, list(range(10_000))),
    ],
)
def test_every_form_of_tensor_becomes_data(datatype, given, data):
    tensor = {"name": "x", "datatype": datatype, "shape": [2], "data": data}
    assert logged_input(datatype, **given) == tensor


def test_bytes_that_are_no_text_are_in_base64():
    tensor = logged_input("BYTES", strings(b"a", b"\xff\xd8"))
    assert (tensor["data"], tensor["parameters"]) == (["YQ==", "/9g="], {"content_type": "base64"})


@pytest.mark.parametrize(("datatype", "raw"), [("FP32", b"123"), ("?", b"1"), ("BYTES", b"\x09")])
def test_a_tensor_that_is_not_what_it_says_is_unreadable(datatype, raw):
    with pytest.raises(bodies.Unloggable, match="unreadable"):
        logged_input(datatype, raw)


def test_typed_contents_that_would_take_long_to_parse_are_not_logged():
    with pytest.raises(bodies.Unloggable, match="too_large"):
        logged_input("BYTES", bytes_contents=[bytes(3 * 2**20)])


def test_a_servers_own_http_reply_is_logged_and_one_of_several_replies_is_not():
    reply = HttpResponse(status=200, body=b'{"outputs": []}')
    assert bodies.of(Payload(Form.HTTP_RESPONSE, [reply.SerializeToString()])) == reply.body
    several = pb.ModelStreamInferResponse()
    several.infer_response.parameters["triton_final_response"].bool_param = False
    assert bodies.of(Payload(Form.STREAM_RESPONSE, [several.SerializeToString()])) is None


def admitted(samples, percent, **headers):
    entry, spec = entry_to(None, 2**20, 2**20), Spec("m", Recipe("/m"), payload_percent=percent)
    entry.fleet.apply([(key_of(spec), spec)], 0)
    return SampledAdmission(
        SimpleNamespace(submit=samples.append), entry, Envelope(method="ModelInfer", **headers)
    )


def test_a_request_is_drawn_once_however_often_it_is_started(monkeypatch):
    monkeypatch.setattr(sampling, "random", random.Random(1))
    samples = []
    for _ in range(1000):
        with admitted(samples, 10) as admission:
            admission.received(b"head", tensors=Tensors(100))
            admission.received(b"whole")
    assert 70 < len(samples) < 130 and samples[0].request.pieces == [b"whole"]


def test_neither_a_peers_request_nor_half_of_one_is_logged():
    samples = []
    with admitted(samples, 100, hop="r1") as admission:
        admission.received(b"whole")
    with admitted(samples, 100) as admission:
        admission.received(b"head", tensors=Tensors(100))
    assert not samples


@asynccontextmanager
async def sending(*records):
    registry, fleet = CollectorRegistry(), Fleet()
    fleet.apply([(key_of(record), record) for record in records], 0)

    async def counted(count, **labels):
        name = f"triton_mesh_payload_events_{'dropped' if labels else 'sent'}_total"
        await asyncio.to_thread(
            wait_until, lambda: registry.get_sample_value(name, labels) == count
        )

    with PayloadSink().running() as server:
        sender = sink.Sink(URL(f"http://{server.address}"), "a", "default", fleet, registry)
        async with running([AppPart(sender.run)]):
            yield server, sender, counted


async def test_every_event_is_sent_or_counted_and_a_flush_ends(monkeypatch):
    monkeypatch.setattr(sink, "_FLUSH_S", 0.01)
    async with sending() as (server, sender, counted):
        server.gate.clear()
        large = Payload(Form.JSON, [bytes(LARGEST_BYTES)])
        for _ in range(10):  # Four fit, and then the bodies of three of them.
            sender.submit(replace(SAMPLE, request=large, reply=None))
        sender.submit(replace(SAMPLE, model="other", request=Payload(Form.REQUEST, [b"\xff"])))
        sender.submit(replace(SAMPLE, model="other", reply=Payload(Form.JSON, 2 * large.pieces)))
        await asyncio.to_thread(server.await_events, "other", 2)
        await sender.flush()
        await counted(7, reason="full")
        server.gate.set()
        await counted(5)
        await counted(1, reason="unreadable")
        await counted(1, reason="too_large")
        works, trouble = await sender.examine()
        assert works and "queue is full" in trouble


async def test_open_streams_take_room_in_the_queue_until_they_close():
    spec = Spec("m", Recipe("/m"), payload_percent=100)
    entry, piece = entry_to(None, 2**20, 2**20), bytes(LARGEST_BYTES - 2)
    entry.fleet.apply([(key_of(spec), spec)], 0)
    async with sending(spec) as (_, sender, counted):
        streams = [sender.admission(entry, Envelope(method="ModelStreamInfer")) for _ in range(6)]
        for stream in streams:
            stream.keep_body(b"{}")
            stream.received(b"whole", "m")
            stream.keep_reply(piece, is_streamed=True)
        assert [stream.keeps_payloads for stream in streams] == [True] * 4 + [False] * 2
        await counted(4, reason="full")
        for number, stream in enumerate(streams[:4], 1):
            stream.close()
            await counted(2 * number)
        await sender.flush()
        assert sender._queue.held_bytes == 0


async def test_a_flush_waits_for_a_sink_that_answers(monkeypatch):
    monkeypatch.setattr(sink, "_FLUSH_S", 60)
    async with sending() as (server, sender, _):
        for _ in range(20):
            sender.submit(SAMPLE)
        await sender.flush()
        assert len(server.events) == 40


async def test_events_name_the_objects_namespace_and_a_canary():
    spec = Spec("m", Recipe("/m"), canary_percent=10, labels=("triton-mesh/namespace=prod",))
    old, new = (Revision(name, spec.recipe, "", ()) for name in ("r0", "r1"))
    async with sending(spec, Status("m", serving=old, target=new)) as (server, sender, counted):
        for revision in (old, new):
            sender.submit(replace(SAMPLE, revision=revision.id, given_id="a\r\nb", reply=None))
        await counted(2)
    names = ("Ce-Revision", "Ce-Endpoint", "Ce-Namespace")
    assert sorted([event.headers[name] for name in names] for event in server.events) == [
        ["r0", "default", "prod"],
        ["r1", "canary", "prod"],
    ]
    assert len({event.headers["Ce-Id"] for event in server.events}) == 2


async def test_a_sink_that_refuses_events_is_reported():
    async with sending() as (server, sender, counted):
        server.status = 503
        sender.submit(SAMPLE)
        await counted(2, reason="rejected")
        works, trouble = await sender.examine()
        assert not works and "has answered 503" in trouble


@pytest.mark.parametrize(
    "url", ["sink:80", "ftp://me:hunter2@sink", "http://me:1/hunter2@sink", "http://me:hunter2?@s"]
)
def test_a_bad_address_is_refused_without_being_quoted(url):
    with pytest.raises(flags.SettingError, match="write it like") as raised:
        flags.read(Settings, {"model-dir": "/m", "payload-sink": url})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("logger", "annotations", "share"),
    [
        ({"mode": "all", "url": "http://broker"}, {}, "100%"),
        ({}, {"triton-mesh/log_payloads": "0.5%"}, "0.5%"),
        ({"mode": "request"}, {}, None),
    ],
)
def test_kserves_logger_sets_the_share(logger, annotations, share):
    predictor = {"model": {"storageUri": "s3://models/m"}, "logger": logger}
    metadata = {"name": "m", "annotations": annotations}
    service = {"kind": "InferenceService", "metadata": metadata, "spec": {"predictor": predictor}}
    [spec] = modelfile.from_fields([service])
    assert fields_of(spec).get("log_payloads") == share


def test_a_share_past_the_whole_is_refused():
    with pytest.raises(modelfile.ModelFileError, match="log_payloads: is out of range"):
        modelfile.from_fields([{"name": "m", "source": "/m", "log_payloads": "101%"}])
