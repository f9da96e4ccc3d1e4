"""Rewrites the schema of the chart's `models` from the model file's own reader.

The reader's fields are functions of text, which no JSON Schema can be read off. So each field is
given sample values, and gets the first of `_KINDS` whose sample it takes. The range of a number
is found by bisection.
"""

import json
import re
from bisect import bisect_left
from functools import reduce
from pathlib import Path

from mesh.engine_arguments import KINDS as ENGINE_ARGUMENTS
from mesh.sources import SCHEMES
from mesh.spec import Strategy
from mesh.traffic.replies.families import FAMILIES
from sidecar.modelfile import engine, owner, rules
from sidecar.modelfile.model import interpret
from sidecar.modelfile.schema import SECTIONS, Model

FILE = Path(__file__).with_name("chart") / "values.schema.json"

_LARGEST = 2**53
_NUMBER = r"([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?"
_WHOLE = r"[+-]?[0-9]+(\.0*)?"
_SCALAR = ["string", "number", "boolean"]
_BYTES = "[kgtp]i?b?|mib?|mb|(?-i:M)|b|bytes?"  # A small m alone is ambiguous.
_SECONDS = "ms|msec|milliseconds?|s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?"


def _written(pattern, *types, **more):
    """A value that is text of this form, in any case, or has one of these other types."""
    return {"type": ["string", *types], "pattern": f"(?i)^ *({pattern}) *$", **more}


_NAME = {"type": _SCALAR, "pattern": f"^{rules.NAME.pattern}$", "maxLength": rules.MAX_NAME_LENGTH}
_HELPER = _NAME | {"minimum": 0}
_SOURCE = {
    "type": "string",
    "pattern": f"(?i)^({'|'.join((*SCHEMES, 'models'))})://|^([^:]|:[^/]|:/[^/])*(:/?)?$|^/",
}
_LABEL = {"type": "string", "pattern": "^[^= ]+=[^=]*$"}
_LABELS = {"items": _LABEL, "additionalProperties": {"type": _SCALAR}}
_FRACTION = {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}  # 0.05 may mean 5%.
_SHARE = _written(r"(100(\.0*)?|[0-9]?[0-9](\.[0-9]*)?|\.[0-9]+) *%?", "number")
_KINDS = (
    ({"a": "b"}, _LABEL | _LABELS | {"type": ["object", "array", "string"]}),
    (["a"], {"type": ["array", "string"], "items": {"type": _SCALAR}}),
    ("any words", {"type": _SCALAR}),
    ("1Gi", _written(rf"{_NUMBER} *({_BYTES})?", "integer")),
    ("90s", _written(rf"{_NUMBER}|({_NUMBER} *({_SECONDS}) *)+", "number")),
    ("0.5%", _SHARE | {"not": _FRACTION}),
    ("10%", _written(r"(100|[0-9]?[0-9])(\.0*)? *%?", "integer")),
    ("0.5", _written(_NUMBER, "number")),
    ("2", _written(_WHOLE, "integer")),
    ("true", _written("true|false", "boolean")),
)
# What no sample can show.
_NAMED = {
    ("name",): _NAME | {"type": "string"},
    ("source",): _SOURCE | {"minLength": 1},
    ("schema_path",): _SOURCE,
    ("response_template",): _written("|".join(("", *map(re.escape, FAMILIES), r".*\.json"))),
    ("format",): _written("|".join(("", *rules.FORMATS))),
    ("helpers",): _HELPER | {"type": ["array", *_SCALAR], "items": _HELPER, "uniqueItems": True},
    ("rollout", "strategy"): _written("|".join(Strategy)),
}


def _with(field, value):
    given = reduce(lambda inner, key: {key: inner}, reversed(field), value)
    return {"name": "m", "source": "/m", **given}


def _is_read(field, value):
    try:
        Model.model_validate(_with(field, value))
    except ValueError:
        return False
    return True


def _is_allowed(field, value):
    return all(flaw.field != field for flaw in interpret(_with(field, value), Path("/"))[1])


