"""What the parts of a request share: their validation, and the names that errors give them."""

import re
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from sidecar.ports.openai.errors import BadRequest

# Within a sentence, "messages" alone is a plain word.
_PLACE = re.compile(r"(?<![\w./-])(?:^|(?!messages(?!\[)))\w+(?:\[\d+]|\.\w+){0,8}")
_STEP = re.compile(r"[.\[]|$")


class Fields(BaseModel):
    """An object of the request. A null counts as a field that is left out."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class Names(dict[str, str]):
    """Maps each place in the chat, such as `messages[2]`, to the place that it was made from."""

    def own(self, place: str) -> str:
        ends = [step.start() for step in _STEP.finditer(place)]
        known = next((place[:end] for end in reversed(ends) if place[:end] in self), "")
        return self.get(known, "") + place[len(known) :]

    def restated(self, error: BadRequest) -> BadRequest:
        """Returns an error about the chat as one about the request that the caller sent."""
        message = _PLACE.sub(lambda place: self.own(place[0]), str(error))
        return type(error)(message, error.param and self.own(error.param), error.name)


def not_supported(place: str, kind: object, way_out: str) -> BadRequest:
    message = f"{place} has the type {str(kind)[:100]}, which is not supported. {way_out}"
    return BadRequest(message, f"{place}.type", "unsupported_value")
