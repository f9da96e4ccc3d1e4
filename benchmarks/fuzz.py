"""Fuzz the HTTP/2 frame reader and its connection, in both roles, and the messages of streams.

python -m benchmarks.fuzz [--minutes 10] [--seed N]

Case k has seed N + k. With `--minutes 0`, only the case of seed N runs.
"""

import argparse
import asyncio
import sys
import time
import traceback
from random import Random

from tests.support.http2_fuzzer import Case, Tally
from tests.support.stream_fuzzer import fuzz_streams


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=Random().randrange(2**40))
    options = parser.parse_args()
    seed, tally, until = options.seed, Tally(), time.monotonic() + 60 * options.minutes
    print(f"From seed {seed}, for {options.minutes:g} minutes.", flush=True)
    while seed == options.seed or time.monotonic() < until:
        try:
            Case(seed, tally).run()
            fuzz_streams(seed, tally)
            await asyncio.sleep(0)
        except Exception:
            traceback.print_exc()
            sys.exit(f"Crash. To see it again: python -m benchmarks.fuzz --minutes 0 --seed {seed}")
        seed += 1
    for title, counter in ("No crash.", tally.counts), ("Failures reached:", tally.reasons):
        print(f"\n{title}", *(f"{n:12,}  {what}" for what, n in counter.most_common()), sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
