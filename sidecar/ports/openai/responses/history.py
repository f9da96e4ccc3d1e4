"""Turns the items of a request's `input` into a chat's messages.

A chat has one message for each turn of the assistant, where `input` has an item for its reasoning,
one for its text and one for each call.
"""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from sidecar.ports.openai import schema
from sidecar.ports.openai.errors import BadRequest
from sidecar.ports.openai.responses.places import Names, not_supported
from sidecar.ports.rest.documents import Document


class _Sent(schema.Fields):
    """Clients send items back with their ids and statuses, and with keys of their own."""

    model_config = ConfigDict(extra="ignore")


class _Item(_Sent):
    type: str = ""


class _Message(_Sent):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any


class _Reasoning(_Sent):
    content: list[Any] = Field(default=[])
    summary: list[Any] = Field(default=[])


class _Call(_Sent):
    call_id: str
    name: str
    arguments: str


class _Result(_Sent):
    call_id: str = Field(min_length=1)
    output: Any


class _Text(_Sent):
    text: str


class _Refusal(_Sent):
    refusal: str


class _Image(_Sent):
    image_url: str = ""
    file_id: str = ""
    detail: str = "auto"


def messages_of(instructions: str, given: object, names: Names) -> list[Document]:
    """Also adds the messages' places to `names`. Raises `BadRequest`."""
    history = _History(names)
    if instructions:
        history.begin("system", "instructions", instructions)
    if isinstance(given, str):
        history.begin("user", "input", given)
    elif isinstance(given, list):
        for number, item in enumerate(given):
            history.add(item, f"input[{number}]")
    else:
        raise BadRequest("input takes a text or a list of items.", "input")
    if instructions and any(each["role"] == "system" for each in history.messages[1:]):
        # Many templates take one system message. A developer's is joined to it for those.
        history.messages[0]["role"] = "developer"
    for message in history.messages:
        if "reasoning" in message:
            message["reasoning"] = "\n".join(message["reasoning"])
    return history.messages


class _History:
    def __init__(self, names: Names) -> None:
        self.messages: list[Document] = []
        self._names = names

    def begin(self, role: str, place: str, text: str = "") -> Document:
        self.messages.append({"role": role, "content": text})
        self._name("", place)
        self._name(".content", place)
        return self.messages[-1]

    def add(self, item: Any, place: str) -> None:
        kind = schema.validated(_Item, item, place).type
        match kind or ("item_reference" if item.keys() == {"id"} else "message"):
            case "message":
                self._add_message(schema.validated(_Message, item, place), place)
            case "reasoning":
                self._add_reasoning(schema.validated(_Reasoning, item, place), place)
            case "function_call":
                self._add_call(schema.validated(_Call, item, place), place)
            case "function_call_output":
                result = schema.validated(_Result, item, place)
                self.begin("tool", place)["tool_call_id"] = result.call_id
                self._name(".tool_call_id", f"{place}.call_id")
                self._add_content(result.output, f"{place}.output")
            case "item_reference":
                way_out = "The mesh stores no items, so send the item itself."
                raise not_supported(place, "item_reference", way_out)
            case _:
                kinds = "message, reasoning, function_call or function_call_output"
                raise not_supported(place, kind, f"An item is a {kinds}.")

    def _add_message(self, message: _Message, place: str) -> None:
        turn = self._turn() if message.role == "assistant" else None
        # Text that follows a call stays in its turn, as the call's result must come next.
        if not turn or (turn["content"] and "tool_calls" not in turn):
            self.begin(message.role, place)
        self._name("", place)
        self._add_content(message.content, f"{place}.content")

    def _add_reasoning(self, reasoning: _Reasoning, place: str) -> None:
        """Reasoning that is only encrypted is another provider's, and is left out."""
        key = "content" if reasoning.content else "summary"
        text = "\n".join(
            schema.validated(_Text, part, f"{place}.{key}[{number}]").text
            for number, part in enumerate(reasoning.content or reasoning.summary)
        )
        if text:
            turn = self._turn() or self.begin("assistant", place)
            turn.setdefault("reasoning", []).append(text)
            self._name(".reasoning", f"{place}.{key}")

    def _add_call(self, call: _Call, place: str) -> None:
        calls = (self._turn() or self.begin("assistant", place)).setdefault("tool_calls", [])
        for key, own in (("", ""), (".function", ""), (".id", ".call_id")):
            self._name(f".tool_calls[{len(calls)}]{key}", place + own)
        function = {"name": call.name, "arguments": call.arguments}
        calls.append({"id": call.call_id, "type": "function", "function": function})

    def _add_content(self, content: object, place: str) -> None:
        message = self.messages[-1]
        self._name(".content", place)
        if isinstance(content, list):
            content = [_part(part, f"{place}[{number}]") for number, part in enumerate(content)]
            for number, part in enumerate(content):
                if "image_url" in part:
                    own = f"{place}[{number}]"
                    self._name(f".content[{number}].image_url.url", f"{own}.image_url")
                    self._name(f".content[{number}].image_url.detail", f"{own}.detail")
        elif not isinstance(content, str):
            raise BadRequest(f"{place} takes a text or a list of parts.", place)
        if message["content"]:
            message["content"] = _as_parts(message["content"])
            message["content"] += _as_parts(content)
        else:
            message["content"] = content

    def _turn(self) -> Document | None:
        """Returns the last message if it is the assistant's."""
        return next((last for last in self.messages[-1:] if last["role"] == "assistant"), None)

    def _name(self, within_message: str, own: str) -> None:
        self._names[f"messages[{len(self.messages) - 1}]{within_message}"] = own


def _as_parts(content: str | list[Document]) -> list[Document]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _part(part: object, place: str) -> Document:
    match kind := schema.validated(_Item, part, place).type:
        case "input_text" | "output_text" | "text":
            return {"type": "text", "text": schema.validated(_Text, part, place).text}
        case "refusal":
            return {"type": "text", "text": schema.validated(_Refusal, part, place).refusal}
        case "input_image":
            image = schema.validated(_Image, part, place)
            if image.file_id:
                param = f"{place}.file_id"
                message = (
                    f"{param} is not supported, as the mesh stores no files. Send a data: URL."
                )
                raise BadRequest(message, param, "unsupported_parameter")
            return {
                "type": "image_url",
                "image_url": {"url": image.image_url, "detail": image.detail},
            }
    raise not_supported(place, kind or "null", "A part is input_text, output_text or input_image.")
