"""Prints what a dry run has foreseen."""

from collections.abc import Iterable, Iterator

from mesh import humanize
from mesh.dry_run.forecast import Fate
from triton_mesh import Change, CopyForecast


def of_change(change: Change) -> Iterator[str]:
    for value in change.values:
        yield f"  {value.field}: {value.old or '(not set)'} -> {value.new or '(not set)'}"
    if forecast := change.forecast:
        yield from lines(forecast.copies)
        if forecast.needs_pruning:
            yield "  it has room only once the pruned models have gone"
        if forecast.duration_s and not change.error:
            yield f"  ready in {how_long(forecast.duration_s, forecast.is_guess)}"


def lines(copies: Iterable[CopyForecast]) -> Iterator[str]:
    """Yields an indented line for each copy, with those that have no room last."""
    for copy in sorted(copies, key=lambda copy: copy.fate is Fate.NO_ROOM):
        yield f"  {_what(copy)}" + (f": {copy.reason}" if copy.reason else "")
        yield from (f"    {line}" for line in copy.nodes)


def how_long(duration_s: float, is_guess: bool) -> str:
    guess = " (a guess, as a load has yet to be measured)" if is_guess else ""
    return f"about {humanize.duration(duration_s)}{guess}"


def _what(copy: CopyForecast) -> str:
    match copy.fate:
        case Fate.MOVE | Fate.LOAD:
            return f"{copy.fate} {copy.model} {'to' if copy.node else 'on'} {copy.to}"
        case Fate.EVICT:
            onward = copy.to and f", and load it on {copy.to}"
            return f"evict {copy.model} from {copy.node}{onward}"
        case Fate.DROP:
            return f"drop {copy.model}"
        case Fate.ON_DEMAND:
            return f"load {copy.model} on its first request" + (copy.to and f", on {copy.to} today")
        case Fate.NO_ROOM:
            return f"no room for {copy.model}"
