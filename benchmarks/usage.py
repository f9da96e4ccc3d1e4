"""What the figures of `usage` cost in etcd and in CPU, in quiet meshes and in the largest.

The shipped code writes, folds and reads, in a stand-in for etcd.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Iterable

from mesh import humanize
from mesh.consumption import outbox, periods, totals
from mesh.consumption.outbox import Batch, Outboxes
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


def memory_of(models: range, seconds: int) -> dict:
    return {("", *NAMES[n], False): (0, 0, 0, 0, SIZES_KIB[n] * seconds, 0, 0, 0) for n in models}


def calls_of(models: Iterable[int], times: int = 1) -> dict:
    """Each model is called by its owner, for tokens."""
    sheet = {}
    for model, owner in map(NAMES.__getitem__, models):
        counts = (RANDOM.randrange(1, most * times) for most in (4, 2, 4000, 1000))
        sheet[owner, model, owner, False] = (*counts, 0, 0, 0, 0)
    return sheet


async def quiet(nodes: int, copies: int, days: int, has_calls: bool = False) -> None:
    """If it `has_calls`, each node is called once a minute, or more often for the same model."""
    etcd, written = MemoryEtcd(), 0
    store, outboxes = ConsumptionStore(etcd, KEYS), [Outboxes(0) for _ in range(nodes)]
    step_s = 60 if has_calls else 600
    for now in range(step_s, days * 86_400 + 1, step_s):
        day, before = f"2026-03-{1 + (now - 1) // 86_400:02}", len(etcd.history)
        for node, its in enumerate(outboxes):
            sheet = memory_of(range(node, copies, nodes), step_s)
            for line, amounts in (sheet | calls_of([node] * has_calls)).items():
                its.add(day, line, amounts)
            for kind in its.due(now):
                while (box := its.by_kind[kind]).batches:
                    await store.write(f"{node:016x}-{kind}", box.seal())
                    box.written()
                its.wrote(kind, 1, nodes, now)
        await store.fold(totals.FOLD_FROM)
        for revision in range(before, len(etcd.history)):
            old, new = etcd.history[revision - 1 : revision + 1]
            written += sum(len(k) + len(v.value) for k, v in new.items() if v is not old.get(k))
            written += sum(map(len, old.keys() - new.keys()))
    print(
        f"{nodes} nodes, {copies} copies, {'a few' if has_calls else 'no'} calls: "
        f"{(len(etcd.history) - 2) / days / 24:.1f} revisions an hour, "
        f"{written / days / 1e6:.3f} MB a day"
    )


async def timed(what: str, work: Awaitable[None]) -> None:
    began = time.process_time()
    await work
    print(f"{what}: {time.process_time() - began:.2f} s of CPU")


async def measure() -> None:
    for nodes, copies, days in ((1, 1, 11), (3, 100, 7), (10, 1000, 3)):
        await quiet(nodes, copies, days)
    await quiet(3, 100, 1, has_calls=True)
    etcd = MemoryEtcd()
    store = ConsumptionStore(etcd, KEYS)

    async def sizes(kind: str) -> list[int]:
        pages = etcd.pages(KEYS.consumption + kind.encode())
        return [len(each.key) + len(each.value) async for _, page in pages for each in page]

    async def read() -> None:
        await store.read([periods.month_of(DAY)], [], Report(Fleet(), ADMIN).add)

    for node in range(NODES):  # A whole day's use, so that the totals have their full size.
        held = range(node, MODELS, NODES)
        sheet = memory_of(held, 86_400) | calls_of(held, 17_280)
        await store.write(f"{node:016x}", Batch(1, DAY, sheet))
    await store.fold()
    rounds = int(totals.FOLD_EVERY_S / outbox.WRITE_EVERY_S)
    for number in range(2, 2 + rounds):
        for node in range(NODES):
            sheet = calls_of(RANDOM.sample(range(MODELS), LINES))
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
