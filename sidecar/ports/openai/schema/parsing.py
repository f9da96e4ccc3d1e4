"""Turns a body into a request, and its first flaw into an error that names the field."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from sidecar.ports.openai import json_limits
from sidecar.ports.openai.errors import BadRequest
from sidecar.ports.openai.json_limits import Excess
from sidecar.ports.openai.schema.fields import Request
from sidecar.ports.openai.schema.limits import LIMITS
from sidecar.ports.openai.schema.values import LIST, ONE

R = TypeVar("R", bound=Request)
M = TypeVar("M", bound=BaseModel)


def parse(kind: type[R], body: bytes) -> R:
    """Parse and validate a body. Raises `BadRequest`."""
    return validated(kind, document_of(kind, body))


def document_of(kind: type[Request], body: bytes) -> Any:
    """Parse a body within the limits of that kind of request. Raises `BadRequest`."""
    try:
        return json_limits.parse(body, kind.TOKENS_FIELD)
    except Excess as excess:
        field = excess.field
        is_limited = field in LIMITS and field in kind.model_fields
        own_limit = f" {field} {LIMITS[field]}." if is_limited else ""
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
    place = [part for part in flaw["loc"] if part not in (ONE.tag, LIST.tag, "bool")]
    steps = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in place)
    param = (at + steps).removeprefix(".")[:199] or None
    if flaw["type"] == "model_type":  # Pydantic's words name one of our classes.
        raise BadRequest(f"{param or 'The body'} must be an object.", param)
    if flaw["type"] == "extra_forbidden":
        raise BadRequest(f"{param} is not supported. Leave it out.", param, "unsupported_parameter")
    if flaw["type"] == "value_error":
        raise BadRequest(f"{param or 'The body'} {flaw['ctx']['error']}.", param)
    raise BadRequest(f"{param or 'The body'}: {flaw['msg']}.", param)
