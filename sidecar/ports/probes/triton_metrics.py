"""Triton's own metrics, under the names that clients know.

Lines are rewritten as text. A parser would take a second over those of a thousand models.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import count

from mesh.node.local_copy import LocalCopy
from sidecar.base.concurrency import in_slices
from sidecar.runtimes.output import models_in

_SERIES_OF_MODELS, _OTHER_SERIES = 2500, 500
_MODEL = re.compile(r'(?<=[{,])model="([^"]*)"')
_ADDED = re.compile(r'(?<=[{,])(?=(revision|step)=")')
_OURS = re.compile(
    r"(# \w+ )?(triton_mesh_|process_|python_gc_|python_info)"
)  # The sidecar has these.
_UNSAFE = re.compile(r'["\\\n]')


async def renamed(
    exposition: str,
    copies: Sequence[LocalCopy],
    sees: Callable[[str], bool] = lambda _: True,
    most_series: int = _SERIES_OF_MODELS + _OTHER_SERIES,
) -> str:
    """Returns the series that name no model, and those of as many `copies` as fit, in order.
    It leaves out every line that names a copy of a model which the caller does not see."""
    labels = _labels([local for local in copies if sees(local.copy.model)])
    lines = exposition.splitlines()
    names = await in_slices(lines, _model_in)
    counts, room = Counter(names), min(_SERIES_OF_MODELS, most_series - _OTHER_SERIES)
    for name in list(labels):
        if counts[name] > room:
            del labels[name]
        else:
            room -= counts[name]
    others = count()

    def passed_on(entry: tuple[str, str | None]) -> str:
        line, name = entry
        if not line or _OURS.match(line):
            return ""
        if name is None:
            if not all(map(sees, models_in(line))):
                return ""
            return f"{line}\n" if line.startswith("#") or next(others) < _OTHER_SERIES else ""
        if name not in labels:
            return ""
        return _MODEL.sub(labels[name], _ADDED.sub("exported_", line), count=1) + "\n"

    return "".join(await in_slices(zip(lines, names, strict=True), passed_on))


def _model_in(line: str) -> str | None:
    match = None if line.startswith("#") else _MODEL.search(line)
    return match[1] if match else None


def _labels(copies: Sequence[LocalCopy]) -> dict[str, str]:
    """Maps Triton's names to labels. A shared step is labelled as the copy whose model it is."""
    labels: dict[str, str] = {}
    for local in copies:
        own = f'model="{local.copy.model}",revision="{local.copy.revision}"'
        (_, main), *others = local.names.items()
        labels[main] = own
        for part, name in others:
            step = _UNSAFE.sub("_", part)
            labels.setdefault(name, f'{own},step="{step}"')
    return labels
