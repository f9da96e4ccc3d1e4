"""The requests' fields. One that cannot be honoured is refused, unless it asks for nothing."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from sidecar.openai.errors import BadRequest

MOST_CHOICES = 128

# Each with the values that ask for nothing, besides null.
_NOT_SUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "prediction": (),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "web_search_options": (),
    # Of a message. Clients send an assistant's back as they got it.
    "annotations": ([],),
    "refusal": (),
    "tool_call_id": (),
    "tool_calls": ([],),
}

_Count = Annotated[int, Field(ge=1, lt=2**31)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Text = Annotated[str, Field(min_length=1)]
_Tokens = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given

        def asks(key: str, value: object) -> bool:
            idle = _NOT_SUPPORTED.get(key, ())
            return not any(value == each and type(value) is type(each) for each in (None, *idle))

        return {key: value for key, value in given.items() if asks(key, value)}


class _Request(_Fields):
    model: str
    # These say who is calling, and do not bear on the answer.
    user: str = ""
    safety_identifier: str = ""
    metadata: dict[str, str] = {}


class Sampling(_Fields):
    """Under vLLM's names. What is not set is left to the model."""

    max_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: (
        _Text | Annotated[list[Annotated[_Text, Field(max_length=1024)]], Field(max_length=32)]
    ) = []
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    min_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    ignore_eos: bool | None = None

    def sampling(self) -> dict[str, Any]:
        given = self.model_dump(include=set(Sampling.model_fields), exclude_defaults=True)
        return given | ({"stop": [self.stop]} if isinstance(self.stop, str) else {})


class _StreamOptions(_Fields):
    include_usage: bool = False
    continuous_usage_stats: Literal[False] = False
    include_obfuscation: Literal[False] = False


class Generating(_Request, Sampling):
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    prompt_cache_key: str | None = None


class Completion(Generating):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=MOST_CHOICES)]
    echo: bool = False


class _TextPart(_Fields):
    type: Literal["text"]
    text: str


class Message(_Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart] = ""
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        named = {"name": self.name} if self.name else {}
        return {"role": self.role.replace("developer", "system"), "content": text, **named}


class Chat(Generating):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    chat_template_kwargs: dict[str, bool | int | str] = {}

    def sampling(self) -> dict[str, Any]:
        limit = self.max_completion_tokens
        return super().sampling() | ({"max_tokens": limit} if limit else {})


class Embedding(_Request):
    input: _Text | _Tokens | Annotated[list[_Text | _Tokens], Field(min_length=1, max_length=2048)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Count | None = None


R = TypeVar("R", bound=_Request)


def parse(kind: type[R], body: bytes) -> R:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        # Of the ways in which a value fails to be one of several types, the deepest says most.
        flaws = error.errors(include_url=False, include_input=False)
        flaw = max((f for f in flaws if f["loc"][:1] == flaws[0]["loc"][:1]), key=_depth)
    place = [part for part in flaw["loc"] if not _names_a_type(part)]
    param = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in place)[1:200] or None
    if flaw["type"] == "extra_forbidden":
        raise BadRequest(f"{param} is not supported. Leave it out.", param, "unsupported_parameter")
    raise BadRequest(f"{param or 'The body'}: {flaw['msg']}.", param)


def _depth(flaw: Any) -> int:
    return len(flaw["loc"])


def _names_a_type(part: str | int) -> bool:
    return isinstance(part, str) and (
        part in ("str", "int", "bool", "constrained-str") or "[" in part
    )
