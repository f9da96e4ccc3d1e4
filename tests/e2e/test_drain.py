"""A drain costs callers nothing. Each replacement's load is held open, so a request that waited
for it would never return."""

import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests.support import rest_exits
from tests.support.harness import cli, metric
from tests.support.stateful import request
from tests.support.tcp_proxy import TcpProxy
from triton_mesh.commands.local.process import wait_until
from triton_mesh.commands.local.traffic import Traffic, client


def background(call, *arguments):
    pool = ThreadPoolExecutor(1)
    outcome = pool.submit(call, *arguments)
    pool.shutdown(wait=False)
    return outcome


def test_a_terminated_follower_answers_until_its_replacement_does(take):
    answers_until_replaced(take(1, "--drain-linger=2s"))


def test_a_terminated_planner_answers_until_its_replacement_does(launch):
    mesh = launch(1, "--drain-linger=2s")
    assert [mesh.planner()] == mesh.nodes
    answers_until_replaced(mesh)


def answers_until_replaced(mesh):
    [holder], controlled = mesh.nodes, mesh.controlled("terminated")
    mesh.deploy(controlled.spec())
    peer = mesh.add()
    controlled.switch_on("hold-loads")

    with mesh.traffic("terminated", peer, callers=2) as through_peer:
        with mesh.traffic("terminated", holder, callers=2) as direct:
            prestop = background(holder.get, "/prestop", 120)
            holder.sidecar.signal(signal.SIGTERM)
            assert controlled.await_event("loads", 2) == peer.name
            holder.sidecar.signal(signal.SIGTERM)  # Changes nothing.
            through_peer.await_more(30)
            direct.await_more(30)
            assert not prestop.done()
            assert (holder.get("/ready")[0], holder.get("/live")[0]) == (503, 200)
            with client(holder.address) as connection:
                assert connection.is_server_ready()
                assert connection.is_model_ready("terminated")
            assert set(through_peer.answers) == set(direct.answers) == {f"{holder.name} v1"}

            controlled.switch_off("hold-loads")
            wait_until(lambda: direct.answers[f"{peer.name} v1"] > 10)
        assert prestop.result() == (200, "drained\n")
        assert holder.sidecar.wait() == 0
        through_peer.await_more()

    assert through_peer.failures == direct.failures == []
    assert "READY" not in mesh.in_triton(holder).values()
    assert [node.id for node in mesh.node_reports()] == [peer.name]


def test_the_pre_stop_hook_and_then_sigterm_are_one_drain(take):
    mesh = take(2)
    controlled = mesh.controlled("hooked")
    mesh.deploy(controlled.spec())
    [holder] = mesh.holders("hooked")
    [peer] = mesh.others(holder)
    controlled.switch_on("hold-loads")

    with mesh.traffic("hooked", peer) as through_peer:
        with mesh.traffic("hooked", holder) as direct:
            prestop = background(holder.get, "/prestop", 120)
            direct.await_more()
            assert holder.get("/ready")[0] == 200, "/prestop must not start a drain"
            hook = background(cli, "drain", "--wait", "--server", holder.address)
            controlled.await_event("loads", 2)
            through_peer.await_more(30)
            direct.await_more(30)
            assert not hook.done()
            assert not prestop.done()

            controlled.switch_off("hold-loads")
            assert hook.result().returncode == 0
            assert prestop.result() == (200, "drained\n")
            holder.triton.process.signal(signal.SIGTERM)
            holder.triton.process.wait()
            direct.await_more()  # Drained, without a Triton, and still forwarding.
        holder.sidecar.signal(signal.SIGTERM)
        assert holder.sidecar.wait() == 0
        through_peer.await_more()

    assert through_peer.failures == direct.failures == []
    assert len(controlled.journal("loads")) == 2


def test_two_nodes_drain_to_the_one_that_stays(take):
    mesh = take(3)
    controlled = mesh.controlled("doubled")
    mesh.deploy(controlled.spec(copies=2))
    leaving = mesh.holders("doubled")
    [stays] = mesh.others(*leaving)

    with mesh.traffic("doubled", stays, callers=2) as traffic:
        exits = [background(node.stop) for node in leaving]
        assert [status.result() for status in exits] == [0, 0]
        assert mesh.holders("doubled") == [stays]
        traffic.await_more()
    assert traffic.failures == []


def test_when_every_node_drains_all_serve_until_the_timeout_and_name_the_stranded(launch):
    mesh = launch(2, "--drain-timeout=3s", "--drain-linger=3s")
    mesh.deploy(mesh.controlled("m").spec(copies=2))

    with mesh.traffic("m") as traffic:
        for node in mesh.nodes:
            with node.admin() as admin:
                admin.drain()
        hooks = [background(cli, "drain", "--wait", "--server", n.address) for n in mesh.nodes]
        for hook, node in zip(hooks, mesh.nodes, strict=True):
            assert hook.result().returncode == 1
            assert (
                "no other node does: m\n  m cannot move: no node is taking" in hook.result().stderr
            )
            assert node.get("/prestop") == (200, "stranded: m\n")
        traffic.await_more()
    assert traffic.failures == []
    assert len(mesh.holders("m")) == 2


