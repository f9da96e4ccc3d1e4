"""Decides when to read Triton's memory. Corrects copies' sizes and the node's capacity from it."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from mesh.footprint import learnt
from mesh.memory import measure
from mesh.memory.account import Account, Reading, Share
from mesh.memory.devices import Gauge, Pairing
from mesh.node import capacity, effects, load_turns
from mesh.node.context import Context
from mesh.node.gpu_watch import GpuWatch
from mesh.node.growth_watch import GrowthWatch
from mesh.node.local_copy import LocalCopy, Stage
from mesh.state import Copy, CopyState, Memory, Part

EVERY_S = 5.0
# Further readings come so far apart, and later for each copy, as each makes them cost more.
_WHILE_GROWING_S, _WHILE_GROWING_S_A_COPY = 0.5, 0.005
_WHILE_SERVING_S, _WHILE_SERVING_S_A_COPY = 1.0, 0.04
UNLOADS_A_READING = 2  # Each is set against every other copy, and requests wait meanwhile.
_QUIET_S_A_COPY = 0.25  # While nothing happens, a node with many copies reads less often.


class Sample(NamedTuple):
    """What the driver has seen of Triton's memory."""

    triton_bytes: int  # Of its own process. 0 if that cannot be seen.
    instances: Mapping[str, Sequence[int]]  # Its child processes, by Triton's model name.
    gauges: Mapping[str, Gauge] | None = None  # None if they were not read.
    trouble: str = ""  # Why they could not be.


