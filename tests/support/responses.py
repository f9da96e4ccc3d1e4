"""Checks the Responses API's documents against the types of OpenAI's own client."""

import json

from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)
# OpenAI's responses have the first, though its client's type does not. The second is our own.
_UNTYPED = {"store", "estimated"}


def response_of(body):
    """Unlike the client, this takes no missing field, no other type and no unknown key."""
    return _without_extras(Response.model_validate_json(body, strict=True))


def events_of(body):
    """Also checks their names and numbers, and that the client's stream helper can follow them."""
    events, state = [], ResponseStreamState(input_tools=omit, text_format=omit)
    *blocks, rest = body.decode().split("\n\n")
    assert not rest
    for number, block in enumerate(blocks):
        name, data = block.split("\n")
        event = _EVENT.validate_python(json.loads(data.removeprefix("data: ")), strict=True)
        assert (name, event.sequence_number) == (f"event: {event.type}", number)
        state.handle_event(_without_extras(event).model_copy(deep=True))
        events.append(event)
    return events


def outline_of(response):
    """Each item's type, status and text."""
    return [
        (item.type, item.status, getattr(item, "arguments", None) or item.content[0].text)
        for item in response.output
    ]


def _without_extras(value):
    if isinstance(value, BaseModel):
        assert value.model_extra.keys() <= _UNTYPED, value
        _without_extras([each for _, each in value])
    elif isinstance(value, list):
        for each in value:
            _without_extras(each)
    return value
