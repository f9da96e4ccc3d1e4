"""Picks the lines of Triton's output that concern models."""

import re

from sidecar.runtimes.output import models_in

# Triton's own lines begin with a level, a time, a process and a place in its source.
_OWN = re.compile(r"(?:([IWE])\d{4} [\d:.]+|\d{4}-\d\d-\d\dT[\d:]+Z ([IWE])) \d+ (\S+):\d+\] ")
_AT_START = ("+-", "| ", "Error: Failed to initialize NVML")  # Triton prints these at its start.


def of_models(line: str, only: str = "") -> str:
    """Returns the line if a model has printed it or Triton complains of one in it, or else "".

    Nothing says which model has printed a line, so `only` drops just lines that name another.
    """
    named, own = models_in(line), _OWN.match(line)
    if not line.strip() or line.startswith(_AT_START) or (only and named and only not in named):
        return ""
    if not own or own[3].endswith(".py"):
        return line
    complains = "Error: " in line or "I" not in own.groups()[:2]
    return line.removesuffix('\\n"').replace("\\n", "\n") if named and complains else ""
