"""Builds a response's items from the pieces of the answer, and reports each step as an event.

One item is open at a time. It ends when the answer goes on with something else.
"""

import secrets
from collections.abc import Iterable

from sidecar.ports.openai.answers import CallDelta, Delta
from sidecar.ports.rest.documents import Document

Event = tuple[str, Document]  # Its type, without "response.", and its own fields.

_MESSAGE, _REASONING, _CALL = "message", "reasoning", "function_call"
_ID_PREFIXES = {_MESSAGE: "msg", _REASONING: "rs", _CALL: "fc"}
_TEXT_NAMES = {
    _MESSAGE: "output_text",
    _REASONING: "reasoning_text",
    _CALL: "function_call_arguments",
}


class _Item:
    def __init__(self, kind: str, index: int, **fields: object) -> None:
        item_id = f"{_ID_PREFIXES[kind]}_{secrets.token_hex(24)}"
        self.kind, self._index, self._head = kind, index, {"id": item_id, "type": kind, **fields}
        self._place: Document = {"item_id": item_id, "output_index": index}
        self._place |= {} if kind == _CALL else {"content_index": 0}
        self._pieces: list[str] = []

    def begin(self) -> list[Event]:
        empty: Document = {"arguments": ""} if self.kind == _CALL else {"content": []}
        added = self._event("output_item.added", self._head | empty | {"status": "in_progress"})
        if self.kind == _CALL:
            return [added]
        return [added, ("content_part.added", self._place | {"part": self._part("")})]

    def add(self, text: str) -> Event:
        self._pieces.append(text)
        logprobs: Document = {"logprobs": []} if self.kind == _MESSAGE else {}
        return f"{_TEXT_NAMES[self.kind]}.delta", {**self._place, "delta": text, **logprobs}

    def end(self, status: str) -> tuple[Document, list[Event]]:
        """Returns the finished item, and the events that report it."""
        text, done = "".join(self._pieces), f"{_TEXT_NAMES[self.kind]}.done"
        if self.kind == _CALL:
            item = self._head | {"arguments": text, "status": status}
            events = [(done, self._place | {"arguments": text})]
        else:
            part = self._part(text)
            item = self._head | {"content": [part], "status": status}
            whole = {key: part[key] for key in ("text", "logprobs") if key in part}
            events = [
                (done, self._place | whole),
                ("content_part.done", self._place | {"part": part}),
            ]
        return item, [*events, self._event("output_item.done", item)]

    def _part(self, text: str) -> Document:
        part: Document = {"type": _TEXT_NAMES[self.kind], "text": text}
        return part | ({"annotations": [], "logprobs": []} if self.kind == _MESSAGE else {})

    def _event(self, name: str, item: Document) -> Event:
        return name, {"output_index": self._index, "item": item}


class Output:
    def __init__(self) -> None:
        self.items: list[Document] = []  # Those that have ended.
        self.size_bytes = 0  # About what they and the open one take as JSON.
        self._open: _Item | None = None
        self._events: list[Event] = []
        # White space around calls is no message: clients would parse it as the structured answer.
        self._blank: list[str] = []
        self._has_answered = False  # It has a message or a call.

    def add(self, deltas: Iterable[Delta]) -> list[Event]:
        for delta in deltas:
            if delta.reasoning:
                self._write(_REASONING, delta.reasoning, summary=[])
            if delta.text:
                self._add_text(delta.text)
            for call in delta.calls:
                self._add_call(call)
            self.size_bytes += len(delta.reasoning) + len(delta.text)
        return self._taken()

    def end(self, status: str) -> list[Event]:
        """Ends the open item, which is incomplete unless the response's `status` is completed."""
        if not self._has_answered and (self._blank or status == "completed"):
            self._write(_MESSAGE, "".join(self._blank), role="assistant")
        self._close("completed" if status == "completed" else "incomplete")
        return self._taken()

    def _add_text(self, text: str) -> None:
        if self._is_in(_MESSAGE) or not text.isspace():
            self._write(_MESSAGE, "".join((*self._blank, text)), role="assistant")
            self._blank.clear()
        else:
            self._blank.append(text)

    def _add_call(self, call: CallDelta) -> None:
        if call.name:
            self._close("completed")
            self._blank.clear()
        self._write(_CALL, call.arguments, call_id=call.id, name=call.name)
        self.size_bytes += len(call.id) + len(call.name) + len(call.arguments)

    def _write(self, kind: str, text: str, **fields: object) -> None:
        """Adds to the open item if it is of that kind, or else begins one with these fields."""
        if not (item := self._open) or item.kind != kind:
            self._close("completed")
            item = self._open = _Item(kind, len(self.items), **fields)
            self._events += item.begin()
            self._has_answered |= kind != _REASONING
        if text:
            self._events.append(item.add(text))

    def _close(self, status: str) -> None:
        if self._open:
            item, events = self._open.end(status)
            self.items.append(item)
            self._events += events
            self._open = None

    def _is_in(self, kind: str) -> bool:
        return self._open is not None and self._open.kind == kind

    def _taken(self) -> list[Event]:
        events, self._events = self._events, []
        return events
