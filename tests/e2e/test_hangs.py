"""Every hang has an end, and a model that is only slow is left alone.

With these flags a silent request is overdue after 5.5 s. Each test runs its cases side by side.
A replacement has as long again to load, so the tests that load many take turns.
"""

import json
import re
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import grpc
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import language_models, stateful
from tests.support.controlled_models import DECOUPLED
from tests.support.stateful import Connection, request, step
from triton_mesh.commands.local.process import HOST, free_port, wait_until

WAIT_S = 45
OVERDUE_S = 5.5
MANY_LOADS = threading.Lock()

pytestmark = pytest.mark.side_by_side


@pytest.fixture(scope="module")
def mesh(launch_shared):
    flags = "--hung-after=500ms", "--memory=64Gi", "--max-loads=8", "--rebalance-every=1h"
    mesh = launch_shared(0, *flags)
    for name in ("first", "second"):
        port = free_port()
        mesh.prepare(f"--rest-listen={HOST}:{port}", f"--label=name={name}").rest_port = port
    mesh.start_nodes(*mesh.nodes)
    return mesh


def side_by_side(*cases):
    with ThreadPoolExecutor(len(cases)) as pool:
        return [running.result() for running in [pool.submit(case) for case in cases]]


def on_first(spec):
    """No other node can take a copy, so the model's only one has to be replaced in place."""
    return replace(spec, node_labels=("name=first",))


def for_ever(call):
    """The outcome of a call that has no deadline, as a function that waits for it."""
    outcome = []
    threading.Thread(target=lambda: outcome.append(call()), daemon=True).start()
    return lambda: wait_until(lambda: outcome, WAIT_S)[0]


def unary(node, message, timeout_s=None):
    """Its error, or nothing."""
    with Connection(node.address) as connection:
        try:
            connection.stub.ModelInfer(message, timeout=timeout_s)
        except grpc.RpcError as error:
            return error.details()
    return ""


def streamed(node, *messages, timeout_s=None):
    """The errors of its replies."""
    with Connection(node.address) as connection:
        try:
            replies = connection.stub.ModelStreamInfer(iter(messages), timeout=timeout_s)
            return [reply.error_message for reply in replies]
        except grpc.RpcError as error:
            return [error.details()]


def posted(node, path, **body):
    url, data = f"http://{HOST}:{node.rest_port}{path}", json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        reply = opener.open(urllib.request.Request(url, data, {"Content-Type": "application/json"}))
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.read().decode()


def says_hung(error, model, node):
    return f"{model} on {node.name}: the copy has hung, and is being replaced" in error


def events(mesh, model):
    return [event.reason for event in mesh.admin("events") if event.model == model]


def test_a_request_with_no_deadline_fails_once_its_hung_copy_is_replaced(mesh):
    holder, peer = mesh.nodes

    def only_copy(name, call):
        model = mesh.controlled(name)
        mesh.deploy(on_first(model.spec()))
        assert mesh.ask(name)
        assert says_hung(for_ever(lambda: call(request(name, 1, freeze=True)))(), name, holder)
        assert mesh.ask(name)
        assert (len(model.journal("freezes")), len(model.journal("loads"))) == (1, 2)

    def with_a_sibling():
        model = mesh.controlled("twins")
        mesh.deploy(model.spec(copies=2))
        outcome = for_ever(lambda: unary(holder, request("twins", 1, freeze=True)))
        model.await_event("freezes", 1)
        wait_until(
            lambda: not unary(holder, request("twins", 1), 0.3) and model.journal("loads")[2:]
        )
        assert says_hung(outcome(), "twins", holder)
        assert len(model.journal("freezes")) == 1

    def deleted():
        model = mesh.controlled("deleted")
        mesh.deploy(on_first(model.spec()))
        assert mesh.ask("deleted")
        outcome = for_ever(lambda: unary(peer, request("deleted", 1, freeze=True)))
        model.await_event("freezes", 1)
        mesh.admin("delete", "deleted")
        assert says_hung(outcome(), "deleted", holder)
        wait_until(lambda: not [key for key in mesh.stored("copy/") if "/deleted/" in key])

    with MANY_LOADS:
        side_by_side(
            with_a_sibling,
            deleted,
            lambda: only_copy("unary", lambda message: unary(peer, message)),
            lambda: only_copy("stream", lambda message: streamed(holder, message)[0]),
            lambda: only_copy("peer-stream", lambda message: streamed(peer, message)[0]),
        )


