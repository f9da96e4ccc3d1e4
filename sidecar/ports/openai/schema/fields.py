"""The base of every request. An unsupported field is refused, unless it asks for nothing."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from sidecar.ports.openai.schema.limits import FEW_KEYS, KEYS
from sidecar.ports.openai.schema.values import Name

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


class Fields(BaseModel):
    """An object of a request. A null counts as a field that is left out."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        return cls._kept(given) if isinstance(given, dict) else given

    @classmethod
    def _kept(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in given.items() if value is not None}


class ChatFields(Fields):
    """On the routes other than `/v1/responses`, so does a field that asks for nothing."""

    @classmethod
    def _kept(cls, given: dict[str, Any]) -> dict[str, Any]:
        KEYS.check(given)

        def asks(key: str, value: object) -> bool:
            idle = _NOT_SUPPORTED.get(key, ())
            if key in _OF_OTHER_REQUESTS and key not in cls.model_fields:
                idle = _OF_OTHER_REQUESTS[key]
            return not any(value == v and type(value) is type(v) for v in (None, *idle))

        return {key: value for key, value in given.items() if asks(key, value)}


class Request(ChatFields):
    TOKENS_FIELD: ClassVar[str] = ""  # The one that may hold lists of token ids.

    model: Name
    # These do not bear on the answer.
    user: str = ""
    safety_identifier: str = ""
    metadata: Annotated[dict[str, Any], FEW_KEYS] = {}
    service_tier: str = ""
    request_id: str = ""
    priority: int = 0
