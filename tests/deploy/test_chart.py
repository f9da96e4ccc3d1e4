"""Helm and a real kube-apiserver accept the chart, and it derives what the drain depends on."""

import json
import re
import subprocess
import sys
from importlib.metadata import version

import pytest
import typer
import yaml

from tests.deploy.apiserver import ApiServer
from tests.deploy.chart import (
    CHART,
    EXTENDED,
    NAME,
    NAMESPACE,
    POOLS,
    containers,
    find,
    helm,
    render,
    start_script,
    template,
)
from tests.support import release
from triton_mesh.commands.cli import build

MANUAL = CHART.parents[1] / "docs" / "kubernetes.md"
RUN = typer.main.get_command(build()).commands["run"]
GPU = {"limits": {"memory": "32Gi", "nvidia.com/gpu": 1}}
SELECTING = {
    "deployments": "/apis/apps/v1",
    "services": "/api/v1",
    "poddisruptionbudgets": "/apis/policy/v1",
    "networkpolicies": "/apis/networking.k8s.io/v1",
}
CONFIGURATIONS = {
    "defaults": {},
    "the manual's": yaml.safe_load(re.search(r"```yaml\n(.*?)```", MANUAL.read_text(), re.S)[1]),
    "no spare GPU": {
        "triton": {"resources": GPU, "gpuMemory": "20Gi"},
        "storage": {"claims": ["models"]},
        "rollingUpdate": {"surge": False},
        "etcd": {"bundled": {"volumeSize": "2Gi", "storageClass": "fast"}},
        "pod": {
            "spread": "DoNotSchedule",
            "nodeSelector": {"gpu": "a100"},
            "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
            "runtimeClassName": "nvidia",
        },
    },
    "every secret": {
        "etcd": {
            "endpoints": ["https://etcd-0:2379", "https://etcd-1:2379"],
            "tlsSecret": "etcd-tls",
            "clientCertificate": True,
            "loginSecret": "etcd-login",
        },
        "tokens": {"secret": "tokens", "requireForInference": True, "ownersSecret": "teams"},
        "tls": {"secret": "mesh-tls", "clientAuth": True},
        "storage": {"keysSecret": "keys", "envSecret": "aws", "allowedSources": ["s3://models"]},
        "service": {"type": "LoadBalancer", "rest": True, "annotations": {"internal": "true"}},
        "serviceAccount": {"annotations": {"role": "reader"}},
        "monitoring": {"podMonitor": True, "alerts": True, "dashboard": True, "labels": {"a": "b"}},
    },
    "in ModelMesh's place": {
        "controller": {"enabled": True, "installDefinitions": True, "onDemand": True},
        "autoscaling": {"enabled": True},
        "service": {"modelMesh": {"enabled": True}, "ipFamilyPolicy": "PreferDualStack"},
        "tls": {"secret": "mesh-tls"},
        "ipv6": True,
        "istio": {"enabled": True},
        "apply": {"podLabels": {"team": "ml"}, "podAnnotations": {"note": "any"}},
        "etcd": {"bundled": {"podLabels": {"team": "ml"}, "podAnnotations": {"note": "any"}}},
    },
    "four pools": POOLS,
    "every extension": EXTENDED,
    "only MLServer": {
        "runtime": "mlserver",
        "mlserver": {"env": [{"name": "HOME", "value": "/tmp/home"}], "parallelWorkers": 0},
    },
    "pools with everything on": POOLS
    | {
        "autoscaling": {"enabled": True},
        "istio": {"enabled": True},
        "monitoring": {"podMonitor": True},
    },
    "additions": {
        "triton": {
            "extraArgs": ["--log-verbose=1"],
            "env": [{"name": "A", "value": "1"}],
            "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        },
        "sidecar": {
            "labels": {"zone": "a"},
            "extraArgs": ["--max-loads=8"],
            "env": [{"name": "A", "value": "1"}],
            "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        },
        "pod": {
            "labels": {"team": "ml"},
            "annotations": {"note": "any"},
            "volumes": [{"name": "shared", "persistentVolumeClaim": {"claimName": "models"}}],
            "imagePullSecrets": [{"name": "registry"}],
        },
        "storage": {"modelFolder": {"emptyDir": {"sizeLimit": "200Gi"}}},
        "serviceAccount": {"name": "mine"},
        "networkPolicy": {"enabled": False},
        "disruptionBudget": {"maxUnavailable": "10%"},
    },
}


@pytest.fixture(scope="module")
def apiserver(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("kubernetes")).running() as server:
        yield server


def sidecar_flags(manifests):
    arguments = containers(find(manifests, "Deployment", NAME))["sidecar"]["args"]
    return dict(argument.partition("=")[::2] for argument in arguments[1:])


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_helm_the_apiserver_and_the_sidecar_accept_each_configuration(apiserver, name):
    lint = helm("lint", "--strict", CHART, values=CONFIGURATIONS[name])
    assert lint.returncode == 0, lint.stdout

    manifests = render(CONFIGURATIONS[name])
    for manifest in manifests:
        assert apiserver.objections(manifest) == []

    options = RUN.params
    assert sidecar_flags(manifests).keys() <= {flag for option in options for flag in option.opts}
    sidecar = containers(find(manifests, "Deployment", NAME))["sidecar"]
    variables = {variable["name"] for variable in sidecar["env"]}
    assert {v for v in variables if v.startswith("TRITON_MESH_")} <= {o.envvar for o in options}
    assert "TRITON_MESH_ADMIN_TOKEN" in variables


def test_the_apiserver_accepts_a_pod_that_reads_its_zone_from_its_label(apiserver):
    assert apiserver.objections(find(render({"zoneFrom": "podLabel"}), "Deployment")) == []


def test_a_pod_finds_its_zone_among_the_services_endpoints(apiserver, tmp_path):
    zones = {"other": {"zone": "west"}, "zoned": {"zone": "east"}, "plain": {}}
    endpoints = [
        {"addresses": ["192.0.2.1"], "conditions": {"ready": False}, "targetRef": {"uid": uid}}
        | zone
        for uid, zone in zones.items()
    ]
    about = {"name": "zones", "labels": {"kubernetes.io/service-name": NAME}}
    kind = {"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4"}
    apiserver.create(kind | {"metadata": about, "endpoints": endpoints})
    [finder] = find(render(), "Deployment")["spec"]["template"]["spec"]["initContainers"]
    variables = apiserver.as_in_a_pod(tmp_path)
    for uid, zone in (("zoned", "east"), ("plain", "")):
        given = finder["args"][0], uid, tmp_path, tmp_path / uid
        command = sys.executable, *finder["command"][1:], *given
        assert subprocess.check_output(command, env=variables, timeout=60) == b""
        assert (tmp_path / uid).read_text() == zone


def test_the_dry_run_objects_to_a_misspelt_field_and_to_a_privileged_pod(apiserver):
    deployment = find(render(), "Deployment")
    triton = containers(deployment)["triton"]
    del triton["securityContext"]
    assert "restricted" in apiserver.objections(deployment)[0]
    triton["lifeCycle"] = triton.pop("lifecycle")
    assert "unknown field" in apiserver.objections(deployment)[0]


def bundled_etcd_after(apiserver, name, command, chart=CHART, **bundled):
    """Returns the StatefulSet's spec, and the claim that holds its data or None."""
    values = {"etcd": {"bundled": bundled}}
    arguments = (command, name, chart, "--no-hooks")
    result = helm(*arguments, values=values, kubeconfig=apiserver.kubeconfig)
    assert result.returncode == 0, result.stderr

    def read(api, kind, called):
        return json.loads(apiserver.call("GET", f"{api}/namespaces/{NAMESPACE}/{kind}/{called}")[1])

    etcd = read("/apis/apps/v1", "statefulsets", f"{name}-triton-mesh-etcd")["spec"]
    if claims := etcd.get("volumeClaimTemplates"):
        return etcd, claims[0]
    [volume] = etcd["template"]["spec"]["volumes"]
    claim = volume.get("persistentVolumeClaim")
    return etcd, claim and read("/api/v1", "persistentvolumeclaims", claim["claimName"])


def test_a_new_bundled_etcd_gets_a_volume_and_keeps_it(apiserver):
    installed, claim = bundled_etcd_after(apiserver, "fresh", "install")
    assert claim["spec"]["resources"]["requests"] == {"storage": "4Gi"}
    assert bundled_etcd_after(apiserver, "fresh", "upgrade")[0] == installed


@pytest.mark.parametrize("size", ["", "1Gi"])
def test_an_upgrade_restarts_the_bundled_etcd_only_when_told_to(apiserver, tmp_path, size):
    last = release.checked_out(release.LAST, tmp_path) / "deploy" / "chart"
    name = f"volume{size.lower()}"
    installed, _ = bundled_etcd_after(apiserver, name, "install", last, volumeSize=size)
    assert bundled_etcd_after(apiserver, name, "upgrade", volumeSize=size)[0] == installed

    _, claim = bundled_etcd_after(apiserver, name, "upgrade", volumeSize=size, persistent=True)
    assert claim["spec"]["resources"]["requests"] == {"storage": size or "4Gi"}


def test_the_bundled_etcd_can_do_without_a_volume():
    manifests = render({"etcd": {"bundled": {"persistent": False}}})
    assert "PersistentVolumeClaim" not in {manifest["kind"] for manifest in manifests}
    volumes = find(manifests, "StatefulSet")["spec"]["template"]["spec"]["volumes"]
    assert volumes == [{"name": "data", "emptyDir": {}}]


def test_adding_pools_to_the_last_release_keeps_what_runs_and_selects_it(apiserver, tmp_path):
    def selectors_after(command, chart, values):
        arguments = (command, "grown", chart, "--no-hooks")
        result = helm(*arguments, values=values, kubeconfig=apiserver.kubeconfig)
        assert result.returncode == 0, result.stderr
        found, own = {}, "app.kubernetes.io/instance=grown"
        for kind, api in SELECTING.items():
            path = f"{api}/namespaces/{NAMESPACE}/{kind}?labelSelector={own}"
            for each in json.loads(apiserver.call("GET", path)[1])["items"]:
                selector = each["spec"].get("selector") or each["spec"]["podSelector"]
                found[kind, each["metadata"]["name"]] = each["metadata"]["uid"], selector
        return found

    last = release.checked_out(release.LAST, tmp_path) / "deploy" / "chart"
    before, after = selectors_after("install", last, {}), selectors_after("upgrade", CHART, POOLS)
    assert {kind for kind, _ in before} == SELECTING.keys()
    for (kind, name), (uid, selector) in before.items():
        assert after[kind, name][0] == uid
        if kind == "services":  # It must go on selecting the old pods.
            assert after[kind, name][1].items() <= selector.items()
        else:
            assert after[kind, name][1] == selector
    assert ("deployments", "grown-triton-mesh-vllm") in after


def test_an_upgrade_keeps_the_generated_tokens(apiserver):
    def tokens_after(command, values):
        arguments = (command, "kept", CHART, "--no-hooks")
        result = helm(*arguments, values=values, kubeconfig=apiserver.kubeconfig)
        assert result.returncode == 0, result.stderr
        path = f"/api/v1/namespaces/{NAMESPACE}/secrets/kept-triton-mesh-tokens"
        return json.loads(apiserver.call("GET", path)[1])["data"]

    first = tokens_after("install", {})
    assert first["admin-token"] != first["inference-token"]
    assert tokens_after("upgrade", {"replicas": 4}) == first


@pytest.mark.parametrize(
    "at_first", [{}, {"autoscaling": {"enabled": True}}], ids=["fixed", "auto"]
)
def test_an_upgrade_leaves_an_autoscaled_deployment_at_its_size(apiserver, at_first):
    name = f"triton-mesh-{len(at_first)}"
    path = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/{name}/scale"

    def size_after(command, values):
        arguments = (command, name, CHART, "--no-hooks")
        result = helm(*arguments, values=values, kubeconfig=apiserver.kubeconfig)
        assert result.returncode == 0, result.stderr
        return json.loads(apiserver.call("GET", path)[1])

    size_after("install", at_first)
    scale = size_after("upgrade", {"autoscaling": {"enabled": True}})
    assert scale["spec"]["replicas"] == (1 if at_first else 3)
    assert apiserver.call("PUT", path, scale | {"spec": {"replicas": 5}})[0] == 200
    assert size_after("upgrade", {"autoscaling": {"enabled": True}})["spec"]["replicas"] == 5


def test_a_teams_controller_has_its_owners_token_and_not_the_admins():
    team = {"enabled": True, "owner": "ads", "tokenSecret": "ads-token", "meshNamespace": "mesh"}
    manifests = render({"controller": team, "tls": {"secret": "tls"}})
    controller = containers(find(manifests, "Deployment", f"{NAME}-controller"))["controller"]
    assert {"--owner=ads", f"--server={NAME}.mesh:8033"} <= set(controller["args"])
    given = {each["name"].removeprefix("TRITON_MESH_"): each for each in controller["env"]}
    assert given["OWNER_TOKEN"]["valueFrom"]["secretKeyRef"]["name"] == "ads-token"
    assert given["TLS_SERVER_NAME"]["value"] == f"{NAME}.mesh.svc"
    assert "ADMIN_TOKEN" not in given
    assert (
        "needs controller.tokenSecret"
        in template({"controller": team | {"tokenSecret": ""}}).stderr
    )


@pytest.mark.parametrize(
    ("values", "resources"),
    [
        ({"controller": {"enabled": True}}, "inferenceservices predictors"),
        ({"autoscaling": {"enabled": True}}, "deployments pods"),
    ],
)
def test_the_controller_has_only_the_rights_for_what_is_turned_on(values, resources):
    rules = find(render(values), "Role", f"{NAME}-controller")["rules"]
    named = {resource.partition("/")[0] for rule in rules for resource in rule["resources"]}
    assert named == {"events", *resources.split()}


@pytest.mark.parametrize(("surge", "steps"), [(True, (1, 0)), (False, (0, 1))])
def test_the_grace_period_and_the_pace_of_an_update_follow_from_the_drain(surge, steps):
    drain = {"timeoutSeconds": 900, "lingerSeconds": 20}
    manifests = render({"drain": drain, "rollingUpdate": {"surge": surge}})
    spec, flags = find(manifests, "Deployment")["spec"], sidecar_flags(manifests)
    assert (flags["--drain-timeout"], flags["--drain-linger"]) == ("900s", "20s")
    assert spec["template"]["spec"]["terminationGracePeriodSeconds"] == 935
    assert spec["minReadySeconds"] == 935
    assert spec["progressDeadlineSeconds"] > 2 * 935
    update = spec["strategy"]["rollingUpdate"]
    assert (update["maxSurge"], update["maxUnavailable"]) == steps


@pytest.mark.parametrize(
    ("limits", "memory", "gpu_memory"),
    [
        ({"memory": "11Gi"}, "8704Mi", "0"),
        ({"memory": "1.5Gi", "nvidia.com/gpu": 0}, "435Mi", "0"),
        ({"memory": "200G", "nvidia.com/gpu": "2"}, "161254Mi", None),
    ],
)
def test_capacity_follows_from_tritons_limits(limits, memory, gpu_memory):
    flags = sidecar_flags(render({"triton": {"resources": {"limits": limits}}}))
    assert (flags["--memory"], flags.get("--gpu-memory")) == (memory, gpu_memory)
    assert ("--min-gpus" in flags) is (gpu_memory is None)


@pytest.mark.parametrize(
    ("values", "shared"),
    [
        ({}, True),
        ({"pod": {"securityContext": {"runAsUser": 2000000}}}, True),
        ({"pod": {"securityContext": {"runAsUser": None}}}, False),
        ({"pod": {"securityContext": {"fsGroup": None}}}, False),
        ({"triton": {"measureMemory": False}}, False),
    ],
)
def test_processes_are_shared_only_between_different_users(values, shared):
    deployment = find(render(values), "Deployment")
    pod = deployment["spec"]["template"]["spec"]
    users = {
        {**pod["securityContext"], **container["securityContext"]}.get("runAsUser")
        for container in containers(deployment).values()
    }
    assert (pod.get("shareProcessNamespace", False), len(users)) == (shared, 1 + shared)


@pytest.mark.parametrize(
    ("in_image", "given", "preloaded"),
    [(True, None, "libtcmalloc.so.4"), (False, None, ""), (True, "", "")],
)
def test_tcmalloc_is_preloaded_where_the_image_has_it(tmp_path, in_image, given, preloaded):
    command = start_script(containers(find(render(), "Deployment"))["triton"], tmp_path)
    (tmp_path / "x86_64-linux-gnu").mkdir()
    if in_image:
        (tmp_path / "x86_64-linux-gnu" / "libtcmalloc.so.4").touch()
    environment = {} if given is None else {"LD_PRELOAD": given}
    command += ["sh", "-c", 'echo "$LD_PRELOAD"']
    shown = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    assert shown.splitlines()[-1].rpartition("/")[2] == preloaded


def test_no_pod_gets_variables_from_services():
    pods = [m["spec"]["template"]["spec"] for m in render() if "template" in m.get("spec", {})]
    assert [pod["enableServiceLinks"] for pod in pods] == [False] * 3


def test_empty_lists_of_callers_admit_only_the_meshs_own_pods():
    manifests = render({"networkPolicy": {"clients": [], "observers": []}})
    [rule] = find(manifests, "NetworkPolicy", "triton-mesh")["spec"]["ingress"]
    pods = [find(manifests, kind)["spec"]["template"] for kind in ("Deployment", "Job")]
    admitted = [peer["podSelector"]["matchLabels"] for peer in rule["from"]]
    assert admitted == [pod["metadata"]["labels"] for pod in pods]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"replica": 2}, "replica"),
        ({"models": [{"name": "m"}]}, "source"),
        ({"triton": {"resources": {"limits": {"memory": None}}}}, "memory"),
        ({"triton": {"sharedMemory": "8Gi"}}, "leaves no memory for models"),
        ({"sidecar": {"extraArgs": ["--drain-timeout=1h"]}}, "extraArgs"),
        ({"replicas": 1, "rollingUpdate": {"surge": False}}, "nowhere to drain to"),
        ({"autoscaling": {"enabled": True, "minReplicas": 9}}, "below minReplicas"),
        ({"pools": {"a": {"autoscaling": {"enabled": True}}}}, "pools.a: autoscaling.maxReplicas"),
        ({"pools": {"a": {"rollingUpdate": {"surge": False}}}}, "pools.a: A single pod"),
        ({"pools": {"a": {"triton": {"resources": {"limits": {}}}}}}, "memory"),
        ({"pools": {"a": {"etcd": {}}}}, "etcd"),
        ({"pools": {"controller": {}}}, "controller"),
        ({"pools": {"a": {"mlserver": {"image": "mine"}}}}, "Add runtime: mlserver."),
        ({"runtime": "mlserver", "pools": {"a": {"triton": {"image": "i"}}}}, "runtime: triton."),
        ({"runtime": "mlserver", "mlserver": None}, "--reset-then-reuse-values"),
        ({"runtime": "mlserver", "mlserver": {"parallelWorkers": 16}}, "leaves no memory"),
        ({"mlserver": {"env": [{"name": "MLSERVER_HOST", "value": "0.0.0.0"}]}}, "env"),
        ({"service": {"ipFamilies": ["IPv6"]}}, "needs ipv6"),
        ({"tls": {"clientAuth": True}}, "needs tls.secret"),
        ({"etcd": {"endpoints": ["http://etcd:2379"], "tlsSecret": "s"}}, "needs https://"),
    ],
)
def test_values_that_cannot_work_are_refused(values, complaint):
    result = template(values)
    assert result.returncode != 0
    assert complaint in result.stderr


def test_the_chart_names_this_release_of_the_sidecar():
    image = containers(find(render(), "Deployment"))["sidecar"]["image"]
    assert image == f"triton-mesh:{version('triton-mesh')}"
