"""Runs Helm on the chart."""

import json
import os
import re
import subprocess
from pathlib import Path

import yaml

from tests.support import provision

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "chart"
NAME, NAMESPACE = "triton-mesh", "serving"
POOLS = yaml.safe_load((CHART / "pools.example.yaml").read_text())
EXTENDED = yaml.safe_load(Path(__file__).with_name("extended_values.yaml").read_text())


def helm(*arguments, values=None, kubeconfig=os.devnull):
    """It never sees the developer's own cluster."""
    program = provision.program("helm")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("HELM_")}
    return subprocess.run(
        [program, *map(str, arguments), f"--namespace={NAMESPACE}", "--values=-"],
        input=json.dumps(values or {}),
        env={**inherited, "KUBECONFIG": str(kubeconfig)},
        capture_output=True,
        text=True,
        timeout=60,
    )


def template(values=None):
    return helm("template", NAME, CHART, "--kube-version=1.30.0", values=values)


def render(values=None):
    result = template(values)
    assert result.returncode == 0, result.stderr
    return [manifest for manifest in yaml.load_all(result.stdout, yaml.CSafeLoader) if manifest]


def find(manifests, kind, name=None):
    [found] = [m for m in manifests if m["kind"] == kind and name in (None, m["metadata"]["name"])]
    return found


def containers(workload):
    return {c["name"]: c for c in workload["spec"]["template"]["spec"]["containers"]}


def start_script(server, folder):
    """Returns the command that starts a server's container, with `folder` for each of its own
    folders. Triton's takes the server's command line after it."""
    shell, flag, script = (server.get("command") or server["args"])[:3]
    own = "/usr/lib|/models|/var/log/triton-mesh|/tmp(?=/mlserver)"
    return [shell, flag, re.sub(own, str(folder), script), shell]


def run_cron_job(manifests, task, volume, **variables):
    """Runs the container of the backup or the restore, with this folder as its volume."""
    job = find(manifests, "CronJob", f"{NAME}-{task}")["spec"]["jobTemplate"]
    container = containers(job)[task]
    given = {each["name"]: each["value"] for each in container["env"] if "value" in each}
    options = {"capture_output": True, "text": True, "timeout": 120}
    return subprocess.run(
        container["command"], cwd=volume, env=os.environ | given | variables, **options
    )
