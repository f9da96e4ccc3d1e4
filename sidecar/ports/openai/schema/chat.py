"""A chat, and the tools that it offers."""

import re
from collections import Counter
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PlainValidator, ValidationError, model_validator

from sidecar.ports.openai.errors import BadRequest
from sidecar.ports.openai.images import MOST_IMAGES, MOST_PIXELS, Image
from sidecar.ports.openai.schema.fields import ChatFields
from sidecar.ports.openai.schema.generating import Generating
from sidecar.ports.openai.schema.limits import FEW_KEYS, limit_of
from sidecar.ports.openai.schema.messages import Message
from sidecar.ports.openai.schema.values import TO_FIRST_FLAW, Alternatives, Count


def _tool_name(given: str) -> str:
    if not re.fullmatch(r"[\w.:/-]{1,256}", given):
        raise ValueError("takes 1 to 256 letters, digits and characters of _ - . : /")
    return given


class _Function(ChatFields):
    name: Annotated[str, AfterValidator(_tool_name)]
    description: str = ""
    parameters: dict[str, Any] = Field(default={})
    strict: bool = False  # Only a forced tool's arguments are enforced, with or without this.


class _Tool(ChatFields):
    type: Literal["function"] = "function"
    function: _Function
    cache_control: Any = None  # Anthropic's hint, which cannot change an answer.

    def for_template(self) -> dict[str, Any]:
        function = self.function
        described = {"name": function.name, "description": function.description}
        parameters = function.parameters or {"type": "object", "properties": {}}
        return {"type": "function", "function": described | {"parameters": parameters}}


def _tool_choice(given: object) -> "str | _Tool":
    if isinstance(given, str) and given in ("auto", "none", "required"):
        return given
    with suppress(ValidationError):
        return _Tool.model_validate(given)
    raise ValueError('takes auto, none, required or {"type": "function", "function": {"name": …}}')


class Chat(Generating):
    messages: Annotated[list[Message], Field(min_length=1), TO_FIRST_FLAW, limit_of("messages")]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    add_special_tokens: Literal[False] = False  # The template has written them.
    chat_template_kwargs: Annotated[dict[str, bool | int | str], FEW_KEYS] = Field(default={})
    tools: Annotated[list[_Tool], TO_FIRST_FLAW, limit_of("tools")] = Field(default=[])
    tool_choice: Annotated[str | _Tool, PlainValidator(_tool_choice)] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )

    @model_validator(mode="after")
    def _can_make_its_choice(self) -> Self:
        names, choice = [tool.function.name for tool in self.tools], self.tool_choice
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise BadRequest(f"tools has {twice[0]} twice. Give each its own name.", "tools")
        if choice == "required" and not names:
            raise BadRequest("tool_choice is required, but there are no tools.", "tool_choice")
        if isinstance(choice, _Tool) and (name := choice.function.name) not in names:
            raise BadRequest(f"tool_choice names {name}, which is not in tools.", "tool_choice")
        return self

    @cached_property
    def images(self) -> list[Image]:
        return [image for message in self.messages for image in message.images()]

    @model_validator(mode="after")
    def _has_few_images(self) -> Self:
        pixels = sum(image.pixels for image in self.images)
        if len(self.images) > MOST_IMAGES or pixels > MOST_PIXELS:
            most = f"at most {MOST_IMAGES} images, with {MOST_PIXELS:,} pixels in all"
            has = f"{len(self.images):,} with {pixels:,}"
            raise BadRequest(f"messages may have {most}, and has {has}.", "messages")
        return self

    def for_template(self) -> list[dict[str, Any]]:
        return [message.for_template() for message in self.messages]

    def sampling(self) -> dict[str, Any]:
        limit = self.max_completion_tokens
        return super().sampling() | ({"max_tokens": limit} if limit else {})

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @model_validator(mode="after")
    def _has_logprobs_for_the_top(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise BadRequest("top_logprobs needs logprobs: true.", "top_logprobs")
        return self
