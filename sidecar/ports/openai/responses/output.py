"""Divides the pieces of an answer into a response's items.

One item is open at a time. It ends when the answer goes on with something else.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from sidecar.ports.openai.answers import CallDelta, Delta
from sidecar.ports.openai.logprobs import Token
from sidecar.ports.openai.responses.items import CALL, MESSAGE, REASONING, Event, Item
from sidecar.ports.rest.documents import Document

_LOGPROB_BYTES = 100


class Output:
    def __init__(self, alternatives: int) -> None:
        self.items: list[Document] = []  # Those that have ended.
        self._alternatives, self._ended_bytes = alternatives, 0
        self._open: Item | None = None
        self._events: list[Event] = []
        # White space around calls is no message: clients would parse it as the structured answer.
        self._blank: list[str] = []
        self._tokens: list[Token] = []  # They have come since the last text.
        self._has_answered = False  # It has a message or a call.

    @property
    def size_bytes(self) -> int:
        waiting_bytes = len(self._blank) + self.bytes_of(len(self._tokens))
        return self._ended_bytes + waiting_bytes + (self._open.size_bytes if self._open else 0)

    def bytes_of(self, tokens: int) -> int:
        """Returns about what the logprobs of so many tokens take."""
        return tokens * (self._alternatives + 1) * _LOGPROB_BYTES

    def add(self, deltas: Iterable[Delta]) -> list[Event]:
        for delta in deltas:
            if delta.reasoning:
                self._write(REASONING, delta.reasoning, summary=[])
            self._tokens += delta.logprobs
            if delta.text and (self._is_in(MESSAGE) or not delta.text.isspace()):
                self._add_text(delta.text, precedes_call=bool(delta.calls))
            else:
                self._blank += delta.text
            for call in delta.calls:
                self._add_call(call)
        return self._taken()

    def end(self, status: str) -> list[Event]:
        """Ends the open item, which is incomplete unless the response's `status` is completed."""
        is_empty = not self._has_answered and (self._blank or status == "completed")
        if is_empty or self._is_in(MESSAGE):
            self._add_text("", precedes_call=False)
        self._close("completed" if status == "completed" else "incomplete")
        return self._taken()

    def _add_text(self, text: str, precedes_call: bool) -> None:
        text, tokens = "".join((*self._blank, text)), self._tokens
        if precedes_call or (self._open and self._open.kind != MESSAGE):
            tokens = _that_wrote(text, tokens)
        self._write(MESSAGE, text, tokens, role="assistant")
        self._blank.clear()
        self._tokens.clear()

    def _add_call(self, call: CallDelta) -> None:
        if call.name:
            self._close("completed")
            self._blank.clear()
        self._write(CALL, call.arguments, call_id=call.id, name=call.name)

    def _write(self, kind: str, text: str, tokens: Sequence[Token] = (), **fields: object) -> None:
        """Adds to the open item if it is of that kind, or else begins one with these fields."""
        if not (item := self._open) or item.kind != kind:
            self._close("completed")
            item = self._open = Item(kind, len(self.items), self._alternatives, **fields)
            self._events += item.begin()
            self._has_answered |= kind != REASONING
        if text or tokens:
            self._events.append(item.add(text, tokens))

    def _close(self, status: str) -> None:
        if self._open:
            item, events = self._open.end(status)
            self.items.append(item)
            self._events += events
            self._ended_bytes, self._open = self._ended_bytes + self._open.size_bytes, None

    def _is_in(self, kind: str) -> bool:
        return self._open is not None and self._open.kind == kind

    def _taken(self) -> list[Event]:
        events, self._events = self._events, []
        return events


def _that_wrote(text: str, tokens: list[Token]) -> list[Token]:
    """The other tokens wrote reasoning, calls or markers. If the tokens do not spell the text, as
    when they split a character, it is taken to be their end."""
    spelled = "".join(token.chosen.text for token in tokens)
    if (start := spelled.rfind(text)) < 0:
        start = len(spelled) - len(text)
    ends = accumulate(len(token.chosen.text) for token in tokens)
    return [
        token
        for token, end in zip(tokens, ends, strict=True)
        if start < end < start + len(text) + len(token.chosen.text)
    ]
