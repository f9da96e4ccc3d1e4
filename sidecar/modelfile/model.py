"""Turns the fields of one model into its spec, and lists everything that is wrong with them."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from mesh.engine_arguments import KINDS
from mesh.spec import Spec
from sidecar.modelfile import rules
from sidecar.modelfile.mistakes import Field, Flaw, closest, suggestion
from sidecar.modelfile.schema import SECTIONS, Model

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:[/\\]")
_MISSING = {
    "name": "is missing. Add the name that clients call, as in name: sentiment.",
    "source": "is missing. Add where the files are, as in source: s3://models/sentiment.",
}
# What other tools call a field, or where else people put it. Keys are lower-case letters only.
_ELSEWHERE = {
    alias: field
    for field, aliases in {
        "name": "model modelname id",
        "source": "path uri url storageuri modelpath location",
        "format": "backend modelformat framework",
        "engine": "vllm engineargs modeljson",
        "response_template": "toolcallparser toolparser reasoningparser",
        "memory": "mem ram size resources",
        "max_memory": "memorylimit memlimit maxmem",
        "gpu_memory": "vram",
        "gpus": "gpu numgpus gpucount",
        "copies": "replicas instances count",
        "copies.min": "min minimum mincopies minreplicas",
        "copies.max": "max maximum maxcopies maxreplicas",
        "copies.concurrency": "concurrency",
        "node_labels": "nodeselector",
        "retry.attempts": "attempts retries maxattempts maxretries",
        "retry.backoff": "backoff",
        "retry.max_backoff": "maxbackoff",
        "rollout.strategy": "strategy",
        "rollout.canary": "canary",
        "rollout.shadow": "shadow mirror",
        "labels": "tags",
        "log_payloads": "logger payloadlogging logrequests",
    }.items()
    for alias in aliases.split()
}


def interpret(fields: Mapping[str, object], folder: Path) -> tuple[Spec, list[Flaw]]:
    """Returns the spec and its flaws. If there are flaws, only the spec's name can be trusted."""
    flaws: list[Flaw] = []
    misspelt: set[str | None] = set()  # The fields that unknown ones seem to stand for.
    try:
        model = Model.model_validate(fields)
    except ValidationError as error:
        for detail in error.errors():
            field = detail["loc"]
            if detail["type"] == "extra_forbidden":
                flaws.append(Flaw(field, f"unknown field. {_instead(field)}"))
                misspelt.add(_meant(field))
            else:
                flaws.append(Flaw(field, detail["msg"].removeprefix("Value error, ")))
        # The rules still check the other fields, so that one run lists every mistake.
        unread = {flaw.field[0] for flaw in flaws}
        model = Model.model_validate({k: v for k, v in fields.items() if k not in unread})
    else:
        unread = set()

    spec = model.spec()
    if not model.storage_key:
        source, schema = _located(model.source, folder), _located(model.schema_path, folder)
        spec = replace(spec, recipe=replace(spec.recipe, source=source, schema=schema))
    for flaw in rules.flaws(spec):
        key = str(flaw.field[0])
        if key in _MISSING and fields.get(key) is None:
            if key not in misspelt:
                flaws.append(Flaw(flaw.field, _MISSING[key]))
        elif key not in unread:
            flaws.append(flaw)
    return spec, flaws


def _located(source: str, folder: Path) -> str:
    if not source.strip() or source.startswith("/") or "://" in source or _SCHEME.match(source):
        return source
    try:
        path = Path(source).expanduser()
    except RuntimeError:
        path = Path(source)  # There is no such user, so a shell would not expand it either.
    # Links keep their names, except where `..` has to step out of what they point to.
    climbs = ".." in path.parts or ".." in folder.parts
    return os.path.normpath((folder.resolve() if climbs else folder) / path)


def _instead(field: Field) -> str:
    key = str(field[-1])
    if ":" in key or "=" in key:
        return "Put a colon and a space between a field and its value."
    if key == "models":
        return "Put the list of models at the top of the file, with no key above it."
    if key.lower() in ("kind", "max_priority", "private", "share"):
        return (
            "A model has none. An owner's limits go in a document of their own, with kind: Owner."
        )
    if len(field) > 1 and key in Model.model_fields:
        return f"It belongs beside {field[0]}: indent it less."
    if key.replace("-", "_") in KINDS:
        return "It is one of vLLM's arguments: put it under engine."
    meant = _meant(field)
    return f"Did you mean {meant}?" if meant else suggestion(key, _known_beside(field))


def _meant(field: Field) -> str | None:
    key = str(field[-1])
    return _ELSEWHERE.get(re.sub("[^a-z]", "", key.lower())) or closest(key, _known_beside(field))


def _known_beside(field: Field) -> Iterable[str]:
    return (SECTIONS[str(field[0])] if len(field) > 1 else Model).model_fields
