"""Triton cannot abandon a load. The mesh counts each until it ends, and says when none will."""

from mesh.spec import RetryPolicy
from sidecar.local.process import wait_until
from tests.support.harness import metric

ONCE = RetryPolicy(attempts=1)


def test_a_superseded_load_keeps_its_slot_until_triton_has_finished_it(launch):
    mesh = launch(1, "--max-loads=1")
    slow = mesh.controlled("slow")
    slow.switch_on("hold-v1")
    mesh.apply(slow.spec("v1"))
    slow.await_event("loads", 1)
    for label in ("v2", "v3"):
        before = mesh.status("slow").target_revision
        mesh.apply(slow.spec(label))
        mesh.await_status("slow", lambda r, old=before: r.target_revision not in ("", old))
        mesh.await_copies("slow", "unloading", "pending")
    slow.switch_off("hold-v1")
    mesh.await_state("slow", "ready")
    assert slow.journal("loads") == ["node-1 v1", "node-1 v3"]


def test_a_node_whose_loads_all_hang_says_so_and_a_good_model_goes_elsewhere(launch):
    mesh = launch(1, "--load-timeout=5s")
    [stuck], hanging = mesh.nodes, [mesh.controlled(f"hang-{number}") for number in range(4)]
    mesh.deploy(mesh.controlled("resident").spec())
    for each in hanging:
        each.switch_on("hold-loads")
    mesh.apply(*(each.spec(retry=ONCE) for each in hanging))
    for each in hanging:
        mesh.await_state(each.name, "failed")
        mesh.admin("change", "Delete", each.name)

    mesh.apply(mesh.controlled("good").spec(retry=ONCE))
    cause = "Triton is stuck in 4 loads (hang-0, hang-1, hang-2, hang-3)"
    assert not mesh.await_status("good", lambda r: cause in r.reason).HasField("failure")
    assert metric(stuck, "triton_mesh_triton_needs_restart") == 1
    assert cause in mesh.cli("nodes").stdout
    doctor = mesh.cli("doctor")
    assert (doctor.returncode, cause in doctor.stdout) == (1, True)
    assert mesh.ask("resident") == "node-1 v1"

    mesh.add()
    assert mesh.ask("good") == "node-2 v1"
    hanging[0].switch_off("hold-loads")
    wait_until(lambda: not any(node.needs_restart for node in mesh.admin("nodes")))
