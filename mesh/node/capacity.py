"""How much memory a node offers when Triton keeps some, and when it needs a new Triton."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mesh import humanize
from mesh.state import NO_MEMORY, Memory

_TRITON_LOADS = 4  # At a time, by default. Those behind them wait, however long.
_STUCK_SHARE = 0.5  # Of a node's memory. Past that, a new Triton is worth a hand-off.
_LEAKED_SHARE = 0.25  # Likewise. A leak, unlike a stuck load, never ends by itself.


@dataclass(frozen=True, slots=True)
class Stuck:
    """A load or an unload that is past its deadline. Triton can abandon neither."""

    model: str
    memory: Memory
    loading: bool = False


class Burden(NamedTuple):
    """The fields of `Node` that have these names."""

    capacity: Memory
    withheld: Memory = NO_MEMORY
    needs_restart: str = ""
    stuck: tuple[str, ...] = ()


def burden(
    whole: Memory,
    stuck: Sequence[Stuck],
    max_loads: int,
    unaccounted: Memory = NO_MEMORY,
    leaked: Memory = NO_MEMORY,
    server: str = "Triton",
) -> Burden:
    """Stuck and `unaccounted` memory come off the capacity, so the planner places elsewhere what it
    had promised them to. `leaked` is the part of the latter that a new Triton would give back.
    Every model that the reason names is among the stuck ones, which `mesh.privacy` relies on."""
    withheld = sum((each.memory for each in stuck), NO_MEMORY)
    hung, why = [each.model for each in stuck if each.loading], ""
    models = tuple(sorted({each.model for each in stuck})[:_TRITON_LOADS])
    if len(hung) >= min(max_loads, _TRITON_LOADS):
        named = sorted(set(hung))[:_TRITON_LOADS]
        names, models = ", ".join(named), tuple(sorted({*models, *named}))
        why = f"{server} is stuck in {humanize.count(len(hung), 'load')} ({names})"
    elif (share := withheld.share_of(whole)) > _STUCK_SHARE:
        why = f"{server} cannot free {min(share, 1):.0%} of the memory ({', '.join(models)})"
    elif leaked.share_of(whole) > _LEAKED_SHARE:
        where = "the" if leaked.host_bytes > whole.host_bytes * _LEAKED_SHARE else "a GPU's"
        why = f"over {_LEAKED_SHARE:.0%} of {where} memory is in use, and no copy accounts for it"
    left = (whole - withheld - unaccounted).at_least(NO_MEMORY)
    left = replace(left, gpu_bytes=left.gpu_bytes[: len(whole.gpu_bytes)])
    return Burden(left, NO_MEMORY if left == whole else whole - left, why, models)