def test_a_copy_with_one_hung_instance_of_four_is_replaced_and_fails_no_other_request(mesh):
    holder = mesh.nodes[0]

    def case(name, timeout_s, place):
        model = mesh.controlled(name)
        model.write(instances=4)
        mesh.deploy(place(model.spec()))
        [node], loaded = mesh.holders(name), len(model.journal("loads"))
        with mesh.traffic(name, holder, pause_s=0.05) as traffic:
            traffic.await_more(3)
            outcome = for_ever(lambda: unary(holder, request(name, 1, freeze=True), timeout_s))
            wait_until(lambda: len(model.journal("loads")) == 2 * loaded, WAIT_S)
            mesh.await_copies(name, "ready")
            traffic.await_more(3)
        assert traffic.failures == []
        assert timeout_s or says_hung(outcome(), name, node)
        assert any("never finished one" in reason for reason in events(mesh, name))

    with MANY_LOADS:
        side_by_side(
            lambda: case("abandoned", 0.5, on_first),
            lambda: case("awaited", None, lambda spec: spec),
        )


def test_a_decoupled_copy_that_stops_sending_is_replaced(mesh, tmp_path):
    holder, peer = mesh.nodes

    def mute():
        model = mesh.controlled("mute")
        model.write(config=DECOUPLED)
        mesh.deploy(model.spec(copies=2))
        streamed(holder, request("mute", 1, send=1, mute=True), timeout_s=0.3)

        def replaced():
            streamed(holder, request("mute", 1, send=1), timeout_s=0.3)
            return len(model.journal("loads")) > 2

        wait_until(replaced, WAIT_S)
        assert model.await_event("loads", 3) == holder.name

    def generating(name, node, path, body):
        """A stream stops after its first token, while another generation goes on. Returns a
        function that waits for the stream's text, and the gate that it has stopped at."""
        source = language_models.write(tmp_path / name)
        mesh.deploy(on_first(stateful.spec(name, source)))
        (gate := tmp_path / f"{name}-gate").touch()
        outcome = for_ever(lambda: posted(node, path, **body(f"[gate={gate}]")))
        healthy = posted(node, "/v1/completions", model=name, **completion("[pause_ms=200]", 50))
        assert ("49 " in healthy, "error" in healthy) == (True, False)
        return outcome, gate

    def completion_that_moves():
        def body(gate):
            return {"model": "chat", **completion(f"{gate}[gates={tmp_path}][after=>>]>>")}

        outcome, gate = generating("chat", peer, "/v1/completions", body)
        wait_until(lambda: (tmp_path / "requests").read_text().count("\n") == 2, WAIT_S)
        gate.unlink()
        assert "".join(re.findall(r'"text":"(.*?)"', outcome())) == "0 1 2 3 4 "

    def generate_stream_that_fails():
        outcome, gate = generating("text", holder, "/v2/models/text/generate_stream", generate)
        assert says_hung(outcome(), "text", holder)
        gate.unlink()

    def completion(prompt, tokens=5):
        return {"prompt": prompt, "max_tokens": tokens, "stream": True}

    def generate(prompt):
        return {"text_input": prompt, "stream": True}

    side_by_side(mute, completion_that_moves, generate_stream_that_fails)


def test_a_stream_outlives_a_request_that_its_model_has_forgotten(mesh):
    model, holder = mesh.controlled("forgetful"), mesh.nodes[0]
    model.write(config=DECOUPLED)
    mesh.deploy(on_first(model.spec()))
    with Connection(holder.address) as connection:
        send, replies = connection.stream()
        send(request("forgetful", 1, "a", send=1))
        assert not next(replies).error_message
        send(request("forgetful", 2, "a", send=1, forget=True))
        assert says_hung(for_ever(lambda: next(replies))().error_message, "forgetful", holder)
        send(request("forgetful", 3, "a", send=1))
        assert stateful.outputs(next(replies).infer_response)[0] == 3
    assert len(model.journal("loads")) == 2


