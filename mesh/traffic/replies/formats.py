"""The format of a reply: a `response_template` of transformers, and the markers that it waits for.

A template's regular expressions may come from a model, so they run only in a process that can be
stopped. Each region therefore also lists literal markers, and text without one needs no parser.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

Json = dict[str, Any]

LONGEST_TOKEN = 64  # In characters.

_ANYWHERE = ("",)  # The markers of a pattern that may begin with any character.
_MOST_MARKERS = 64
_MARKER_CHARACTERS = 32
_MOST_CHARACTERS = 2**15
_DEEPEST = 2
_PATTERN_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]?|.", re.DOTALL)
_LEADING_SPACE = re.compile(r"\A(?:\\[sn]|[ \n])[*?]")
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


@dataclass(frozen=True)
class Format:
    regions: tuple[Region, ...]  # The first has no opener, and takes what lies between the others.
    end_tokens: tuple[str, ...] = ()
    anchor: Json | None = None  # Where a reply starts in a prompt. A family needs none.
    # The end token with which its calls close. An engine leaves that out, so the reader adds it.
    closing_token: str = ""

    def has(self, kind: Kind) -> bool:
        return any(region.kind is kind for region in self.regions)

    def without_tools(self) -> "Format":
        return replace(self, regions=tuple(each for each in self.regions if not each.needs_tools))

    def markers(self) -> Iterator[str]:
        for region in self.regions:
            yield from (*region.opens, *region.opens_first, *region.closes)

    def needs_special_tokens(self, special_tokens: Sequence[str]) -> bool:
        """Whether a reply has to keep its special tokens. The tokenizer's files may not list them
        all, so only a reply whose markers are `<think>` and its end can do without."""
        markers = set(self.markers())
        return not markers <= {"<think>", "</think>"} or not markers.isdisjoint(special_tokens)

    def is_lost_without(self, special_tokens: Sequence[str]) -> bool:
        """Whether no call can be recognised in a reply that lacks its special tokens."""
        calls = (each for each in self.regions if each.kind is Kind.CALLS)
        markers = [marker for each in calls for marker in each.opens + each.opens_first]
        return all(any(token in marker for token in special_tokens) for marker in markers)

    @cached_property
    def template(self) -> str:
        """It is JSON. Each field is named by its region's number."""
        fields = {str(number): region.field for number, region in enumerate(self.regions)}
        anchor = {"start_anchor_pattern": r"\Z"} if self.anchor is None else self.anchor
        return json.dumps({"fields": fields, **anchor})

    def opened_by(self, prompt_end: str) -> int:
        """Returns the number of the region of reasoning that the prompt has just opened, or 0."""
        for number, region in enumerate(self.regions):
            if region.kind is Kind.REASONING:
                if prompt_end.rstrip().endswith(region.opens_first):
                    return number
        return 0


PLAIN = Region(Kind.TEXT, {})
TEXT = Format((PLAIN,))
_KINDS = dict.fromkeys(("thinking", "reasoning", "reasoning_content"), Kind.REASONING) | {
    "tool_calls": Kind.CALLS
}


def of_template(source: str, end_token: str) -> Format:
    """Reads a model's own template. A field that OpenAI's messages lack counts as text. Raises
    ValueError if the template has the wrong shape; the parser finds its other mistakes."""
    if len(source) > _MOST_CHARACTERS:
        raise ValueError(f"has more than {_MOST_CHARACTERS:,} characters")
    template = json.loads(source)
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
    if rest is PLAIN and (starts := _markers(anchor, "start_anchor")):
        # The library drops all that lies between the fields. Here only the start of a turn is.
        opening = {key.replace("start_anchor", "open"): value for key, value in anchor.items()}
        regions.append(Region(Kind.MARKUP, opening, starts))
    calls = [each.field for each in regions if each.kind is Kind.CALLS]
    closing = "".join(str(f.get("close") or f.get("close_pattern")) for f in calls)
    closing_token = end_token if end_token in closing.replace("\\", "") else ""
    made = Format((rest, *regions), anchor=anchor, closing_token=closing_token)
    if len(list(made.markers())) > _MOST_MARKERS:
        raise ValueError(f"has more than {_MOST_MARKERS} markers")
    return made


def _markers(field: Json, side: str) -> tuple[str, ...]:
    if isinstance(pattern := field.get(f"{side}_pattern"), str):
        starts = list(_literal_starts(pattern))
    else:
        given = field.get(side, [])
        starts = [str(each) for each in (given if isinstance(given, list) else [given])]
    return tuple(each[:_MARKER_CHARACTERS] for each in starts) if all(starts) else _ANYWHERE


def _literal_starts(pattern: str, depth: int = 0) -> Iterator[str]:
    """Yields the texts with which a match can begin, apart from optional white space before them.
    An empty text means that this cannot be told."""
    cuts = [-1, *(at for at, token in _outermost(pattern) if token == "|"), len(pattern)]
    for before, end in pairwise(cuts):
        branch = _LEADING_SPACE.sub("", pattern[before + 1 : end])
        if branch.startswith("(?:") and depth < _DEEPEST:
            closed_at = next((at for at, _ in _outermost(branch)), 0)
            if branch[closed_at + 1 : closed_at + 2] not in ("*", "?", "{"):
                yield from _literal_starts(branch[3:closed_at], depth + 1)
                continue
        if branch not in ("$", r"\Z") and (literal := _LEADING_LITERAL.match(branch)):
            yield re.sub(r"(?s)\\(.)", lambda m: "\n" if m[1] == "n" else m[1], literal[0])


def _outermost(pattern: str) -> Iterator[tuple[int, str]]:
    """Yields the tokens that lie in no group, and the ends of the groups, with their places."""
    depth = 0
    for token in _PATTERN_TOKEN.finditer(pattern):
        depth += (token[0] == "(") - (token[0] == ")")
        if not depth:
            yield token.start(), token[0]
