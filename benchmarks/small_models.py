"""Thousands of scikit-learn models on MLServer: python -m benchmarks.small_models

One caller asks each on-demand model once, so every request waits for a load. Once the nodes are
full, it waits for an eviction too. Each model answers with its own number.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tritonclient.grpc as triton

from benchmarks.common import report, settle
from mesh import humanize
from mesh.spec import Recipe, Spec
from sidecar.base.host_memory import private_bytes
from tests.support import classical
from triton_mesh.commands.local.cluster import Cluster, LocalNode
from triton_mesh.commands.local.process import wait_until
from triton_mesh.commands.local.traffic import client

_DECLARED_BYTES = 2**20
_MOST_BYTES, _MOST_SLOWER = 3_000_000, 2
_AROUND = 7  # A load's cost is the median of those within this many places of it.
_TRAINING = """
import joblib, numpy
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
model = LogisticRegression(max_iter=5000).fit(*load_digits(return_X_y=True))
for number in range({count}):
    model.classes_ = numpy.full(10, number)
    joblib.dump(model, f"m{{number}}.joblib")
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=2000)
    parser.add_argument("--held", type=int, default=300, help="models that one node has room for")
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    capacity_bytes = options.held * (options.workers + 1) * _DECLARED_BYTES
    with tempfile.TemporaryDirectory() as scratch:
        saved = classical.train(Path(scratch, "saved"), _TRAINING.format(count=options.models))
        specs = [
            Spec(
                f"m{n}", Recipe(f"{saved}/m{n}.joblib"), _DECLARED_BYTES, min_copies=0, max_copies=1
            )
            for n in range(options.models)
        ]
        with Cluster(Path(scratch), [f"--memory={capacity_bytes}"]) as cluster:
            cluster.start_etcd()
            nodes = [cluster.add(mlserver=classical.program(options.workers)) for _ in range(2)]
            with nodes[0].admin() as admin:
                admin.store(specs)
                wait_until(lambda: all(r.state == "idle" for r in admin.reports()), 600, 1)
                for node in nodes:
                    settle(node)
                return _call_each(nodes, admin, options.models)


def _call_each(nodes: list[LocalNode], admin: Any, count: int) -> int:
    empty = _sizes(nodes)
    with client(nodes[0].address) as connection:
        waits_s = [_wait_s(connection, number) for number in range(count)]
        warm_s = statistics.median(_wait_s(connection, count - 1) for _ in range(100))
    held = [node.copies for node in admin.nodes().nodes]
    in_servers, in_sidecars = (
        (now - was) // sum(held) for now, was in zip(_sizes(nodes), empty, strict=True)
    )

    def cost_s(place: int) -> float:
        return statistics.median(waits_s[place - 1 - _AROUND : place + _AROUND])

    def load(place: int) -> tuple[str, str]:
        return (
            f"load {place}",
            f"{cost_s(place) * 1e3:.0f} ms, {cost_s(place) / cost_s(10):.2f} × the 10th",
        )

    report(
        [
            (f"{count} loads", f"{sum(waits_s):.0f} s, the longest {max(waits_s):.2f} s"),
            ("copies on each node at the end", " and ".join(map(str, held))),
            ("an empty MLServer", humanize.size(empty[0] // len(nodes))),
            ("a loaded model takes in MLServer", humanize.size(in_servers)),
            ("and in the sidecars", humanize.size(in_sidecars)),
            *map(load, (10, count // 4, count // 2, count - _AROUND)),
            ("a request to a loaded model", f"{warm_s * 1e3:.1f} ms"),
        ]
    )
    too_slow = cost_s(count // 2) > _MOST_SLOWER * cost_s(10)
    return int(too_slow or in_servers + in_sidecars >= _MOST_BYTES)


def _wait_s(connection: Any, number: int) -> float:
    digit = triton.InferInput("pixels", [1, 64], "FP64")
    digit.set_data_from_numpy(np.zeros((1, 64)))
    began = time.perf_counter()
    answer = connection.infer(f"m{number}", [digit], client_timeout=60).as_numpy("predict")
    if answer.item() != number:
        raise ValueError(f"m{number} gave the answer of m{answer.item()}")
    return time.perf_counter() - began


def _sizes(nodes: list[LocalNode]) -> tuple[int, int]:
    """Returns the private memory of all MLServers with their workers, and that of all sidecars."""
    servers = [psutil.Process(node.server.process.pid) for node in nodes]
    servers += [child for server in servers for child in server.children()]
    sidecars = (psutil.Process(node.sidecar.pid) for node in nodes)
    return sum(map(private_bytes, servers)), sum(map(private_bytes, sidecars))


if __name__ == "__main__":
    raise SystemExit(main())
