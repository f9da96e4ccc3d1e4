"""Tells what models have printed from MLServer's own lines."""

import re

from sidecar.runtimes.output import models_in

_CHATTER = re.compile(r"\d{4}-\d\d-\d\d [\d:,]+ \[mlserver\S* (INFO|DEBUG) - |INFO: ")
_ROUTINE = re.compile(r" - (Loaded model|Unloaded (all versions of |version \S+ of )?model) '")


def of_models(line: str, only: str = "") -> str:
    """Nothing says which model has printed a line, so only those that name another go."""
    named = models_in(line)
    if not line.strip() or (only and named and only not in named) or _ROUTINE.search(line):
        return ""
    return "" if _CHATTER.match(line) and not named else line
