"""Tells a caller's mistake from a revision's fault, by the request and the revisions' configs.

A model can return any code and any words, so an error itself shows nothing. A request that has
failed is a mistake only if it fits neither the revision that it reached nor the one that serves. A
revision that renames an input is therefore blamed for refusing ordinary requests.

A model in a server's workers has no config that binds it: whatever tensors it declares, its code is
handed any request. If the serving revision is such a model, only trying the request there can tell.

After a takeover no copy of the old revision is left to ask for its config. Each revision therefore
stores the tensors that it was loaded with, as its `signature`.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from mesh import backends
from mesh.spec import RolloutLimits
from mesh.state import Part, Revision, Role

ANY_SIZE = -1
_LONGEST_SIGNATURE = 16_384


class Ruling(Enum):
    """What becomes of a request that a revision has failed."""

    BY_CONFIG = auto()  # See `is_mistake`.
    BY_RETRIAL = auto()  # It counts if the serving revision answers the same request.
    COUNTS = auto()
    EXCUSED = auto()


class Tensor(NamedTuple):
    name: str
    datatype: str  # As a request names it, such as FP32 or BYTES.
    shape: tuple[int, ...]


class Asked(NamedTuple):
    """What a request asks for, without its data."""

    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()  # Their names.
    version: int | None = None
    in_sequence: bool = False
    streamed: bool = False
    queue_timeout_s: float = 0.0  # From its `timeout` parameter. 0 is no limit.
    malformed: bool = False  # No model could take it, as when its data does not fill its shape.


@dataclass(frozen=True, slots=True)
class Interface:
    """What a revision takes, according to the config that Triton has loaded."""

    inputs: Mapping[str, Tensor]  # Their shapes leave out the batch.
    outputs: frozenset[str]
    optional: frozenset[str] = frozenset()
    unbatched: frozenset[str] = frozenset()  # Shape tensors, which have no dimension for a batch.
    max_batch: int = 0
    versions: tuple[int, ...] = ()  # Empty if not known.
    needs_sequence: bool = False
    decoupled: bool = False

    def takes(self, asked: Asked) -> bool:
        if asked.malformed or not self.outputs.issuperset(asked.outputs):
            return False
        if asked.version is not None and self.versions and asked.version not in self.versions:
            return False
        if self.needs_sequence and not asked.in_sequence:
            return False
        if self.decoupled and not asked.streamed:
            return False
        batches = {each.shape[:1] for each in asked.inputs if self._is_batched(each)}
        return len(batches) <= 1 and all(map(self._fits, asked.inputs))

    def lacks(self, asked: Asked) -> set[str]:
        """Returns the required inputs that the request does not give."""
        return self.inputs.keys() - self.optional - {each.name for each in asked.inputs}

    def _is_batched(self, given: Tensor) -> bool:
        return self.max_batch > 0 and given.name not in self.unbatched

    def _fits(self, given: Tensor) -> bool:
        wanted, shape = self.inputs.get(given.name), given.shape
        if wanted is None or wanted.datatype != given.datatype:
            return False
        if self._is_batched(given):
            if not shape or shape[0] > self.max_batch:
                return False
            shape = shape[1:]
        if len(shape) != len(wanted.shape):
            return False
        return all(
            size in (ANY_SIZE, found) for size, found in zip(wanted.shape, shape, strict=True)
        )


def signature_of(found: Interface) -> str:
    """Returns the tensors as JSON, or "" if they are too many for every node to hold."""
    names = map(sorted, (found.outputs, found.optional, found.unbatched))
    text = json.dumps([list(found.inputs.values()), *names, found.max_batch], separators=(",", ":"))
    return text if len(text) <= _LONGEST_SIGNATURE else ""


def stored_in(parts: Sequence[Part]) -> Interface | None:
    """Returns what a revision took when it was last loaded, if that is known."""
    if not (parts and parts[0].signature):
        return None
    inputs, outputs, optional, unbatched, max_batch = json.loads(parts[0].signature)
    return Interface(
        {name: Tensor(name, datatype, tuple(shape)) for name, datatype, shape in inputs},
        frozenset(outputs),
        frozenset(optional),
        frozenset(unbatched),
        max_batch,
        parts[0].version_numbers,
        needs_sequence(parts),
        parts[0].decoupled,
    )


def needs_sequence(parts: Sequence[Part]) -> bool:
    return any(part.sequence_idle_s for part in parts if part.role is not Role.HELPER)


class Listing(NamedTuple):
    """The tensors that a config lists, by name, each with its type and shape in words."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


def differences(old: Listing, new: Listing) -> Iterator[tuple[str, str]]:
    """Yields "inputs" or "outputs" with how they differ. If a config lists none, its server works
    them out as it loads, so nothing can be said."""
    for kind, before, after in zip(Listing._fields, old, new, strict=True):
        if before and after and before != after:
            said = [f"{name} is gone" for name in before if name not in after]
            said += [
                f"{name} was {before[name]}, and is {now}" if name in before else f"{name} is new"
                for name, now in after.items()
                if before.get(name) != now
            ]
            yield kind, "; ".join(said)


def ruling(
    reached: Revision, serving: Revision, limits: RolloutLimits | None, is_shadow: bool
) -> Ruling:
    """A request is sent a second time only if the outcome could roll a revision back."""
    if not backends.in_workers(serving):
        return Ruling.BY_CONFIG
    if reached.id != serving.id:
        return Ruling.BY_RETRIAL if limits and limits.error_percent < 100 else Ruling.EXCUSED
    # A library fails only for its input. A model's own code may also fail for a cause that a new
    # revision shares, such as a database. A shadow request to the serving revision is a retrial.
    has_own_code = serving.parts[0].backend == "model-settings"
    return Ruling.COUNTS if has_own_code and not is_shadow else Ruling.EXCUSED


def is_mistake(asked: Asked, reached: Interface, serving: Interface) -> bool:
    """Whether both revisions would refuse this request before running it."""
    if reached.takes(asked) and not reached.lacks(asked):
        return False
    # The `generate` routes send a key as a parameter if the revision reached has no such input.
    renamed = set(asked.parameters) - reached.inputs.keys()
    return not (serving.takes(asked) and serving.lacks(asked) <= renamed)
