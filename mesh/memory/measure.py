"""From what was seen of a copy to the sizes of its instances. Sizes only ever go up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from mesh import backends
from mesh.footprint import Basis, Sizing
from mesh.state import Part

SETTLES_AFTER_S = 600.0  # Of serving. Then a size that is lower than the guess is believed too.
CAPACITY_SHARE = 0.85  # Of a server's limit. The rest is for itself, requests and the sidecar.
_SMALLEST_STEP_BYTES = 8 * 2**20
_SMALLEST_STEP_IN_TRITON_BYTES = 2**18  # A whole model there can be smaller than the usual step.


def rounded(size_bytes: int, smallest_step_bytes: int = _SMALLEST_STEP_BYTES) -> int:
    """Rounds a size up by at most a sixteenth, so that one which creeps is seldom written anew."""
    step = max(1 << max(size_bytes.bit_length() - 5, 0), smallest_step_bytes)
    return max(-(-size_bytes // step) * step, 0)


def finely_rounded(size_bytes: int) -> int:
    return rounded(size_bytes, _SMALLEST_STEP_IN_TRITON_BYTES)


def in_triton(sizing: Sizing) -> list[tuple[Part, int]]:
    """Lists the parts that run inside Triton's own process, each with its number of instances."""
    return [(part, n) for part, n in sizing.counts() if not backends.of(part).own_process]


def is_unmeasured(sizing: Sizing) -> bool:
    """Whether the copy has a part inside Triton's process whose size is only a guess."""
    unmeasured = any(not part.measured_bytes for part, _ in in_triton(sizing))
    return unmeasured and not sizing.spec.memory_bytes


def with_processes(
    sizing: Sizing, sizes: Mapping[str, Sequence[int]], host_bytes: int, settled: bool
) -> tuple[Part, ...]:
    """`sizes` are those of each part's processes. The copy is never sized past the node's
    `host_bytes`, or its revision would have no node to load on."""
    parts = []
    for part in sizing.parts:
        if backends.of(part).own_process and (seen := sizes.get(part.name)):
            if (size_bytes := rounded(sum(seen) // len(seen))) > part.measured_bytes:
                room = (host_bytes - sizing.memory().host_bytes) // len(seen)
                most = sizing.each(part).size_bytes + max(room, 0)
                part = replace(part, measured_bytes=min(size_bytes, most))
            part = replace(part, settled=True) if settled and not part.settled else part
        parts.append(part)
    return tuple(parts)


def may_be_capped(sizing: Sizing, host_bytes: int) -> bool:
    """Whether `with_processes` may have recorded less than it saw. It stops where the copy's
    reservation fills the node, and that counts what other parts declare or were guessed at."""
    if rounded(sizing.measured().host_bytes) >= host_bytes:
        return True
    own = (part for part, _ in sizing.counts() if backends.of(part).own_process)
    if not any(sizing.each(part).basis is Basis.MEASURED for part in own):
        return False
    guessed = sizing._replace(parts=tuple(replace(part, settled=False) for part in sizing.parts))
    return rounded(guessed.memory().host_bytes) >= host_bytes


def with_growth(
    sizing: Sizing, host_bytes: int, gpu_bytes: int, may_settle: bool = False
) -> tuple[Part, ...]:
    """The parts of a copy, given how much it has made Triton's own process grow, and the GPU that
    grew most. With `may_settle`, the former replaces a larger guess, unless it is less than the
    weights: those are then mapped, or lie in memory that Triton had kept."""
    inside = in_triton(sizing)
    weights_bytes = sum(sizing.with_weights(part) * part.size_bytes for part, _ in inside)
    settles = may_settle and host_bytes >= max(weights_bytes, 1)
    if all(part.settled for part, _ in inside) and host_bytes <= _reserved_in_triton(sizing):
        host_bytes = 0  # Otherwise the noise of each further load would add up.
    host_bytes = finely_rounded(host_bytes)
    on_host = _shared_out(sizing, None, host_bytes, lambda b: not b.own_process)
    on_gpu: dict[str, int] = {}
    if reserved := sizing.memory().gpu_bytes:
        gpu = reserved.index(max(reserved))
        grown = min(rounded(gpu_bytes), sizing.gpu_sizes[gpu])  # It has loaded there, so it fits.
        # What a fixed share comes to on this GPU says nothing of the next.
        if not any(backends.of(part).fixed_share for part in sizing.parts):
            on_gpu = _shared_out(sizing, gpu, grown, lambda _: True)
    return tuple(
        replace(
            part,
            measured_bytes=max(part.measured_bytes, on_host.get(part.name, 0)),
            measured_gpu_bytes=max(part.measured_gpu_bytes, on_gpu.get(part.name, 0)),
            settled=part.settled or (settles and part.name in on_host),
        )
        for part in sizing.parts
    )


def with_requests(sizing: Sizing, taken_bytes: int, host_bytes: int) -> tuple[Part, ...]:
    """The parts of a copy that has come to take `taken_bytes` of Triton's own process. That figure
    is uncertain, so the copy is never sized past the node's `host_bytes`."""
    reserved_bytes = _reserved_in_triton(sizing)
    most = reserved_bytes + host_bytes - sizing.memory().host_bytes
    # Rounding and the margin of a settled size add up to a fifth.
    taken_bytes = min(taken_bytes, most * 5 // 6)
    return with_growth(sizing, taken_bytes, 0) if taken_bytes > reserved_bytes else sizing.parts


def _reserved_in_triton(sizing: Sizing) -> int:
    return sum(n * sizing.each(part).size_bytes for part, n in in_triton(sizing))


def _shared_out(
    sizing: Sizing, gpu: int | None, grown: int, counts: Callable[[backends.Backend], bool]
) -> dict[str, int]:
    """An instance's share for each part, in proportion to what it reserves."""
    parts = [(part, n) for part, n in sizing.counts(gpu) if counts(backends.of(part))]
    if gpu is None:
        parts = [(part, sizing.with_weights(part)) for part, _ in parts]
    each = {part.name: sizing.each(part, gpu).size_bytes for part, _ in parts}
    reserved = sum(n * each[part.name] for part, n in parts)
    return {name: size_bytes * grown // reserved for name, size_bytes in each.items()}
