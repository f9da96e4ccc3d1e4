"""What the benchmarks on real servers share."""

import os
import platform
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from mesh.spec import Spec
from sidecar.cli.common import table
from sidecar.local.cluster import Cluster, LocalNode
from sidecar.local.process import wait_until


class Proxy(NamedTuple):
    address: str
    pid: int


@contextmanager
def cluster_of(nodes: int, *flags: str) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), flags) as cluster:
        cluster.start(nodes)
        yield cluster


def deploy(node: LocalNode, specs: Sequence[Spec], timeout_s: float = 300) -> None:
    with node.admin() as admin:
        admin.apply(specs)
        names = [spec.name for spec in specs]
        wait_until(lambda: all(r.state == "ready" for r in admin.status(*names)), timeout_s, 0.2)


def samples(node: LocalNode, name: str) -> dict[str, float]:
    families = text_string_to_metric_families(node.get("/metrics", 30)[1])
    return {
        "".join(sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
        if sample.name == name
    }


def settle(node: LocalNode) -> None:
    """Until the planner has nothing more to write."""

    def quiet() -> bool:
        before = samples(node, "process_cpu_seconds_total")[""]
        time.sleep(2)
        return samples(node, "process_cpu_seconds_total")[""] - before < 0.2

    wait_until(quiet, 900)


def cpu_s(pid: int) -> float:
    """Of all its threads, to the nanosecond: the clock that clock_getcpuclockid(3) names."""
    return time.clock_gettime(~pid << 3 | 2)


def memory_bytes(pid: int, field: str = "VmRSS") -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peak_memory_bytes(pid: int) -> int:
    return memory_bytes(pid, "VmHWM")


def machine() -> str:
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"


def report(rows: Sequence[Sequence[str]]) -> None:
    table(rows)
    print(f"\n{machine()}")
