"""Turns a request into the chat that answers it.

Only the fields that the two APIs spell differently are read here. The others, such as
`temperature`, go into the chat as they are, which checks them or refuses them.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import orjson
from pydantic import ConfigDict, Field

from sidecar.ports.openai import schema
from sidecar.ports.openai.errors import BadRequest
from sidecar.ports.openai.responses import history
from sidecar.ports.openai.responses.places import Names, not_supported
from sidecar.ports.rest.documents import Document

_SEND_ITEMS = "Send the whole conversation in input."
_STORED = {
    "previous_response_id": _SEND_ITEMS,
    "conversation": _SEND_ITEMS,
    "context_management": _SEND_ITEMS,
    "store": "Leave it out, or set it to false.",
    "background": "Leave it out, and keep the connection open.",
    "prompt": "Send the prompt's text in instructions.",
}
_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "response_format.json_schema": "text.format",
    "verbosity": "text.verbosity",
    "reasoning_effort": "reasoning.effort",
    "logprobs": "include",
}
_CHOICES = 'auto, none, required, {"type": "function", "name": …} or allowed_tools'
_STEP_CHARACTERS = 16 * 1024
_LOGPROBS = "message.output_text.logprobs"


class Asked(NamedTuple):
    chat: schema.Chat
    names: Names
    settings: bytes  # The fields that the response repeats, as the end of a JSON object.


class _Typed(schema.Fields):
    model_config = ConfigDict(extra="allow")

    type: str


class _Function(schema.Fields):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Document | None = None
    strict: bool | None = None
    defer_loading: Literal[False] = Field(default=False, exclude=True)
    allowed_callers: list[Literal["direct"]] = Field(default=[], exclude=True, fail_fast=True)


class _Named(schema.Fields):
    type: Literal["function"]
    name: str


class _Allowed(schema.Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Named] = Field(fail_fast=True)


class _Format(schema.Fields):
    type: Literal["text", "json_object", "json_schema"]  # The last is a `_SchemaFormat`.


class _SchemaFormat(schema.Fields):
    type: Literal["json_schema"]
    name: str = "response"
    description: str | None = None
    json_schema: Document = Field(alias="schema")
    strict: bool | None = None


class _Text(schema.Fields):
    format: _Typed = _Typed(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None


class _Reasoning(schema.Fields):
    effort: str | None = None
    # The reasoning is returned whole, so no summary is written.
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto"] = "auto"
    mode: Literal["standard"] = "standard"


class _Request(schema.Fields):
    model_config = ConfigDict(extra="allow")

    input: Any
    instructions: str = ""
    tools: list[Any] = Field(default=[])
    tool_choice: Any = "auto"
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    max_output_tokens: int | None = None
    # All but the logprobs belong to hosted tools, or to reasoning that OpenAI hides.
    include: list[str] = Field(default=[], fail_fast=True)
    max_tool_calls: int | None = None  # It counts only calls of hosted tools.
    truncation: Literal["auto", "disabled"] = "disabled"  # Either way, a long input is refused.


def parse(body: bytes) -> Asked:
    """Raises `BadRequest`."""
    given = schema.document_of(schema.Chat, body)
    _check_spelling(given if isinstance(given, dict) else {})
    asked, names = schema.validated(_Request, given), Names(_NAMES)
    tools = [_function(tool, f"tools[{number}]") for number, tool in enumerate(asked.tools)]
    choice, form = _choice(asked.tool_choice), _format(asked.text.format)
    offered = _offered(tools, choice)
    names["logprobs"] = "include" if _LOGPROBS in asked.include else "top_logprobs"
    for place, number in enumerate(offered):
        names[f"tools[{place}].function"] = f"tools[{number}]"
    fields = {k: v for k, v in (asked.model_extra or {}).items() if k not in _STORED} | {
        "messages": history.messages_of(asked.instructions, asked.input, names),
        "tools": [_nested(tools[number]) for number in offered],
        "tool_choice": choice if isinstance(choice, str) else choice.get("mode") or _nested(choice),
        "response_format": _nested(form) if "schema" in form else form,
        "verbosity": asked.text.verbosity,
        "reasoning_effort": asked.reasoning.effort,
        "max_completion_tokens": asked.max_output_tokens,
        "logprobs": _LOGPROBS in asked.include or bool(given.get("top_logprobs")) or None,
    }
    try:
        chat = schema.validated(schema.Chat, fields)
    except BadRequest as error:
        raise names.restated(error) from None
    settings = {
        "model": chat.model,
        "tools": tools,
        "tool_choice": choice,
        "parallel_tool_calls": chat.parallel_tool_calls,
        "text": {"format": form, "verbosity": asked.text.verbosity},
        "reasoning": {"effort": asked.reasoning.effort, "summary": None},
        "max_output_tokens": asked.max_output_tokens,
        "max_tool_calls": asked.max_tool_calls,
        "temperature": chat.temperature,
        "top_p": chat.top_p,
        "top_logprobs": chat.top_logprobs,
        "metadata": chat.metadata,
        "prompt_cache_key": chat.prompt_cache_key,
        "safety_identifier": chat.safety_identifier or None,
        "user": chat.user or None,
    }
    return Asked(chat, names, b"".join(_written(asked.instructions, settings)))


def _written(instructions: str, settings: Document) -> Iterator[bytes]:
    """A long text that is encoded at once takes several copies, one of which stays with it."""
    yield b'"instructions":"' if instructions else b'"instructions":null,'
    for at in range(0, len(instructions), _STEP_CHARACTERS):
        yield orjson.dumps(instructions[at : at + _STEP_CHARACTERS])[1:-1]
    yield b'",' if instructions else b""
    yield orjson.dumps(settings).removeprefix(b"{")


def _check_spelling(given: Document) -> None:
    """Refuses stored state, and the fields that only a chat has."""
    for field, way_out in _STORED.items():
        if given.get(field):
            message = f"{field} is not supported, as the mesh stores nothing. {way_out}"
            raise BadRequest(message, field, "unsupported_parameter")
    for field, own in _NAMES.items():
        if given.get(field) is not None:
            message = f"{field} is a field of /v1/chat/completions. Use {own}."
            raise BadRequest(message, field, "unsupported_parameter")
    if given.get("n") not in (None, 1):
        message = "n is not supported, as a response has one answer. Send several requests."
        raise BadRequest(message, "n", "unsupported_parameter")


def _function(tool: Any, place: str) -> Document:
    if (kind := schema.validated(_Typed, tool, place).type) != "function":
        way_out = "The mesh runs no tool itself. Offer a function, and run it in your program."
        raise not_supported(place, kind, way_out)
    if "function" in tool:
        message = f"{place}.function is a chat's form. Put its fields beside the tool's type."
        raise BadRequest(message, f"{place}.function")
    return schema.validated(_Function, tool, place).model_dump()


def _choice(given: object) -> str | Document:
    if isinstance(given, str):
        if given not in ("auto", "none", "required"):
            raise BadRequest(f"tool_choice takes {_CHOICES}.", "tool_choice")
        return given
    match kind := schema.validated(_Typed, given, "tool_choice").type:
        case "function":
            return schema.validated(_Named, given, "tool_choice").model_dump()
        case "allowed_tools":
            return schema.validated(_Allowed, given, "tool_choice").model_dump()
    raise not_supported("tool_choice", kind, f"It takes {_CHOICES}.")


def _format(given: _Typed) -> Document:
    kind = _SchemaFormat if given.type == "json_schema" else _Format
    form = {"type": given.type, **(given.model_extra or {})}
    return schema.validated(kind, form, "text.format").model_dump(by_alias=True)


def _offered(tools: list[Document], choice: str | Document) -> Sequence[int]:
    """Returns the numbers of the tools that the model sees. `allowed_tools` hides the others."""
    if isinstance(choice, str):
        return range(len(tools))
    allowed = {tool["name"] for tool in choice.get("tools", [choice])}
    if unknown := allowed - {tool["name"] for tool in tools}:
        message = f"tool_choice names {min(unknown)[:256]}, which is not in tools."
        raise BadRequest(message, "tool_choice")
    return [
        number for number, tool in enumerate(tools) if tool["name"] in allowed or "name" in choice
    ]


def _nested(flat: Document) -> Document:
    """A chat keeps an object's fields one level down, under the name of its type."""
    fields = {key: value for key, value in flat.items() if key != "type" and value is not None}
    return {"type": flat["type"], flat["type"]: fields}
