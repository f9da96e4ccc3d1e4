"""Sets what Triton uses against what its copies reserve, and says whose any growth is.

Triton reports no size for a model, only totals. So a load is measured by the growth across it:

    by itself      All of the growth is the copy's, and sizes its revision from then on.
    with others    What no reservation covers is the copy's `extra`, and goes when the copy does.

What Triton grows by later is a copy's too, while that copy is the only one with requests.

Whatever else no reservation covers is *unaccounted*, and comes off the node's capacity. It is also
*leaked*, so that a new Triton is the cure, unless it was there at the first reading, or it appeared
while a copy that is still here may have been growing. What an unload leaves behind always is.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from math import inf
from typing import NamedTuple

from mesh import backends
from mesh.fleet import Slot
from mesh.footprint import ESTIMATE_BASE_BYTES, Sizing
from mesh.gpus import CAPACITY_SHARE, groups_of
from mesh.memory import measure
from mesh.memory.devices import Gauge, Pairing
from mesh.memory.serving import ServingGrowth
from mesh.state import NO_MEMORY, Device, Memory, Part

GAUGE_LAG_S = 4.0  # Triton polls its GPUs every 2 s, from a cache that is as old.
_LASTS_S = 5.0
# What Triton may use beyond its models before that counts, for requests, pools and CUDA.
_HOST_ALLOWANCE_SHARE = 0.1
_LEAST_HOST_ALLOWANCE_BYTES = 256 * 2**20
_GPU_ALLOWANCE_SHARE = (1 - CAPACITY_SHARE) / 2


@dataclass(frozen=True, slots=True)
class Reading:
    gpus: Mapping[str, Gauge] = field(default_factory=dict)  # By UUID. Empty if they are unread.
    triton_bytes: int = 0  # Of its own process. 0 if that cannot be seen.
    instances: Mapping[str, Sequence[int]] = field(default_factory=dict)  # By Triton's model name.

    @property
    def host_bytes(self) -> int:
        return self.triton_bytes + sum(map(sum, self.instances.values()))


class Share(NamedTuple):
    """What one copy accounts for: at least what it was seen to use, at most what it reserves."""

    slot: Slot
    reserved: Memory
    measured: Memory = NO_MEMORY
    # Whether it has undeclared memory there that cannot be watched once it has loaded.
    may_grow_in_triton: bool = False
    may_grow_on_gpus: bool = False

    @classmethod
    def of(cls, slot: Slot, sizing: Sizing) -> "Share":
        reserved, spec = sizing.memory(), sizing.spec
        in_triton = not spec.memory_bytes and bool(measure.in_triton(sizing))
        on_gpus = not spec.gpu_memory_bytes and any(reserved.gpu_bytes)
        return cls(slot, reserved, sizing.measured(), in_triton, on_gpus)


class Added(NamedTuple):
    parts: tuple[Part, ...]
    extra: Memory


@dataclass(slots=True)
class _Load:
    before: Reading
    unaccounted: Memory
    peak: Memory
    by_itself: bool
    beside_requests: bool = False


class Account:
    """The memory account of one Triton process, from its start to its death."""

    def __init__(self, pairing: Pairing) -> None:
        self.reading = Reading()
        self.unaccounted = self.leaked = NO_MEMORY
        self._pairing = pairing
        self._gauges: Mapping[str, Gauge] = {}  # The latest that could be read.
        self._present: set[Slot] = set()
        self._loads: dict[Slot, _Load] = {}
        self._unloads: set[Slot] = set()
        self._own_bytes: int | None = None  # What Triton used before any model, if that was seen.
        self._inherited = self._excused = NO_MEMORY
        self._growers: set[Slot] = set()  # Those that `_excused` may belong to.
        self._recent = deque([(-inf, NO_MEMORY)])
        self._started: set[str] = set()  # The backends that have loaded a model.
        self._loaded_bytes: dict[Slot, int] = {}  # Triton's growth under each load by itself.
        self._serving = ServingGrowth()
        self._left_bytes = 0  # The unaccounted host memory after the last unload, less any fall.

    @property
    def reused_bytes(self) -> int:
        """The memory that an unload left and a later copy took up. Unloading that frees none."""
        return measure.rounded(self._left_bytes - self.unaccounted.host_bytes)

    def note(self, reading: Reading, shares: Sequence[Share], whole: Memory, now: float) -> None:
        first, first_gauges = self._own_bytes is None, not self._gauges
        if first:
            self._own_bytes = 0 if shares else reading.triton_bytes
        present = {share.slot for share in shares}
        departed, self._present = not self._present <= present, present
        was_clear = self.unaccounted.fits(NO_MEMORY)
        if not (departed or self._unloads or was_clear):
            self._lower_to(self.unaccounted - self._fall(reading, whole))
        fallen_bytes = max(self.reading.host_bytes - reading.host_bytes, 0)
        self.reading, self._gauges = reading, reading.gpus or self._gauges

        found = self._unaccounted(shares, whole)
        self._left_bytes = found.host_bytes if departed else max(self._left_bytes - fallen_bytes, 0)
        if was_clear and found.fits(NO_MEMORY) and self._recent[-1][1].fits(NO_MEMORY):
            self.unaccounted, self._growers = found, self._growers & present
            return  # The usual case: the copies account for everything, as they did before.
        self._lower_to(found)
        risen, self.unaccounted = found - self.unaccounted, found
        inherited = _only(risen, host=first, gpus=first_gauges)
        self._inherited += inherited
        self._excuse(NO_MEMORY if departed else risen - inherited, shares)
        for load in self._loads.values():
            load.unaccounted += inherited
            load.peak = load.peak.at_least(found)

        self._recent.append((now, (found - self._inherited - self._excused).at_least(NO_MEMORY)))
        while self._recent[1][0] <= now - _LASTS_S:
            self._recent.popleft()
        self.leaked = reduce(Memory.at_most, (amount for _, amount in self._recent))

    def covered_by(self, shares: Sequence[Share], whole: Memory) -> bool:
        """Whether these copies alone would leave no more of the GPUs' memory unaccounted."""
        return _only(self._unaccounted(shares, whole), gpus=True).fits(self.unaccounted)

    def load_begins(self, slot: Slot) -> None:
        by_itself = not (self._loads or self._unloads)
        self._disturb()
        before = replace(self.reading, gpus=self._gauges)
        self._loads[slot] = _Load(before, self.unaccounted, self.unaccounted, by_itself)

    def load_ends(self, slot: Slot, sizing: Sizing) -> Added:
        """Returns what a load has added. Call it once the gauges have caught up with the load, and
        give the next `note` the copy's new size."""
        load, now = self._loads.pop(slot), self.reading
        self._serving.restart(now.triton_bytes)
        grown = _differences(now.gpus, load.before.gpus)
        host_bytes = now.triton_bytes - load.before.triton_bytes if load.before.triton_bytes else 0
        its_gpus = [gpu for gpu, size in enumerate(sizing.memory().gpu_bytes) if size]
        if load.by_itself and len(its_gpus) == 1 and grown:
            self._pairing.learn(its_gpus[0], grown)
        on_each = self._pairing.excess(grown, [0] * len(sizing.gpu_sizes))
        extra = self._appeared(load, sizing, its_gpus, Memory(max(host_bytes, 0), on_each))

        self._lower_to(load.unaccounted)
        for other in self._loads.values():  # They began with some of this one's growth there.
            other.unaccounted = other.unaccounted.at_most(load.unaccounted)
        used = {part.backend for part, _ in measure.in_triton(sizing)}
        is_first, self._started = not used <= self._started, self._started | used
        if not load.by_itself:
            return Added(sizing.parts, _tidy(extra))
        is_noisy = load.beside_requests and backends.of(sizing.parts[0]).in_workers
        if (is_first or is_noisy) and host_bytes < ESTIMATE_BASE_BYTES:
            host_bytes = 0  # Much of it may be the backend's own start, or a neighbour's requests.
        self._loaded_bytes[slot] = host_bytes
        gpu_bytes = max((on_each[gpu] for gpu in its_gpus), default=0)
        parts = measure.with_growth(sizing, host_bytes, gpu_bytes, not load.unaccounted.host_bytes)
        # An engine with a fixed share is never sized by its growth, so any excess is its `extra`.
        sized = its_gpus and not any(backends.of(part).fixed_share for part in sizing.parts)
        return Added(parts, NO_MEMORY if sized else _tidy(_only(extra, gpus=True)))

    def grown_to(self, busy: Sequence[Slot], reading: Reading) -> int:
        """`busy` have had requests since the last reading. If that is one copy, and Triton's own
        process has grown under them, returns the least that the copy now takes there."""
        for slot, load in self._loads.items():
            load.beside_requests |= any(other != slot for other in busy)
        grown_bytes = self._serving.note(busy, reading.triton_bytes)
        if not grown_bytes or self._loads or self._unloads:
            return 0
        return grown_bytes + max(self._loaded_bytes.get(busy[0], 0), 0)

    def unload_begins(self, slot: Slot) -> None:
        self._loads.pop(slot, None)
        self._loaded_bytes.pop(slot, None)
        self._disturb()
        self._unloads.add(slot)

    def unload_ends(self, slot: Slot) -> None:
        self._unloads.discard(slot)
        self._serving.restart()

    def _disturb(self) -> None:
        self._serving.restart()
        for load in self._loads.values():
            load.by_itself = False

    def _fall(self, reading: Reading, whole: Memory) -> Memory:
        fallen = _differences(self._gauges, reading.gpus)
        on_gpus = self._pairing.excess(fallen, [0] * len(whole.gpu_bytes))
        return Memory(max(self.reading.host_bytes - reading.host_bytes, 0), on_gpus)

    def _lower_to(self, most: Memory) -> None:
        """Lowers the unaccounted memory. The excused part came last, so it goes first."""
        left = self.unaccounted.at_most(most).at_least(NO_MEMORY)
        self._excused = (self._excused - (self.unaccounted - left)).at_least(NO_MEMORY)
        self._inherited, self.unaccounted = self._inherited.at_most(left), left

    def _excuse(self, risen: Memory, shares: Sequence[Share]) -> None:
        self._growers &= self._present
        if not self._growers:
            self._excused = NO_MEMORY
        in_triton = {s.slot for s in shares if s.may_grow_in_triton or s.slot in self._loads}
        on_gpus = {s.slot for s in shares if s.may_grow_on_gpus or s.slot in self._loads}
        self._excused += _only(risen, host=bool(in_triton), gpus=bool(on_gpus))
        self._growers |= in_triton if risen.host_bytes else set()
        self._growers |= on_gpus if any(risen.gpu_bytes) else set()

    def _unaccounted(self, shares: Sequence[Share], whole: Memory) -> Memory:
        """The figure changes only to stay between the use beyond the copies' reservations and the
        use beyond their measured sizes. Otherwise a copy that has not yet used all of its
        reservation would hide a leak, and the node would promise that memory twice."""
        found = self._beyond((share.reserved for share in shares), whole)
        if not self.unaccounted.fits(found):
            at_most = self._beyond((share.measured for share in shares), whole)
            found = self.unaccounted.at_most(at_most).at_least(found)
        if not _usable(self.reading, whole):
            found = Memory(found.host_bytes, self.unaccounted.gpu_bytes)
        return found

    def _beyond(self, amounts: Iterable[Memory], whole: Memory) -> Memory:
        reading, amounts = self.reading, list(amounts)
        total = sum(amounts, Memory(0, (0,) * len(whole.gpu_bytes)))
        allowance = max(int(whole.host_bytes * _HOST_ALLOWANCE_SHARE), _LEAST_HOST_ALLOWANCE_BYTES)
        allowance += self._own_bytes or 0
        host_bytes = measure.rounded(reading.host_bytes - allowance - total.host_bytes)
        if not _usable(reading, whole):
            return Memory(host_bytes)

        allowed = list(total.gpu_bytes[: len(whole.gpu_bytes)])
        for gpu, size in enumerate(whole.gpu_bytes):
            # A copy that has a GPU to itself may as well have the margin too.
            if any(amount.on(gpu) >= size for amount in amounts):
                allowed[gpu] = max(gauge.total_bytes for gauge in reading.gpus.values())
        over = {
            uuid: gauge.used_bytes - _gpu_allowance(gauge, max(whole.gpu_bytes))
            for uuid, gauge in reading.gpus.items()
        }
        return Memory(host_bytes, tuple(map(measure.rounded, self._pairing.excess(over, allowed))))

    def _appeared(self, load: _Load, sizing: Sizing, its_gpus: list[int], grown: Memory) -> Memory:
        """What has become unaccounted during the load, where the copy could have caused it."""
        risen, at_peak = self.unaccounted - load.unaccounted, load.peak - load.unaccounted
        room = Memory(0, sizing.gpu_sizes) - sizing.memory()
        gpu_count = len(sizing.gpu_sizes)
        on_gpus = [0] * gpu_count
        for gpu in its_gpus or (range(gpu_count) if any(map(_may_take_gpus, sizing.parts)) else ()):
            # On a GPU that is not paired, a neighbour's share of the blame does not clear it.
            amount = risen if self._pairing.knows(gpu, gpu_count) else at_peak
            on_gpus[gpu] = max(min(amount.on(gpu), measure.rounded(grown.on(gpu)), room.on(gpu)), 0)
        host_bytes = max(min(risen.host_bytes, grown.host_bytes), 0)
        return Memory(host_bytes if measure.in_triton(sizing) else 0, tuple(on_gpus))