def test_a_replacement_whose_node_is_killed_is_placed_again(take):
    mesh = take(3, "--lease-ttl=3s")
    controlled = mesh.controlled("placed-again")
    mesh.deploy(controlled.spec())
    [holder] = mesh.holders("placed-again")
    controlled.switch_on("hold-loads")

    with mesh.traffic("placed-again", holder) as traffic:
        with holder.admin() as admin:
            admin.drain()
        doomed = mesh[controlled.await_event("loads", 2)]
        doomed.kill()
        [last] = mesh.others(holder)
        assert controlled.await_event("loads", 3) == last.name
        traffic.await_more()
        assert set(traffic.answers) == {f"{holder.name} v1"}
        controlled.switch_off("hold-loads")
        assert holder.get("/prestop", 60) == (200, "drained\n")
        traffic.await_more()
    assert traffic.failures == []
    assert mesh.holders("placed-again") == [last]


def test_a_node_that_joins_during_a_drain_is_used(launch):
    mesh = launch(1)
    mesh.deploy(mesh.controlled("m").spec())
    [holder] = mesh.nodes
    holder.sidecar.signal(signal.SIGINT)
    wait_until(lambda: mesh.phase(holder) == "handing-off")
    assert "cannot be cancelled" in cli("drain", "--cancel", "--server", holder.address).stderr

    newcomer = mesh.add()
    assert holder.sidecar.wait() == 0
    assert mesh.ask("m") == f"{newcomer.name} v1"

    newcomer.sidecar.signal(signal.SIGINT)
    wait_until(lambda: mesh.phase(newcomer) == "handing-off")
    newcomer.sidecar.signal(signal.SIGINT)
    assert newcomer.sidecar.wait(30) == 130, "a second SIGINT does not wait for the drain"


def test_a_peer_whose_view_lags_is_rerouted_unseen(take):
    mesh = take(2, "--lease-ttl=60s")
    mesh.deploy(mesh.controlled("rerouted").spec())
    [holder] = mesh.holders("rerouted")
    [heir] = mesh.others(holder)
    with TcpProxy(mesh.etcd.port) as proxy:
        laggard = mesh.add(f"--etcd=http://127.0.0.1:{proxy.port}", "--memory=1Ki")
        proxy.flowing.clear()
        with mesh.traffic("rerouted", laggard, callers=2) as traffic:
            with holder.admin() as admin:
                assert admin.drain(wait=True).phase == "drained"
            traffic.await_more()
        with laggard.admin() as admin:
            assert [copy.node for copy in admin.reports("rerouted")[0].copies] == [holder.name]
    assert traffic.failures == []
    assert traffic.answers[f"{heir.name} v1"]


def test_prestop_returns_at_once_when_triton_is_dead(take):
    [node] = take(1).nodes
    node.triton.kill()
    status, text = node.get("/prestop", 30)
    assert status == 200
    assert "Triton" in text
    assert (node.get("/ready")[0], node.get("/live")[0]) == (503, 200)


def test_clients_still_connected_at_the_exit_move_on_without_a_failure(take):
    mesh = take(0)
    stays = mesh.add()
    mesh.deploy(mesh.controlled("connected").spec())
    plain, ageing = mesh.add(), mesh.add("--max-connection-age=2s")

    def behind_a_service(node):
        """A client stays with the first address that answers, and then takes the next."""
        return f"ipv4:{node.address},{stays.address}"

    with Traffic([behind_a_service(plain)], "connected", callers=8) as traffic:
        traffic.await_more()
        assert metric(plain, "triton_mesh_forwards_total") >= 80
        assert plain.stop() == 0
        traffic.await_more()
    assert traffic.failures == []

    # This one sends without waiting for answers, by a balancer that drops a node that is not ready.
    with (
        TcpProxy(ageing.port) as service,
        grpc.insecure_channel(f"127.0.0.1:{service.port}") as channel,
    ):
        infer, calls = GRPCInferenceServiceStub(channel).ModelInfer, []
        infer(request("connected", 1))
        service.upstream = stays.port
        ageing.sidecar.signal(signal.SIGTERM)
        wait_until(
            lambda: (
                calls.append(infer.future(request("connected", 1))) or not ageing.sidecar.running
            ),
            every_s=0.004,
        )
        assert {call.code() for call in calls} == {grpc.StatusCode.OK}


def test_rest_callers_on_kept_alive_connections_move_before_the_exit(take):
    mesh = take(1, "--drain-linger=1s")
    mesh.deploy(mesh.controlled("kept-alive").spec())
    assert set(rest_exits.outcomes(mesh, "kept-alive", exits=2)) == {200}
