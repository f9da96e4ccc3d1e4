"""How much memory a copy takes on a given node, known before it is loaded.

Triton runs  versions × Σ groups (count × GPUs of the group)  instances, and each holds its own
weights. The GPUs of a group depend on the node, so the footprint does too. A server with shared
workers has one instance of every model in each of its processes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import StrEnum
from operator import attrgetter
from typing import Any, NamedTuple

from mesh import backends, checkpoints, gpus, humanize
from mesh.fleet import Fleet
from mesh.spec import Recipe, Spec
from mesh.state import NO_MEMORY, Copy, Device, Memory, Node, Part, Revision, Status

ESTIMATE_FACTOR = 1.5
ESTIMATE_BASE_BYTES = backends.Backend().base_bytes
_SETTLED_FACTOR = 1.25
_SETTLED_FACTOR_IN_TRITON = 1.1
_LEARNT = ("measured_bytes", "measured_gpu_bytes", "settled", "engine")
_unlearnt = attrgetter(*(field.name for field in fields(Part) if field.name not in _LEARNT))


class Basis(StrEnum):
    """Where a size comes from, the least certain first."""

    GUESSED = "guessed"
    DECLARED = "declared"
    MEASURED = "measured"


class Figure(NamedTuple):
    size_bytes: int
    basis: Basis


@dataclass(frozen=True, slots=True)
class Instances:
    total: int
    per_gpu: tuple[int, ...]


class Sizing(NamedTuple):
    """Works out the footprint of one copy on one node."""

    spec: Spec
    parts: tuple[Part, ...]
    gpu_sizes: tuple[int, ...]  # What each of the node's GPUs offers when nothing is withheld.
    asked: int | None = None  # The revision's `gpus`.
    chosen: tuple[int, ...] = ()
    extra: Memory = NO_MEMORY
    processes: int = 0  # See `Node.processes`.
    grown_bytes: int = 0  # The least that this copy reserves on the host, as it has grown.

    @classmethod
    def of(cls, spec: Spec, revision: Revision, node: Node, chosen: tuple[int, ...] = ()) -> Sizing:
        return cls(
            spec,
            revision.parts,
            node.whole.gpu_bytes,
            revision.recipe.gpus,
            chosen,
            processes=node.processes,
        )

    @classmethod
    def of_copy(cls, spec: Spec, revision: Revision, node: Node, copy: Copy) -> Sizing:
        extra_bytes = copy.extra.host_bytes - (copy.growth.in_extra_bytes if copy.growth else 0)
        extra = Memory(extra_bytes, copy.extra.gpu_bytes[: len(node.capacity.gpu_bytes)])
        grown_bytes = copy.growth.reserved_bytes if copy.growth else 0
        return cls.of(spec, revision, node, copy.gpus)._replace(
            parts=parts_of(copy, revision), extra=extra, grown_bytes=grown_bytes
        )

    def on(self, chosen: Iterable[int]) -> Sizing:
        return self._replace(chosen=tuple(chosen))

    def instances(self, part: Part) -> Instances:
        gpu_count = len(self.gpu_sizes)
        if backends.of(part).in_workers:
            is_measured = part.settled and not self.spec.memory_bytes
            count = self.with_weights(part) if is_measured else max(self.processes, 1)
            return Instances(count, (0,) * gpu_count)
        how = gpus.steering(part, self.parts, self.asked)
        if how and (self.chosen or self.asked == 0):
            groups = gpus.as_steered(part, how, self.chosen, self.asked)
        else:
            groups = gpus.as_configured(self.spec, part, gpu_count)
        total, per_gpu = 0, [0] * gpu_count
        for group in groups:
            spans = group.device is Device.MODEL
            default = 1 if group.gpus or spans else backends.of(part).cpu_instances
            count = (group.count or default) * part.versions
            for gpu in group.gpus:
                if gpu < gpu_count:
                    per_gpu[gpu] += count
            total += count if spans else count * max(len(group.gpus), 1)
        return Instances(total, tuple(per_gpu))

    def with_weights(self, part: Part) -> int:
        """Returns how many instances a load fills. A server's main process leaves that to its
        workers, so it counts only until the model has been measured."""
        if backends.of(part).in_workers:
            return max(self.processes - 1, 1)
        return self.instances(part).total

    def each(self, part: Part, gpu: int | None = None) -> Figure:
        """Returns what one instance reserves on the host or a GPU: at least what was measured."""
        figure = self._on_host(part) if gpu is None else self._on_gpu(part, gpu)
        measured = part.measured_bytes if gpu is None else part.measured_gpu_bytes
        return Figure(measured, Basis.MEASURED) if measured >= figure.size_bytes else figure

    def memory(self) -> Memory:
        usual = self._sum(lambda part, gpu: self.each(part, gpu).size_bytes) + self.extra
        return self._with_growth(usual)

    def measured(self) -> Memory:
        """Returns what the copy has been seen to use, which may be less than it reserves."""
        usual = self.extra + self._sum(
            lambda part, gpu: part.measured_bytes if gpu is None else part.measured_gpu_bytes
        )
        return self._with_growth(usual)

    def limit_bytes(self) -> int:
        """Returns what `max_memory` allows the whole copy on the host, or 0 for no limit."""
        each_bytes = self.spec.max_memory_bytes
        return each_bytes and each_bytes * sum(number for _, number in self.counts())

    def counts(self, gpu: int | None = None) -> list[tuple[Part, int]]:
        """Lists each part that has instances on the host or a GPU, with their number."""
        counted = ((part, self.instances(part)) for part in self.parts)
        numbers = ((part, n.total if gpu is None else n.per_gpu[gpu]) for part, n in counted)
        return [(part, number) for part, number in numbers if number]

    def basis(self, gpu: int | None = None) -> Basis:
        """Returns the least certain basis among the copy's parts."""
        if self.extra.on(gpu) or (gpu is None and 0 < self.grown_bytes == self.memory().host_bytes):
            return Basis.MEASURED
        found = {self.each(part, gpu).basis for part, _ in self.counts(gpu)}
        return next((basis for basis in Basis if basis in found), Basis.GUESSED)

    def gpu_basis(self) -> Basis | None:
        used = (gpu for gpu, size_bytes in enumerate(self.memory().gpu_bytes) if size_bytes)
        return next(map(self.basis, used), None)

    def arithmetic(self, gpu: int | None = None, called: str = "") -> str:
        """Shows the sum for the host or a GPU: "3 instances × 400 MiB = 1.2 GiB of memory"."""
        terms, total = [], self.extra.on(gpu)
        for part, number in self.counts(gpu):
            size_bytes, basis = self.each(part, gpu)
            note = " (measured)" if basis is Basis.MEASURED else ""
            terms.append(
                f"{humanize.count(number, 'instance')} × {humanize.size(size_bytes)}{note}"
            )
            total += number * size_bytes
        if extra_bytes := self.extra.on(gpu):
            terms.append(f"{humanize.size(extra_bytes)} that appeared as it loaded")
        if gpu is None and self.grown_bytes > total:
            terms.append(f"{humanize.size(self.grown_bytes - total)} that it has grown by")
            total = self.grown_bytes
        resource = "of memory" if gpu is None else f"of GPU {gpu}'s memory"
        resource = f"on {called}" if called else resource
        return f"{' + '.join(terms) or '0 instances'} = {humanize.size(total)} {resource}"

    def engine_arguments(
        self, part: Part, given: Mapping[str, Any], gpu_total_bytes: int = 0
    ) -> dict[str, Any]:
        """Returns the arguments that keep vLLM within what was planned for a checkpoint.

        Measurements are left out, or each copy would be told to take more than the one before.
        """
        if not (part.engine and (checkpoint := part.engine.checkpoint)):
            return {}
        used = [gpu for gpu, count in enumerate(self.instances(part).per_gpu) if count]
        if not used:
            each_bytes = self._on_host(replace(part, settled=False)).size_bytes // part.engine.width
            return checkpoints.cpu_arguments(checkpoint, each_bytes, given)
        offered_bytes = min(self.gpu_sizes[gpu] for gpu in used)
        reserved_bytes = min(self._on_gpu(part, gpu).size_bytes for gpu in used)
        total_bytes = gpu_total_bytes or round(offered_bytes / gpus.CAPACITY_SHARE)
        return checkpoints.gpu_arguments(reserved_bytes, max(total_bytes, 1))

    def _with_growth(self, usual: Memory) -> Memory:
        return usual.at_least(Memory(self.grown_bytes)) if self.grown_bytes else usual

    def _sum(self, size_of: Callable[[Part, int | None], int]) -> Memory:
        total = NO_MEMORY
        for part in self.parts:
            counted = self.instances(part)
            on_gpus: tuple[int, ...] = ()
            if any(counted.per_gpu):
                on_gpus = tuple(n and n * size_of(part, i) for i, n in enumerate(counted.per_gpu))
            total += Memory(counted.total * size_of(part, None), on_gpus)
        return total

    def _on_host(self, part: Part) -> Figure:
        if self.spec.memory_bytes:
            return Figure(self.spec.memory_bytes, Basis.DECLARED)
        guess = backends.of(part).host_bytes or _estimate(part)
        if part.engine and part.engine.checkpoint and not any(self.instances(part).per_gpu):
            guess = checkpoints.host_bytes(part.engine.checkpoint, part.engine.width)
        if part.settled:
            factor = _SETTLED_FACTOR if backends.of(part).own_process else _SETTLED_FACTOR_IN_TRITON
            return Figure(min(int(part.measured_bytes * factor), guess), Basis.MEASURED)
        return Figure(guess, Basis.GUESSED)

    def _on_gpu(self, part: Part, gpu: int) -> Figure:
        declared, size_bytes = self.spec.gpu_memory_bytes, self.gpu_sizes[gpu]
        if checkpoint := checkpoints.to_size(part):
            if declared:
                return Figure(declared, Basis.DECLARED)
            if checkpoint.token_bytes:
                return Figure(checkpoints.gpu_bytes(checkpoint, size_bytes), Basis.GUESSED)
        if (engine := backends.engine_of(part)) and size_bytes:
            share = round(size_bytes * min(engine.gpu_share / gpus.CAPACITY_SHARE, 1))
            if not declared or (share > declared and backends.of(part).fixed_share):
                said = part.engine is not None and part.engine.gpu_share > 0
                return Figure(share, Basis.DECLARED if said else Basis.GUESSED)
        if declared:
            return Figure(declared, Basis.DECLARED)
        return Figure(_estimate(part), Basis.GUESSED)


