"""Runs promtool, and reads the chart's rules, its dashboard and the cases for its alerts."""

import json
import re
import subprocess
from pathlib import Path

import yaml

from tests.deploy.chart import CHART
from tests.support import provision

ALERTS, DASHBOARD = CHART / "files" / "alerts.yaml", CHART / "files" / "dashboard.json"
# Any other loader would read 0x70 as a number.
CASES = yaml.load(Path(__file__).with_name("alert_cases.yaml").read_text(), yaml.BaseLoader)


def promtool(*arguments, stdin=None):
    program = provision.program("promtool")
    result = subprocess.run([program, *arguments], input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def rules_in(document):
    return [rule for group in document["groups"] for rule in group["rules"]]


def rules():
    return rules_in(yaml.safe_load(ALERTS.read_text()))


def dashboard_queries():
    panels = json.loads(DASHBOARD.read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    return [query.replace("$__rate_interval", "1m") for query in queries]


def parsed(series):
    """Returns the name and the labels of one series of a case."""
    name, _, labels = series.partition("{")
    return f"triton_mesh_{name}", dict(re.findall(r'(\w+)="(.*?)"', labels))
