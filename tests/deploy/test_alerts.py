"""promtool fires each alert for its fault, and finds it quiet otherwise. See alert_cases.yaml."""

import json
import re

import pytest
import yaml

from tests.deploy.chart import CHART, find, render, template
from tests.deploy.prometheus import ALERTS, CASES, parsed, promtool, rules, rules_in

RULES = {rule["alert"]: rule for rule in rules()}
END = "70m"
FIRED = f'count by (alertname, namespace) (count_over_time(ALERTS{{alertstate="firing"}}[{END}]))'


def scraped(series, namespace, job="mesh"):
    """Every case is a mesh of its own in one Prometheus, so rules that mixed meshes would fail."""

    def written(name, labels):
        labels = {"instance": "a", "namespace": namespace, "job": job} | labels
        return name + "{" + ",".join(f'{key}="{value}"' for key, value in labels.items()) + "}"

    given = (CASES["usual"] | series).items()
    return [{"series": written(*parsed(name)), "values": values} for name, values in given]


def giving(query, *labels):
    samples = [{"labels": each, "value": 1} for each in labels]
    return [{"expr": query, "eval_time": END, "exp_samples": samples}]


def firing(name, case):
    rule, labels = RULES[name], {"namespace": name, "job": "mesh"} | case.get("labels", {})
    annotations = {
        key: re.sub(r"\{\{ \$labels\.(\w+) \}\}", lambda found: labels[found[1]], text)
        for key, text in (rule["annotations"] | {"summary": case["summary"]}).items()
    }
    alert = {"exp_labels": labels | rule["labels"], "exp_annotations": annotations}
    return {"eval_time": END, "alertname": name, "exp_alerts": [alert]}


def run(folder, meshes, rule_file=ALERTS, **checks):
    test = {"interval": "1m", "input_series": [each for mesh in meshes for each in mesh], **checks}
    document = {"rule_files": [str(rule_file)], "evaluation_interval": "1m", "tests": [test]}
    (folder / "tests.json").write_text(json.dumps(document))
    promtool("test", "rules", folder / "tests.json")


def test_every_alert_has_a_case_in_which_it_fires_and_one_in_which_it_is_quiet():
    assert len(RULES) == len(rules())
    assert CASES["alerts"].keys() == RULES.keys()
    for name, case in CASES["alerts"].items():
        queried = set(re.findall(r"triton_mesh_\w+", RULES[name]["expr"]))
        for series in (case["fires"], case["quiet"]):
            assert queried & {parsed(each)[0] for each in series}, name


def test_each_alert_fires_alone_for_its_fault_and_only_for_its_own_mesh(tmp_path):
    cases = CASES["alerts"].items()
    faulty = [scraped(case["fires"], name) for name, case in cases]
    beside = [scraped(case["quiet"], name, "other") for name, case in cases]
    alone = giving(FIRED, *(f'{{alertname="{name}", namespace="{name}"}}' for name in RULES))
    alerts = [firing(name, case) for name, case in cases]
    run(tmp_path, faulty + beside, alert_rule_test=alerts, promql_expr_test=alone)


def test_each_alert_is_quiet_for_what_only_resembles_its_fault(tmp_path):
    meshes = [scraped(case["quiet"], name) for name, case in CASES["alerts"].items()]
    run(tmp_path, meshes, promql_expr_test=giving(FIRED))


def test_a_rolling_upgrade_and_a_scale_down_fire_nothing(tmp_path):
    meshes = [scraped(series, name) for name, series in CASES["planned"].items()]
    run(tmp_path, meshes, promql_expr_test=giving(FIRED))


