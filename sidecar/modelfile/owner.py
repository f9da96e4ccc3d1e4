"""Reads the documents of `kind: Owner`, and checks an owner wherever it came from."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ValidationError

from mesh.owners import Owner
from mesh.sources import located, prefix_of
from sidecar.base import units
from sidecar.modelfile import rules
from sidecar.modelfile.mistakes import Flaw, dotted, shown, suggestion
from sidecar.modelfile.schema import Labels, Number, Size, Truth, Whole, scalar

KIND = "Owner"
DEFAULT = Owner("")
LEAST_SHARE, MOST_SHARE = 0.001, 1_000_000
_MAX_ENTRIES, _MAX_ENTRY_LENGTH = 64, 256  # So that a transaction of records fits into etcd.

# What a model's fields and other tools call a limit. Keys are lower-case letters only.
_ELSEWHERE = {
    alias: field
    for field, aliases in {
        "name": "owner team tenant",
        "memory": "maxmemory quota memoryquota memorylimit",
        "gpu_memory": "maxgpumemory vram",
        "max_priority": "priority",
        "sources": "allowsource allowsources allowedsources",
        "node_labels": "labels nodeselector nodes",
        "share": "weight",
    }.items()
    for alias in aliases.split()
}


def _listed(example: str, without: str) -> BeforeValidator:
    def validate(value: object) -> object:
        if isinstance(value, dict) or (isinstance(value, str) and "," in value):
            raise ValueError(f"takes a list. Write it like [{example}].")
        if value == []:
            raise ValueError(f"is empty. List at least one, or leave the field out to {without}.")
        return [value] if isinstance(value, str) else value

    return BeforeValidator(validate)


class Document(BaseModel, frozen=True):
    name: Annotated[str, scalar(str, "ads")] = ""
    memory: Size | None = None
    gpu_memory: Size | None = None
    max_priority: Whole = DEFAULT.max_priority
    sources: Annotated[
        tuple[Annotated[str, scalar(str, "s3://models/ads")], ...],
        _listed("s3://models/ads, /mnt/ads", "allow every source that the nodes do"),
    ] = ()
    storage_keys: Annotated[
        tuple[Annotated[str, scalar(str, "ads")], ...],
        _listed("ads, shared", "allow the key of the owner's name and the default keys"),
    ] = ()
    node_labels: Labels = ()
    private: Truth = DEFAULT.private
    share: Number = DEFAULT.share

    def owner(self) -> Owner:
        return Owner(
            **{f.name: getattr(self, f.name.removesuffix("_bytes")) for f in fields(Owner)}
        )


def is_owner(table: Mapping[str, object]) -> bool:
    return str(table.get("kind")).strip().lower() == KIND.lower()


def as_given(owner: Owner) -> dict[str, object]:
    """Returns the document for an `Owner` that a program has made, whatever its values are."""
    names = (f.name for f in fields(Owner) if getattr(owner, f.name) != getattr(DEFAULT, f.name))
    return {"kind": KIND} | {name.removesuffix("_bytes"): getattr(owner, name) for name in names}


def interpret(table: Mapping[str, object]) -> tuple[Owner, list[Flaw]]:
    """Returns the owner and its flaws. If there are flaws, only its name can be trusted.

    A field with no value is a flaw, unlike in a model: an unfilled template must lift no limit.
    """
    found, given = [], {key: value for key, value in table.items() if key != "kind"}
    for key, value in given.items():
        if key not in Document.model_fields:
            found.append(Flaw((key,), f"unknown field. {_instead(key)}"))
        elif value is None:
            found.append(Flaw((key,), "has no value. Give one, or remove the field."))
    try:
        Document.model_validate({key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        found += (Flaw(e["loc"], e["msg"].removeprefix("Value error, ")) for e in error.errors())
    # The rules still check the other fields, so that one run lists every mistake.
    unread = {flaw.field[0] for flaw in found}
    owner = Document.model_validate({k: v for k, v in given.items() if k not in unread}).owner()
    return owner, found + [flaw for flaw in flaws(owner) if flaw.field[0] not in unread]


def _instead(key: str) -> str:
    if ":" in key or "=" in key:
        return "Put a colon and a space between a field and its value."
    if key in ("apiVersion", "metadata", "spec", "limits"):
        return "Put name and the limits beside kind, with no key above them."
    if key == "models":
        return "Give each model a document of its own, with owner: and this name."
    meant = _ELSEWHERE.get(re.sub("[^a-z]", "", key.lower()))
    return f"Did you mean {meant}?" if meant else suggestion(key, Document.model_fields)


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
    if not LEAST_SHARE <= owner.share <= MOST_SHARE:
        yield Flaw(
            ("share",),
            f"{owner.share:g} is out of range. Give a weight from {LEAST_SHARE} to {MOST_SHARE}. "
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
