"""The forms that a caller can demand of an answer."""

from typing import Literal, NamedTuple, Self

import orjson

from mesh import humanize
from sidecar.ports.openai.errors import BadRequest

_MOST_BYTES = 256 * 1024  # Each choice holds a copy, and an engine compiles it.

Kind = Literal["json_object", "json", "regex", "choice", "grammar", "structural_tag"]


class Guide(NamedTuple):
    """A form to which the backend's guided decoding must keep an answer."""

    kind: Kind  # As vLLM calls it. `json` is a JSON schema, and `json_object` is any JSON object.
    text: str  # The schema or the list of choices as JSON, or else the pattern or the grammar.
    field: str  # The request's field that asks for it, which errors name.

    @classmethod
    def of(cls, kind: Kind, value: object, field: str) -> Self:
        """Takes a text, or a value to write as JSON. Raises `BadRequest` if that is too long."""
        encoded = value.encode() if isinstance(value, str) else orjson.dumps(value)
        if len(encoded) > _MOST_BYTES:
            raise BadRequest(f"{field} may have at most {humanize.size(_MOST_BYTES)}.", field)
        return cls(kind, encoded.decode(), field)
