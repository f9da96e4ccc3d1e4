"""One fault at a time under traffic: python -m benchmarks.chaos [--faults 54] [--seed 1]

Three etcd members, three nodes, two copies of each model. Callers enter by a node that the fault
leaves alone, with a deadline of 10 s, and check every answer against its request.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.common import report
from tests.support.chaos import TRANSPORTS, arena, run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=54)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--transport", choices=TRANSPORTS, default="relay")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the logs")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        arena(options.keep or Path(scratch), options.seed, 30, options.transport) as chaos,
    ):
        # Every kind in turn, but the 30 s outage only twice.
        brief = [kind for kind in chaos.faults if kind != "stop all of etcd"]
        kinds = (["stop all of etcd"] * 2 + brief * options.faults)[: options.faults]
        chaos.draw.shuffle(kinds)
        outcomes = run(chaos, kinds)
    rows = [("fault", "times", "requests", "wrong", "failed", "longest wait", "longest recovery")]
    for kind in filter(outcomes.__contains__, chaos.faults):
        each = outcomes[kind]
        wrong = sum("asked" in failure for failure in each.failures)
        counts = (each.faults, each.requests, wrong, len(each.failures) - wrong)
        times = (f"{each.longest_wait_s * 1000:.0f} ms", f"{each.longest_recovery_s:.1f} s")
        rows.append((kind, *map(str, counts), *times))
        for failure in each.failures[:3]:
            print(f"{kind}: {failure}")
    report(rows)
    return int(any(each.failures for each in outcomes.values()))


if __name__ == "__main__":
    raise SystemExit(main())
