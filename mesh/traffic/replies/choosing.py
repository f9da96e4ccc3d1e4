"""Chooses how the replies to one chat are read, from the model's format and the caller's tools."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from re import escape
from typing import Any

from mesh.traffic.replies import formats
from mesh.traffic.replies.families import FAMILIES, family_of
from mesh.traffic.replies.formats import LONGEST_TOKEN, TEXT, Format, Json, Kind, Region


class Demand(Enum):
    """What a guide makes of a reply. It is then JSON, whatever the model's own format."""

    NAMED = auto()  # It is the arguments of the only tool.
    REQUIRED = auto()  # It is a list of calls.
    CALL_OR_ANSWER = auto()  # It is one call, or an answer in the caller's form.


def format_of(response_template: str, chat_template: str, end_token: str = "") -> Format:
    """Takes a family's name, a template as JSON, or "". Raises ValueError."""
    end_tokens = (end_token,) if 0 < len(end_token) <= LONGEST_TOKEN else ()
    if response_template.startswith("{"):
        found = formats.of_template(response_template, "".join(end_tokens))
    elif not response_template:
        found = _with_known_reasoning(FAMILIES.get(family_of(chat_template), TEXT), chat_template)
    elif (found := FAMILIES.get(response_template, TEXT)) is TEXT:
        raise ValueError(f"names a family that this node does not know: {response_template}")
    return replace(found, end_tokens=found.end_tokens + end_tokens)


def _with_known_reasoning(family: Format, chat_template: str) -> Format:
    """Only some models of these families reason. The others are read only for their tools."""

    def is_unsigned(region: Region) -> bool:
        markers = (*region.opens_first, *region.closes[:1])
        is_optional = region.opens_first in (("<think>",), ("[THINK]",))
        return is_optional and not any(marker in chat_template for marker in markers)

    regions = (r._replace(needs_tools=True) if is_unsigned(r) else r for r in family.regions)
    return replace(family, regions=tuple(regions))


def under(demand: Demand, own: Format, tools: Sequence[Json]) -> Format:
    """Returns the format of a guided reply. An engine may let reasoning come before the JSON."""
    names, field = [tool["function"]["name"] for tool in tools], Json(content="json")
    if demand is Demand.CALL_OR_ANSWER:
        closers = (c for r in own.regions if r.kind is Kind.REASONING for c in r.closes)
        start = "|".join((r"\A", r"<\|message\|>", *map(escape, filter(None, closers))))
        name = "|".join(map(escape, names))
        opening = rf'(?<=(?:{start})\s*)(?=\{{\s*"name"\s*:\s*"(?:{name})"\s*,\s*"arguments")'
    elif demand is Demand.NAMED:
        opening, field["transform"] = r"(?=\{)", {"name": names[0], "arguments": "{content}"}
    else:
        opening = r"(?=\[)"
    marker = "[" if demand is Demand.REQUIRED else "{"
    region = Region(Kind.CALLS, field | {"open_pattern": opening}, opens_first=(marker,))
    kept = (r for r in own.regions if demand is Demand.CALL_OR_ANSWER or r.kind is not Kind.CALLS)
    return replace(own, regions=(*kept, region))


def schema_for(demand: Demand, tools: Sequence[Json], is_parallel: bool, answer: Json) -> Json:
    """Returns the JSON schema of a guided reply. `answer` is the caller's own, if it has one."""
    parameters = [_parameters_of(tool) for tool in tools]
    if demand is Demand.NAMED:
        return parameters[0]
    key = "parameters" if demand is Demand.REQUIRED else "arguments"
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"type": "string", "enum": [tool["function"]["name"]]},
                key: {"$ref": f"#/$defs/tool{number}"},
            },
            "required": ["name", key],
            "additionalProperties": False,
        }
        for number, tool in enumerate(tools)
    ]
    parts = {f"tool{number}": each for number, each in enumerate(parameters)}
    if demand is Demand.REQUIRED:
        whole: Json = {"type": "array", "minItems": 1, "items": {"anyOf": calls}}
        whole |= {} if is_parallel else {"maxItems": 1}
    else:
        parts["answer"] = answer
        whole = {"anyOf": [*calls, {"$ref": "#/$defs/answer"}]}
    return whole | {"$defs": {name: _moved(_opened(part), name) for name, part in parts.items()}}


def _parameters_of(tool: Json) -> Json:
    nothing = {"properties": {}, "additionalProperties": False}
    return {"type": "object"} | (tool["function"].get("parameters") or nothing)


def _opened(schema: Json) -> Json:
    """Behind a reference, xgrammar takes an object with no listed properties for an empty one."""
    is_free = schema.get("type") == "object" and not schema.keys() & {"properties", "$ref", "anyOf"}
    return {"additionalProperties": True} | schema if is_free else schema


def _moved(schema: Any, name: str) -> Any:
    """Returns a schema whose references still lead into it once it lies under `$defs`."""
    if isinstance(schema, list):
        return [_moved(each, name) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, name) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.partition("/")[0] == "#":
        moved["$ref"] = f"#/$defs/{name}{target[1:]}"
    return moved
