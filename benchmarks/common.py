"""What the benchmarks on real servers share."""

import os
import platform
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mesh.spec import Spec
from sidecar.cli.common import table
from sidecar.local.cluster import Cluster, LocalNode
from sidecar.local.process import wait_until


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


def memory_bytes(pid: int, field: str = "VmRSS") -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peak_memory_bytes(pid: int) -> int:
    return memory_bytes(pid, "VmHWM")


def report(rows: Sequence[Sequence[str]]) -> None:
    table(rows)
    print(f"\n{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
