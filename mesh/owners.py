"""An owner's limits, and who a call is from."""

import math
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Owner:
    """The limits of one team's models. An owner with no record has these defaults."""

    name: str
    memory_bytes: int | None = None  # What its copies may reserve together. None is no limit.
    gpu_memory_bytes: int | None = None  # The same, summed over all GPUs.
    max_priority: int = 0
    sources: tuple[str, ...] = ()  # Prefixes. If empty, only the nodes' own list applies.
    storage_keys: tuple[str, ...] = ()  # If empty, the key of its own name and the default keys.
    node_labels: tuple[str, ...] = ()  # Sorted, each "key=value". Its models run only there.
    private: bool = False  # Only its own token and the admin's can call or see its models.
    share: float = 1.0  # Its weight when callers queue.

    @property
    def has_quota(self) -> bool:
        is_limited = self.memory_bytes is not None or self.gpu_memory_bytes is not None
        return is_limited and not self._stands_in

    @property
    def priority_cap(self) -> float:
        return math.inf if self._stands_in else self.max_priority

    @property
    def _stands_in(self) -> bool:
        """The quota and the priority of `unreadable` do not count, as they would cost copies."""
        return self.memory_bytes == 0 and self == unreadable(self.name)


@dataclass(frozen=True, slots=True)
class OwnerDeletion:
    """The last deletion of an owner's record, so that no repair of etcd brings it back."""

    owner: str
    at: float


def exported_stand_in(name: str) -> Owner:
    """Returns what a backup has in place of an unreadable record. It has no made-up label."""
    return Owner(name, memory_bytes=0, private=True)


def unreadable(name: str) -> Owner:
    """Returns the strictest limits, which stand in for a record that is corrupt or of a later
    format. The owner's copies stay, and no node has the label that new ones would need."""
    return Owner(name, 0, 0, node_labels=("owner-record=unreadable",), private=True)


class Caller(NamedTuple):
    """Who a call is from, as its token shows."""

    owner: str = ""  # The owner whose token came with the call.
    is_admin: bool = False

    @property
    def name(self) -> str:
        """What messages, logs and metrics call it."""
        if self.is_admin:
            return "(admin)"
        return self.owner.encode(errors="replace").decode() or "(anyone)"  # It is a file's name.


ANYONE = Caller()  # The call has the inference token, or none.
ADMIN = Caller(is_admin=True)  # The questions that nodes put to each other count as the admin's.
