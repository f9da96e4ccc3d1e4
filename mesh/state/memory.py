"""An amount of memory, on the host and on GPUs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest


@dataclass(frozen=True, slots=True)
class Memory:
    """An amount of host memory, and of each GPU's by index."""

    host_bytes: int = 0
    gpu_bytes: tuple[int, ...] = ()

    def __add__(self, other: Memory) -> Memory:
        if not other.gpu_bytes:
            return Memory(self.host_bytes + other.host_bytes, self.gpu_bytes)
        pairs = zip_longest(self.gpu_bytes, other.gpu_bytes, fillvalue=0)
        return Memory(self.host_bytes + other.host_bytes, tuple(a + b for a, b in pairs))

    def __sub__(self, other: Memory) -> Memory:
        if not other.gpu_bytes:
            return Memory(self.host_bytes - other.host_bytes, self.gpu_bytes)
        pairs = zip_longest(self.gpu_bytes, other.gpu_bytes, fillvalue=0)
        return Memory(self.host_bytes - other.host_bytes, tuple(a - b for a, b in pairs))

    def fits(self, room: Memory) -> bool:
        """Whether this fits in `room`. An overdrawn GPU blocks only what needs that GPU."""
        if self.host_bytes > room.host_bytes:
            return False
        if not self.gpu_bytes:
            return True
        pairs = zip_longest(self.gpu_bytes, room.gpu_bytes, fillvalue=0)
        return all(a <= max(b, 0) for a, b in pairs)

    def eases(self, room: Memory) -> bool:
        """Whether freeing this gives back memory on a device where `room` is negative."""
        mine, theirs = (self.host_bytes, *self.gpu_bytes), (room.host_bytes, *room.gpu_bytes)
        return any(a > 0 > b for a, b in zip(mine, theirs, strict=False))

    def share_of(self, capacity: Memory) -> float:
        """Returns the largest fraction of `capacity` that this takes on any one device."""
        share = self.host_bytes / max(capacity.host_bytes, 1)
        for used, total in zip(self.gpu_bytes, capacity.gpu_bytes, strict=False):
            share = max(share, used / max(total, 1))
        return share

    def left_of(self, room: Memory) -> Memory:
        """Returns `room` minus this. A GPU goes negative only if this needs that GPU."""
        left = room - self
        rests = (rest if self.on(gpu) else max(rest, 0) for gpu, rest in enumerate(left.gpu_bytes))
        return Memory(left.host_bytes, tuple(rests))

    def on(self, gpu: int | None) -> int:
        """Returns the bytes on one GPU, or on the host for None."""
        return self.host_bytes if gpu is None else sum(self.gpu_bytes[gpu : gpu + 1])

    def pooled(self) -> Memory:
        """Returns this as a quota counts it, with all GPUs as one."""
        return Memory(self.host_bytes, (sum(self.gpu_bytes),))

    def at_least(self, other: Memory) -> Memory:
        return self._each(max, other)

    def at_most(self, other: Memory) -> Memory:
        return self._each(min, other)

    def _each(self, pick: Callable[[int, int], int], other: Memory) -> Memory:
        pairs = zip_longest(self.gpu_bytes, other.gpu_bytes, fillvalue=0)
        gpu_bytes = tuple(pick(a, b) for a, b in pairs)
        return Memory(pick(self.host_bytes, other.host_bytes), gpu_bytes)


NO_MEMORY = Memory()
