"""What the figures of `usage` cost in etcd and in CPU, for 20,000 models on 200 nodes.

The shipped code writes, folds and reads at the fleet's full rate, in a stand-in for etcd.
"""

import asyncio
import random
import time
from collections.abc import Awaitable

from mesh import humanize
from mesh.consumption import outbox, periods, totals
from mesh.consumption.outbox import Batch
from mesh.consumption.report import Report
from mesh.fleet import Fleet
from mesh.owners import ADMIN
from sidecar.records.consumption import ConsumptionStore
from sidecar.records.keys import Keys
from tests.support.memory_etcd import MemoryEtcd

MODELS, NODES, OWNERS, DAY = 20_000, 200, 100, "2026-03-09"
KEYS, RANDOM = Keys("benchmark"), random.Random(1)
NAMES = [(f"model-{RANDOM.getrandbits(48):012x}", f"team-{n % OWNERS}") for n in range(MODELS)]
SIZES_KIB = [RANDOM.randrange(2**16, 2**23) for _ in NAMES]
LINES = int(outbox.FLEET_LINES_PER_S * outbox.WRITE_EVERY_S / NODES)


def sheet_of(node: int, times: int, called: list[int]) -> dict:
    """The node holds its share of the models. Each model is called by its owner, for tokens."""
    sheet = {
        ("", *NAMES[n], False): (0, 0, 0, 0, SIZES_KIB[n] * 5 * times, 0)
        for n in range(node, MODELS, NODES)
    }
    for model, owner in map(NAMES.__getitem__, called):
        counts = (RANDOM.randrange(1, most * times) for most in (4, 2, 4000, 1000))
        sheet[owner, model, owner, False] = (*counts, 0, 0)
    return sheet


async def timed(what: str, work: Awaitable[None]) -> None:
    began = time.process_time()
    await work
    print(f"{what}: {time.process_time() - began:.2f} s of CPU")


async def measure() -> None:
    etcd = MemoryEtcd()
    store = ConsumptionStore(etcd, KEYS)

    async def sizes(kind: str) -> list[int]:
        pages = etcd.pages(KEYS.consumption + kind.encode())
        return [len(each.key) + len(each.value) async for _, page in pages for each in page]

    async def read() -> None:
        await store.read([periods.month_of(DAY)], [], Report(Fleet(), ADMIN).add)

    for node in range(NODES):  # A whole day's use, so that the totals have their full size.
        sheet = sheet_of(node, 17_280, list(range(node, MODELS, NODES)))
        await store.write(f"{node:016x}", Batch(1, DAY, sheet))
    await store.fold()
    rounds = int(totals.FOLD_EVERY_S / outbox.WRITE_EVERY_S)
    for number in range(2, 2 + rounds):
        for node in range(NODES):
            sheet = sheet_of(node, 1, RANDOM.sample(range(MODELS), LINES - MODELS // NODES))
            await store.write(f"{node:016x}", Batch(number, DAY, sheet))
    batches, day = await sizes("batch/"), await sizes(f"total/{DAY}/")
    written = (sum(batches) + 2 * sum(day)) / totals.FOLD_EVERY_S
    print(f"a batch of {LINES} lines: {humanize.size(max(batches))}")
    print(f"batches a second: {len(batches) / totals.FOLD_EVERY_S:.0f}")
    print(f"written a second, with the folds: {humanize.size(written)}")
    print(f"a day's total: {humanize.size(sum(day))}, in keys of {humanize.size(max(day))} at most")
    print(f"all totals: {humanize.size(sum(day) * (periods.DAYS_KEPT + periods.MONTHS_KEPT))}")
    await timed("reading a month, just before a fold", read())
    await timed("a fold", store.fold())
    await timed("reading a month, just after it", read())


if __name__ == "__main__":
    asyncio.run(measure())
