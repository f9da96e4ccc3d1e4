"""Triton cannot abandon a load or an unload. The mesh counts each until it ends, or restarts it."""

import random
from dataclasses import replace

from mesh.spec import RetryPolicy
from tests.support.harness import MIB, metric
from tests.support.supervisor import Supervisor
from triton_mesh.commands.local.process import wait_until

ONCE = RetryPolicy(attempts=1)


def test_a_superseded_load_keeps_its_slot_until_triton_has_finished_it(take):
    mesh = take(1, "--max-loads=1")
    slow = mesh.controlled("superseded")
    slow.switch_on("hold-v1")
    mesh.apply(slow.spec("v1"))
    slow.await_event("loads", 1)
    for label in ("v2", "v3"):
        before = mesh.status("superseded").target_revision
        mesh.apply(slow.spec(label))
        mesh.await_status("superseded", lambda r, old=before: r.target_revision not in ("", old))
        mesh.await_copies("superseded", "unloading", "pending")
    slow.switch_off("hold-v1")
    mesh.await_state("superseded", "ready")
    assert slow.journal("loads") == [f"{mesh.nodes[0].name} v1", f"{mesh.nodes[0].name} v3"]


def test_a_node_whose_loads_all_hang_says_so_and_a_good_model_goes_elsewhere(launch):
    mesh = launch(1, "--load-timeout=5s")
    [stuck], hanging = mesh.nodes, [mesh.controlled(f"hang-{number}") for number in range(4)]
    mesh.deploy(mesh.controlled("resident").spec())
    for each in hanging:
        each.switch_on("hold-loads")
    mesh.apply(*(each.spec(retry=ONCE) for each in hanging))
    for each in hanging:
        mesh.await_state(each.name, "failed")
        mesh.admin("delete", each.name)

    mesh.apply(mesh.controlled("good").spec(retry=ONCE))
    cause = "Triton is stuck in 4 loads (hang-0, hang-1, hang-2, hang-3)"
    assert not mesh.await_status("good", lambda r: "Triton is stuck" in r.reason).failure
    assert metric(stuck, "triton_mesh_triton_needs_restart") == 1
    assert cause in mesh.cli("nodes").stdout
    doctor = mesh.cli("doctor")
    assert (doctor.returncode, cause in doctor.stdout) == (1, True)
    assert mesh.ask("resident") == "node-1 v1"

    mesh.add()
    mesh.await_state("good", "ready")
    assert mesh.ask("good") == "node-2 v1"
    hanging[0].switch_off("hold-loads")
    wait_until(lambda: not any(node.needs_restart for node in mesh.node_reports()))


def test_room_that_a_hung_finalize_keeps_is_withheld_until_it_ends(take):
    mesh = take(1, "--load-timeout=5s", "--memory=1000Mi")
    [node], old, helper = mesh.nodes, mesh.controlled("finalizing"), mesh.controlled("helper")

    def with_helper(model, label, memory_bytes):
        helper.write(label)
        spec = model.spec(label, memory_bytes=memory_bytes // 2)
        return replace(spec, recipe=replace(spec.recipe, helpers=("helper",)))

    mesh.deploy(with_helper(old, "v1", 400 * MIB))
    old.switch_on("hold-unloads")
    mesh.admin("delete", "finalizing")
    mesh.apply(mesh.controlled("too-large").spec(memory_bytes=700 * MIB))

    assert "the largest node has 600 MiB" in mesh.await_state("too-large", "blocked").reason
    assert "Triton cannot let go of finalizing" in mesh.cli("doctor").stdout
    mesh.deploy(with_helper(mesh.controlled("smaller"), "v2", 100 * MIB))
    assert helper.journal("loads") == [f"{mesh.nodes[0].name} v1", f"{mesh.nodes[0].name} v2"]
    old.switch_off("hold-unloads")
    mesh.await_state("too-large", "ready")
    assert metric(node, "triton_mesh_memory_capacity_bytes") == 1000 * MIB


def test_stuck_nodes_hand_off_and_are_restarted_one_at_a_time_with_no_request_failed(take):
    mesh = take(3, "--load-timeout=5s", "--max-loads=1", "--restart-triton")
    mesh.deploy(*(mesh.controlled(f"steady-{number}").spec() for number in range(3)))
    hanging = mesh.controlled("hanging")
    hanging.switch_on("hold-loads")

    def restarting():
        return [node.id for node in mesh.node_reports() if node.restarting]

    with mesh.traffic(lambda: f"steady-{random.randrange(3)}", pause_s=0.02) as traffic:
        mesh.apply(hanging.spec(copies=2, retry=RetryPolicy(attempts=2)))
        stuck = {hanging.await_event("loads", count) for count in (1, 2)}
        first = wait_until(lambda: [n for n in mesh.nodes if n.get("/restart")[0] == 503])
        wait_until(lambda: sum(bool(node.needs_restart) for node in mesh.node_reports()) == 2)
        assert restarting() == [node.name for node in first]
        assert {node.get("/ready")[0] for node in mesh.nodes} == {200}

        with Supervisor(mesh) as supervisor:
            wait_until(lambda: len(supervisor.asked) == 2 and not restarting())
        traffic.await_more()

    assert (traffic.failures, set(supervisor.asked)) == ([], stuck)
    assert not any(metric(node, "triton_mesh_load_wait_seconds_count") for node in mesh.nodes)
    assert {(n.phase, n.needs_restart) for n in mesh.node_reports()} == {("serving", "")}
