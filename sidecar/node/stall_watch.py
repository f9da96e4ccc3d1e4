"""Runs `mesh.stalls` over this node's copies, and reports those that have stopped answering."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from mesh import stalls
from mesh.stalls import Health, Silence
from mesh.state import CopyState
from sidecar.base.log import log
from sidecar.node.checks import Timeout
from sidecar.node.copy_manager import CopyManager
from sidecar.node.local_copy import LocalCopy
from sidecar.triton.control import TritonError

_TICK_S = 0.25
_READY_EVERY_S = 2.0  # Or longer, as only one copy is asked in a tick.


@dataclass(slots=True)
class _Quiet:
    """A spell in which a copy has had requests, and has answered none."""

    progress: int
    busy_since: float
    judged: Timeout | None = None  # The latest one that has been checked with Triton.


class StallWatch:
    def __init__(self, copies: CopyManager, hung_after_s: float, longest_s: float) -> None:
        self._copies, self._hung_after_s, self._longest_s = copies, hung_after_s, longest_s
        self._quiet: dict[LocalCopy, _Quiet] = {}
        self._unready_since: dict[LocalCopy, float] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch_answers())
            tasks.create_task(self._watch_readiness())

    async def _watch_readiness(self) -> None:
        before: dict[LocalCopy, int] = {}
        turn = 0
        while True:
            await asyncio.sleep(_READY_EVERY_S)
            ready = [c for c in self._copies.local_copies.values() if _is_ready(c)]
            self._unready_since = {c: at for c, at in self._unready_since.items() if _is_ready(c)}
            progress = {local: local.checks.progress for local in ready}
            # Of the copies that nobody is calling, one is asked in a round.
            used = {c for c in ready if before.get(c, 0) != progress[c] or _worth_watching(c)}
            used |= self._unready_since.keys()
            due = [c for n, c in enumerate(ready) if c in used or n == turn % len(ready)]
            before, turn = progress, turn + 1
            for local in filter(_is_ready, due):
                with suppress(TritonError):
                    self._note_readiness(local, await local.checks.all_ready())
                await asyncio.sleep(_TICK_S)

    def _note_readiness(self, local: LocalCopy, ready: bool) -> None:
        if not _is_ready(local):
            return
        if not ready:
            unready_s = time.time() - self._unready_since.setdefault(local, time.time())
            _report(local, stalls.health_when_unready(unready_s, self._hung_after_s))
        elif self._unready_since.pop(local, None):
            _report(local, Health.ANSWERING)

    async def _watch_answers(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            before, self._quiet = self._quiet, {}
            for local in list(filter(_worth_watching, self._copies.local_copies.values())):
                if local in self._unready_since:
                    continue
                quiet, progress = before.get(local), local.checks.progress
                if quiet is None or quiet.progress != progress:
                    quiet = _Quiet(progress, time.time())
                    _report(local, Health.ANSWERING)
                self._quiet[local] = quiet
                with suppress(TritonError):
                    await self._judge(local, quiet)

    async def _judge(self, local: LocalCopy, quiet: _Quiet) -> None:
        now, checks = time.time(), local.checks
        if local.decoupled or not local.in_flight.held:  # A stream may rightly be silent for long.
            quiet.busy_since = now
        news = len(checks.timeouts) >= stalls.TIMEOUTS and checks.timeouts[-1] != quiet.judged
        if not (news or local.copy.stalled_at or now >= quiet.busy_since + self._longest_s):
            return
        timeouts = list(checks.timeouts)
        last_at, usual_s = await checks.executions()
        quiet.judged = timeouts[-1] if timeouts else None
        stalled_at = local.copy.stalled_at
        silence = Silence(
            waits_s=tuple(timeout.waited_s for timeout in timeouts if timeout.sent_at > last_at),
            pending_s=now - max(quiet.busy_since, last_at),
            stalled_s=now - stalled_at if stalled_at > last_at else 0.0,
        )
        if checks.progress == quiet.progress:
            _report(local, stalls.health(silence, usual_s, self._hung_after_s, self._longest_s))


def _is_ready(local: LocalCopy) -> bool:
    return local.copy.state is CopyState.READY


def _worth_watching(local: LocalCopy) -> bool:
    busy = local.in_flight.held or local.checks.timeouts or local.copy.stalled_at
    return bool(busy) and local.copy.served and local.copy.state is not CopyState.FAILED


def _report(local: LocalCopy, health: Health) -> None:
    copy = local.copy
    stalled_at = 0.0 if health is Health.ANSWERING else copy.stalled_at or time.time()
    if (stalled_at, health is Health.HUNG) != (copy.stalled_at, copy.hung):
        log.warning(f"copy is {health.name.lower()}", model=copy.model, revision=copy.revision)
        local.become(replace(copy, stalled_at=stalled_at, hung=health is Health.HUNG))
