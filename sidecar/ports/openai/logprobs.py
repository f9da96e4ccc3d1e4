"""The log probabilities of a choice's tokens: as vLLM gives them, and as OpenAI reports them."""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import orjson

from sidecar.ports.rest.documents import Document

_LEAST = -9999.0  # JSON has no infinity. OpenAI and vLLM write this.


class Candidate(NamedTuple):
    text: str
    logprob: float


class Token(NamedTuple):
    chosen: Candidate
    likeliest: list[Candidate]  # In order. The chosen token is among them, however unlikely.


def read(output: bytes) -> tuple[Token, ...]:
    """Reads vLLM's output `logprobs`. Each position maps token ids to their figures, and the chosen
    token comes first. Raises ValueError for any other form."""
    try:
        positions = [list(map(_candidate, each.values())) for each in json.loads(output)]
        return tuple(Token(each[0], sorted(each, key=lambda c: -c.logprob)) for each in positions)
    except (TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(error) from None


def _candidate(given: Document) -> Candidate:
    text = (given["decoded_token"] or "").encode(errors="replace").decode()
    return Candidate(text, min(max(_LEAST, float(given["logprob"])), 0.0))


class UpToStop:
    """Leaves out the tokens of a stop word. vLLM cuts the word from the text, but reports them."""

    def __init__(self, stop_words: Sequence[str]) -> None:
        self._stop_words, self._held = stop_words, list[Token]()
        self._held_characters = max(map(len, stop_words), default=1) - 1
        self._begun = ""  # The start of a token, whose rest another copy will write.
        self._written = 0  # The characters of the present copy's tokens.

    def take_back(self, characters: int) -> None:
        """Forget the tokens of so many last characters, which have died with their copy."""
        characters, self._written = min(characters, self._written), 0
        at = _start_of_last(self._held, characters)
        lost, self._held = self._held[at:], self._held[:at]
        self._begun += "".join(token.chosen.text for token in lost)[:-characters]

    def add(self, tokens: Sequence[Token], finish_reason: str | None) -> tuple[Token, ...]:
        """Returns the tokens that can be sent. Like vLLM's text, they lag by a word's length."""
        self._written += sum(len(token.chosen.text) for token in tokens)
        if self._begun and tokens:
            (text, logprob), likeliest = tokens[0]
            tokens = Token(Candidate(self._begun + text, logprob), likeliest), *tokens[1:]
            self._begun = ""
        tokens, self._held = [*self._held, *tokens], []
        if not finish_reason:
            at = _start_of_last(tokens, self._held_characters)
            tokens, self._held = tokens[:at], tokens[at:]
        elif finish_reason == "stop" and tokens and self._stop_words:
            tail = tokens[_start_of_last(tokens[:-1], self._held_characters) :]
            text = "".join(token.chosen.text for token in tail)
            if found := [at for word in self._stop_words if (at := text.find(word)) >= 0]:
                cut = len(text) - min(found)
                while tokens and (cut := cut - len(tokens[-1].chosen.text)) >= 0:
                    tokens.pop()
        return tuple(tokens)


def _start_of_last(tokens: Sequence[Token], characters: int) -> int:
    """Returns the place of the first token that has some of so many last characters."""
    at = len(tokens)
    while at and characters > 0:
        at -= 1
        characters -= len(tokens[at].chosen.text)
    return at


class Report:
    """One choice's `logprobs`. Each token is kept as JSON, which takes far less memory."""

    def __init__(self, is_chat: bool, alternatives: int) -> None:
        self._is_chat, self._alternatives, self._offset = is_chat, alternatives, 0
        keys = (
            ("content",) if is_chat else ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        )
        self._lists: dict[str, list[bytes]] = {key: [] for key in keys}

    def add(self, tokens: Iterable[Token]) -> int:
        """Returns the bytes that they take."""
        size_bytes = 0
        for token in tokens:
            for items, value in zip(self._lists.values(), self._values(token), strict=True):
                items.append(orjson.dumps(value))
                size_bytes += len(items[-1])
        return size_bytes

    def take(self) -> Document:
        """Returns what was added since the last call, for `orjson` to write."""
        taken, self._lists = self._lists, {key: [] for key in self._lists}
        return {key: orjson.Fragment(b"[%b]" % b",".join(items)) for key, items in taken.items()}

    def _values(self, token: Token) -> tuple[object, ...]:
        chosen, top = token.chosen, token.likeliest[: self._alternatives]
        if self._is_chat:
            return (_for_chat(chosen) | {"top_logprobs": list(map(_for_chat, top))},)
        by_text: dict[str, float] = {}
        for text, logprob in (*top, chosen):
            by_text.setdefault(text, logprob)
        offset, self._offset = self._offset, self._offset + len(chosen.text)
        return chosen.text, chosen.logprob, by_text, offset


def _for_chat(candidate: Candidate) -> Document:
    text, logprob = candidate
    return {"token": text, "logprob": logprob, "bytes": list(text.encode())}
