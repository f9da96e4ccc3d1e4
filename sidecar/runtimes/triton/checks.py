"""The questions that the node puts to Triton about one copy, to check what its requests suggest."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mesh import backends
from mesh.node.examiner import Executions
from mesh.node.fair_queue import Level, QueuePolicy
from mesh.node.local_copy import LocalCopy
from mesh.node.requests import MISSED_AFTER_S
from mesh.state import Role
from mesh.traffic.diagnosis import Evidence, checks_its_engine
from sidecar.runtimes.errors import ServerAway, ServerError
from sidecar.runtimes.interface import ANSWER_S, Checks, Loaded
from sidecar.runtimes.triton.control import Triton

_COUNTED_S = 0.1  # Triton counts a request only after it has replied.


class TritonChecks(Checks):
    def __init__(self, triton: Triton, local: LocalCopy) -> None:
        self._triton, self._local = triton, local
        self._parts = {local.names[part.name]: part for part in local.revision.parts}
        self._asking, self._counting = asyncio.Lock(), asyncio.Lock()
        self._asked_at, self._serving = 0.0, Evidence()
        self._queue_limit: int | None = None
        self._unexplained = {
            name: 0 for name, p in self._parts.items() if backends.of(p).own_process
        }
        self._checking_engine, self._engine_checked_at = asyncio.Lock(), 0.0
        self._engine_died = False

    async def executions(self) -> Executions:
        versions = await self._triton.statistics(next(iter(self._parts)))
        totals = [version.inference_stats.success for version in versions]
        totals += [batch.compute_infer for version in versions for batch in version.batch_stats]
        ago_s = time.time() - max((version.last_inference for version in versions), default=0) / 1e3
        return Executions(
            time.monotonic() - ago_s,
            max((total.ns / total.count for total in totals if total.count), default=0) / 1e9,
            sum(v.inference_stats.success.count + v.inference_stats.fail.count for v in versions),
        )

    async def serving(self) -> Evidence:
        """Whether Triton is live and has the copy. Errors that come together share one answer."""
        reported_at = time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_S), self._asking:
                if self._asked_at < reported_at:
                    asked_at = time.monotonic()
                    self._serving, self._asked_at = await self._ask_if_serving(), asked_at
                return self._serving
        return Evidence()

    async def queue_policy(self) -> QueuePolicy:
        names = [name for name, part in self._parts.items() if part.role is not Role.HELPER]
        return policy_of([await self._triton.config(name) for name in names])

    async def queue_limit(self) -> int:
        with suppress(TimeoutError, ServerError):
            async with asyncio.timeout(ANSWER_S), self._asking:
                if self._queue_limit is None:
                    names = [name for name, p in self._parts.items() if p.role is not Role.HELPER]
                    configs = [await self._triton.config(name) for name in names]
                    self._queue_limit = min(_queue_limits(configs), default=0)
        return self._queue_limit or 0

    async def has_priorities(self) -> bool:
        configs = [await self._triton.config(name) for name in self._parts]
        return any(config.dynamic_batching.priority_levels > 1 for config in configs)

    async def process_died(self) -> bool:
        """Whether one of the model's processes has died, as some requests' errors have said.

        Newer Tritons call such a model unready. Older ones only count a request that found no
        process as failed without an execution, as they do one that was dropped from the queue.
        """
        requests = self._local.requests
        async with self._counting:
            waited_s, self.longest_wait_s, self.next_process_check = self.longest_wait_s, 0.0, None
            with suppress(ServerError):
                for name, before in self._unexplained.items() if self._local.is_ready else ():
                    if waited_s >= MISSED_AFTER_S:
                        # Twice, as a failure and its execution are not counted at the same instant.
                        unexecuted = min([await self._unexecuted(name) for _ in range(2)])
                        if unexecuted - requests.dropped > before:
                            return True
                        # Those still in the queue have yet to be counted, and explain nothing.
                        self._unexplained[name] = unexecuted - requests.left_queue
                    if not await self._triton.ready(name):
                        return True
        return False

    async def engine_died(self) -> bool:
        """Whether vLLM's backend, when it is made to check its engine, has Triton unload it.
        Errors that come together share one check."""
        reported_at = time.monotonic()
        async with self._checking_engine:
            if self._engine_checked_at < reported_at and not self._engine_died:
                self._engine_checked_at = time.monotonic()
                for name in (name for name, part in self._parts.items() if checks_its_engine(part)):
                    await self._triton.check_engine(name)
                    with suppress(ServerError):
                        if not await self._triton.ready(name):
                            state = (await self._triton.index()).get(name)
                            self._engine_died |= state is not Loaded.READY
        return self._engine_died

    async def all_ready(self) -> bool:
        """Whether each Python instance is ready. Triton gives each 5 s to say so."""
        return all([await self._triton.ready(name) for name in self._unexplained])

    async def disregard_history(self) -> None:
        async with self._counting:
            with suppress(ServerError):
                for name in self._unexplained:
                    unexecuted = await self._unexecuted(name)
                    self._unexplained[name] = unexecuted - self._local.requests.left_queue

    async def _unexecuted(self, name: str) -> int:
        await asyncio.sleep(_COUNTED_S)
        count = 0
        for version in await self._triton.statistics(name):
            executed = sum(b.batch_size * b.compute_infer.count for b in version.batch_stats)
            count += version.inference_stats.fail.count - (executed - version.inference_count)
        return count

    async def _ask_if_serving(self) -> Evidence:
        main = next(iter(self._parts))
        with suppress(ServerError):
            if await self._triton.ready(main):  # Far cheaper than the index.
                return Evidence()
        try:
            await self._triton.probe(ANSWER_S)
            return Evidence(loaded=(await self._triton.index()).get(main) is Loaded.READY)
        except ServerError as error:  # A Triton that is stopping answers these with an error.
            return Evidence(live=isinstance(error, ServerAway) and error.timed_out)


def policy_of(configs: Sequence[Any]) -> QueuePolicy:
    """The main part comes first. An ensemble has the policy of its first step that sets one."""
    batching = [c for c in configs if c.HasField("dynamic_batching")]
    most_rows = min(configs[0].max_batch_size, max((c.max_batch_size for c in batching), default=1))
    batchers = (config.dynamic_batching for config in batching)
    batcher = next(
        (
            each
            for each in batchers
            if each.priority_levels or each.HasField("default_queue_policy")
        ),
        configs[0].dynamic_batching,
    )
    return QueuePolicy(
        max(most_rows, 1),
        batcher.priority_levels,
        batcher.default_priority_level,
        _level(batcher.default_queue_policy),
        {priority: _level(each) for priority, each in batcher.priority_queue_policy.items()},
        any(config.response_cache.enable for config in configs),
    )


def _level(policy: Any) -> Level:
    rejects = policy.timeout_action == policy.REJECT
    timeout_s = policy.default_timeout_microseconds / 1e6 if rejects else 0.0
    return Level(policy.max_queue_size, timeout_s, policy.allow_timeout_override)


def _queue_limits(configs: Sequence[Any]) -> list[int]:
    batchers = [config.dynamic_batching for config in configs]
    policies = [
        policy
        for batcher in batchers
        for policy in (batcher.default_queue_policy, *batcher.priority_queue_policy.values())
    ]
    return [policy.max_queue_size for policy in policies if policy.max_queue_size]
