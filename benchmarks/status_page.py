"""What open status pages cost the sidecar that serves them: python -m benchmarks.status_page

The fleet is made up, and lives in this process. Its nodes answer with bytes that were made
beforehand, so their own work is left out. The pages' requests are made here, and are counted.
"""

import asyncio
import itertools
import time

from benchmarks.common import report
from mesh.owners import Owner
from mesh.state import Intent
from sidecar.base import runtime
from sidecar.base.concurrency import cancel_all
from sidecar.protocols.calls.rights import Rights
from tests.support.page_site import Site

_MODELS, _NODES, _OWNERS, _CHANGES_PER_S, _MEASURED_S = 20_000, 200, 500, 10, 30
_PAGES = ({}, {"sort": "-calls"}, {"sort": "-errors"}, {"sort": "-latency"}, {"models": "m1"})


def _place(site: Site, number: int) -> None:
    owner = f"team-{number % _OWNERS}"
    site.model(f"m{number:05}", on={f"n{number % _NODES}": Intent.KEEP}, owner=owner)


async def _busy_site() -> Site:
    site = Site(Rights())
    site.put(*(Owner(f"team-{number}", memory_bytes=2**40) for number in range(_OWNERS)))
    for number in range(_NODES):
        site.node(f"n{number}")
    for number in range(_MODELS):
        _place(site, number)
        for elapsed_s in (0.002, 0.004, 0.008, 0.016):
            peer, slowness = site.peers[f"n{number % _NODES}"], 1 + number % 11
            peer.ran(f"m{number:05}", "r1", 5 + number % 7, elapsed_s * slowness, number % 2)
    for peer in site.peers.values():
        statement = (await peer.books.statement()).SerializeToString()

        async def unary(path: str, *_: object, statement: bytes = statement) -> bytes:
            return statement if path.endswith("GetTallies") else b""

        peer.unary = unary
    return site


async def _measure(site: Site, pages: int) -> tuple[str, str, str]:
    turns_s = []

    async def poll(query: dict[str, str]) -> None:
        while True:
            await site.state(**query)
            await asyncio.sleep(1)

    async def change() -> None:
        for number in itertools.cycle(range(_MODELS)):
            _place(site, number)
            await asyncio.sleep(1 / _CHANGES_PER_S)

    async def time_turns() -> None:
        while True:
            began_s = time.thread_time()
            await asyncio.sleep(0.005)
            turns_s.append(time.thread_time() - began_s)

    tasks = [*map(asyncio.create_task, (change(), time_turns(), *map(poll, _PAGES[:pages])))]
    began_s = time.thread_time()
    await asyncio.sleep(_MEASURED_S)
    share = (time.thread_time() - began_s) / _MEASURED_S
    await cancel_all(tasks, again_after_s=None)
    return str(pages), f"{share:.1%}", f"{max(turns_s) * 1000:.0f} ms"


async def main() -> None:
    site = await _busy_site()
    runtime.tune()
    async with site.server:
        rows = [("open pages", "of a core", "longest delay"), await _measure(site, 0)]
        began_s = time.thread_time()
        while not site.survey.complete:
            await site.state()
            await asyncio.sleep(1)
        first_s = time.thread_time() - began_s
        rows += [await _measure(site, pages) for pages in (1, len(_PAGES))]
    print(f"The first page took {first_s:.1f} s of CPU.\n")
    report(rows)


if __name__ == "__main__":
    asyncio.run(main())
