"""The chart makes a Deployment for each pool, and tells each sidecar what its Triton has."""

import subprocess

import pytest
import typer

from sidecar.runtimes.triton import installed
from tests.deploy.chart import NAME, POOLS, containers, find, render, start_script
from triton_mesh.commands.cli import build

NAMES = [NAME, f"{NAME}-classical", f"{NAME}-trtllm", f"{NAME}-vllm"]


@pytest.fixture(scope="module")
def manifests():
    return render(POOLS | {"istio": {"enabled": True}, "monitoring": {"podMonitor": True}})


def pools_chosen(manifests, selector):
    def is_chosen(name):
        labels = find(manifests, "Deployment", name)["spec"]["template"]["metadata"]["labels"]
        return selector["matchLabels"].items() <= labels.items()

    return list(filter(is_chosen, NAMES))


def test_each_pool_has_its_own_settings_and_inherits_the_rest(manifests):
    main, _, trtllm, vllm = (find(manifests, "Deployment", name) for name in NAMES)
    assert [each["spec"].get("replicas") for each in (main, trtllm, vllm)] == [2, 1, None]
    assert containers(vllm)["triton"]["image"].endswith("-vllm-python-py3")
    assert "nodeSelector" not in main["spec"]["template"]["spec"]
    assert vllm["spec"]["template"]["spec"]["nodeSelector"] == {
        "nvidia.com/gpu.product": "NVIDIA-L40S"
    }
    usual, own = (set(containers(each)["sidecar"]["args"]) for each in (main, vllm))
    assert own - usual == {
        "--pool=vllm",
        "--label=pool=vllm",
        "--memory=26982Mi",
        "--min-gpus=1",
        "--drain-timeout=900s",
    }


def test_a_setting_of_a_pool_replaces_the_main_pools_even_with_nothing():
    top = {"pod": {"nodeSelector": {"a": "b"}}, "sidecar": {"labels": {"a": "b"}}}
    own = {"pod": {"nodeSelector": {}}, "sidecar": {"labels": {"c": "d"}}, "replicas": 0}
    own["triton"] = {"restartWhenStuck": False}
    pool = find(render(top | {"pools": {"x": own}}), "Deployment", f"{NAME}-x")
    flags = containers(pool)["sidecar"]["args"]
    assert [flag for flag in flags if flag.startswith(("--label", "--restart"))] == ["--label=c=d"]
    assert "nodeSelector" not in pool["spec"]["template"]["spec"]
    assert pool["spec"]["replicas"] == 0


@pytest.mark.parametrize("name", NAMES)
def test_a_pools_objects_select_only_its_pods_and_admit_every_pool(manifests, name):
    for kind in ("Deployment", "PodDisruptionBudget", "PeerAuthentication"):
        assert pools_chosen(manifests, find(manifests, kind, name)["spec"]["selector"]) == [name]
    policy = find(manifests, "NetworkPolicy", name)["spec"]
    assert pools_chosen(manifests, policy["podSelector"]) == [name]
    for guarded in (policy, find(manifests, "NetworkPolicy", f"{NAME}-etcd")["spec"]):
        peers = (peer["podSelector"] for peer in guarded["ingress"][0]["from"])
        assert [pool for peer in peers for pool in pools_chosen(manifests, peer)] == NAMES


def test_one_monitor_scrapes_every_pool(manifests):
    assert pools_chosen(manifests, find(manifests, "PodMonitor")["spec"]["selector"]) == NAMES


def test_the_services_select_the_nodes_of_every_pool_and_no_other_pod(manifests):
    pods = [(m["metadata"]["name"], m.get("spec", {}).get("template")) for m in manifests]
    for service in (NAME, f"{NAME}-headless"):
        selector = find(manifests, "Service", service)["spec"]["selector"].items()
        chosen = [
            name for name, pod in pods if pod and selector <= pod["metadata"]["labels"].items()
        ]
        assert sorted(chosen) == NAMES


def test_the_controller_may_scale_only_the_pools_that_ask_for_it(manifests):
    [rule] = (
        r for r in find(manifests, "Role", f"{NAME}-controller")["rules"] if "resourceNames" in r
    )
    assert rule["resourceNames"] == [f"{NAME}-classical", f"{NAME}-vllm"]
    pod = find(manifests, "Deployment", f"{NAME}-controller")
    arguments = containers(pod)["controller"]["args"][1:]
    command = typer.main.get_command(build()).commands["controller"]
    given = command.make_context("controller", arguments).params
    assert given["scale"] == ""
    assert [*given["scale_pool"]] == [f"classical:{NAME}-classical:2:6", f"vllm:{NAME}-vllm:1:4"]


@pytest.mark.parametrize(
    ("gpus", "environment", "orchestrator"),
    [(1, {}, ""), (2, {}, "1"), (2, {"TRTLLM_ORCHESTRATOR": "0"}, "0")],
)
def test_the_sidecar_reads_what_tritons_container_notes(tmp_path, gpus, environment, orchestrator):
    for name in ("python", "tensorrtllm"):
        (tmp_path / "backends" / name).mkdir(parents=True)
    triton = {
        "resources": {"limits": {"memory": "8Gi", "nvidia.com/gpu": gpus}},
        "extraArgs": ["--backend-directory", str(tmp_path / "backends"), "--log-verbose=1"],
    }
    deployment = find(render({"triton": triton}), "Deployment")
    command = start_script(containers(deployment)["triton"], tmp_path)
    command += ["printenv", "TRTLLM_ORCHESTRATOR"]
    shown = subprocess.run(command, env=environment, capture_output=True, text=True).stdout

    assert shown.strip() == orchestrator
    assert installed.formats(None, tmp_path) == ("ensemble", "python", "tensorrtllm")
    assert installed.orchestrator(None, tmp_path) == orchestrator
