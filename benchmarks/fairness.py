"""Shows how owners share one saturated copy on a real Triton. It exits 1 if a target is missed.

    python -m benchmarks.fairness [CASE ...]

One owner sends 200 requests at a time and another 2. The second's p95 must stay within 3 times its
p95 alone, and the throughput must be 90% of that on a node with no queues. Then both flood with
shares of 3 and 1, and their use must split within a tenth of that. The models only sleep.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from tritonclient.grpc import service_pb2_grpc

from benchmarks.common import report
from mesh.owners import Owner
from tests.support import sleeping_models
from tests.support.harness import Mesh
from tests.support.teams import team_flags, token_of

FLOOD, FEW = 200, 2
_WARM_S, _MEASURED_S = 1.0, 3.5
_MODELS: dict[str, dict[str, Any]] = {
    "plain": {},
    "batched": {"batch": 8, "config": "dynamic_batching { max_queue_delay_microseconds: 5000 }"},
    "streamed": {"seats": 8},
}


class Work(NamedTuple):
    work_ms: int
    tokens: int = 0  # If it has any, each takes `work_ms`.


class Case(NamedTuple):
    model: str
    first: Work  # Of the owner that floods, and that has the share of 3.
    second: Work
    by_peer: bool = False


CASES = {
    "plain": Case("plain", Work(20), Work(20)),
    "batched": Case("batched", Work(50), Work(50)),
    "unequal": Case("plain", Work(20), Work(40)),
    "peer": Case("plain", Work(20), Work(20), by_peer=True),
    "streamed": Case("streamed", Work(20, tokens=4), Work(20, tokens=8)),
}


class Load:
    """One owner's callers. Each sends its next request once it has an answer."""

    def __init__(self, owner: str, at_once: int, work: Work) -> None:
        self.at_once, self.work = at_once, work
        self.metadata = (("authorization", f"Bearer {token_of(owner)}"),)
        self.waits_s: list[float] = []
        self.use = 0  # In milliseconds of work, which for a language model count its tokens.

    async def call(self, stub: Any, model: str) -> None:
        message = sleeping_models.request(model, **self.work._asdict())
        while True:
            began_at = time.monotonic()
            if self.work.tokens:
                async for reply in stub.ModelStreamInfer([message], metadata=self.metadata):
                    if reply.error_message:
                        raise RuntimeError(reply.error_message)
                    self.use += self.work.work_ms
            else:
                await stub.ModelInfer(message, metadata=self.metadata)
                self.use += self.work.work_ms
            self.waits_s.append(time.monotonic() - began_at)

    @property
    def p95_s(self) -> float:
        return statistics.quantiles(self.waits_s, n=20, method="inclusive")[-1]


async def run(address: str, model: str, *loads: Load, warm_s: float = _WARM_S) -> None:
    """Each load starts once the one before it has filled the queue."""
    options = [("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(address, options) as channel, asyncio.TaskGroup() as group:
        stub, tasks = service_pb2_grpc.GRPCInferenceServiceStub(channel), []
        for load in loads:
            tasks += [group.create_task(load.call(stub, model)) for _ in range(load.at_once)]
            await asyncio.sleep(warm_s / len(loads))
        for load in loads:
            load.waits_s, load.use = [], 0
        await asyncio.sleep(_MEASURED_S)
        for task in tasks:
            task.cancel()
        last = [sleeping_models.request(model)]  # Triton may still run those that were cancelled.
        async for _ in stub.ModelStreamInfer(last, metadata=loads[0].metadata):
            pass


@contextmanager
def mesh_of(has_owners: bool, cases: list[Case]) -> Iterator[Mesh]:
    """The first node holds the models, and the second only forwards to it."""
    with tempfile.TemporaryDirectory() as name:
        folder, owners = Path(name), ("flood", "few", "three", "one")
        with Mesh(folder, team_flags(folder, *owners) if has_owners else ()) as mesh:
            mesh.start(1)
            models = {case.model for case in cases}
            mesh.deploy(*(sleeping_models.spec(folder, m, **_MODELS[m]) for m in models))
            if has_owners:
                mesh.apply_owners(Owner("three", share=3))
            mesh.add("--memory=1Ki")
            yield mesh


def contest(mesh: Mesh, case: Case) -> tuple[int, float]:
    """Returns the use of both owners together, and the p95 of the one that sends few."""
    flood, few = Load("flood", FLOOD, case.first), Load("few", FEW, case.second)
    # The first flood on a decoupled model is 128 requests ahead before its speed is known.
    warm_s = _WARM_S + 3 * bool(case.first.tokens)
    asyncio.run(run(mesh.nodes[case.by_peer].address, case.model, flood, few, warm_s=warm_s))
    return flood.use + few.use, few.p95_s if len(few.waits_s) > 1 else _MEASURED_S


def overhead(case: Case, *loads: Load) -> str:
    """The time for which a request keeps a copy with one seat busy, beyond its sleep. The queues
    charge it, and the split does not count it, so it lowers the split of unequal requests."""
    if case.model != "plain":
        return "-"
    beyond_ms = _MEASURED_S * 1000 - sum(load.use for load in loads)
    return f"{beyond_ms / sum(len(load.waits_s) for load in loads):.1f} ms"


def main() -> int:
    cases = {name: CASES[name] for name in sys.argv[1:] or CASES}
    with mesh_of(False, list(cases.values())) as mesh:
        without = {name: contest(mesh, case) for name, case in cases.items()}
    rows = [["case", "p95 alone", "in a flood", "times", "with no queues", "throughput", "split"]]
    rows[0].append("overhead")
    missed = []
    with mesh_of(True, list(cases.values())) as mesh:
        for name, case in cases.items():
            address, alone = mesh.nodes[case.by_peer].address, Load("few", FEW, case.second)
            asyncio.run(run(address, case.model, alone, warm_s=0.3))
            use, p95_s = contest(mesh, case)
            three, one = Load("three", FLOOD // 2, case.first), Load("one", FLOOD // 2, case.second)
            asyncio.run(run(address, case.model, three, one))
            times, kept, split = p95_s / alone.p95_s, use / without[name][0], three.use / one.use
            waits = [f"{each * 1000:,.0f} ms" for each in (alone.p95_s, p95_s, without[name][1])]
            rows.append([name, *waits[:2], f"{times:.1f}", waits[2], f"{kept:.0%}", f"{split:.2f}"])
            rows[-1].append(overhead(case, three, one))
            met = {"p95": times <= 3, "throughput": kept >= 0.9, "split": abs(split - 3) <= 0.3}
            missed += [f"{name}: {what}" for what, is_met in met.items() if not is_met]
    report(rows)
    if missed:
        print(f"Missed: {', '.join(missed)}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
