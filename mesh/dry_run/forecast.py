"""A dry run's answer. Field names match `proto/admin.proto`, and the commands' JSON."""

from dataclasses import dataclass
from enum import StrEnum


class Fate(StrEnum):
    LOAD = "load"
    MOVE = "move"
    EVICT = "evict"
    DROP = "drop"
    ON_DEMAND = "on demand"
    NO_ROOM = "no room"


@dataclass(frozen=True, slots=True)
class CopyForecast:
    """What would become of one copy."""

    model: str
    revision: str
    fate: Fate
    node: str = ""  # Where it is.
    to: str = ""  # Where it would load.
    reason: str = ""
    nodes: tuple[str, ...] = ()  # If it has no room: what the nodes that come closest lack.


@dataclass(frozen=True, slots=True)
class DrainForecast:
    node: str
    ok: bool  # No copy's fate is `NO_ROOM`.
    copies: tuple[CopyForecast, ...]
    duration_s: float  # If the drain would wait for room, this is its timeout.
    is_guess: bool  # A load that counts towards the duration has never been measured.
    timeout_s: float  # The node's `--drain-timeout`.
    times_out: bool
    warnings: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ModelForecast:
    """What an `apply` would do for one model."""

    model: str
    copies: tuple[CopyForecast, ...]  # Its own, and those that would be evicted for it.
    duration_s: float
    is_guess: bool
    needs_pruning: bool = False  # It has room only once the pruned models have gone.
    warnings: tuple[str, ...] = ()
