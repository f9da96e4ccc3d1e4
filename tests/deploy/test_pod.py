"""The chart's pods work as they are rendered. No container is run: see `kubelet.py`."""

import base64
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

from sidecar.admin.client import AdminClient, AdminError
from sidecar.local.process import wait_until
from sidecar.local.traffic import Traffic
from tests.deploy.chart import NAME, NAMESPACE, containers, find, render
from tests.deploy.kubelet import Kubelet
from tests.support.certificates import issue
from tests.support.controlled_models import ControlledModel


@pytest.fixture
def background():
    pool = ThreadPoolExecutor(1)
    yield pool.submit
    pool.shutdown(wait=False)


def requests_waiting(pod):
    families = text_string_to_metric_families(pod.get(8090, "/metrics")[1])
    return sum(f.samples[0].value for f in families if f.name == "triton_mesh_waiting_requests")


def install(kubelet):
    kinds = ("StatefulSet", "Deployment", "Deployment", "Job")
    etcd, *nodes, job = [kubelet.schedule(kind) for kind in kinds]
    for pod in (etcd, *nodes):
        pod.start()
    for pod in (etcd, *nodes):
        pod.await_probes()
    job.start()  # A real Service would keep it from pods that are not ready.
    assert job.processes["apply"].wait() == 0
    return nodes


@pytest.mark.parametrize("hooked", [True, False], ids=["as rendered", "without the hook"])
def test_deleting_a_pod_stalls_callers_only_without_tritons_hook(tmp_path, background, hooked):
    controlled = ControlledModel(tmp_path, "m")
    manifests = render(
        {
            "models": [{"name": "m", "source": str(controlled.write()), "copies": 1}],
            "apply": {"wait": True},
            "drain": {"lingerSeconds": 2},
        }
    )
    if not hooked:
        del containers(find(manifests, "Deployment"))["triton"]["lifecycle"]

    with Kubelet(tmp_path, manifests) as kubelet:
        nodes = install(kubelet)
        loaded_on = controlled.await_event("loads", 1)
        holder, peer = sorted(nodes, key=lambda pod: pod.name != loaded_on)
        with AdminClient(peer.address(8033)) as admin:
            wait_until(lambda: admin.status("m")[0].state == "ready")
            assert not any(node.unmeasured for node in admin.nodes())
        controlled.switch_on("hold-loads")

        with Traffic([peer.address(8033)], "m") as through_peer:
            with Traffic([holder.address(8033)], "m") as direct:
                through_peer.await_more()
                deletion = background(holder.delete)
                assert controlled.await_event("loads", 2) == peer.name
                assert not holder.passes("sidecar", "readinessProbe")
                assert holder.passes("sidecar", "livenessProbe")

                # The replacement cannot load, so callers either go on being answered or stall.
                enough = through_peer.requests + 200
                wait_until(lambda: through_peer.requests > enough or requests_waiting(peer))
                stalled = through_peer.requests <= enough
                assert stalled is not hooked
                assert holder.passes("triton", "livenessProbe") or not hooked

                controlled.switch_off("hold-loads")
                wait_until(lambda: direct.answers[f"{peer.name} v1"] or deletion.done())
            assert deletion.result() == {"triton": 0, "sidecar": 0}
            through_peer.await_more()

        assert set(through_peer.answers) == {f"{holder.name} v1", f"{peer.name} v1"}
        if hooked:
            assert through_peer.failures == direct.failures == []


def test_tritons_probe_fails_when_the_sidecar_asks_for_a_restart_and_not_when_it_is_down(tmp_path):
    controlled = ControlledModel(tmp_path, "m")
    controlled.switch_on("hold-loads")
    values = {
        "models": [{"name": "m", "source": str(controlled.write())}],
        "sidecar": {"extraArgs": ["--max-loads=1", "--load-timeout=2s"]},
        "drain": {"lingerSeconds": 0},
    }
    with Kubelet(tmp_path, render(values)) as kubelet:
        etcd, node, job = map(kubelet.schedule, ("StatefulSet", "Deployment", "Job"))
        for pod in (etcd, node):
            pod.start()
        node.await_probes()
        job.start()

        wait_until(lambda: not node.passes("triton", "livenessProbe"), every_s=0.2)
        assert node.get(8090, "/prestop") == (200, "drained\n")
        assert node.passes("sidecar", "readinessProbe")
        node.processes["sidecar"].kill()
        assert node.passes("triton", "livenessProbe")


def test_the_job_waits_for_a_sidecar_and_prunes_over_mutual_tls(tmp_path):
    files = issue(trustme.CA(), tmp_path / "issued", f"{NAME}.{NAMESPACE}.svc")
    paths = {"ca.crt": files.ca, "tls.crt": files.cert, "tls.key": files.key}
    contents = {key: path.read_bytes() for key, path in paths.items()}
    contents |= {"admin-token": b"for-admins", "inference-token": b"for-callers"}
    data = {key: base64.b64encode(content) for key, content in contents.items()}
    secret = {"kind": "Secret", "metadata": {"name": "mine"}, "data": data}
    values = {
        "tls": {"secret": "mine", "clientAuth": True},
        "tokens": {"secret": "mine", "requireForInference": True},
    }
    listed = [{"name": "m", "source": str(tmp_path / "m"), "copies": {"min": 0}}]

    with Kubelet(tmp_path, [secret, *render({**values, "models": listed})]) as kubelet:
        etcd, node, job = map(kubelet.schedule, ("StatefulSet", "Deployment", "Job"))
        etcd.start()
        job.start()
        apply = job.processes["apply"]
        wait_until(lambda: "cannot reach a sidecar" in apply.log.read_text())
        etcd.await_probes()
        node.start("sidecar")
        assert apply.wait() == 0
        assert "m created" in apply.log.read_text()

        kubelet.manifests = [secret, *render(values)]
        (job := kubelet.schedule("Job")).start()
        assert job.processes["apply"].wait() == 0
        assert "m deleted" in job.processes["apply"].log.read_text()

        with AdminClient(node.address(8033), "for-admins") as plain, pytest.raises(AdminError):
            plain.nodes()
