"""The form of the figures: plain tuples, which the garbage collector need not search."""

from collections.abc import Iterable, Iterator
from operator import add
from typing import NamedTuple, TypeVar

from mesh.fleet import Fleet
from mesh.owners import Caller
from mesh.state import Copy

# The caller, the model, the model's owner, and whether the caller was private at the time.
# A line of reserved memory has no caller.
Line = tuple[str, str, str, bool]
# Requests, failures, input tokens, output tokens, KiB-seconds of host and of GPU memory, and the
# input and output tokens that were only estimated.
Amounts = tuple[int, ...]
Sheet = dict[Line, Amounts]

K = TypeVar("K")

AMOUNTS = 8
OTHER = "(other)"  # It stands for the names for which there was no room.


class Charge(NamedTuple):
    """The tokens of one call. The estimates are of further tokens, which nobody has counted."""

    input_tokens: int = 0
    output_tokens: int = 0
    estimated_input: int = 0
    estimated_output: int = 0


def enter(sheet: dict[K, Amounts], line: K, amounts: Amounts) -> None:
    before = sheet.get(line)
    sheet[line] = tuple(map(add, before, amounts)) if before else amounts


def of_calls(fleet: Fleet, caller: Caller, model: str, owner: str) -> Line:
    return caller.name, model, owner, fleet.owner(caller.owner).private


class Reservations:
    """Turns what a node's copies reserve into memory over time."""

    def __init__(self, now: float) -> None:
        self._second = int(now)
        self._owners: dict[str, str] = {}  # A deleted model's copy may take a while to unload.

    def accrue(
        self, fleet: Fleet, copies: Iterable[Copy], now: float
    ) -> Iterator[tuple[Line, Amounts]]:
        """Charges these copies for the whole seconds since the last call."""
        seconds, self._second = int(now) - self._second, int(now)
        owners = {}
        for copy in copies:
            spec = fleet.specs.get(copy.model)
            owner = spec.owner if spec else self._owners.get(copy.model)
            if owner is not None:
                owners[copy.model], reserved = owner, copy.reserved
                host, gpu = reserved.host_bytes // 1024, sum(reserved.gpu_bytes) // 1024
                if seconds and (host or gpu):
                    yield (
                        ("", copy.model, owner, False),
                        (0, 0, 0, 0, host * seconds, gpu * seconds, 0, 0),
                    )
        self._owners = owners
