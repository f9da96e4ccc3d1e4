"""The planner with 20,000 models on 200 nodes, and five times that:
python -m benchmarks.large_fleet

Only `mesh` runs, each size in a process of its own, with nodes that obey at once.
"""

import gc
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from benchmarks.common import report
from benchmarks.planner import MODEL_BYTES, MODELS_PER_NODE, Bench
from mesh.spec import Recipe, Spec
from mesh.state import Intent, Phase
from tests.support.processes import memory_bytes

SIZES = (20_000, 100_000)


def measure(models: int) -> tuple[float, float, float]:
    gc.disable()  # A sidecar freezes its records instead.
    before_bytes, started = memory_bytes(os.getpid()), time.thread_time()
    bench = Bench(models, MODELS_PER_NODE * 5 // 4)
    for model in bench.models:
        bench.put(Spec(model, Recipe("v1", uid=model), MODEL_BYTES))
    bench.settle()
    planning_s, grown_bytes = time.thread_time() - started, memory_bytes(os.getpid()) - before_bytes
    assert all(bench.fleet.copies(model) for model in bench.models)

    fullest = max(bench.fleet.nodes, key=lambda node: len(bench.fleet.ledger(node).orders))
    started = time.thread_time()
    bench.put(replace(bench.fleet.nodes[fullest], phase=Phase.HANDING_OFF))
    bench.settle()
    drain_s = time.thread_time() - started
    assert {order.intent for order in bench.fleet.ledger(fullest).orders.values()} == {
        Intent.RELEASED
    }
    return planning_s, grown_bytes / 1e6, drain_s


def main() -> None:
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        small, large = pool.map(measure, SIZES)
    titles = ("planning from nothing, CPU s", "memory, MB", "a drain's decisions, CPU s")
    rows = [
        (t, f"{a:.2f}", f"{b:.2f}", f"{b / a:.1f}")
        for t, a, b in zip(titles, small, large, strict=True)
    ]
    report([("", *(f"{size:,} models" for size in SIZES), "ratio"), *rows])


if __name__ == "__main__":
    main()
