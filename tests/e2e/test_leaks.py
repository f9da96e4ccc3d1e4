"""A copy that keeps growing is named and replaced, and its neighbours notice nothing."""

from mesh.spec import Recipe, RetryPolicy, Spec
from tests.support.harness import MIB, metric
from triton_mesh.commands.local import echo
from triton_mesh.commands.local.process import wait_until

STEP = """ensemble_scheduling { step [{
  model_name: "seeps", model_version: -1, input_map { key: "IN", value: "IN" }
  output_map [{ key: "OUT", value: "OUT" }, { key: "WHO", value: "WHO" }]
}]}
"""


def acts(mesh, model, act):
    return [e.reason for e in mesh.admin("events", model) if e.act == act]


def grow(mesh, model, size_bytes):
    return mesh.ask(model, parameters={"grow": size_bytes})


def test_a_model_declared_at_100mi_that_grows_past_its_node_is_named_and_replaced(take):
    mesh = take(2, "--memory=128Mi")
    model = mesh.controlled("swells")
    mesh.deploy(model.spec(memory_bytes=100 * MIB))
    [holder] = mesh.holders("swells")
    model.switch_on("hold-loads")
    grow(mesh, "swells", 180 * MIB)

    mesh.await_copies("swells", "ready", "loading")
    report = mesh.await_status("swells", lambda r: max(c.grown_bytes for c in r.copies) > 180 * MIB)
    grown, fresh = sorted(report.copies, key=lambda copy: copy.node != holder.name)
    assert (grown.growing, fresh.reserved_bytes) == (True, 100 * MIB)
    said = f"its copy on {holder.name} has grown from"
    assert said in report.reason and "MiB and growing" in mesh.cli("status", "swells").stdout
    assert metric(holder, "triton_mesh_copy_growing", model="swells") == 1
    assert metric(holder, "triton_mesh_copy_memory_bytes", model="swells") > 180 * MIB
    with holder.admin() as admin:
        checks = {check.name: check for check in admin.doctor()}
    assert said in checks["model swells"].finding and not checks["model swells"].ok
    assert checks["memory"].ok and checks["Triton"].ok  # Neither advises a drain or a restart.

    with mesh.traffic("swells", pause_s=0.05) as traffic:
        model.switch_off("hold-loads")
        assert mesh.await_copies("swells", "ready").copies[0].node == fresh.node
        traffic.await_more(2)
    assert traffic.failures == []
    assert [len(acts(mesh, "swells", act)) for act in ("grow", "replace")] == [1, 1]


def test_on_one_node_a_leak_is_renewed_with_no_gap_until_its_budget_is_spent(take):
    mesh = take(1, "--memory=256Mi")
    leaky, bystander = mesh.controlled("drips"), mesh.controlled("stays-dry")
    limits = {"memory_bytes": 50 * MIB, "retry": RetryPolicy(attempts=1)}
    mesh.deploy(leaky.spec(**limits), bystander.spec(memory_bytes=90 * MIB))
    revision = mesh.status("drips").serving_revision

    with mesh.traffic("stays-dry", pause_s=0.05) as others:
        leaky.switch_on("hold-loads")
        grow(mesh, "drips", 50 * MIB)
        mesh.apply(leaky.spec(**limits, max_memory_bytes=60 * MIB))
        leaky.await_event("loads", 2)
        with mesh.traffic("drips", pause_s=0.05) as own:
            own.await_more(2)  # The old process answers while the new one loads.
            leaky.switch_off("hold-loads")
            report = mesh.await_status("drips", lambda r: r.copies[0].reserved_bytes == 50 * MIB)
            own.await_more(2)
        assert (own.failures, report.serving_revision) == ([], revision)
        assert (len(leaky.journal("unloads")), report.copies[0].growing) == (1, False)

        grow(mesh, "drips", 180 * MIB)
        assert "has grown from" in mesh.await_state("drips", "failed").reason
        wait_until(lambda: len(leaky.journal("unloads")) == 2)
        others.await_more(2)
    assert (others.failures, len(bystander.journal("loads"))) == ([], 1)


def test_a_copy_whose_renewal_fails_serves_on(take):
    mesh = take(1, "--memory=512Mi")
    model = mesh.controlled("brittle")
    mesh.deploy(model.spec(memory_bytes=50 * MIB, max_memory_bytes=60 * MIB))
    model.switch_on("broken")
    grow(mesh, "brittle", 50 * MIB)

    wait_until(lambda: "the weights are corrupt" in mesh.cli("logs", "brittle").stdout, every_s=0.5)
    assert mesh.ask("brittle")
    assert [(c.state, c.growing) for c in mesh.status("brittle").copies] == [("ready", True)]


def test_a_step_of_two_instances_is_renewed_under_its_ensembles_traffic(take):
    mesh = take(1, "--memory=512Mi")
    step = mesh.controlled("seeps")
    ensemble = step.write(instances=2).with_name("wraps")
    (ensemble / "1").mkdir(parents=True)
    tensors = echo.CONFIG.replace('backend: "python"', 'platform: "ensemble"')
    (ensemble / "config.pbtxt").write_text(tensors + STEP)
    limits = {"memory_bytes": 40 * MIB, "max_memory_bytes": 40 * MIB}
    mesh.deploy(Spec("wraps", Recipe(str(ensemble)), **limits))

    with mesh.traffic("wraps", pause_s=0.05) as traffic:
        grow(mesh, "wraps", 60 * MIB)
        step.await_event("unloads", 2)
        mesh.await_status("wraps", lambda r: r.copies[0].reserved_bytes == 80 * MIB)
        traffic.await_more(2)
    assert (traffic.failures, len(step.journal("loads"))) == ([], 4)
