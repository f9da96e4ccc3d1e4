"""Pods learn the zones of their Nodes."""

from contextlib import suppress

from tests.cluster.kubernetes import NODES
from tests.cluster.release import eventually, name_of
from triton_mesh import MeshError

ZONE = "topology.kubernetes.io/zone"


def test_each_sidecar_has_its_nodes_zone_or_none(release):
    def zones():
        with suppress(MeshError):
            found = {node.id: node.labels.get("zone") for node in release.admin("nodes").nodes}
            return len(found) == 2 and found

    zoned, plain = NODES
    release.kubectl("label", "node", zoned, f"{ZONE}=east")
    try:
        release.install({"pod": {"spread": "DoNotSchedule"}})
        hosts = {pod["spec"]["nodeName"]: name_of(pod) for pod in release.await_pods(2)}
        assert eventually(zones) == {hosts[zoned]: "east", hosts[plain]: None}
        assert release.kubectl("logs", hosts[plain], "--container=find-zone") == ""
    finally:
        release.kubectl("label", "node", zoned, f"{ZONE}-")
