"""Requests wait at a saturated copy in a queue for each owner. A gate holds the copy busy."""

import http.client
import json
import signal
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import grpc
import pytest

from mesh.owners import Owner
from tests.support import sleeping_models, stateful
from tests.support.harness import metric
from tests.support.sleeping_models import request
from tests.support.stateful import Connection
from tests.support.teams import team_flags, token_of
from triton_mesh.commands.local.process import HOST, free_port, listening, wait_until

FLOOD = 30
POLICY = """dynamic_batching {
  priority_levels: 2 default_priority_level: 2
  default_queue_policy { default_timeout_microseconds: 600000000 allow_timeout_override: true }
}"""
BOUNDED = "dynamic_batching { default_queue_policy { max_queue_size: 4 } }"
ENTRIES = ("holder", "peer")
# Each test has a model and an owner of its own, so that its metrics are its own.
MODELS = {
    **{name: {} for name in ("order", "stream-holder", "stream-peer", "leavers")},
    "policy": {"config": POLICY},
    "bounded": {"config": BOUNDED},
}


def headers(owner):
    return (("authorization", f"Bearer {token_of(owner)}"),)


@pytest.fixture(scope="module")
def mesh(launch_shared, tmp_path_factory):
    flags = team_flags(tmp_path_factory.mktemp("owners"), "few", "stops", "slots", *MODELS)
    mesh = launch_shared(0, *flags)

    def prepare():
        node = mesh.prepare(f"--rest-listen={HOST}:{(port := free_port())}")
        node.rest_port = port
        return node

    mesh.entries = {entry: prepare() for entry in ENTRIES}
    mesh.holder = mesh.entries["holder"]
    mesh.entries["peer"].start_sidecar()
    mesh.holder.start()
    slots = stateful.write(mesh.folder / "slots", "counter")
    config = slots / "config.pbtxt"
    config.write_text(config.read_text().replace("sequences: 128", "sequences: 1"))
    mesh.deploy(
        *(sleeping_models.spec(mesh.folder, name, **each) for name, each in MODELS.items()),
        sleeping_models.spec(mesh.folder, "stops", seats=1),
        stateful.spec("slots", slots),
    )
    wait_until(lambda: all(listening(node.rest_port) for node in mesh.nodes))
    return mesh


@contextmanager
def gated(node, holder, model, folder):
    """Yields a way to call the model, which runs nothing until `open` is called."""
    gate, journal = folder / "gate", folder / "journal"
    gate.touch()
    journal.touch()

    def message(tag, **parameters):
        return request(model, tag, tag=tag, gate=str(gate), journal=str(journal), **parameters)

    def send(tag, owner=model, deadline_s=60, **parameters):
        return stub.ModelInfer.future(message(tag, **parameters), deadline_s, headers(owner))

    def queued():
        return metric(holder, "triton_mesh_queued_requests", caller=model)

    def flood(count=FLOOD):
        calls = [send(f"flood-{number}") for number in range(count)]
        wait_until(lambda: queued() >= count - 8)
        return calls

    with Connection(node.address) as connection, ExitStack() as stack:
        stack.callback(gate.unlink, missing_ok=True)
        stub = connection.stub
        yield SimpleNamespace(
            message=message,
            send=send,
            queued=queued,
            flood=flood,
            connection=connection,
            open=gate.unlink,
            ran=lambda: journal.read_text().split(),
        )


def await_count(holder, name, caller, count):
    wait_until(lambda: metric(holder, f"triton_mesh_{name}", caller=caller) >= count)


def has_arrived(copy, model):
    """A connection's calls are read in order, and one that asks about a model never queues."""
    asked = stateful.pb.ModelMetadataRequest(name=model)
    assert copy.connection.stub.ModelMetadata(asked, 60, headers(model)).name == model


