"""The fields of OpenAI's requests. An unsupported field is refused, unless it asks for nothing."""

import re
from collections import Counter
from collections.abc import Sized
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeGuard, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PlainValidator,
    Tag,
    ValidationError,
    model_validator,
)

from mesh.traffic.chat_calls import IMAGES
from sidecar.ports.openai import images, json_limits
from sidecar.ports.openai.errors import BadRequest
from sidecar.ports.openai.formats import Guide, Kind
from sidecar.ports.openai.images import MOST_IMAGES, MOST_PIXELS, Image
from sidecar.ports.openai.json_limits import Excess, Tokens

MOST_CHOICES = 128


class _Limit(NamedTuple):
    most: int
    things: str

    def __str__(self) -> str:
        return f"may have at most {self.most:,} {self.things}"

    def check(self, given: object) -> object:
        """Check the length of a list, before any of its items is validated."""
        if isinstance(given, Sized) and not isinstance(given, str) and len(given) > self.most:
            raise ValueError(f"{self}, and has {len(given):,}")
        return given


_KEYS = _Limit(128, "keys")
_LIMITS = {
    "stop": _Limit(32, "words"),
    "prompt": _Limit(MOST_CHOICES, "prompts"),
    "messages": _Limit(10_000, "messages"),
    "input": _Limit(2048, "inputs"),
    "logit_bias": _Limit(1024, "tokens"),
    "stop_token_ids": _Limit(1024, "tokens"),
    "allowed_token_ids": _Limit(1024, "tokens"),
    "bad_words": _Limit(128, "words"),
    "tools": _Limit(1024, "tools"),
}

# The unsupported fields, each with the values that ask for nothing, besides null.
_NOT_SUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logprobs": (False,),  # A completion takes a number.
    "modalities": (["text"],),
    "suffix": ("",),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM's own.
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "echo": (False,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1, 1.0),
    "return_token_ids": (False,),
    "return_token_strs": (False,),
    "return_tokens_as_token_ids": (False,),
    "use_beam_search": (False,),
}

# Likewise for the fields that only some requests have.
_OF_OTHER_REQUESTS: dict[str, tuple[object, ...]] = {
    "annotations": ([],),
    "logit_bias": ({},),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "store": (False,),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}


def _whole(least: int, most: int = 2**31 - 1) -> PlainValidator:
    def check(given: object) -> int:
        if _is_number(given) and least <= given <= most and given == int(given):
            return int(given)
        raise ValueError(f"must be a whole number from {least:,} to {most:,}")

    return PlainValidator(check)


def _number(least: int, most: int, above: bool = False) -> PlainValidator:
    """If it must be `above` the least, it may not equal that."""

    def check(given: object) -> float:
        if _is_number(given) and least <= given <= most and not (above and given == least):
            return float(given)
        span = f"above {least} and at most" if above else f"from {least} to"
        raise ValueError(f"must be a number {span} {most:,}")

    return PlainValidator(check)


def _is_number(given: object) -> TypeGuard[float]:
    return type(given) in (int, float)


def _biases(given: dict[str, float]) -> dict[str, float]:
    if not all(re.fullmatch("[0-9]{1,9}", token) for token in given):
        raise ValueError("must have token ids as its keys")
    return {token: bias for token, bias in given.items() if bias}


_Count = Annotated[int, _whole(1)]
_Natural = Annotated[int, _whole(0)]
_Alternatives = Annotated[int, _whole(0, 20)]
_Penalty = Annotated[float, _number(-2, 2)]
_Text = Annotated[str, Field(min_length=1)]
_Name = Annotated[str, Field(max_length=1024)]
_StopWord = Annotated[_Text, Field(max_length=1024)]
_FEW_KEYS = BeforeValidator(_KEYS.check)

# A field that takes one value or a list is validated as only one of them, so its error fits. These
# tags appear in the error's place, from which they are removed.
_ONE, _LIST = Tag("(one)"), Tag("(list)")
_ONE_OR_LIST = Discriminator(lambda given: (_LIST if isinstance(given, list) else _ONE).tag)
_TO_FIRST_FLAW = Field(fail_fast=True)


def _limit_of(field: str) -> BeforeValidator:
    return BeforeValidator(_LIMITS[field].check)


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        _KEYS.check(given)

        def asks(key: str, value: object) -> bool:
            idle = _NOT_SUPPORTED.get(key, ())
            if key in _OF_OTHER_REQUESTS and key not in cls.model_fields:
                idle = _OF_OTHER_REQUESTS[key]
            return not any(value == v and type(value) is type(v) for v in (None, *idle))

        return {key: value for key, value in given.items() if asks(key, value)}


class _Request(_Fields):
    TOKENS_FIELD: ClassVar[str] = ""  # The one that may hold lists of token ids.

    model: _Name
    # These do not bear on the answer.
    user: str = ""
    safety_identifier: str = ""
    metadata: Annotated[dict[str, Any], _FEW_KEYS] = {}
    service_tier: str = ""
    request_id: str = ""
    priority: int = 0


