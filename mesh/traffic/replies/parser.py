"""Runs transformers' `ResponseParser` on a stretch of a reply. It keeps nothing between stretches.

Only a template's process imports this, as the patterns may be a model's own.
"""

import json
from functools import lru_cache
from typing import Any
from xml.sax.saxutils import unescape

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.content_parsers import TYPED_STRUCTURED_PARSERS
from transformers.utils.chat_parsing.response_templates import load_response_template

from mesh.traffic.replies.formats import Json, Kind
from mesh.traffic.replies.reader import Job, Parsed, Piece

_Events = list[Json]


@lru_cache(maxsize=64)
def _loaded(template: str) -> Any:
    return load_response_template(json.loads(template))


def parse(job: Job) -> Parsed:
    """Raises ValueError if the template has a mistake."""
    parser = _Parser(job)
    parser.feed(job.text)
    if job.is_last:
        parser.finalize()
        parser.pass_on_rest()
    return parser.outcome(len(job.before))


def reply_in(prompt_end: str, template: str) -> str:
    """Returns the start of the reply, if the chat template has written one into the prompt."""
    reply: str = _loaded(template).truncate_past_last_anchor(prompt_end)
    return reply if len(reply) < len(prompt_end) else ""


class _Parser(ResponseParser):
    """The library's events do not say where a region lies, and it raises an error for one that does
    not parse. Both are needed to give such a region back as text, so this extends its steps."""

    def __init__(self, job: Job) -> None:
        super().__init__(_loaded(job.template), prefix="", tools=list(job.tools))
        self._kinds = job.kinds
        self._pieces: list[Piece] = []
        self._buffer, self._pos = job.before, len(job.before)
        self._current, self._opened = str(job.region), bool(job.region)
        self._opened_at = self._body_at = self._pos

    def pass_on_rest(self) -> None:
        """The library stops early at a closing pattern that matches no characters."""
        if self._pos < len(self._buffer):
            self._accumulate([], self._buffer[self._pos :])

    def outcome(self, skipped: int) -> Parsed:
        """A call that is still open is left unread, and is parsed again from its start."""
        number = int(self._current or 0)
        if self._kind() == Kind.CALLS:
            return Parsed(self._pieces, self._opened_at - skipped, 0, number)
        return Parsed(self._pieces, self._pos - skipped, number, 0)

    def _field(self) -> Any:
        return self._spec.fields[str(self._current)]

    def _kind(self) -> str:
        return self._kinds[int(self._current or 0)]

    def _accumulate(self, events: _Events, text: str) -> None:
        if self._kind() == Kind.CALLS:
            super()._accumulate(events, text)
        else:
            self._pieces.append((self._kind(), text, ""))

    def _can_grow(self, kind: str, field: Any, m: Any) -> bool:
        r"""The library tries a match again from its start, which fails if it ends in `\K`."""
        if m.re.pattern.endswith(r"\K"):
            return False
        return super()._can_grow(kind, field, m)

    def _open_explicit(self, events: _Events, field: Any, m: Any) -> None:
        super()._open_explicit(events, field, m)
        self._opened_at, self._body_at = m.span()
        self._pieces.append((Kind.MARKUP.value, "", ""))
        if self._kind() == Kind.MARKUP:
            self._reset_to_implicit()

    def _close_current(self, events: _Events) -> None:
        if self._kind() == Kind.CALLS:
            try:
                self._check_whole()
                is_xml = self._field().content == "xml-inline"
                super()._close_current(events)
                self._pieces += _calls_in(events[-1]["value"], is_xml)
            except (ValueError, KeyError, TypeError, RecursionError):
                self._pieces.append(
                    (Kind.TEXT.value, self._buffer[self._opened_at : self._pos], "")
                )
        self._reset_to_implicit()

    def _check_whole(self) -> None:
        """JSON shows by itself whether it was cut off. Tags and lines need their closing marker."""
        field = self._field()
        is_unclosed = field.close_re and self._body_at + len(self._body) == len(self._buffer)
        if is_unclosed and field.content not in TYPED_STRUCTURED_PARSERS:
            raise ValueError("The call is cut off.")


def _calls_in(value: object, is_xml: bool) -> list[Piece]:
    match value:
        case [_, *_]:
            return [call for each in value for call in _calls_in(each, is_xml)]
        case {"function": dict(function)}:
            return _calls_in(function, is_xml)
        case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
            arguments = json.loads(given) if isinstance(given, str) else given
            if name.isprintable() and name and isinstance(arguments, dict):
                if is_xml:  # A key may be an attribute, in which some characters are escaped.
                    arguments = {unescape(k, {"&quot;": '"'}): v for k, v in arguments.items()}
                text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                # Half of a surrogate pair stays an escape, as UTF-8 cannot hold it.
                return [(Kind.CALLS.value, text.encode(errors="backslashreplace").decode(), name)]
    raise ValueError("This is no call.")