@pytest.mark.side_by_side
def test_a_second_owner_goes_ahead_of_a_flood_that_a_peer_forwards(mesh, tmp_path):
    model = "order"
    with gated(mesh.entries["peer"], mesh.holder, model, tmp_path) as copy:
        calls = [*copy.flood(), copy.send("few", "few")]
        calls.append(copy.send("large", text=b"x" * 2**20))  # It cannot flow through.
        has_arrived(copy, model)
        copy.open()
        assert all(call.result().outputs for call in calls)
        assert copy.ran().index("few") < 10
        assert (len(copy.ran()), copy.queued()) == (FLOOD + 2, 0)
        assert metric(mesh.holder, "triton_mesh_queue_wait_seconds_count", caller=model) >= 28


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.side_by_side
def test_a_streams_requests_queue_in_their_order(mesh, entry, tmp_path):
    model, tags = f"stream-{entry}", [str(number) for number in range(FLOOD)]
    with gated(mesh.entries[entry], mesh.holder, model, tmp_path) as copy:
        send, replies = copy.connection.stream(metadata=headers(model))
        for message in (*map(copy.message, tags), None):
            send(message)
        wait_until(lambda: copy.queued() >= FLOOD - 8)
        copy.open()
        assert [reply.infer_response.id for reply in replies] == copy.ran() == tags


@pytest.mark.side_by_side
def test_the_model_never_sees_a_request_whose_caller_has_left_the_queue(mesh, tmp_path):
    with gated(mesh.holder, mesh.holder, "leavers", tmp_path) as copy:
        calls, cancelled = copy.flood(), copy.send("cancelled")
        send, replies = copy.connection.stream(metadata=headers("leavers"))
        send(copy.message("streamed"))
        assert copy.send("late", deadline_s=0.3).code() is grpc.StatusCode.DEADLINE_EXCEEDED
        cancelled.cancel()
        replies.cancel()
        has_arrived(copy, "leavers")
        copy.open()
        assert all(call.result().outputs for call in [*calls, copy.send("flood-last")])
        assert all(tag.startswith("flood") for tag in copy.ran())


@pytest.mark.side_by_side
def test_tritons_priorities_and_timeouts_hold_in_the_queue(mesh, tmp_path):
    with gated(mesh.holder, mesh.holder, "policy", tmp_path) as copy:
        calls = [*copy.flood(), copy.send("urgent", priority=1)]
        expired = copy.send("expired", timeout=1000)
        assert expired.code() is grpc.StatusCode.UNAVAILABLE
        assert expired.details().endswith("Request timeout expired")
        copy.open()
        assert all(call.result().outputs for call in calls)
        assert copy.ran().index("urgent") < 10
        assert "expired" not in copy.ran()


def post(node, path, owner, body):
    with closing(http.client.HTTPConnection(HOST, node.rest_port, timeout=60)) as connection:
        connection.request("POST", path, json.dumps(body), dict(headers(owner)))
        reply = connection.getresponse()
        return reply.status, reply.getheader("Retry-After"), reply.read().decode()


@pytest.mark.side_by_side
def test_overflow_is_refused_on_every_route_for_the_owner_that_caused_it(mesh, tmp_path):
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "data": ["a"]}
    routes = {
        "/v2/models/bounded/infer": {"inputs": [tensor]},
        "/v2/models/bounded/generate": {"text_input": "a"},
        "/v1/completions": {"model": "bounded", "prompt": "a"},
    }
    with gated(mesh.holder, mesh.holder, "bounded", tmp_path) as copy:
        calls = [copy.send("flood")]
        wait_until(copy.ran)
        calls += [copy.send("flood") for _ in range(4)]
        has_arrived(copy, "bounded")
        refused = copy.send("refused")
        assert refused.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "room for bounded, which has 5 of them (max_queue_size: 4)" in refused.details()
        for node in mesh.entries.values():
            for path, body in routes.items():
                status, retry_after, text = post(node, path, "bounded", body)
                assert (status, retry_after) == (429, "1"), text
            await_count(node, "refused_requests_total", "bounded", len(routes))
        assert (
            '"caller_owner": "bounded"'
            in (mesh.folder / mesh.holder.name / "sidecar.log").read_text()
        )
        calls.append(copy.send("few", "few"))
        has_arrived(copy, "bounded")
        copy.open()
        assert all(call.result().outputs for call in calls)
    mesh.apply_owners(Owner("bounded", private=True))
    assert 'caller="bounded"' not in mesh.holder.get("/metrics")[1]


