"""A chat's messages, with their images and tool calls."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from mesh.traffic.chat_calls import IMAGES
from sidecar.ports.openai import images
from sidecar.ports.openai.images import Image
from sidecar.ports.openai.schema.fields import ChatFields
from sidecar.ports.openai.schema.limits import KEYS
from sidecar.ports.openai.schema.values import LIST, ONE, ONE_OR_LIST, TO_FIRST_FLAW, Name


class _Echoed(ChatFields):
    """A part of an earlier reply, to which clients add keys of their own."""

    model_config = ConfigDict(extra="ignore")


class _TextPart(_Echoed):
    type: Literal["text"]
    text: str


class _ImageUrl(ChatFields):
    url: Annotated[Image, PlainValidator(images.of_url)]
    detail: str = ""  # The model gets the whole image.
    format: str = ""  # LiteLLM's name for the media type.


class _ImagePart(_Echoed):
    image_url: Annotated[
        _ImageUrl, BeforeValidator(lambda given: {"url": given} if type(given) is str else given)
    ]


def _part(given: object) -> str | Image:
    """Only a part's text or image is kept, as a model takes many times the memory of a text."""
    match given:
        case {"type": "image_url"}:
            return _ImagePart.model_validate(given).image_url.url
        case {"type": "refusal", "refusal": str(text)}:
            return text
    return _TextPart.model_validate(given).text


_Part = Annotated[str | Image, PlainValidator(_part)]


class _CalledFunction(_Echoed):
    name: Name
    arguments: str | dict[str, Any] = ""


class _ToolCall(_Echoed):
    id: Name = ""
    type: Literal["function"] = "function"
    function: _CalledFunction


class Message(ChatFields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Annotated[str, ONE] | Annotated[list[_Part], TO_FIRST_FLAW, LIST], ONE_OR_LIST
    ] = ""
    name: Name | None = None
    tool_calls: Annotated[list[_ToolCall], TO_FIRST_FLAW] = Field(default=[])
    tool_call_id: Name = ""
    reasoning: str = ""
    reasoning_content: str = ""
    refusal: str = ""

    @model_validator(mode="before")
    @classmethod
    def _without_leftovers(cls, given: Any) -> Any:
        """Clients send replies and tools' results back with keys of their own. In the other
        messages, most unknown keys are mistakes."""
        if not isinstance(given, dict):
            return given
        KEYS.check(given)
        is_echoed = given.get("role") in ("assistant", "tool")
        unknown = given.keys() - _MESSAGE_KEYS - {"audio", "function_call"}
        left = unknown if is_echoed else {"id", "cache_control", "annotations"}
        return {key: value for key, value in given.items() if key not in left}

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("has tool_calls, which only the role assistant takes")
        if self.role not in ("user", "tool") and self.images():
            raise ValueError("has an image, which only the roles user and tool take")
        if self.role == "tool" and not self.tool_call_id:
            raise ValueError("has the role tool, and needs the tool_call_id that it answers")
        return self

    def images(self) -> list[Image]:
        parts = self.content if isinstance(self.content, list) else ()
        return [part for part in parts if isinstance(part, Image)]

    def for_template(self) -> dict[str, Any]:
        content: object = self.content or self.refusal
        named = {"name": self.name} if self.name else {}
        more: dict[str, Any] = {"tool_call_id": self.tool_call_id} if self.role == "tool" else {}
        if isinstance(parts := content, list):
            content = [{"type": "text", "text": part} for part in parts if type(part) is str]
            if places := [place for place, part in enumerate(parts) if type(part) is Image]:
                more[IMAGES] = places
        if self.tool_calls:
            more["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        if reasoning := self.reasoning or self.reasoning_content:
            more |= {"reasoning": reasoning, "reasoning_content": reasoning}
        return {"role": self.role, "content": content, **named, **more}


_MESSAGE_KEYS = frozenset(Message.model_fields)
