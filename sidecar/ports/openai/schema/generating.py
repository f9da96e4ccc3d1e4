"""The fields that completions and chats share."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from sidecar.ports.openai.schema.fields import ChatFields, Request
from sidecar.ports.openai.schema.forms import Guided
from sidecar.ports.openai.schema.limits import MOST_CHOICES, limit_of
from sidecar.ports.openai.schema.values import (
    LIST,
    ONE,
    ONE_OR_LIST,
    Count,
    Name,
    Natural,
    Text,
    number,
    whole,
)

_Penalty = Annotated[float, number(-2, 2)]
_StopWord = Annotated[Text, Field(max_length=1024)]


def _biases(given: dict[str, float]) -> dict[str, float]:
    if not all(re.fullmatch("[0-9]{1,9}", token) for token in given):
        raise ValueError("must have token ids as its keys")
    return {token: bias for token, bias in given.items() if bias}


class Sampling(ChatFields):
    """The sampling fields, under vLLM's names. The model chooses those that are not set."""

    max_tokens: Count | None = None
    temperature: Annotated[float, number(0, 2)] | None = None
    top_p: Annotated[float, number(0, 1, above=True)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    seed: Annotated[int, whole(-(2**63), 2**63 - 1)] | None = None
    stop: Annotated[
        Annotated[_StopWord, ONE] | Annotated[list[_StopWord], LIST], ONE_OR_LIST, limit_of("stop")
    ] = Field(default=[])
    top_k: Annotated[int, whole(-1)] | None = None
    min_p: Annotated[float, number(0, 1)] | None = None
    repetition_penalty: Annotated[float, number(0, 1000, above=True)] | None = None
    min_tokens: Natural | None = None
    ignore_eos: bool | None = None
    logit_bias: Annotated[
        dict[str, Annotated[float, number(-100, 100)]],
        limit_of("logit_bias"),
        AfterValidator(_biases),
    ] = Field(default={})
    stop_token_ids: Annotated[list[Natural], limit_of("stop_token_ids")] = Field(default=[])
    allowed_token_ids: Annotated[list[Natural], limit_of("allowed_token_ids")] = Field(default=[])
    bad_words: Annotated[list[_StopWord], limit_of("bad_words")] = Field(default=[])
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True

    def sampling(self) -> dict[str, Any]:
        given = self.model_dump(include=set(Sampling.model_fields), exclude_defaults=True)
        return given | ({"stop": [self.stop]} if isinstance(self.stop, str) else {})


class _StreamOptions(ChatFields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # It only pads the events.


class Generating(Request, Sampling, Guided):
    n: Annotated[int, whole(1, MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    prompt_cache_key: Name | None = None
    # These do not bear on the answer.
    store: bool = False
    prediction: dict[str, Any] = Field(default={})
    prompt_cache_retention: str = ""
    prompt_cache_options: dict[str, Any] = Field(default={})

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens go with each logprob, or None if none is wanted."""
        return None

    def sampling(self) -> dict[str, Any]:
        wanted = {} if self.alternatives is None else {"logprobs": self.alternatives}
        return super().sampling() | wanted
