"""The names that errors give to the parts of a request."""

import re

from sidecar.ports.openai.errors import BadRequest

# Within a sentence, "messages" alone is a plain word.
_PLACE = re.compile(r"(?<![\w./-])(?:^|(?!messages(?!\[)))\w+(?:\[\d+]|\.\w+){0,8}")
_STEP = re.compile(r"[.\[]|$")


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
