"""The chart spreads its pods over zones, and tells each sidecar its own."""

import pytest
import yaml

from tests.deploy.chart import CHART, NAME, POOLS, containers, find, helm, render

ZONE, HOST = "topology.kubernetes.io/zone", "kubernetes.io/hostname"


def pod_of(manifests):
    return find(manifests, "Deployment", NAME)["spec"]["template"]["spec"]


def kinds(manifests):
    return {manifest["kind"] for manifest in manifests}


def test_every_pool_prefers_other_zones_and_hosts_and_insists_on_neither():
    for deployment in (each for each in render(POOLS) if each["kind"] == "Deployment"):
        if "sidecar" not in containers(deployment):
            continue
        pod, selector = deployment["spec"]["template"]["spec"], deployment["spec"]["selector"]
        spread = pod["topologySpreadConstraints"]
        assert [each["topologyKey"] for each in spread] == [HOST, ZONE]
        assert {each["whenUnsatisfiable"] for each in spread} == {"ScheduleAnyway"}
        assert all(each["labelSelector"] == selector for each in spread)
        [[apart]] = pod["affinity"]["podAntiAffinity"].values()
        assert apart["podAffinityTerm"] == {"topologyKey": HOST, "labelSelector": selector}


def test_only_an_init_container_has_a_token_and_it_may_only_list_the_namespaces_endpoints():
    manifests = render()
    pod = pod_of(manifests)
    [token] = (volume["name"] for volume in pod["volumes"] if "projected" in volume)
    everyone = pod["initContainers"] + pod["containers"]
    having = [c["name"] for c in everyone if token in (m["name"] for m in c["volumeMounts"])]
    assert having == ["find-zone"] and pod["automountServiceAccountToken"] is False
    [rule] = find(manifests, "Role")["rules"]
    assert (rule["resources"], rule["verbs"]) == (["endpointslices"], ["list"])
    assert "ClusterRole" not in kinds(manifests)


def test_from_kubernetes_1_35_the_zone_is_the_pods_own_label():
    rendered = helm("template", NAME, CHART, "--kube-version=v1.35.2-gke.1").stdout
    manifests = list(filter(None, yaml.load_all(rendered, yaml.CSafeLoader)))
    pod = pod_of(manifests)
    [[item]] = (each["downwardAPI"]["items"] for each in pod["volumes"] if "downwardAPI" in each)
    assert item["fieldRef"]["fieldPath"] == f"metadata.labels['{ZONE}']"
    assert "initContainers" not in pod and "Role" not in kinds(manifests)


@pytest.mark.parametrize(
    ("values", "keys"),
    [
        ({"zoneFrom": "none"}, [HOST]),
        (
            {
                "sidecar": {"labels": {"zone": "a"}},
                "pod": {"topologySpreadConstraints": [{"topologyKey": "rack"}]},
            },
            [HOST, "rack"],
        ),
    ],
)
def test_a_users_own_values_win(values, keys):
    manifests = render(values)
    pod = pod_of(manifests)
    assert [each["topologyKey"] for each in pod["topologySpreadConstraints"]] == keys
    assert not {"initContainers", "affinity"} & pod.keys() and "Role" not in kinds(manifests)
    assert "ZONE" not in str(pod["containers"])