def test_slow_but_healthy_models_are_left_alone(mesh, tmp_path):
    holder, peer = mesh.nodes
    long_ms = int(OVERDUE_S * 1500)

    def controlled(name, **files):
        model = mesh.controlled(name)
        model.write(**files)
        mesh.deploy(on_first(model.spec()))

    def always_slow():
        """Its first request is as one that compiles."""
        controlled("always-slow")
        for _ in range(2):
            assert not unary(peer, request("always-slow", 1, work_ms=long_ms))

    def rarely_slow():
        controlled("rarely-slow", instances=2)
        with mesh.traffic("rarely-slow", holder, pause_s=0.1) as traffic:
            traffic.await_more(3)
            assert not unary(holder, request("rarely-slow", 1, work_ms=long_ms), timeout_s=60)
            assert not unary(holder, request("rarely-slow", 1, work_ms=long_ms))
        assert traffic.failures == []

    def long_queue():
        """Its callers wait, or give up and leave their requests in the queue."""
        controlled("queue", config="dynamic_batching {}\n")
        assert mesh.ask("queue")
        message = request("queue", 1, work_ms=300)
        callers = [lambda t=t: unary(holder, message, t) for t in (None, None, 0.5) * 14]
        assert side_by_side(*callers).count("") >= 28

    def queue_that_everyone_has_left():
        controlled("left")
        assert mesh.ask("left")
        message = request("left", 1, work_ms=300, count=True)
        side_by_side(*[lambda: unary(holder, message, 0.5)] * (long_ms // 300))
        runs = mesh.folder / "switches" / "left" / "runs"
        wait_until(lambda: len(runs.read_text().splitlines()) >= long_ms // 300 - 2, WAIT_S)

    def behind_a_request_with_a_long_deadline():
        controlled("behind")
        assert mesh.ask("behind")
        message = request("behind", 1, work_ms=long_ms, count=True)
        first = for_ever(lambda: unary(holder, message, timeout_s=60))
        wait_until((mesh.folder / "switches" / "behind" / "runs").exists)
        assert not unary(holder, request("behind", 1))
        assert not first()

    def impatient_callers():
        controlled("impatient", instances=2)
        with mesh.traffic("impatient", holder, pause_s=0.1) as traffic:
            for parameters in ({"work_ms": 400}, {"hang": True}, {"raise": "no"}) * 2:
                with suppress(InferenceServerException):
                    mesh.ask("impatient", timeout_s=0.2, parameters=parameters)
            traffic.await_more(long_ms // 100)
        assert traffic.failures == []

    def long_generation():
        mesh.deploy(on_first(stateful.spec("talker", language_models.write(tmp_path / "talker"))))
        body = {"model": "talker", "prompt": "[pause_ms=200]", "max_tokens": long_ms // 200}
        for stream in (True, False):
            assert "error" not in posted(peer, "/v1/completions", stream=stream, **body)

    def caller_who_does_not_read():
        controlled("unread", config=DECOUPLED)
        message = request("unread", 1, send=100)
        message.inputs[0].shape[0], message.raw_input_contents[0] = 2**15, bytes(2**18)
        with Connection(peer.address) as connection:
            send, replies = connection.stream()
            send(message)
            next(replies)
            assert not any(streamed(holder, request("unread", 1, send=long_ms // 200, work_ms=200)))
            send(None)
            assert [reply.error_message for reply in replies] == [""] * 99

    def sequence_that_waits_for_a_slot():
        slots = "sequence_batching { max_sequence_idle_microseconds: 60000000 }\n"
        controlled("slots", config=slots)
        assert not unary(holder, step("slots", 1, 1, start=True))
        second = for_ever(lambda: unary(holder, step("slots", 2, 1, start=True, end=True)))
        for _ in range(long_ms // 200):
            message = step("slots", 1, 1)
            message.parameters["work_ms"].int64_param = 200
            assert not unary(holder, message)
        assert not unary(holder, step("slots", 1, 1, end=True))
        assert not second()

    side_by_side(
        always_slow,
        rarely_slow,
        long_queue,
        queue_that_everyone_has_left,
        behind_a_request_with_a_long_deadline,
        impatient_callers,
        long_generation,
        caller_who_does_not_read,
        sequence_that_waits_for_a_slot,
    )
    slow = ("always-slow", "rarely-slow", "queue", "left", "behind", "impatient")
    for name in (*slow, "talker", "unread", "slots"):
        assert [
            reason for reason in events(mesh, name) if "lost" in reason or "hung" in reason
        ] == []
        assert [copy.state for copy in mesh.status(name).copies] == ["ready"]