def revision_of(copy: Copy, status: Status) -> Revision | None:
    """Returns a copy's revision. If a newer one has pushed that out of the status, it is rebuilt
    from the copy's own report, where the report has the parts."""
    revision = status.revision(copy.revision)
    if revision or not copy.corrected:
        return revision
    asked = len(copy.gpus) or (None if any(copy.reserved.gpu_bytes) else 0)
    return Revision(copy.revision, Recipe("", gpus=asked), "", copy.corrected)


def sizing_in(fleet: Fleet, copy: Copy) -> Sizing | None:
    status, node = fleet.status(copy.model), fleet.last_known(copy.node)
    if status and node and (revision := revision_of(copy, status)):
        spec = status.spec_of(fleet.specs[copy.model], revision.id)
        return Sizing.of_copy(spec, revision, node, copy)
    return None


def parts_of(copy: Copy, revision: Revision) -> tuple[Part, ...]:
    """Returns the parts as this copy loaded them, with the measurements of all copies."""
    return learnt(copy.corrected, revision.parts) if copy.corrected else revision.parts


def learnt(parts: Sequence[Part], others: Sequence[Part]) -> tuple[Part, ...]:
    """Returns `parts`, with any higher measurements and engine settings from `others`."""
    return tuple(map(_learnt, parts, others))


def _learnt(part: Part, other: Part) -> Part:
    """Reuses one of its arguments where it can, since the planner calls it for every copy."""
    if _knows_no_less(part, other):
        return part
    if _knows_no_less(other, part) and _unlearnt(part) == _unlearnt(other):
        if part.engine is None or part.engine == other.engine:
            return other
    return replace(
        part,
        measured_bytes=max(part.measured_bytes, other.measured_bytes),
        measured_gpu_bytes=max(part.measured_gpu_bytes, other.measured_gpu_bytes),
        settled=part.settled or other.settled,
        engine=part.engine or other.engine,
    )


def _knows_no_less(part: Part, other: Part) -> bool:
    return (
        part.measured_bytes >= other.measured_bytes
        and part.measured_gpu_bytes >= other.measured_gpu_bytes
        and part.settled >= other.settled
        and (part.engine is not None or other.engine is None)
    )


def _estimate(part: Part) -> int:
    return int(part.size_bytes * ESTIMATE_FACTOR) + backends.of(part).base_bytes
