"""One item of a response's output, and the events that report it as it grows."""

import secrets
from collections.abc import Sequence

import orjson

from sidecar.ports.openai.logprobs import Candidate, Token
from sidecar.ports.rest.documents import Document

Event = tuple[str, Document]  # Its type, without "response.", and its own fields.

MESSAGE, REASONING, CALL = "message", "reasoning", "function_call"
_ID_PREFIXES = {MESSAGE: "msg", REASONING: "rs", CALL: "fc"}
_TEXT_NAMES = {MESSAGE: "output_text", REASONING: "reasoning_text", CALL: "function_call_arguments"}


class Item:
    def __init__(self, kind: str, index: int, alternatives: int, **fields: object) -> None:
        """A message's logprobs each have so many `alternatives`."""
        item_id = f"{_ID_PREFIXES[kind]}_{secrets.token_hex(24)}"
        self.kind, self._index, self._head = kind, index, {"id": item_id, "type": kind, **fields}
        self._place: Document = {"item_id": item_id, "output_index": index}
        self._place |= {} if kind == CALL else {"content_index": 0}
        self._alternatives, self._pieces = alternatives, list[str]()
        # Each token is kept as JSON, which takes far less memory. Only a part's have `bytes`.
        self._for_part: list[bytes] = []
        self._for_events: list[bytes] = []
        self.size_bytes = len(orjson.dumps(self._head))  # About what it takes as JSON.

    def begin(self) -> list[Event]:
        empty: Document = {"arguments": ""} if self.kind == CALL else {"content": []}
        added = self._event("output_item.added", self._head | empty | {"status": "in_progress"})
        if self.kind == CALL:
            return [added]
        return [added, ("content_part.added", self._place | {"part": self._part("")})]

    def add(self, text: str, tokens: Sequence[Token]) -> Event:
        self._pieces.append(text)
        self.size_bytes += len(text)
        fields = self._place | {"delta": text}
        if self.kind == MESSAGE:
            fields["logprobs"] = [self._add_token(token) for token in tokens]
        return f"{_TEXT_NAMES[self.kind]}.delta", fields

    def end(self, status: str) -> tuple[Document, list[Event]]:
        """Returns the finished item, and the events that report it."""
        text, done = "".join(self._pieces), f"{_TEXT_NAMES[self.kind]}.done"
        if self.kind == CALL:
            item = self._head | {"arguments": text, "status": status}
            events = [(done, self._place | {"arguments": text})]
        else:
            part = self._part(text)
            item = self._head | {"content": [part], "status": status}
            logprobs = {"logprobs": _list_of(self._for_events)} if self.kind == MESSAGE else {}
            events = [
                (done, self._place | {"text": text} | logprobs),
                ("content_part.done", self._place | {"part": part}),
            ]
        return item, [*events, self._event("output_item.done", item)]

    def _add_token(self, token: Token) -> orjson.Fragment:
        for written, has_bytes in ((self._for_part, True), (self._for_events, False)):
            top = [_described(each, has_bytes) for each in token.likeliest[: self._alternatives]]
            written.append(
                orjson.dumps(_described(token.chosen, has_bytes) | {"top_logprobs": top})
            )
            self.size_bytes += len(written[-1])
        return orjson.Fragment(self._for_events[-1])

    def _part(self, text: str) -> Document:
        part: Document = {"type": _TEXT_NAMES[self.kind], "text": text}
        if self.kind == MESSAGE:
            part |= {"annotations": [], "logprobs": _list_of(self._for_part)}
        return part

    def _event(self, name: str, item: Document) -> Event:
        return name, {"output_index": self._index, "item": item}


def _described(candidate: Candidate, has_bytes: bool) -> Document:
    described: Document = {"token": candidate.text, "logprob": candidate.logprob}
    return described | ({"bytes": list(candidate.text.encode())} if has_bytes else {})


def _list_of(written: list[bytes]) -> orjson.Fragment:
    return orjson.Fragment(b"[%b]" % b",".join(written))