class MemoryWatch:
    def __init__(self, context: Context) -> None:
        self._context, self.gpus = context, GpuWatch(context)
        self.growth = GrowthWatch(context)
        self.host_bytes = context.settings.memory_bytes
        self._pairing = Pairing()
        self.account = Account(self._pairing)
        self._wanted_at: dict[LocalCopy, float] = {}  # The copies that wait for the next reading,
        self._reading_for: list[LocalCopy] = []  # and those that wait for the one under way.
        self._reading_into: Account | None = None
        self._first_answered_at: dict[LocalCopy, float] = {}
        self._progress: dict[LocalCopy, int] = {}  # As of the last reading.
        self._known_shares: dict[LocalCopy, tuple[tuple[object, ...], Share]] = {}
        self._activity: list[tuple[Copy, int]] = []
        self._next_look_at = self._quiet_s = self._read_at = 0.0

    @property
    def whole(self) -> Memory:
        return Memory(self.host_bytes, self.gpus.capacity)

    def start_afresh(self) -> None:
        """Forget the Triton that has died, and any reading of it that is under way."""
        self.account = Account(self._pairing)

    def advance(self) -> None:
        context, now = self._context, self._context.now
        if self._reading_into or not context.node.triton_up:
            return
        due = [local for local, at in self._wanted_at.items() if at <= now]
        loads = [local for local in due if local.stage is Stage.READING_BEFORE]
        # With GPUs, a load is measured only once their gauges have caught up: too long to wait for.
        if loads and self.account.reading.triton_bytes and not self.gpus.capacity:
            for local in load_turns.held_back(context, loads):
                due.remove(local)
        unloaded = [local for local in due if local.stage is Stage.FREE_MEMORY]
        self._reading_for = [local for local in due if local.stage is not Stage.FREE_MEMORY]
        self._reading_for += unloaded[:UNLOADS_A_READING]
        routine = now >= self._next_look_at and self._is_routine_due()
        if self._reading_for or routine or self._may_have_grown(now - self._read_at):
            for local in self._reading_for:
                del self._wanted_at[local]
            self._reading_into, self._read_at = self.account, now
            # A load or an unload does not wait while the node looks for GPUs.
            looks = routine and not (self._reading_for or self.gpus.ruled_out)
            context.emit(effects.ReadMemory(with_gpus=bool(self.gpus.capacity) or looks))

    def sampled(self, sample: Sample) -> None:
        """The answer to `ReadMemory`."""
        account, self._reading_into, self._reading_for = self._reading_into, None, []
        if account is self.account:
            self.take_in(sample)

    def take_in(self, sample: Sample) -> None:
        gauges = self.gpus.note(sample.gauges, sample.trouble)
        reading = Reading(gauges, sample.triton_bytes, sample.instances)
        now, before = self._context.now, self._first_answered_at
        ready = [local for local in self._context.resident if local.is_ready]
        self._first_answered_at = {c: before.get(c, now) for c in ready if c.requests.progress}
        taken = self._taken_by_requests(reading)
        renewed = {
            name for c in self._context.resident if c.is_renewing for name in c.names.values()
        }
        for local in ready if sample.triton_bytes else ():
            if renewed and not (local.is_renewing or renewed.isdisjoint(local.names.values())):
                continue  # A part that it shares has two sets of processes for now.
            if local.stage is Stage.READING_AFTER:
                continue  # `measure_load` has yet to find its fresh size.
            has_processes = sample.instances and local.sizes_in(reading)
            if has_processes or local in taken or self.growth.is_unsettled(local):
                settled = now - self._first_answered_at.get(local, now) >= measure.SETTLES_AFTER_S
                self.growth.note(local, reading, self.host_bytes, taken.get(local, 0), settled)
        self.settle(reading=reading)

    def want_reading(self, local: LocalCopy, after_s: float = 0.0) -> None:
        self._wanted_at[local] = self._context.now + after_s

    def has_reading(self, local: LocalCopy) -> bool:
        """Whether a reading that began after `want_reading` has come."""
        return local not in self._wanted_at and local not in self._reading_for

    def with_processes(self, local: LocalCopy, parts: tuple[Part, ...]) -> tuple[Part, ...]:
        """Returns `parts` with the sizes of their processes as last read."""
        if not (sizes := local.sizes_in(self.account.reading)):
            return parts
        sizing = self._context.sizing(local, replace(local.copy, corrected=parts))
        return measure.with_processes(sizing._replace(parts=parts), sizes, self.host_bytes, False)

    def measure_load(self, local: LocalCopy) -> None:
        parts, extra = self.account.load_ends(local.slot, self._context.sizing(local))
        parts = learnt(local.parts, parts)
        if (parts, extra) != (local.parts, local.copy.extra):
            self._context.amend(local, corrected=parts, extra=extra)
        self.growth.note(local, self.account.reading, self.host_bytes)
        self.settle()

    def unload_begins(self, local: LocalCopy) -> None:
        self._wanted_at.pop(local, None)
        self.growth.forget(local)
        self.account.unload_begins(local.slot)

    def is_freed(self, local: LocalCopy) -> bool:
        return self.account.covered_by(self._shares(without=local), self.whole)

    def is_gone(self, local: LocalCopy) -> None:
        self._wanted_at.pop(local, None)
        self._known_shares.pop(local, None)
        self.growth.forget(local)
        self.account.unload_ends(local.slot)

    def settle(self, without: LocalCopy | None = None, reading: Reading | None = None) -> None:
        """Set a reading, by default the last, against the copies, and withhold what is left."""
        context, reading = self._context, reading or self.account.reading
        if not (reading.triton_bytes or context.node.unmeasured):
            server = context.node.server_name
            context.log(
                "warning", f"cannot see {server}'s processes, so host memory is not measured"
            )
        context.describe(unmeasured=not reading.triton_bytes)
        self.account.note(reading, self._shares(without), self.whole, context.now)
        self.describe()

    def describe(self) -> None:
        context, account = self._context, self.account
        stuck = [local.stuck for local in context.resident if local.stuck]
        max_loads, server = context.settings.max_loads, context.node.server_name
        burden = capacity.burden(
            self.whole, stuck, max_loads, account.unaccounted, account.leaked, server
        )
        if burden.needs_restart and not context.node.needs_restart:
            context.log("error", f"this node needs a new {server}", cause=burden.needs_restart)
        if context.node.restarting and not context.node.triton_up:
            burden = burden._replace(stuck=context.node.stuck)  # Until its room is there again.
        context.describe(**burden._asdict(), reused_bytes=account.reused_bytes)

    def _taken_by_requests(self, reading: Reading) -> dict[LocalCopy, int]:
        before = self._progress
        self._progress = now = {c: c.requests.progress for c in self._context.resident}
        busy = [c for c in now if c.requests.in_flight or now[c] != before.get(c, 0)]
        taken_bytes = self.account.grown_to([local.slot for local in busy], reading)
        return {busy[0]: taken_bytes} if taken_bytes else {}

    def _may_have_grown(self, unread_s: float) -> bool:
        """Whether a copy is growing, or has processes that have had requests since it was read."""
        resident, reading = self._context.resident, self.account.reading
        if self.growth.moving:
            return unread_s >= _WHILE_GROWING_S + len(resident) * _WHILE_GROWING_S_A_COPY
        if not _WHILE_SERVING_S + len(resident) * _WHILE_SERVING_S_A_COPY <= unread_s < EVERY_S:
            return False
        called = (c for c, progress in self._progress.items() if c.requests.progress != progress)
        return any(local.sizes_in(reading) for local in called)

    def _is_routine_due(self) -> bool:
        self._next_look_at = self._context.now + EVERY_S
        activity = [(local.copy, local.requests.progress) for local in self._context.resident]
        quiet_s = self._quiet_s + EVERY_S if activity == self._activity else 0.0
        due = not 0 < quiet_s - 2 * EVERY_S < len(activity) * _QUIET_S_A_COPY
        self._activity, self._quiet_s = activity, min(quiet_s, 2 * EVERY_S) if due else quiet_s
        return due

    def _shares(self, without: LocalCopy | None) -> list[Share]:
        shares = []
        for local in self._context.resident:
            copy = local.copy
            if local is without:
                continue
            if local.stuck:
                shares.append(Share(local.slot, local.stuck.memory))
            elif copy.state is CopyState.READY:
                shares.append(self._share_of(local))
            elif copy.state in (CopyState.LOADING, CopyState.UNLOADING):
                shares.append(Share(local.slot, copy.reserved))
        return shares

    def _share_of(self, local: LocalCopy) -> Share:
        """Every reading needs the share of every copy, so it is kept until a record changes."""
        fleet, model = self._context.fleet, local.copy.model
        records = local.copy, fleet.specs.get(model), fleet.statuses.get(model), self._context.node
        known = self._known_shares.get(local)
        if known is None or not all(map(operator.is_, records, known[0])):
            share = Share.of(local.slot, self._context.sizing(local))
            known = self._known_shares[local] = records, share
        return known[1]
