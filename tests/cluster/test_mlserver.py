"""A pool of MLServers beside the main pool's Triton."""

import socket

from tests.cluster import models, provision
from tests.cluster.kubernetes import WITH_MLSERVER
from tests.cluster.release import NAME, eventually, name_of

POOL = "classical"


def pool_of_two(release):
    mlserver = {
        "image": provision.MLSERVER,
        "resources": {"requests": {"cpu": "10m", "memory": "10Mi"}, "limits": {"memory": "2Gi"}},
        "volumeMounts": release.values["triton"]["volumeMounts"],
    }
    pod = {"nodeSelector": {"kubernetes.io/hostname": WITH_MLSERVER}}
    return {"runtime": "mlserver", "replicas": 2, "mlserver": mlserver, "pod": pod}


def reachable(pod, port):
    with socket.socket() as probe:
        return probe.connect_ex((pod["status"]["podIP"], port)) == 0


def test_a_drain_a_rolling_restart_and_a_new_revision_fail_nothing(release):
    def pool():
        return {name_of(pod) for pod in release.pods(pool=POOL)}

    def endpoints():
        slices = release.read("endpointslices", f"--selector=kubernetes.io/service-name={NAME}")
        return {e["targetRef"]["name"] for each in slices["items"] for e in each["endpoints"]}

    release.install({"replicas": 1, "pools": {POOL: pool_of_two(release)}})
    pods = release.await_pods(3)
    eventually(lambda: endpoints() == set(map(name_of, pods)))
    pod, _ = release.pods(pool=POOL)
    assert [port for port in (8033, 8080, 8081, 8082) if reachable(pod, port)] == [8033]

    first, second = models.write_sklearn(release, "line", name_of(pod))
    release.apply(first, models.write(release, "echo"))
    [holder] = release.await_models("line")
    assert holder in pool()
    assert release.await_models("echo").isdisjoint(pool())
    assert not any(node.unmeasured for node in release.admin("nodes").nodes)
    kept = release.kubectl("exec", holder, "--", "cat", "/var/log/triton-mesh/server.log")
    assert "[mlserver" in kept
    assert "[mlserver" in release.kubectl("logs", holder, "--container=mlserver")

    with release.callers("sklearn=line", "sklearn_rest=line", "unary=echo") as callers:
        release.kubectl("delete", "pod", holder)
        assert callers.await_more() == []

        before = pool()
        release.kubectl("rollout", "restart", f"deployment/{NAME}-{POOL}")
        eventually(lambda: before.isdisjoint(pool()), 300)
        assert callers.await_more() == []

        release.apply(second)
        assert callers.await_more(lambda who: who != "v1") == []
        print(callers.summary())
        assert all(tally["longest_s"] < 2 for tally in callers.tallies().values())
