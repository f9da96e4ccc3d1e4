"""Writes specs and owners as the model files that would make them."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict

import yaml

from mesh import engine_arguments
from mesh.owners import Owner
from mesh.spec import Spec
from sidecar.base import units
from sidecar.modelfile import owner as owner_file
from sidecar.modelfile.schema import DEFAULT, NO_LIMITS

_NEVER_FOLD = 2**30


def write(specs: Iterable[Spec]) -> str:
    """Returns one YAML document for each spec, without defaults or the mesh's own counters."""
    return as_yaml(map(fields_of, specs))


def as_yaml(documents: Iterable[dict[str, object]]) -> str:
    text = yaml.dump_all(documents, Dumper=yaml.CSafeDumper, sort_keys=False, width=_NEVER_FOLD)
    return text or "[]\n"


def fields_of(spec: Spec) -> dict[str, object]:
    usual = _fields(DEFAULT)
    document: dict[str, object] = {}
    for key, value in _fields(spec).items():
        default = usual[key]
        if value == default:
            continue
        if isinstance(value, dict) and isinstance(default, dict):
            value = {k: v for k, v in value.items() if k not in default or v != default[k]}
        document[key] = value
    if spec.min_copies == spec.max_copies > 0 and not spec.concurrency:
        document["copies"] = spec.min_copies
    if spec.admitted:
        document["admitted"] = {key: value for key, value in asdict(spec.admitted).items() if value}
    return document


def fields_of_owner(owner: Owner) -> dict[str, object]:
    usual, given = _owner_fields(owner_file.DEFAULT), _owner_fields(owner)
    return {"kind": owner_file.KIND} | {k: v for k, v in given.items() if v != usual[k]}


def changed_values(before: Spec, after: Spec) -> Iterator[tuple[str, str, str]]:
    """Yields each field that differs, with both of its values. One that is not set is empty."""
    return _differences(map(_fields, (DEFAULT, before, after)))


def changed_limits(before: Owner, after: Owner) -> Iterator[tuple[str, str, str]]:
    return _differences(map(_owner_fields, (owner_file.DEFAULT, before, after)))


def _differences(documents: Iterable[dict[str, object]]) -> Iterator[tuple[str, str, str]]:
    usual, old, new = (dict(_flat(each)) for each in documents)

    def text(name: str, value: object) -> str:
        if value is None or (not value and value == usual.get(name)):
            return ""
        return value if isinstance(value, str) else json.dumps(value)

    for name in old | new:
        if old.get(name) != new.get(name):
            yield name, text(name, old.get(name)), text(name, new.get(name))


def _flat(fields: dict[str, object]) -> Iterator[tuple[str, object]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{key}", each) for key, each in value.items())
        else:
            yield name, value


def _fields(spec: Spec) -> dict[str, object]:
    concurrency = int(spec.concurrency) if spec.concurrency % 1 == 0 else spec.concurrency
    limits = spec.limits or NO_LIMITS
    return {
        "name": spec.name,
        "source": spec.recipe.source,
        "storage_key": spec.recipe.storage_key,
        "schema_path": spec.recipe.schema,
        "chat_template": spec.recipe.chat_template,
        "response_template": spec.recipe.response_template,
        "format": spec.recipe.format,
        "engine": engine_arguments.decoded(spec.recipe.engine),
        "owner": spec.owner,
        "labels": dict(label.split("=", 1) for label in spec.labels),
        "memory": _size(spec.memory_bytes),
        "max_memory": _size(spec.max_memory_bytes),
        "gpu_memory": _size(spec.gpu_memory_bytes),
        "gpus": spec.recipe.gpus,
        "copies": {"min": spec.min_copies, "max": spec.max_copies, "concurrency": concurrency},
        "node_labels": dict(label.split("=", 1) for label in spec.node_labels),
        "priority": spec.priority,
        "helpers": list(spec.recipe.helpers),
        "retry": {
            "attempts": spec.retry.attempts,
            "backoff": units.format_duration(spec.retry.backoff_s),
            "max_backoff": units.format_duration(spec.retry.max_backoff_s),
        },
        "rollout": {
            "strategy": spec.strategy.value,
            "canary": spec.canary_percent,
            "shadow": spec.shadow_percent,
            "max_errors": _share(limits.error_percent),
            "max_latency": units.format_duration(limits.latency_s),
            "min_requests": limits.min_requests,
            "under_way": spec.under_way,
            "rejected": list(spec.rejected),
        },
        "log_payloads": _share(spec.payload_percent),
        "unloaded": spec.unloaded,
    }


def _owner_fields(owner: Owner) -> dict[str, object]:
    return {
        "name": owner.name,
        "memory": owner.memory_bytes and _size(owner.memory_bytes),
        "gpu_memory": owner.gpu_memory_bytes and _size(owner.gpu_memory_bytes),
        "max_priority": owner.max_priority,
        "sources": list(owner.sources),
        "storage_keys": list(owner.storage_keys),
        "node_labels": dict(label.split("=", 1) for label in owner.node_labels),
        "private": owner.private,
        "share": int(owner.share) if owner.share % 1 == 0 else owner.share,
    }


def _share(percent: float) -> str:
    return f"{str(percent).removesuffix('.0')}%"


def _size(size_bytes: int) -> str | int:
    text = units.format_size(size_bytes)
    return size_bytes if text.isdigit() else text
