"""Peers and Tritons that die, freeze and misbehave."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import grpc
import pytest
from tritonclient.utils import InferenceServerException

from mesh.spec import RetryPolicy
from tests.support.harness import MIB
from tests.support.stateful import Connection, request
from triton_mesh.commands.local.process import HOST, free_port, wait_until
from triton_mesh.commands.local.traffic import client


def test_a_frozen_or_dead_peer_is_passed_over_without_waiting_for_its_lease(take):
    mesh = take(3, "--lease-ttl=600s")
    mesh.deploy(mesh.controlled("passed-over").spec(copies=2))
    victim, other = mesh.holders("passed-over")
    with mesh.traffic("passed-over", *mesh.others(victim, other), callers=4) as traffic:

        def answers_again():
            before = traffic.answers[f"{victim.name} v1"]
            wait_until(lambda: traffic.answers[f"{victim.name} v1"] > before + 10)

        answers_again()
        victim.sidecar.signal(signal.SIGSTOP)
        traffic.await_more(30)
        victim.sidecar.signal(signal.SIGCONT)
        answers_again()
        victim.kill()
        traffic.await_more(30)
    assert traffic.failures == []


def test_requests_inside_a_hung_triton_are_answered_elsewhere_and_its_copy_is_restored(take):
    mesh = take(2)
    controlled = mesh.controlled("restored")
    mesh.deploy(controlled.spec(copies=2))
    hung = mesh.nodes[0]
    bulky = request("restored", 1)
    bulky.inputs[0].shape[0], bulky.raw_input_contents[0] = MIB, bytes(8 * MIB)
    with (
        mesh.traffic("restored", hung, callers=2) as traffic,
        Connection(hung.address) as connection,
    ):
        traffic.await_more()
        hung.triton.process.signal(signal.SIGSTOP)
        streamed = connection.stub.ModelStreamInfer(iter([bulky] * 3), timeout=60)
        assert [reply.error_message for reply in streamed] == [""] * 3
        traffic.await_more()
        assert hung.get("/ready")[0] == 503
        mesh.await_copies("restored", "ready")
        hung.triton.process.signal(signal.SIGCONT)
        mesh.await_copies("restored", "ready", "ready")
    assert traffic.failures == []
    assert len(controlled.journal("loads")) == 2, "the copy that Triton kept is adopted"


def test_a_restart_of_triton_between_two_probes_is_noticed(take):
    mesh = take(1, "--lease-ttl=60s")
    [node], controlled = mesh.nodes, mesh.controlled("restarted")
    mesh.deploy(controlled.spec())
    node.sidecar.signal(signal.SIGSTOP)
    node.triton.kill()
    node.triton.start()
    node.sidecar.signal(signal.SIGCONT)
    controlled.await_event("loads", 2)
    mesh.await_copies("restarted", "ready")

    with client(node.triton.address) as behind_its_back:
        behind_its_back.unload_model(f"restarted__{mesh.status('restarted').serving_revision}")
    controlled.await_event("loads", 3)
    assert mesh.ask("restarted")


def test_a_request_that_crashes_triton_cannot_take_down_the_fleet(take):
    mesh = take(4)
    controlled = mesh.controlled("crashing")
    mesh.deploy(controlled.spec(copies=4))
    for crashes, why_not in ((2, "second copy to die"), (3, "have crashed two servers")):
        with pytest.raises(InferenceServerException, match=why_not):
            mesh.ask("crashing", parameters={"crash_triton": True})
        assert len(controlled.journal("crashes")) == crashes
    assert mesh.ask("crashing")


@contextmanager
def stalling_proxy(upstream, flowing, headers):
    """Passes gRPC calls on, but holds the repository's while `flowing` is clear."""

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            def forward(payload, context):
                headers.update(context.invocation_metadata())
                if "Repository" in details.method and not flowing.is_set():
                    stalled.append(details.method)
                    flowing.wait()
                try:
                    return channel.unary_unary(details.method)(payload)
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details())

            return grpc.unary_unary_rpc_method_handler(forward)

    stalled, address = [], f"{HOST}:{free_port()}"
    server = grpc.server(ThreadPoolExecutor(16), [Handler()])
    server.add_insecure_port(address)
    server.start()
    with grpc.insecure_channel(upstream) as channel:
        try:
            yield address, stalled
        finally:
            flowing.set()
            server.stop(0)


def test_serving_goes_on_while_tritons_control_calls_stall_and_trace_headers_reach_it(take):
    mesh = take(0)
    node, controlled, flowing = mesh.prepare(), mesh.controlled("uncontrolled"), Event()
    flowing.set()
    node.triton.start()
    seen = set()
    with stalling_proxy(node.triton.address, flowing, seen) as (address, stalled):
        node.flags.append(f"--triton={address}")
        node.start_sidecar()
        node.await_ready()
        mesh.deploy(controlled.spec())
        mesh.ask(
            "uncontrolled", headers={"traceparent": "00-ab-cd-01", "authorization": "Bearer t"}
        )
        assert ("traceparent", "00-ab-cd-01") in seen
        assert "authorization" not in dict(seen)
        with mesh.traffic("uncontrolled") as traffic:
            flowing.clear()
            wait_until(lambda: len(stalled) >= 2)  # The first has timed out.
            traffic.await_more()
            assert node.get("/ready")[0] == 200
    assert traffic.failures == []
    assert len(controlled.journal("loads")) == 1


def test_half_staged_files_and_a_full_disk_are_survived_and_explained(take):
    mesh = take(0)
    node, controlled = mesh.prepare(), mesh.controlled("no-disk")
    models = node.triton.models
    assert os.geteuid() == 0, "this test needs root, to mount a small disk"
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", models], check=True)
    try:
        leftovers = [models / "m__0badcafe" / "1", models / ".triton-mesh" / "scratch" / "tmp1"]
        for folder in (*leftovers, models / "not-ours"):
            folder.mkdir(parents=True)
        node.start()
        wait_until(lambda: not any(folder.exists() for folder in leftovers))
        assert (models / "not-ours").exists()

        (weights := controlled.write() / "1" / "weights").write_bytes(bytes(8 * MIB))
        mesh.apply(
            controlled.spec(retry=RetryPolicy(attempts=100, backoff_s=0.2, max_backoff_s=0.5))
        )
        assert "full" in mesh.await_state("no-disk", "retrying").reason
        weights.unlink()
        mesh.await_state("no-disk", "ready")
    finally:
        node.kill()
        subprocess.run(["umount", "--lazy", str(models)], check=True)
