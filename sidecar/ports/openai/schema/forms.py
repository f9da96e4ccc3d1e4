"""The fields that demand a form of the answer, such as a JSON schema."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from sidecar.ports.openai import json_limits
from sidecar.ports.openai.errors import BadRequest
from sidecar.ports.openai.formats import Guide, Kind
from sidecar.ports.openai.json_limits import Excess
from sidecar.ports.openai.schema.fields import ChatFields
from sidecar.ports.openai.schema.values import TO_FIRST_FLAW, Name, Text


class _JsonSchema(ChatFields):
    name: Name = ""
    description: str = ""
    json_schema: dict[str, Any] = Field(default={}, alias="schema")
    strict: bool = False  # The schema is enforced either way.


class _ResponseFormat(ChatFields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("takes a json_schema if its type is json_schema, and only then")
        return self


def _json_object(given: object) -> object:
    """vLLM's own fields also take a schema as a text."""
    try:
        return json_limits.parse(given.encode()) if isinstance(given, str) else given
    except (ValueError, Excess) as error:
        raise ValueError(f"is no JSON schema: {str(error).rstrip('.')}") from None


_Schema = Annotated[dict[str, Any], BeforeValidator(_json_object)]
_Choices = Annotated[list[Text], Field(min_length=1), TO_FIRST_FLAW]


class _StructuredOutputs(ChatFields):
    json_schema: _Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Text | None = None
    choice: _Choices | None = None
    grammar: Text | None = None
    structural_tag: Text | None = None


class Guided(ChatFields):
    """OpenAI's field for the form of an answer, then vLLM's, and then those of older vLLM."""

    response_format: _ResponseFormat = _ResponseFormat(type="text")
    structured_outputs: _StructuredOutputs = _StructuredOutputs()
    guided_json: _Schema | None = None
    guided_regex: Text | None = None
    guided_choice: _Choices | None = None
    guided_grammar: Text | None = None

    @cached_property
    def guide(self) -> Guide | None:
        """The form that these fields demand. Raises `BadRequest` if they demand several."""
        guides, form = [], self.response_format
        if form.json_schema:
            guides.append(Guide.of("json", form.json_schema.json_schema, "response_format"))
        elif form.type == "json_object":
            guides.append(Guide.of("json_object", "", "response_format"))
        own = self.structured_outputs.model_dump(by_alias=True, exclude_defaults=True)
        for kind in get_args(Kind):
            if kind in own:
                guides.append(Guide.of(kind, own[kind], f"structured_outputs.{kind}"))
            if (older := getattr(self, f"guided_{kind}", None)) is not None:
                guides.append(Guide.of(kind, older, f"guided_{kind}"))
        if len(guides) > 1:
            first, second = guides[0].field, guides[1].field
            raise BadRequest(f"{first} and {second} each give a form. Send one of them.", second)
        return next(iter(guides), None)

    @model_validator(mode="after")
    def _has_one_guide(self) -> Self:
        _ = self.guide  # It is worked out with the parse, which is kept out of the event loop.
        return self
