"""What users add reaches every pool and pod, and the model folder's bounds agree.

test_chart.py has an API server check the same values.
"""

import shutil

import pytest
import yaml

from tests.deploy.chart import CHART, EXTENDED, NAME, containers, find, helm, render, template
from tests.support import release

POOLS = NAME, f"{NAME}-classical"
OWN = ("app.kubernetes.io/name", "app.kubernetes.io/instance", "app.kubernetes.io/component")


@pytest.fixture(scope="module")
def manifests():
    return render(EXTENDED)


def pod_of(manifest):
    spec = manifest.get("spec", {})
    return spec.get("jobTemplate", {"spec": spec})["spec"].get("template")


def pods(manifests):
    return {m["metadata"]["name"]: pod for m in manifests if (pod := pod_of(m))}


def test_common_labels_and_annotations_are_on_every_object_and_pod(manifests):
    assert len(pods(manifests)) == 7
    ours = [m for m in manifests if m["metadata"]["name"] != f"{NAME}-extra"]
    assert len(ours) == len(manifests) - 1
    for marked in (*ours, *pods(manifests).values()):
        assert marked["metadata"]["labels"]["team"] == "ml"
        assert marked["metadata"]["annotations"]["cost-centre"] == "7"


def test_no_label_changes_a_selector_or_what_it_finds(manifests):
    def selection(rendered):
        specs = [m.get("spec", {}) for m in rendered]
        selectors = [[s.get(key) for key in ("selector", "podSelector", "ingress")] for s in specs]
        labels = (pod["metadata"]["labels"] for pod in pods(rendered).values())
        return selectors, [[each[key] for key in OWN] for each in labels]

    clashing = dict.fromkeys(OWN, "node") | {"more": "yes"}
    values = EXTENDED | {"commonLabels": clashing}
    values["pod"] = values["pod"] | {"labels": clashing}
    values["backup"] = values["backup"] | {"podLabels": clashing}
    assert selection(render(values)) == selection(manifests)


def test_every_image_has_its_pull_policy(manifests):
    own = (c for pod in pods(manifests).values() for c in pod["spec"]["containers"])
    assert {c["name"]: c.get("imagePullPolicy") for c in own} == {
        **dict.fromkeys(("sidecar", "apply", "controller", "backup", "restore"), "Always"),
        **dict.fromkeys(("triton", "mlserver"), "Never"),
        "etcd": "IfNotPresent",
        "shipper": None,
    }


