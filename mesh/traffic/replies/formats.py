"""The format of a reply: a `response_template` of transformers, and the markers that it waits for.

A template's regular expressions may come from a model, so they run only in a process that can be
stopped. Each region therefore also lists literal markers, and text without one needs no parser.
"""

import json
import re
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

Json = dict[str, Any]

_ANYWHERE = ("",)  # The markers of a pattern that may begin with any character.
_MOST_MARKERS = 64
_MARKER_CHARACTERS = 32
_PATTERN_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|.", re.DOTALL)
_LEADING_SPACE = re.compile(r"(?:\\[sn]|[ \n])[*?]")
_LEADING_LITERAL = re.compile(r"(?:(?:\\[^\w]|\\n|[^\\.^$*+?{}\[\]|()])(?![*?{]))*", re.DOTALL)


class Kind(StrEnum):
    TEXT = "text"
    REASONING = "reasoning"
    CALLS = "calls"
    MARKUP = "markup"  # A marker that only frames other regions, and is left out.


class Region(NamedTuple):
    """One field of a response template."""

    kind: Kind
    field: Json
    opens: tuple[str, ...] = ()  # It cannot open unless one of these begins there.
    closes: tuple[str, ...] = ()  # It closes at one of these, or at the end of the reply.
    opens_first: tuple[str, ...] = ()  # Like `opens`, but only before any text.
    needs_tools: bool = False  # It is plain text in a chat without tools.


class Format(NamedTuple):
    regions: tuple[Region, ...]  # The first has no opener, and takes what lies between the others.
    end_tokens: tuple[str, ...] = ()
    anchor: Json | None = None  # Where the reply starts in a prompt, if the template says so.

    def has(self, kind: Kind) -> bool:
        return any(region.kind is kind for region in self.regions)

    def without_tools(self) -> "Format":
        return self._replace(regions=tuple(each for each in self.regions if not each.needs_tools))

    def markers(self) -> Iterator[str]:
        for region in self.regions:
            yield from (*region.opens, *region.opens_first, *region.closes)

    def needs_special_tokens(self, special_tokens: Sequence[str]) -> bool:
        """Whether a reply has to keep its special tokens. The tokenizer's files may not list them
        all, so only a reply whose markers are `<think>` and its end can do without."""
        markers = set(self.markers())
        return not markers <= {"<think>", "</think>"} or not markers.isdisjoint(special_tokens)

    def template(self) -> str:
        """Returns the template as JSON. Each field is named by its region's number."""
        fields = {str(number): region.field for number, region in enumerate(self.regions)}
        return json.dumps({"fields": fields, **(self.anchor or {"start_anchor_pattern": r"\Z"})})

    def opened_by(self, prompt_end: str) -> int:
        """Returns the number of the region of reasoning that the prompt has just opened, or 0."""
        for number, region in enumerate(self.regions):
            if region.kind is Kind.REASONING:
                if prompt_end.rstrip().endswith(region.opens_first):
                    return number
        return 0


PLAIN = Region(Kind.TEXT, {})
_KINDS = dict.fromkeys(("thinking", "reasoning", "reasoning_content"), Kind.REASONING) | {
    "tool_calls": Kind.CALLS
}


def of_template(template: object) -> Format:
    """Reads a model's own template. A field that OpenAI's messages lack counts as text. Raises
    ValueError if the template has the wrong shape; the parser finds its other mistakes."""
    fields = template.get("fields") if isinstance(template, dict) else None
    if not (isinstance(template, dict) and isinstance(fields, dict) and fields):
        raise ValueError("has no fields")
    rest, regions = PLAIN, []
    for name, field in fields.items():
        if not isinstance(field, dict):
            raise ValueError(f"has a field that is no object: {name[:100]}")
        kind, field = _KINDS.get(name, Kind.TEXT), field | {"optional": True}
        opens, closes = _markers(field, "open"), _markers(field, "close")
        region = Region(kind, field, opens, closes, needs_tools=kind is Kind.CALLS)
        if opens:
            regions.append(region)
        elif kind is Kind.CALLS:
            raise ValueError("gives its tool_calls no open or open_pattern")
        else:
            rest = region
    anchor = {key: value for key, value in template.items() if key.startswith("start_anchor")}
    made = Format((rest, *regions), anchor=anchor or None)
    if len(list(made.markers())) > _MOST_MARKERS:
        raise ValueError(f"has more than {_MOST_MARKERS} markers")
    return made


def _markers(field: Json, side: str) -> tuple[str, ...]:
    if isinstance(pattern := field.get(f"{side}_pattern"), str):
        starts = [_literal_start(each) for each in _alternatives(pattern)]
    else:
        given = field.get(side, [])
        starts = [str(each) for each in (given if isinstance(given, list) else [given])]
    return tuple(each[:_MARKER_CHARACTERS] for each in starts) if all(starts) else _ANYWHERE


def _alternatives(pattern: str) -> Iterator[str]:
    start = depth = 0
    for token in _PATTERN_TOKEN.finditer(pattern):
        depth += (token[0] == "(") - (token[0] == ")")
        if token[0] == "|" and not depth:
            yield pattern[start : token.start()]
            start = token.end()
    yield pattern[start:]


def _literal_start(pattern: str) -> str:
    """Returns the text with which every match begins, apart from optional white space."""
    space = _LEADING_SPACE.match(pattern)
    literal = _LEADING_LITERAL.match(pattern, space.end() if space else 0)
    assert literal
    return re.sub(r"\\(.)", lambda m: "\n" if m[1] == "n" else m[1], literal[0], flags=re.DOTALL)
