"""Real sidecars export what the alerts and the dashboard query, and tell whose fault an error is.

Their Tritons are started by the chart's own lines.
"""

import json
import re
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import tritonclient.grpc as triton
import yaml
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from mesh.spec import RetryPolicy
from tests.deploy.chart import containers, find, render, start_script
from tests.deploy.prometheus import CASES, DASHBOARD, dashboard_queries, parsed, promtool, rules
from tests.support.controlled_models import DECOUPLED
from tests.support.harness import Mesh, samples
from tests.support.stateful import Connection, request
from triton_mesh.commands.local import traffic
from triton_mesh.commands.local.process import wait_until

FROM_THE_SCRAPE = {"namespace", "job", "instance"}
NAMES = {"model", "revision", "node_id"}  # Their values are the user's.


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    """The first node holds every copy, and the second forwards to it."""
    with Mesh(tmp_path_factory.mktemp("mesh")).checked() as mesh:
        container = containers(find(render(), "Deployment"))["triton"]
        other = mesh.prepare()
        mesh.wrap_tritons(*start_script(container, mesh.folder))
        log = f"--triton-log={mesh.folder}/server.log"
        holder = mesh.prepare("--label=holds=yes", "--disk-limit=1Gi", log)
        mesh.nodes.reverse()
        mesh.start_etcd()
        mesh.start_nodes(holder, other)
        usual, talks, broken, huge = map(mesh.controlled, ("m", "talks", "broken", "huge"))
        talks.write(config=DECOUPLED)
        broken.write(broken=True)
        mesh.apply(broken.spec(retry=RetryPolicy(1)), huge.spec(memory_bytes=2**50))
        mesh.deploy(*(each.spec(node_labels=("holds=yes",)) for each in (usual, talks)))
        mesh.await_state("broken", "failed")
        mesh.await_state("huge", "blocked")
        yield mesh


@pytest.fixture(scope="module")
def scraped(mesh):
    holder = mesh.nodes[0]
    mesh.ask("m")
    with Connection(holder.address) as connection:
        send, replies = connection.stream()
        send(request("talks", 1, send=1))
        send(None)
        assert list(replies)
    for late in ("nodes_wanted", "copy_memory_bytes"):
        wait_until(partial(samples, holder, f"triton_mesh_{late}"))
    return holder.get("/metrics")[1]


@pytest.fixture(scope="module")
def exported(scraped):
    """Returns a check that some series of a metric has these labels."""
    found = [s for family in text_string_to_metric_families(scraped) for s in family.samples]

    def check(name, labels, present=()):
        series = [each.labels for each in found if each.name in (name, f"{name}_total")]
        assert series, f"{name} is not exported"
        assert {*labels, *present} - FROM_THE_SCRAPE <= series[0].keys(), name
        for label in labels.keys() - FROM_THE_SCRAPE - NAMES:
            assert set(labels[label].split("|")) <= {each[label] for each in series}, name

    return check


def test_promtool_accepts_what_a_sidecar_exports(scraped):
    own, tritons = scraped.split("# HELP nv_", 1)  # Whose names break Prometheus' conventions.
    promtool("check", "metrics", stdin=own)
    assert list(text_string_to_metric_families(f"# HELP nv_{tritons}"))


def test_a_sidecar_exports_every_metric_and_label_that_is_queried(exported):
    for query in (*dashboard_queries(), *(rule["expr"] for rule in rules())):
        # Each metric is taken with the grouping that comes last before it.
        parts = re.findall(r"by \((.*?)\)|((?:triton_mesh|nv)_\w+)(?:\{(.*?)\})?", query)
        assert any(name for _, name, _ in parts), query
        grouped_by = []
        for grouping, name, matchers in parts:
            if name:
                exported(name, dict(re.findall(r'(\w+)[=!~]+"(.*?)"', matchers)), grouped_by)
            grouped_by = re.findall(r"\w+", grouping)


def test_a_sidecar_exports_every_series_that_the_alerts_are_tested_with(exported):
    cases = [case[kind] for case in CASES["alerts"].values() for kind in ("fires", "quiet")]
    for case in (*cases, CASES["usual"], *CASES["planned"].values()):
        for series in case:
            exported(*parsed(series))


def counted(node, name, *labels):
    found = samples(node, f"triton_mesh_{name}")
    return {tuple(each.labels[key] for key in labels): each.value for each in found if each.value}


def test_errors_are_counted_by_whose_fault_they_are_whatever_their_code(mesh):
    holder, other = mesh.nodes
    mistyped = triton.InferInput("IN", [2], "FP32")
    mistyped.set_data_from_numpy(np.zeros(2, dtype=np.float32))
    for node in (holder, other):
        with traffic.client(node.address) as client:
            with pytest.raises(InferenceServerException):
                client.infer("m", [mistyped])
            for model, asked in (
                ("m", {"raise": "it has a bug"}),
                ("m", {"fail": "m has no ready copy", "code": "UNAVAILABLE"}),
                ("m", {"fail": "the input is wrong", "code": "INVALID_ARG"}),
                ("broken", {}),
                ("huge", {}),
                ("unknown", {}),
            ):
                with pytest.raises(InferenceServerException):
                    traffic.ask(client, model, parameters=asked)
        assert counted(node, "model_errors_total", "model", "cause") == {
            ("m", "copy"): 4,
            ("broken", "model"): 1,
            ("huge", "platform"): 1,
            ("(other)", "caller"): 1,
        }
    with suppress(TimeoutError):
        wait_until(lambda: counted(holder, "revision_faults_total", "model").get(("m",), 0) >= 6)
    assert counted(holder, "revision_faults_total", "model") == {("m",): 6}


def test_every_node_names_the_models_that_wait_for_a_person(mesh):
    for node in mesh.nodes:
        stuck = counted(node, "model_stuck", "model", "state")
        assert stuck == {("broken", "failed"): 1, ("huge", "blocked"): 1}


def test_logs_shows_what_a_model_prints_and_the_sidecar_still_finds_triton(mesh):
    holder = mesh.nodes[0]
    mesh.ask("m", parameters={"print": "said by the model"})
    wait_until(lambda: "said by the model" in mesh.cli("logs", "m").stdout)
    wait_until(lambda: "said by the model" in holder.triton.process.log.read_text())
    assert not mesh.node_report(holder).unmeasured


def test_a_node_that_dies_is_missing_until_it_returns(mesh):
    holder, other = mesh.nodes
    other.sidecar.kill()
    wait_until(lambda: counted(holder, "node_missing", "node_id") == {(other.name,): 1})
    other.start_sidecar()
    wait_until(lambda: not counted(holder, "node_missing", "node_id"))
    other.await_ready()


def test_promtool_accepts_the_dashboards_queries(tmp_path):
    rules = [{"record": f"panel:{n}", "expr": q} for n, q in enumerate(dashboard_queries())]
    (file := tmp_path / "rules.yaml").write_text(
        yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]})
    )
    promtool("check", "rules", file)


def test_the_dashboard_shows_one_mesh_and_the_chart_installs_it_unchanged():
    for query in dashboard_queries():
        metrics = re.findall(r"(?:triton_mesh|nv)_\w+", query)
        assert query.count('{job="$job", namespace=~"$namespace"') == len(metrics), query
    manifests = render({"monitoring": {"dashboard": True}})
    [installed] = find(manifests, "ConfigMap", "triton-mesh-dashboard")["data"].values()
    assert json.loads(installed) == json.loads(DASHBOARD.read_text())