@pytest.mark.parametrize("pool", POOLS)
def test_each_pool_gets_the_containers_and_the_variables(manifests, pool):
    deployment = find(manifests, "Deployment", pool)
    server, sidecar, added = containers(deployment).values()
    first, _ = pod_of(deployment)["spec"]["initContainers"]
    assert (added["name"], first["name"]) == ("shipper", "prepare")
    assert server["envFrom"] == [{"configMapRef": {"name": "server"}}]
    assert sidecar["envFrom"] == [{"secretRef": {"name": name}} for name in ("aws", "proxy")]
    assert sidecar["securityContext"]["readOnlyRootFilesystem"] is False
    assert sidecar["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    [index] = (each for each in sidecar["env"] if each["name"] == "TRITON_MESH_PACKAGE_INDEX")
    assert index["valueFrom"] == {"secretKeyRef": {"name": "index", "key": "url"}}


@pytest.mark.parametrize("pool", POOLS)
def test_a_spread_constraint_gets_its_pools_selector_unless_it_has_one(manifests, pool):
    deployment = find(manifests, "Deployment", pool)
    hosts, zones, racks = pod_of(deployment)["spec"]["topologySpreadConstraints"]
    assert hosts["labelSelector"] == zones["labelSelector"] == deployment["spec"]["selector"]
    assert (zones["maxSkew"], zones["whenUnsatisfiable"]) == (1, "DoNotSchedule")
    assert (racks["maxSkew"], racks["labelSelector"]) == (2, {"matchLabels": {"team": "ml"}})


def test_the_network_policy_of_each_pool_admits_the_backups_pods(manifests):
    labels = pods(manifests)[f"{NAME}-backup"]["metadata"]["labels"].items()
    for pool in POOLS:
        peers = find(manifests, "NetworkPolicy", pool)["spec"]["ingress"][0]["from"]
        assert any(peer["podSelector"]["matchLabels"].items() <= labels for peer in peers)


def test_the_index_and_the_sink_stay_off_the_command_line_which_models_can_read():
    url = "https://packages.example/simple"
    sidecar = containers(find(render({"packageIndex": url, "payloadSink": url}), "Deployment"))[
        "sidecar"
    ]
    assert {"name": "TRITON_MESH_PAYLOAD_SINK", "value": url} in sidecar["env"]
    assert {"name": "TRITON_MESH_PACKAGE_INDEX", "value": url} in sidecar["env"]
    assert url not in " ".join(sidecar["args"])


def ephemeral(kind, size):
    return {"resources": {"limits": {"memory": "8Gi"}} | {kind: {"memory": "8Gi", **size}}}


def test_the_volume_the_request_and_the_sidecars_limits_agree_in_each_pool():
    claim = {"volumeClaimTemplate": {"spec": {"resources": {"requests": {"storage": "10Gi"}}}}}
    limit, some = {"diskLimit": "20Gi"}, {"ephemeral-storage": "11Gi"}
    claimed = {"modelFolder": {"ephemeral": claim}}
    cases = {  # Values; and then the volume's limit, the request and --disk-limit.
        "none": ({}, (None, None, None)),
        "given": ({"storage": limit}, ("20Gi", "21504Mi", "18432Mi")),
        "mlserver": (
            {"storage": {"diskLimit": "100Gi"}, "runtime": "mlserver"},
            ("100Gi", "103424Mi", "92160Mi"),
        ),
        "requested": (
            {"storage": limit, "triton": ephemeral("requests", some)},
            ("20Gi", "10240Mi", "18432Mi"),
        ),
        # With no storage.diskLimit, models may have all that the kubelet allows.
        "sized": (
            {"storage": {"modelFolder": {"emptyDir": {"sizeLimit": "10Gi"}}}},
            ("10Gi", None, "10240Mi"),
        ),
        "limited": ({"triton": ephemeral("limits", some)}, (None, None, "11264Mi")),
        "claimed": ({"storage": claimed, "triton": ephemeral("limits", some)}, (None, None, None)),
        "both": ({"storage": claimed | {"diskLimit": "10Gi"}}, (None, None, "9216Mi")),
    }
    manifests = render({"pools": {name: values for name, (values, _) in cases.items()}})
    for name, (_, expected) in cases.items():
        deployment = find(manifests, "Deployment", f"{NAME}-{name}")
        sidecar = containers(deployment)["sidecar"]
        flags = dict(flag.partition("=")[::2] for flag in sidecar["args"])
        assert expected == (
            pod_of(deployment)["spec"]["volumes"][0].get("emptyDir", {}).get("sizeLimit"),
            sidecar["resources"]["requests"].get("ephemeral-storage"),
            flags.get("--disk-limit"),
        ), name
        assert "--disk-cache" not in flags  # It would override the user's variable.


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"packageIndex": "https://me:secret@packages.example"}, "packageIndexSecret"),
        ({"payloadSink": "https://me:secret@sink.example"}, "payloadSinkSecret"),
        ({"backup": {"enabled": True}}, "needs backup.existingClaim"),
        (
            {
                "storage": {"diskLimit": "20Gi"},
                "pools": {"a": {"triton": ephemeral("limits", {"ephemeral-storage": "20Gi"})}},
            },
            "pools.a: storage.diskLimit is more than the containers' limits",
        ),
    ],
)
def test_values_that_contradict_one_another_are_refused(values, complaint):
    result = template(values)
    assert result.returncode != 0
    assert complaint in result.stderr


def test_a_typo_in_any_extension_is_refused_by_name():
    result = template(
        {
            "triton": {"imagePullPolicy": "always"},
            "sidecar": {"envFrom": [{"secretref": {}}], "securityContext": {"runAsUser": 1000}},
            "pools": {"a": {"pod": {"topologySpreadConstraints": [{"topologykey": "zone"}]}}},
            "pod": {"extraContainers": [{"name": "a", "image": "a", "volumeMount": []}]},
            "backup": {"kept": 3, "schedule": "hourly"},
            "storage": {"diskLimit": "20GB"},
        }
    )
    typos = "imagePullPolicy secretref runAsUser topologykey volumeMount kept schedule diskLimit"
    assert [typo for typo in typos.split() if typo not in result.stderr] == []


def test_the_last_releases_defaults_still_render_as_an_upgrade_that_reuses_them_would(tmp_path):
    last = release.checked_out(release.LAST, tmp_path / "last") / "deploy" / "chart"
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(last / "values.yaml", chart)
    values = {"monitoring": {"alerts": True}, "autoscaling": {"enabled": True}}
    result = helm("template", NAME, chart, "--kube-version=1.30.0", values=values)
    assert result.returncode == 0, result.stderr
    reused = [manifest for manifest in yaml.safe_load_all(result.stdout) if manifest]
    assert pods(reused) == pods(render(values))


def test_a_name_of_your_own_is_in_every_name_and_address():
    rendered = render(EXTENDED | {"fullnameOverride": "mine", "extraObjects": []})
    assert all(manifest["metadata"]["name"].startswith("mine") for manifest in rendered)
    sidecar = containers(find(rendered, "Deployment", "mine"))["sidecar"]
    assert "--etcd=http://mine-etcd:2379" in sidecar["args"]
