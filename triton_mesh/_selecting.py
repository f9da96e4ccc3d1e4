"""Chooses models by name, by glob and by label."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from triton_mesh._errors import ErrorCode, MeshError

_TERM = re.compile(r"(?P<absent>!)?(?P<key>[^\s=!,]+)(?:\s*(?P<is>==?|!=)\s*(?P<value>.*))?")


def is_glob(pattern: str) -> bool:
    return any(mark in pattern for mark in "*?[")


def chosen(
    labels: Mapping[str, Mapping[str, str]], patterns: Sequence[str], selector: str
) -> list[str]:
    """Of the models in `labels`, those that match any pattern and every term of the selector."""
    terms, names = list(_terms(selector)), set(() if patterns else labels)
    for pattern in patterns:
        if is_glob(pattern):
            names.update(name for name in labels if fnmatchcase(name, pattern))
        elif pattern in labels:
            names.add(pattern)
        else:
            raise MeshError(ErrorCode.NOT_FOUND, f"there is no model named {pattern[:200]!r}")
    return sorted(name for name in names if all(_holds(term, labels[name]) for term in terms))


def _terms(selector: str) -> Iterable[re.Match[str]]:
    for text in selector.split(",") if selector else ():
        term = _TERM.fullmatch(text.strip())
        if term is None or (term["absent"] and term["is"]):
            message = f"{text!r} is not a selector. Write key=value, key!=value, key or !key."
            raise MeshError(ErrorCode.INVALID, message)
        yield term


def _holds(term: re.Match[str], labels: Mapping[str, str]) -> bool:
    if not term["is"]:
        return (term["key"] in labels) != bool(term["absent"])
    return (labels.get(term["key"]) == term["value"]) != (term["is"] == "!=")
