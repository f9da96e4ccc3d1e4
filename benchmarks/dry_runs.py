"""What a dry run costs the planner's node in a large fleet. Only `mesh` runs.

python -m benchmarks.dry_runs
"""

import argparse
import gc
import platform
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from benchmarks.planner import MODEL_BYTES, MODELS_PER_NODE, POLICY, Bench
from mesh.dry_run import applies, drains
from mesh.dry_run.rehearsal import Setting
from mesh.fleet import Key, Kind
from mesh.spec import Recipe, Spec
from mesh.state import Finding, Pace, Part, Usage


def measure(row: str, steps: Iterator[None]) -> None:
    times = [time.thread_time(), *(time.thread_time() for _ in steps), time.thread_time()]
    longest_s = max(end - start for start, end in pairwise(times))
    print(f"{row:58}{times[-1] - times[0]:8.2f}{1000 * longest_s:19.1f}", flush=True)


def spec(model: str) -> Spec:
    return Spec(model, Recipe("v1", uid=model), memory_bytes=MODEL_BYTES)


def ask(bench: Bench, fleet_is: str) -> None:
    setting = Setting(bench.now, POLICY, Pace(4, 110, 5))
    gc.collect()
    gc.freeze()  # The sidecar does this to its records.
    measure(f"{fleet_is}: drain a node", drains.drain(bench.fleet, "node-0", setting))
    for count in (1, 100):
        specs = tuple(spec(f"new-{index}") for index in range(count))
        found = tuple(Finding(s.name, "", 0, s.recipe, "d", (Part(s.name),)) for s in specs)
        steps = applies.apply(bench.fleet, applies.Proposal(specs, found), setting)
        measure(f"{fleet_is}: apply {count}", steps)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dry_runs")
    parser.add_argument("--models", type=int, default=20_000)
    models = parser.parse_args().models
    print(f"{models:,} models, {MODELS_PER_NODE} a node. Python {platform.python_version()}.\n")
    print(f"{'':58}{'CPU, s':>8}{'longest step, ms':>19}")

    bench = Bench(models, MODELS_PER_NODE * 2)
    bench.put(*(replace(spec(model), min_copies=0) for model in bench.models))
    bench.put(*(Usage(model, "node-0", waiting=True) for model in bench.models))
    bench.settle()
    bench.apply([(Key(Kind.USAGE, model, "node-0"), None) for model in bench.models])
    fleet, bench.now = bench.fleet, bench.now + 120
    copies = [copy for model in bench.models for copy in fleet.copies(model)]
    bench.put(*(Usage(copy.model, copy.node, last_used_at=bench.now) for copy in copies))
    ask(bench, "half full")
    bench.put(
        *(replace(node, capacity=fleet.ledger(node.id).kept) for node in fleet.nodes.values())
    )
    ask(bench, "full of idle copies")
    bench.put(*(Usage(copy.model, copy.node, busy=True) for copy in copies))
    ask(bench, "full of busy copies")


if __name__ == "__main__":
    main()
