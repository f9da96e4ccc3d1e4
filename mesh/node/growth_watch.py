"""Follows the size of each copy that serves, and reports one that has outgrown its revision.

What a copy adds after its load raises only its own reservation. Its revision learns that size once
the copy has levelled off, and never from a copy that has kept growing. See `mesh.memory.trend`.

A copy is named as `growing` if it keeps growing beyond its reservation, or has passed `max_memory`
or the whole node. One jump past the node may be weights that load late, so it must also pass the
server's own limit. Inside the server's own process, only growth under the copy's requests alone is
its own, and one jump is no proof. Shared workers can run any model's threads, so a copy there is
named only for what it has added while it had the node to itself.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from mesh import backends, humanize
from mesh.footprint import Sizing, learnt
from mesh.memory import measure
from mesh.memory.account import Reading
from mesh.memory.trend import Trend
from mesh.node.abandoned import Abandoned
from mesh.node.context import Context
from mesh.node.local_copy import Job, LocalCopy
from mesh.state import Fault, Growth, Memory, Problem

_SHOWN_WITHIN = 64  # A growing copy's record is at most one part in so many behind.
_NEW_FOR_S = 10.0


@dataclass(slots=True)
class _Watched:
    trend: Trend
    began_at: float
    since: float  # See `Growth`.
    loaded_inside_bytes: int  # What the copy took in the server's own process at first,
    inside_bytes: int  # and the most that it has taken there.
    grew_unseen: bool  # It was already past its reservation when this sidecar adopted it.
    processes: int = 0  # As last read before any renewal.
    peak_bytes: int = 0
    peak_sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    is_renewed: bool = False  # The server has loaded it again, and the old processes are ending.


class GrowthWatch:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._watched: dict[LocalCopy, _Watched] = {}
        self.moving: set[LocalCopy] = set()  # The copies whose sizes must be read often.

    def is_unsettled(self, local: LocalCopy) -> bool:
        watched = self._watched.get(local)
        return bool(watched and (local.copy.growth or not watched.trend.is_steady))

    def forget(self, local: LocalCopy) -> None:
        self._watched.pop(local, None)
        self.moving.discard(local)

    def note(
        self,
        local: LocalCopy,
        reading: Reading,
        host_bytes: int,
        taken_bytes: int = 0,
        settled: bool = False,
    ) -> None:
        """Takes in a reading of a ready copy, on a node of `host_bytes`. `taken_bytes` is what its
        requests have shown it to take in the server's own process."""
        context, requests, sizes = self._context, local.requests, local.sizes_in(reading)
        growth = local.copy.growth
        if growth and growth.renewing and not self._renewal_ends(local, growth, sizes):
            return
        usual = context.sizing(local)._replace(grown_bytes=0)
        taken_bytes = taken_bytes if measure.in_triton(usual) else 0
        watched = self._watched.get(local) or self._begin(
            local, usual, sizes, taken_bytes, host_bytes
        )
        if watched is None:
            return
        trend, watched.inside_bytes = watched.trend, max(watched.inside_bytes, taken_bytes)
        local.size_bytes = size_bytes = watched.inside_bytes + _total(sizes)
        sure = len(context.resident) == 1 or not backends.in_workers(local.revision)
        trend.note(size_bytes, requests.answered, bool(requests.inside), sure, context.now)
        watched.processes = sum(map(len, sizes.values()))
        if size_bytes >= watched.peak_bytes:
            watched.peak_bytes, watched.peak_sizes = size_bytes, sizes

        status = context.fleet.status(local.copy.model)
        known_to_leak = bool(status and status.replacements_of(local.copy.revision))
        known_to_leak |= watched.grew_unseen
        most_bytes = min(host_bytes, usual.limit_bytes() or host_bytes)
        fits = watched.peak_bytes <= min(_ceiling(host_bytes), usual.limit_bytes() or math.inf)
        if trend.is_typical(context.now) and fits and not known_to_leak:
            usual = self._teach(local, watched, usual, host_bytes, settled)
        growing = _is_growing(watched, usual, host_bytes, known_to_leak, context.now)
        if growing:  # If it gives the memory back, none of it stays reserved.
            watched.peak_bytes, watched.peak_sizes = size_bytes, sizes
        self._report(local, watched, usual, host_bytes, growing)

        is_new = known_to_leak and context.now < watched.began_at + _NEW_FOR_S
        matters = 2 * size_bytes > min(usual.memory().host_bytes, most_bytes)
        moves = is_new or (matters and trend.is_moving(context.now))
        (self.moving.add if moves else self.moving.discard)(local)

    def _begin(
        self,
        local: LocalCopy,
        usual: Sizing,
        sizes: Mapping[str, Sequence[int]],
        taken_bytes: int,
        host_bytes: int,
    ) -> _Watched | None:
        inside_bytes = sum(n * part.measured_bytes for part, n in measure.in_triton(usual))
        inside_bytes = (inside_bytes + usual.extra.host_bytes) or taken_bytes
        if not (size_bytes := inside_bytes + _total(sizes)):
            return None
        # A copy that was adopted or renewed may have grown before its first reading.
        known_bytes = usual.measured().host_bytes
        is_capped = measure.may_be_capped(usual, host_bytes)
        fresh_bytes = min(size_bytes, known_bytes) if known_bytes and not is_capped else size_bytes
        unseen = not local.load_due_at and size_bytes > max(fresh_bytes, usual.memory().host_bytes)
        now, instances = self._context.now, sum(n for _, n in usual.counts())
        trend = Trend(fresh_bytes, instances, local.requests.answered, now)
        since = now + self._context.epoch_s
        self._watched[local] = _Watched(trend, now, since, inside_bytes, inside_bytes, unseen)
        return self._watched[local]

    def _teach(
        self, local: LocalCopy, watched: _Watched, usual: Sizing, host_bytes: int, settled: bool
    ) -> Sizing:
        """Makes the most that the copy has taken the size of its revision."""
        parts = measure.with_processes(usual, watched.peak_sizes, host_bytes, settled)
        if watched.inside_bytes > watched.loaded_inside_bytes or not usual.measured().host_bytes:
            taught = usual._replace(parts=parts)
            parts = measure.with_requests(taught, watched.inside_bytes, host_bytes)
        if parts != usual.parts:
            self._context.amend(local, corrected=learnt(local.parts, parts))
        return usual._replace(parts=parts)

    def _report(
        self, local: LocalCopy, watched: _Watched, usual: Sizing, host_bytes: int, growing: bool
    ) -> None:
        context, trend, before = self._context, watched.trend, local.copy.growth
        size_bytes, limit_bytes = trend.size_bytes, usual.limit_bytes()
        is_over = 0 < limit_bytes < size_bytes
        if not (growing or is_over or watched.peak_bytes > usual.memory().host_bytes):
            self._publish(local, None)
            return
        reserved_bytes = measure.finely_rounded(watched.peak_bytes)
        if not growing or size_bytes <= host_bytes:
            reserved_bytes = min(reserved_bytes, host_bytes)
        before = before if before and before.since == watched.since else None
        jumped = growing and not is_over and _has_jumped(trend, host_bytes, context.now)
        state = growing, jumped, reserved_bytes
        if before and (before.growing, before.jumped, before.reserved_bytes) == state:
            is_stale = growing and abs(size_bytes - before.size_bytes) * _SHOWN_WITHIN > size_bytes
            if is_over == (0 < limit_bytes < before.size_bytes) and not is_stale:
                return
        if growing and not (before and before.growing):
            fields = {"model": local.copy.model, "revision": local.copy.revision}
            context.log("warning", "copy is growing", **fields, size=humanize.size(size_bytes))
        growth = Growth(
            watched.since,
            trend.fresh_bytes,
            size_bytes,
            reserved_bytes,
            growing,
            trend.bytes_a_second,
            renewable=before.renewable if before else _is_renewable(usual),
            jumped=jumped,
            in_extra_bytes=max(reserved_bytes - usual.memory().host_bytes, 0),
        )
        self._publish(local, growth)

    def _publish(self, local: LocalCopy, growth: Growth | None) -> None:
        old, new = (each.in_extra_bytes if each else 0 for each in (local.copy.growth, growth))
        extra = local.copy.extra + Memory(new - old) if new != old else local.copy.extra
        self._context.amend(local, growth=growth, extra=extra)

    def _renewal_ends(
        self, local: LocalCopy, growth: Growth, sizes: Mapping[str, Sequence[int]]
    ) -> bool:
        """The copy is fresh once the server has loaded it again and its old processes are gone."""
        context, watched = self._context, self._watched[local]
        is_late = context.now >= local.load_due_at
        if watched.is_renewed and (is_late or sum(map(len, sizes.values())) <= watched.processes):
            local.requests.abandoned = Abandoned()  # The server's counts have begun again.
            watched.is_renewed = False
            if _total(sizes) < watched.trend.size_bytes:
                self.forget(local)
                self._publish(local, None)
            else:  # It has freed nothing, so the planner must find another way.
                context.amend(local, growth=replace(growth, renewable=False, renewing=False))
            return True
        watched.is_renewed = Job.RENEW not in local.jobs  # This reading may be from before that.
        local.size_bytes = size_bytes = _total(sizes)
        if size_bytes > growth.reserved_bytes:
            grown = replace(growth, size_bytes=size_bytes)
            context.amend(local, growth=replace(grown, reserved_bytes=measure.rounded(size_bytes)))
        if is_late and not watched.is_renewed:
            took = humanize.duration(context.settings.load_timeout_s)
            cause = f"the load of a fresh copy took more than {took} (--load-timeout)"
            context.withdraw(local, Problem(Fault.ERROR, cause))
        return False