class Sampling(_Fields):
    """The sampling fields, under vLLM's names. The model chooses those that are not set."""

    max_tokens: _Count | None = None
    temperature: Annotated[float, _number(0, 2)] | None = None
    top_p: Annotated[float, _number(0, 1, above=True)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    seed: Annotated[int, _whole(-(2**63), 2**63 - 1)] | None = None
    stop: Annotated[
        Annotated[_StopWord, _ONE] | Annotated[list[_StopWord], _LIST],
        _ONE_OR_LIST,
        _limit_of("stop"),
    ] = []
    top_k: Annotated[int, _whole(-1)] | None = None
    min_p: Annotated[float, _number(0, 1)] | None = None
    repetition_penalty: Annotated[float, _number(0, 1000, above=True)] | None = None
    min_tokens: _Natural | None = None
    ignore_eos: bool | None = None
    logit_bias: Annotated[
        dict[str, Annotated[float, _number(-100, 100)]],
        _limit_of("logit_bias"),
        AfterValidator(_biases),
    ] = {}
    stop_token_ids: Annotated[list[_Natural], _limit_of("stop_token_ids")] = []
    allowed_token_ids: Annotated[list[_Natural], _limit_of("allowed_token_ids")] = []
    bad_words: Annotated[list[_StopWord], _limit_of("bad_words")] = []
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True

    def sampling(self) -> dict[str, Any]:
        given = self.model_dump(include=set(Sampling.model_fields), exclude_defaults=True)
        return given | ({"stop": [self.stop]} if isinstance(self.stop, str) else {})


class _StreamOptions(_Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # It only pads the events.


class _JsonSchema(_Fields):
    name: _Name = ""
    description: str = ""
    json_schema: dict[str, Any] = Field(default={}, alias="schema")
    strict: bool = False  # The schema is enforced either way.


class _ResponseFormat(_Fields):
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
_Choices = Annotated[list[_Text], Field(min_length=1), _TO_FIRST_FLAW]


class _StructuredOutputs(_Fields):
    json_schema: _Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: _Text | None = None
    choice: _Choices | None = None
    grammar: _Text | None = None
    structural_tag: _Text | None = None


class _Guided(_Fields):
    """OpenAI's field for the form of an answer, then vLLM's, and then those of older vLLM."""

    response_format: _ResponseFormat = _ResponseFormat(type="text")
    structured_outputs: _StructuredOutputs = _StructuredOutputs()
    guided_json: _Schema | None = None
    guided_regex: _Text | None = None
    guided_choice: _Choices | None = None
    guided_grammar: _Text | None = None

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


class Generating(_Request, Sampling, _Guided):
    n: Annotated[int, _whole(1, MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    prompt_cache_key: _Name | None = None
    # These do not bear on the answer.
    store: bool = False
    prediction: dict[str, Any] = {}
    prompt_cache_retention: str = ""
    prompt_cache_options: dict[str, Any] = {}

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens go with each logprob, or None if none is wanted."""
        return None

    def sampling(self) -> dict[str, Any]:
        wanted = {} if self.alternatives is None else {"logprobs": self.alternatives}
        return super().sampling() | wanted


def _prompts(given: object) -> list[str | Tokens]:
    prompts: list[Any] = given if isinstance(given, list) else [given]
    if not prompts or not all(isinstance(each, str | Tokens) for each in prompts):
        raise ValueError("takes a text, a list of token ids, or a list of those")
    return prompts


class Completion(Generating):
    TOKENS_FIELD = "prompt"

    prompt: Annotated[list[str | Tokens], PlainValidator(_prompts), _limit_of("prompt")]
    max_tokens: _Natural | None = None
    echo: bool = False
    logprobs: _Alternatives | None = None
    add_special_tokens: bool = True

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def sampling(self) -> dict[str, Any]:
        """An engine cannot write no tokens, so it writes one, which is left out."""
        return super().sampling() | ({"max_tokens": 1} if self.max_tokens == 0 else {})

    @model_validator(mode="after")
    def _can_be_echoed(self) -> Self:
        if self.echo and self.logprobs is not None:
            message = "echo with logprobs is not supported: no backend gives a prompt's logprobs."
            raise BadRequest(f"{message} Leave one out.", "echo", "unsupported_parameter")
        if self.max_tokens == 0 and not self.echo:
            raise BadRequest("max_tokens must be at least 1, or 0 with echo.", "max_tokens")
        return self


class _Echoed(_Fields):
    """A part of an earlier reply, to which clients add keys of their own."""

    model_config = ConfigDict(extra="ignore")


class _TextPart(_Echoed):
    type: Literal["text"]
    text: str


class _ImageUrl(_Fields):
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


def _tool_name(given: str) -> str:
    if not re.fullmatch(r"[\w.:/-]{1,256}", given):
        raise ValueError("takes 1 to 256 letters, digits and characters of _ - . : /")
    return given


class _Function(_Fields):
    name: Annotated[str, AfterValidator(_tool_name)]
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False  # Only a forced tool's arguments are enforced, with or without this.


class _Tool(_Fields):
    type: Literal["function"] = "function"
    function: _Function
    cache_control: Any = None  # Anthropic's hint, which cannot change an answer.

    def for_template(self) -> dict[str, Any]:
        function = self.function
        described = {"name": function.name, "description": function.description}
        parameters = function.parameters or {"type": "object", "properties": {}}
        return {"type": "function", "function": described | {"parameters": parameters}}


class _CalledFunction(_Echoed):
    name: _Name
    arguments: str | dict[str, Any] = ""


class _ToolCall(_Echoed):
    id: _Name = ""
    type: Literal["function"] = "function"
    function: _CalledFunction


def _tool_choice(given: object) -> "str | _Tool":
    if isinstance(given, str) and given in ("auto", "none", "required"):
        return given
    with suppress(ValidationError):
        return _Tool.model_validate(given)
    raise ValueError('takes auto, none, required or {"type": "function", "function": {"name": …}}')


class Message(_Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Annotated[str, _ONE] | Annotated[list[_Part], _TO_FIRST_FLAW, _LIST], _ONE_OR_LIST
    ] = ""
    name: _Name | None = None
    tool_calls: Annotated[list[_ToolCall], _TO_FIRST_FLAW] = []
    tool_call_id: _Name = ""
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
        _KEYS.check(given)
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


class Chat(Generating):
    messages: Annotated[list[Message], Field(min_length=1), _TO_FIRST_FLAW, _limit_of("messages")]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    add_special_tokens: Literal[False] = False  # The template has written them.
    chat_template_kwargs: Annotated[dict[str, bool | int | str], _FEW_KEYS] = {}
    tools: Annotated[list[_Tool], _TO_FIRST_FLAW, _limit_of("tools")] = []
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


def _inputs(given: object) -> list[str | Tokens]:
    inputs: list[Any] = given if isinstance(given, list) else [given]
    if not inputs or not all(each and isinstance(each, str | Tokens) for each in inputs):
        raise ValueError("takes a text, a list of token ids, or a list of those, and none empty")
    return inputs


class Embedding(_Request):
    TOKENS_FIELD = "input"

    input: Annotated[list[str | Tokens], PlainValidator(_inputs), _limit_of("input")]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Count | None = None


class Tokenizing(_Request):
    model: _Name = ""
    prompt: str
    add_special_tokens: bool = True


def _ids(given: object) -> Tokens:
    if not isinstance(given, Tokens) and given != []:
        raise ValueError("takes a list of token ids")
    return given if isinstance(given, Tokens) else Tokens(b"[]")


class Detokenizing(_Request):
    TOKENS_FIELD = "tokens"

    model: _Name = ""
    tokens: Annotated[Tokens, PlainValidator(_ids)]


R = TypeVar("R", bound=_Request)
M = TypeVar("M", bound=BaseModel)


def parse(kind: type[R], body: bytes) -> R:
    """Parse and validate a body. Raises `BadRequest`."""
    return validated(kind, document_of(kind, body))


def document_of(kind: type[_Request], body: bytes) -> Any:
    """Parse a body within the limits of that kind of request. Raises `BadRequest`."""
    try:
        return json_limits.parse(body, kind.TOKENS_FIELD)
    except Excess as excess:
        field = excess.field
        is_limited = field in _LIMITS and field in kind.model_fields
        own_limit = f" {field} {_LIMITS[field]}." if is_limited else ""
        raise BadRequest(f"{excess}{own_limit}", field or None) from None
    except ValueError as error:
        raise BadRequest(f"The body is not JSON: {error}.") from None


def validated(kind: type[M], document: object, at: str = "") -> M:
    """Validate a body, or the part of one that is `at` that place. Raises `BadRequest`."""
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        flaws = error.errors(include_url=False, include_input=False)
    # A field that is missing may have been sent under another name.
    flaw = min(flaws, key=lambda each: each["type"] == "missing")
    place = [part for part in flaw["loc"] if part not in (_ONE.tag, _LIST.tag, "bool")]
    steps = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in place)
    param = (at + steps).removeprefix(".")[:199] or None
    if flaw["type"] == "model_type":  # Pydantic's words name one of our classes.
        raise BadRequest(f"{param or 'The body'} must be an object.", param)
    if flaw["type"] == "extra_forbidden":
        raise BadRequest(f"{param} is not supported. Leave it out.", param, "unsupported_parameter")
    if flaw["type"] == "value_error":
        raise BadRequest(f"{param or 'The body'} {flaw['ctx']['error']}.", param)
    raise BadRequest(f"{param or 'The body'}: {flaw['msg']}.", param)