def _differences(more: Mapping[str, Gauge], less: Mapping[str, Gauge]) -> dict[str, int]:
    return {uuid: more[uuid].used_bytes - less[uuid].used_bytes for uuid in more if uuid in less}


def _only(amount: Memory, host: bool = False, gpus: bool = False) -> Memory:
    return Memory(amount.host_bytes * host, amount.gpu_bytes if gpus else ())


def _usable(reading: Reading, whole: Memory) -> bool:
    """Whether there is one gauge for each GPU. Slices of a GPU, for example, have none."""
    return 0 < len(reading.gpus) == len(whole.gpu_bytes)


def _gpu_allowance(gauge: Gauge, capacity_bytes: int) -> int:
    """Returns the use of a GPU that is not held against its copies: half of the usual margin, and
    all that a smaller `--gpu-memory` leaves to other programs."""
    margin = int(gauge.total_bytes * _GPU_ALLOWANCE_SHARE)
    return max(gauge.total_bytes - capacity_bytes - margin, margin)


def _may_take_gpus(part: Part) -> bool:
    picks_its_own = any(group.device is Device.MODEL for group in groups_of(part))
    return picks_its_own or backends.of(part).own_process


def _tidy(amount: Memory) -> Memory:
    return amount if any(amount.gpu_bytes) else Memory(amount.host_bytes)
