"""Reads, checks and writes the documents of `kind: Owner`."""

import math
from collections.abc import Iterator
from dataclasses import replace

from mesh.owners import Owner
from mesh.sources import located, prefix_of
from sidecar.base import units
from sidecar.modelfile import rules
from sidecar.modelfile.mistakes import Flaw, dotted, shown

_LEAST_SHARE, _MOST_SHARE = 0.001, 1_000_000
_MAX_ENTRIES, _MAX_ENTRY_LENGTH = 64, 256  # So that a transaction of records fits into etcd.


def checked(owner: Owner) -> Owner:
    """Returns the owner as it is stored. Raises `ValueError`, naming each field, for a flaw."""
    if found := [f"{dotted(field)}: {message}" for field, message in flaws(owner)]:
        raise ValueError("\n".join(found))
    return replace(owner, sources=tuple(map(prefix_of, owner.sources)))


def flaws(owner: Owner) -> Iterator[Flaw]:
    yield from _name(owner.name)
    yield from rules.within(("memory",), owner.memory_bytes or 0, 0, units.MAX_SIZE_BYTES)
    yield from rules.within(("gpu_memory",), owner.gpu_memory_bytes or 0, 0, units.MAX_SIZE_BYTES)
    most = rules.MAX_PRIORITY
    yield from rules.within(("max_priority",), owner.max_priority, -most, most)
    for field in ("sources", "storage_keys", "node_labels"):
        entries = getattr(owner, field)
        if len(entries) > _MAX_ENTRIES or any(len(each) > _MAX_ENTRY_LENGTH for each in entries):
            limit = f"{_MAX_ENTRIES} entries of {_MAX_ENTRY_LENGTH} characters"
            yield Flaw((field,), f"is too long. Keep it to {limit}.")
    for index, source in enumerate(owner.sources):
        if trouble := _bad_prefix(source):
            yield Flaw(("sources", index), trouble)
    for index, key in enumerate(owner.storage_keys):
        try:
            located("model", key or "/")
        except ValueError:
            message = f"{shown(key)} cannot be the name of a file in the --storage-config folder."
            yield Flaw(("storage_keys", index), message)
    yield from rules.label_flaws("node_labels", owner.node_labels)
    if not (math.isfinite(owner.share) and _LEAST_SHARE <= owner.share <= _MOST_SHARE):
        yield Flaw(
            ("share",),
            f"{owner.share:g} is out of range. Give a weight from {_LEAST_SHARE} to {_MOST_SHARE}. "
            "With 2, it is served twice as much as an owner with 1.",
        )


def _name(name: str) -> Iterator[Flaw]:
    """An owner is named as the file that holds its tokens is."""
    if not name:
        yield Flaw(("name",), "is missing. Add the name that its models give as their owner.")
    elif len(name) > rules.MAX_NAME_LENGTH:
        yield Flaw(("name",), f"has {len(name)} characters. Keep it to {rules.MAX_NAME_LENGTH}.")
    elif "/" in name or name.startswith(".") or name != name.strip() or not name.isprintable():
        yield Flaw(
            ("name",),
            f"{shown(name)} cannot be an owner's name. Use one line with no slash, no dot at its "
            "start and no space at either end.",
        )


def _bad_prefix(source: str) -> str:
    if "*" in source:
        return "a prefix takes no *. It admits everything below it, as s3://models/ads does."
    if not (source.startswith(("/", "models:/")) or "://" in source):
        return (
            "a prefix is an absolute path or a URL. Write it like /models/ads or s3://models/ads."
        )
    try:
        if prefix_of(prefix := prefix_of(source)) != prefix or "?" in source:
            return "a prefix has no query, and no escaped ?, # or %. End it before that."
    except ValueError as error:
        return str(error)
    return ""