def _total(sizes: Mapping[str, Sequence[int]]) -> int:
    return sum(map(sum, sizes.values()))


def _ceiling(host_bytes: int) -> float:
    """Returns the server's own limit, if the node's capacity has come from that."""
    return host_bytes / measure.CAPACITY_SHARE


def _has_jumped(trend: Trend, host_bytes: int, now: float) -> bool:
    if trend.size_bytes <= host_bytes or trend.keeps_growing(False, now):
        return False
    if trend.stepped_from_bytes > _ceiling(host_bytes):
        return False  # It runs away, if only within one request.
    is_one_step = trend.rose_from_bytes <= host_bytes and trend.is_warming_up
    return is_one_step or trend.lasting_bytes <= host_bytes


def _is_growing(
    watched: _Watched, usual: Sizing, host_bytes: int, known_to_leak: bool, now: float
) -> bool:
    trend, limit_bytes = watched.trend, usual.limit_bytes()
    if watched.inside_bytes == watched.loaded_inside_bytes:  # Its processes show all its growth.
        most_bytes = _ceiling(host_bytes) if _has_jumped(trend, host_bytes, now) else host_bytes
        if trend.fresh_bytes <= host_bytes and trend.size_bytes > most_bytes:
            return True
        if trend.fresh_bytes <= limit_bytes < trend.lasting_bytes:
            return True
    allowed_bytes = min(usual.memory().host_bytes, limit_bytes or host_bytes)
    return trend.lasting_bytes > allowed_bytes and trend.keeps_growing(known_to_leak, now)


def _is_renewable(usual: Sizing) -> bool:
    """Whether the server can start the copy's processes anew beside the old ones. That would cut
    a sequence off from its state, and two sets of processes on a GPU are not accounted for."""
    if measure.in_triton(usual) or any(usual.memory().gpu_bytes):
        return False
    return not any(part.sequence_idle_s or backends.of(part).engine for part in usual.parts)
