"""The requests that take texts or token ids: completions, embeddings and tokenizing."""

from typing import Annotated, Any, Literal, Self

from pydantic import PlainValidator, model_validator

from sidecar.ports.openai.errors import BadRequest
from sidecar.ports.openai.json_limits import Tokens
from sidecar.ports.openai.schema.fields import Request
from sidecar.ports.openai.schema.generating import Generating
from sidecar.ports.openai.schema.limits import limit_of
from sidecar.ports.openai.schema.values import Alternatives, Count, Name, Natural


def _prompts(given: object) -> list[str | Tokens]:
    prompts: list[Any] = given if isinstance(given, list) else [given]
    if not prompts or not all(isinstance(each, str | Tokens) for each in prompts):
        raise ValueError("takes a text, a list of token ids, or a list of those")
    return prompts


class Completion(Generating):
    TOKENS_FIELD = "prompt"

    prompt: Annotated[list[str | Tokens], PlainValidator(_prompts), limit_of("prompt")]
    max_tokens: Natural | None = None
    echo: bool = False
    logprobs: Alternatives | None = None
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


def _inputs(given: object) -> list[str | Tokens]:
    inputs: list[Any] = given if isinstance(given, list) else [given]
    if not inputs or not all(each and isinstance(each, str | Tokens) for each in inputs):
        raise ValueError("takes a text, a list of token ids, or a list of those, and none empty")
    return inputs


class Embedding(Request):
    TOKENS_FIELD = "input"

    input: Annotated[list[str | Tokens], PlainValidator(_inputs), limit_of("input")]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None


class Tokenizing(Request):
    model: Name = ""
    prompt: str
    add_special_tokens: bool = True


def _ids(given: object) -> Tokens:
    if not isinstance(given, Tokens) and given != []:
        raise ValueError("takes a list of token ids")
    return given if isinstance(given, Tokens) else Tokens(b"[]")


class Detokenizing(Request):
    TOKENS_FIELD = "tokens"

    model: Name = ""
    tokens: Annotated[Tokens, PlainValidator(_ids)]