@pytest.mark.side_by_side
def test_a_stop_follows_the_generation_that_it_is_for_out_of_the_queue(mesh, tmp_path):
    with gated(mesh.holder, mesh.holder, "stops", tmp_path) as copy:
        streams = [copy.connection.stream(metadata=headers("stops")) for _ in range(2)]
        for number in range(100):
            streams[0][0](copy.message(f"flood-{number}"))
        wait_until(lambda: metric(mesh.holder, "triton_mesh_requests_in_flight") >= 100)
        send = streams[1][0]
        for number in range(60):
            send(copy.message(f"more-{number}"))
        wait_until(lambda: copy.queued() >= 10)
        stop = copy.message("stop", stop=True)
        stop.id = "more-59"
        send(stop)
        wait_until(lambda: "stop" in copy.ran())
        copy.open()
        for send, replies in streams:
            send(None)
            assert not any(reply.error_message for reply in replies)
        assert "more-59" in copy.ran()


@pytest.mark.side_by_side
def test_a_sequences_steps_do_not_wait_behind_starts_that_wait_for_its_slot(mesh):
    with Connection(mesh.holder.address) as connection:

        def send(sequence, **flags):
            message = stateful.step("slots", sequence, 1, **flags)
            return connection.stub.ModelInfer.future(message, 60, headers("slots"))

        send(1, start=True).result()
        starts = [send(number, start=True, end=True) for number in range(2, 2 + FLOOD)]
        await_count(mesh.holder, "queued_requests", "slots", FLOOD - 8)
        assert stateful.outputs(send(1).result())[0] == 2
        assert stateful.outputs(send(1, end=True).result())[0] == 3
        assert all(stateful.outputs(start.result())[0] == 1 for start in starts)


@pytest.mark.parametrize("fate", ["drains", "dies"])
def test_queued_requests_go_to_another_copy_when_theirs_goes(take, fate, tmp_path):
    model = f"queue-{fate}"
    mesh = take(1, *team_flags(tmp_path, model))
    [first] = mesh.nodes
    mesh.deploy(sleeping_models.spec(tmp_path, model))
    [second] = mesh.start(1)
    mesh.await_state(model, "ready")
    with gated(second, first, model, tmp_path) as copy:
        calls = copy.flood()
        if fate == "dies":
            first.triton.kill()
        else:
            first.sidecar.signal(signal.SIGTERM)
        wait_until(lambda: copy.queued() == 0)
        copy.open()
        answers = [call.result().raw_output_contents[0][4:].decode() for call in calls]
        assert answers.count(second.name) >= FLOOD - 8
        assert len(copy.ran()) <= FLOOD + (fate == "dies")


def test_an_owner_that_fills_a_holders_limit_leaves_room_for_another(take, tmp_path):
    model = "limit-filler"
    mesh = take(1, *team_flags(tmp_path, model, "few"))
    holder = mesh.add("--max-requests=8", "--label=small=yes")
    mesh.deploy(replace(sleeping_models.spec(tmp_path, model), node_labels=("small=yes",)))
    with gated(mesh.nodes[0], holder, model, tmp_path) as copy:
        calls = [copy.send("flood") for _ in range(4)]
        wait_until(lambda: metric(holder, "triton_mesh_requests_in_flight") == 4)
        refused = copy.send("refused")
        assert refused.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert refused.details().endswith(f"from {model}, which has 4 of them (--max-requests)")
        calls.append(copy.send("few", "few"))
        wait_until(lambda: metric(holder, "triton_mesh_requests_in_flight") == 5)
        copy.open()
        assert all(call.result().outputs for call in calls)
