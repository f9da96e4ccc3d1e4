"""Numbers the events of a streamed response, and writes them as server-sent events."""

from collections.abc import Iterable, Iterator
from itertools import count

import orjson

from sidecar.ports.openai.responses.items import Event
from sidecar.ports.openai.responses.output import Output
from sidecar.ports.openai.responses.response import Response, Written
from sidecar.ports.rest.documents import Document


class Events:
    """Each event is written only when it is asked for, as one may repeat a long text."""

    def __init__(self, response: Response) -> None:
        self._response, self._numbers = response, count()

    def opening(self) -> Iterator[bytes]:
        for name in ("created", "in_progress"):
            yield from self._of_response(name, self._response.begun())

    def of(self, events: Iterable[Event]) -> Iterator[bytes]:
        return (self._written(f"response.{name}", fields) for name, fields in events)

    def closing(self, output: Output) -> Iterator[bytes]:
        response = self._response
        events = output.end(response.status)
        if response.error:  # Clients would run a call, or parse a text, that is reported as done.
            yield self._written("error", response.error | {"param": None})
        else:
            yield from self.of(events)
        yield from self._of_response(response.status, response.ended(output))

    def _of_response(self, name: str, response: Written) -> tuple[bytes, ...]:
        start, _, end = self._written(f"response.{name}", {"response": None}).rpartition(b"null")
        return start + response[0], response[1], end

    def _written(self, kind: str, fields: Document) -> bytes:
        event = {"type": kind, "sequence_number": next(self._numbers), **fields}
        return b"event: %b\ndata: %b\n\n" % (kind.encode(), orjson.dumps(event))