def test_a_mesh_that_has_drained_away_pages_unless_its_deployment_wants_no_pods(tmp_path):
    pod = 'pod="mesh-5d9c7b6f4-x2x7k"'
    drained = {
        "planner": "_x70",
        f"planner{{{pod}}}": "1x12 stale",
        "etcd_up": "1x12 stale",
    }
    seen = {
        'node_phase{phase="serving"}': "1x10 0x1 stale",
        'drain_late{model="m"}': "_x12 1 stale",
    }
    unseen = {'node_phase{phase="serving"}': "1x12 stale"}  # It drains between two scrapes.

    def pages(replicas, elsewhere="1x70"):
        meshes = [
            scraped(drained | drain, f"{name}-{number}")
            for name in replicas
            for number, drain in enumerate((seen, unseen))
        ]
        series = 'kube_deployment_spec_replicas{{namespace="{}-{}",deployment="{}"}}'
        meshes += [
            [{"series": series.format(name, number, deployment), "values": values}]
            for name, own in replicas.items()
            for number in (0, 1)
            for deployment, values in (("mesh", own), ("unrelated", elsewhere))
        ]
        paged = (f"{name}-{number}" for name in replicas if "pages" in name for number in (0, 1))
        alerts = (f'{{alertname="TritonMeshNoPlanner", namespace="{name}"}}' for name in paged)
        run(tmp_path, meshes, promql_expr_test=giving(FIRED, *alerts))

    pages({"pending-pages": "2x70", "uninstalled": "2x10 stale", "scaled-to-nothing": "2x10 0x59"})
    pages({"unknown-pages": "_x70", "exporter-gone-pages": "2x10 stale"}, elsewhere="1x10 stale")


def test_servers_that_never_start_page_too(tmp_path):
    fired = (f'{{alertname="TritonMesh{name}"}}' for name in ("NoServer", "TritonDown"))
    checks = giving("count by (alertname) (ALERTS)", *fired)
    run(tmp_path, [scraped({"triton_up": "0x70"}, "new")], promql_expr_test=checks)


def test_each_alert_says_whose_fault_it_is_and_names_the_model_if_that_is_at_fault():
    for name, rule in RULES.items():
        assert rule["labels"]["fault"] in ("platform", "model")
        if rule["labels"]["fault"] == "model":
            assert "model" in CASES["alerts"][name]["labels"]
            assert "$labels.model" in rule["annotations"]["summary"]


def test_each_alert_links_to_a_heading_of_the_troubleshooting_page():
    page = (CHART.parents[1] / "docs" / "troubleshooting.md").read_text()
    headings = re.findall(r"^## (.*)", page, re.MULTILINE)
    anchors = (re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)
    links = {rule["annotations"]["runbook_url"] for rule in RULES.values()}
    assert links - {f"troubleshooting.md#{anchor}" for anchor in anchors} == set()


def installed(**monitoring):
    return find(render({"monitoring": {"alerts": True, **monitoring}}), "PrometheusRule")["spec"]


def test_the_chart_installs_the_rules_as_they_are_tested():
    assert installed() == yaml.safe_load(ALERTS.read_text())


def test_values_set_the_links_the_labels_and_each_models_limit_on_latency(tmp_path):
    page = "https://docs.example/mesh/troubleshooting.md"
    document = installed(
        runbookUrl=page,
        alertLabels={"team": "ml"},
        disabledAlerts=["TritonMeshEvictingOften"],
        slowSeconds=1,
        slowSecondsByModel={"m.1": 10, "quick": 0.1},
    )
    assert RULES.keys() - {r["alert"] for r in rules_in(document)} == {"TritonMeshEvictingOften"}
    for rule in rules_in(document):
        usual = RULES[rule["alert"]]
        assert rule["labels"] == usual["labels"] | {"team": "ml"}
        anchor = usual["annotations"]["runbook_url"].partition("#")[2]
        assert rule["annotations"]["runbook_url"] == f"{page}#{anchor}"

    series = {
        f'revision_request_seconds_bucket{{model="{model}", le="{bound}"}}': values
        for model, took in {"m.1": "2.5", "mx1": "2.5", "quick": "0.25", "fine": "0.25"}.items()
        for bound, values in {"0.1": "0x70", took: "0+10x70", "+Inf": "0+10x70"}.items()
    }
    slow = giving("count by (model) (ALERTS)", '{model="mx1"}', '{model="quick"}')
    (file := tmp_path / "rules.yaml").write_text(yaml.safe_dump(document))
    run(tmp_path, [scraped(series, "serving")], file, promql_expr_test=slow)


@pytest.mark.parametrize("monitoring", [{"disabledAlerts": ["Evicting"]}, {"slowSeconds": 0}])
def test_a_mistake_in_those_values_is_refused(monitoring):
    result = template({"monitoring": {"alerts": True, **monitoring}})
    assert result.returncode != 0
    assert next(iter(monitoring)) in result.stderr
