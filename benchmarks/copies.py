"""What many copies cost, of one model or on one node: python -m benchmarks.copies

Only `mesh` runs. Every copy has been measured at a size of its own, and every node reports usage.
"""

import random
import time
import timeit
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle

from benchmarks.common import report
from benchmarks.planner import MODEL_BYTES, POLICY, Bench
from mesh.fleet import Fleet
from mesh.node import orders
from mesh.plan import planner
from mesh.spec import Recipe, Spec
from mesh.state import Part, Usage
from mesh.traffic import routing
from mesh.traffic.affinity import Affinity
from mesh.traffic.request import EntryNode, Head, Request


def spread_over(copies: int) -> Bench:
    bench = Bench(100 * 200, 1000)
    spec = Spec("m", Recipe("v1"), MODEL_BYTES, min_copies=copies, max_copies=copies)
    bench.put(spec)
    bench.settle()
    for number, copy in enumerate(bench.fleet.copies("m")):
        measured = replace(copy, corrected=(Part("m", measured_bytes=MODEL_BYTES + number),))
        bench.put(measured, Usage("m", copy.node, 1.0, busy=True))
    bench.settle()
    assert len(bench.fleet.copies("m")) == copies
    return bench


def choosing(fleet: Fleet, keys: int, zones: str = "") -> Callable[[], object]:
    route = routing.route(fleet, "m")
    assert route
    if zones:
        holders = (h._replace(zone=zone) for h, zone in zip(route.holders, cycle(zones)))
        route = replace(route, holders=tuple(holders))
    entry = EntryNode("elsewhere", fleet, {"m": route}.get, random.random, 1.0, zone=zones[:1])
    affinities = [Affinity(b"%d" % key) for key in range(keys)] or [None]

    def choose() -> None:
        request = Request(entry, "m", b"", lambda _: Head(), random.choice(affinities))
        assert isinstance(request.start(1.0), routing.Holder)
        request.end()

    return choose


def planning(bench: Bench) -> Callable[[], object]:
    assert not planner.plan(bench.fleet, "m", bench.now, POLICY).writes
    return lambda: planner.plan(bench.fleet, "m", bench.now, POLICY)


def taking_usage(bench: Bench) -> Callable[[], object]:
    usage = Usage("m", bench.fleet.copies("m")[0].node, 1.1, busy=True)
    return lambda: (bench.put(usage), bench.settle())


def stepping(copies: int) -> Callable[[], object]:
    bench = Bench(100, copies)
    bench.put(*(Spec(f"m{number}", Recipe("v1"), MODEL_BYTES) for number in range(copies)))
    bench.settle()
    fleet, held = bench.fleet, bench.fleet.ledger("node-0").copies
    assert len(held) == copies
    changed = [next(iter(held))]
    return lambda: orders.step(fleet, fleet.nodes["node-0"], held, 4, changed)


def main() -> None:
    few, many = spread_over(2), spread_over(200)
    cases = {
        "choose among 2 or 200 copies": [choosing(b.fleet, keys=0) for b in (few, many)],
        "the same, by 1,000 affinity keys": [choosing(b.fleet, keys=1000) for b in (few, many)],
        "the same, in zones": [choosing(b.fleet, keys=0, zones="abc") for b in (few, many)],
        "take in a node's usage of it": [taking_usage(bench) for bench in (few, many)],
        "plan it, with nothing to do": [planning(bench) for bench in (few, many)],
        "a node's step, with 10 or 1,000 copies": [stepping(10), stepping(1000)],
    }
    rows = [("CPU µs, the least of 9 rounds", "few", "many", "ratio")]
    for title, pair in cases.items():
        timers = [timeit.Timer(call, timer=time.thread_time) for call in pair]
        rounds = [[timer.timeit(500) / 500 for timer in timers] for _ in range(9)]
        small_s, large_s = map(min, zip(*rounds, strict=True))
        rows.append(
            (title, f"{small_s * 1e6:.1f}", f"{large_s * 1e6:.1f}", f"{large_s / small_s:.2f}")
        )
    report(rows)


if __name__ == "__main__":
    main()
