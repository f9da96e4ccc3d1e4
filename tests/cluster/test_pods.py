"""Pods and containers are replaced under callers, and a pod keeps its two containers apart."""

from tests.cluster import models, provision
from tests.cluster.release import NAME, eventually, name_of
from tests.support import release as releases
from triton_mesh.commands.local import traffic

MIB = 2**20
EVERY_KIND = "unary=echo", "stream=tokens", "rest=echo", "events=tokens"


def roll(release, callers, change):
    """Returns the failures."""
    before = {name_of(pod) for pod in release.pods()}
    change()
    eventually(lambda: before.isdisjoint(map(name_of, release.pods())), 300)
    return callers.await_more(lambda who: who.split()[0] not in before)


def test_an_upgrade_from_the_last_release_and_a_rolling_restart_fail_nothing(release, tmp_path):
    last_chart = releases.checked_out(releases.LAST, tmp_path) / "deploy" / "chart"
    listed = [models.write(release, "echo"), models.write(release, "tokens", "tokens")]
    for model in listed:
        models.set_load_time(release, model["name"], 2)
    release.install({"sidecar": {"image": provision.LAST_SIDECAR}, "models": listed}, last_chart)
    release.await_pods(2)
    release.await_models("echo", "tokens")
    revisions = [report.target_revision for report in release.admin("reports")]

    with release.callers(*EVERY_KIND) as callers:
        values = {"sidecar": {"image": provision.SIDECAR}}
        assert roll(release, callers, lambda: release.install(values)) == []
    assert [report.target_revision for report in release.admin("reports")] == revisions

    with release.callers(*EVERY_KIND) as callers:
        restart = "rollout", "restart", f"deployment/{NAME}"
        assert roll(release, callers, lambda: release.kubectl(*restart)) == []


def restarts(release):
    statuses = [c for pod in release.pods() for c in pod["status"]["containerStatuses"]]
    return [each["name"] for each in statuses if each["restartCount"] and each["ready"]]


def test_a_stuck_triton_is_recycled_with_no_failure(release):
    release.install({"sidecar": {"extraArgs": ["--max-loads=1", "--load-timeout=15s"]}})
    pods = {name_of(pod) for pod in release.await_pods(2)}
    release.apply(models.write(release, "echo"), models.write(release, "tokens", "tokens"))
    assert release.await_models("echo", "tokens") == pods
    hung = models.write(release, "hung") | {"retry": {"attempts": 1}}
    models.set_load_time(release, "hung", 3600)

    with release.callers(*EVERY_KIND) as callers:
        release.apply(hung)
        assert eventually(lambda: restarts(release), 240) == ["triton"]
        eventually(lambda: all(n.phase == "serving" for n in release.admin("nodes").nodes))
        assert callers.await_more() == []
    assert {name_of(pod) for pod in release.pods()} == pods


def additions(release):
    """Returns values for an init container, an extra one, `envFrom` and a disk limit."""
    about = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "variables"}}
    release.create(about | {"data": {"GREETING": "hello"}})
    mounts = [{"name": "tmp", "mountPath": "/tmp"}]
    both = {"image": provision.SIDECAR, "volumeMounts": mounts}
    waits = "trap exit TERM; test -e /tmp/prepared && while sleep 1; do :; done"
    return {
        "triton": {"envFrom": [{"configMapRef": {"name": "variables"}}]},
        # This kubelet offers no ephemeral storage, so storage.diskLimit could not be scheduled.
        "storage": {"modelFolder": {"emptyDir": {"sizeLimit": "2Gi"}}},
        "pod": {
            "initContainers": [both | {"name": "first", "command": ["touch", "/tmp/prepared"]}],
            "extraContainers": [both | {"name": "beside", "command": ["sh", "-c", waits]}],
        },
    }


def test_a_model_is_measured_is_heard_and_cannot_read_the_sidecars_token(release):
    snoop = models.write(release, "snoop", "snoop", weights_bytes=300 * MIB)
    values = {"replicas": 1, "models": [snoop], "apply": {"wait": True}}
    release.install(values | additions(release))
    [pod] = release.await_pods(1)

    def measured():
        return [c for c in release.admin("reports")[0].copies if c.memory_basis == "measured"]

    assert 300 * MIB < eventually(measured)[0].reserved_bytes < 600 * MIB
    with traffic.client(f"{pod['status']['podIP']}:8033") as client:
        assert traffic.ask(client, "snoop") == "cmdline"

    in_the_sidecar = "exec", name_of(pod), "--", "triton-mesh", "logs", "snoop"
    for command in (in_the_sidecar, ("logs", name_of(pod), "--container=triton")):
        eventually(lambda command=command: "printed with hello" in release.kubectl(*command), 30)