def _leaf(field, takes=_is_read):
    if field in _NAMED:
        return _NAMED[field]
    kind = next((kind for sample, kind in _KINDS if takes(field, sample)), {"type": _SCALAR})
    if "pattern" not in kind or not {"integer", "number"} & {*kind["type"]}:
        return kind

    def steps_from_one(direction):
        def is_refused(steps):
            return not _is_allowed(field, str(1 + direction * steps))

        return bisect_left(range(_LARGEST), True, key=is_refused) - 1

    least, most = 1 - steps_from_one(-1), 1 + steps_from_one(1)
    if least == 1 and _is_allowed(field, "-1"):  # It stands for "as much as fits".
        least = -1
    is_open = least == 1 and "number" in kind["type"]
    bounds = {"exclusiveMinimum": 0} if is_open else {"minimum": least}
    return kind | bounds | ({"maximum": most} if most < _LARGEST else {})


def _fields(section, within=()):
    properties = {}
    for name in section.model_fields:
        if name in SECTIONS and not within:
            shorthand = _leaf((name, "max")) if _is_read((name,), "2") else {"type": []}
            found = _fields(SECTIONS[name], (name,))
            properties[name] = shorthand | found | {"type": ["object", *shorthand["type"]]}
        elif name == "engine":
            known = {key: _leaf((name, key), _is_allowed) for key in ENGINE_ARGUMENTS}
            names = {"pattern": r"^\w+$", "not": {"enum": [*engine.REFUSED]}}
            found = {"propertyNames": names, "properties": _or_null(known)}
            properties[name] = {"type": ["object", "string"], **found}
        else:
            properties[name] = _leaf((*within, name))
    return {"additionalProperties": False, "properties": _or_null(properties)}


def _or_null(properties):
    """The reader takes a null for a field that is left out."""
    return {
        name: kind if name in ("name", "source") else kind | {"type": [*_types(kind), "null"]}
        for name, kind in properties.items()
    }


def _types(kind):
    return [kind["type"]] if isinstance(kind["type"], str) else kind["type"]


def _owner():
    """An owner's fields take no null, and its lists may not be empty."""
    some = {"type": ["array", "string"], "minItems": 1, "minLength": 1}
    prefix = {"type": "string", "pattern": f"(?i)^(({'|'.join(SCHEMES)})://|models:/|/)[^*?]*$"}
    key = {"type": _SCALAR, "pattern": r"^[\w-][\w.-]*$"}
    size = _leaf(("memory",))
    properties = {
        "kind": _written(owner.KIND),
        "name": {"type": "string", "pattern": "^[^./ ]([^/]*[^/ ])?$"},
        "memory": size,
        "gpu_memory": size,
        "max_priority": _leaf(("priority",)),
        "sources": prefix | some | {"items": prefix},
        "storage_keys": key | some | {"type": ["array", *_SCALAR], "items": key},
        "node_labels": _leaf(("node_labels",)),
        "private": _leaf(("unloaded",)),
        "share": _written(_NUMBER, "number", minimum=owner.LEAST_SHARE, maximum=owner.MOST_SHARE),
    }
    return {"additionalProperties": False, "properties": properties}


def _laid_out(value, indent):
    """Writes JSON with one line for each field."""
    if not isinstance(value, dict) or '"pattern"' not in (text := json.dumps(value)):
        return json.dumps(value)
    if "type" in value and "properties" not in value:
        return text
    lines = (f'{indent}  "{key}": {_laid_out(each, indent + "  ")}' for key, each in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def updated(text):
    """Returns the chart's schema with new definitions of an owner and a model, its last two."""
    about = "It is generated from the model file's reader. Run: make reference"
    head = {"description": about, "type": "object"}
    definitions = {
        "owner": head | {"required": ["kind", "name"]} | _owner(),
        "model": head | {"required": ["name", "source"]} | _fields(Model),
    }
    laid_out = _laid_out(definitions, "  ").removeprefix("{")
    return text[: text.rindex('\n    "owner": ')] + laid_out + "\n}\n"


if __name__ == "__main__":
    FILE.write_text(updated(FILE.read_text()))
