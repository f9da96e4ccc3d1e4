"""Reads one reply as it arrives, and decides when the parser has to see it.

Text goes straight on, as reasoning or as the answer, until a marker of the format appears. From
there it is held, and the parser gets a `Job`. The parser says what it has read, and which region is
open. The reader keeps everything else, so any process can take the next job, and if the parser
fails, the held text goes on as it is.

A call is held until it is whole: one that is cut off or malformed must come back as text, and a
client cannot take back a call that it has begun to receive. Only a closing marker prompts another
job, and each job in vain waits for a quarter more text, so the cost stays in line with the length.

White space around reasoning, and after the last text of a reply with calls, only separates the
parts. It is left out.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from mesh.traffic.replies.formats import LONGEST_TOKEN, Format, Json, Kind

Piece = tuple[str, str, str]  # A `Kind`, a text or a call's arguments, and a call's name.

_Find = Callable[[str], re.Match[str] | None]

_MOST_HELD = 2**21  # Characters. A longer call comes back as text.
_MOST_SPACE = 1024
_BEFORE = LONGEST_TOKEN  # So many characters are kept, for markers and patterns that look behind.
_STEP = 24  # While a pattern is undecided, the parser is asked again after so many characters.


class Job(NamedTuple):
    template: str
    kinds: Sequence[str]  # Of each region.
    tools: Sequence[Json]
    region: int  # The one that is open.
    before: str
    text: str
    is_last: bool


class Parsed(NamedTuple):
    pieces: list[Piece]
    read: int  # So many characters of the job's text are dealt with.
    region: int  # The one that is open after those.
    open_call: int  # The region of the call with which the rest begins, or 0.


class Call(NamedTuple):
    name: str
    arguments: str


class Reading(NamedTuple):
    """How the replies to one prompt are read."""

    format: Format
    tools: Sequence[Json] = ()
    region: int = 0  # The one that the prompt leaves open.
    is_guided: bool = False
    is_parallel: bool = True

    def job(self, region: int, before: str, text: str, is_last: bool) -> Job:
        kinds = [each.kind.value for each in self.format.regions]
        return Job(self.format.template, kinds, self.tools, region, before, text, is_last)

    def job_for_prompt(self, begun: str) -> Job:
        """Returns the job whose outcome has the region that this start of a reply leaves open. The
        full stop settles a pattern that could take more white space."""
        return self.job(0, "", begun + ".", is_last=False)


@lru_cache(maxsize=256)
def _finder(markers: tuple[str, ...], end_tokens: tuple[str, ...]) -> _Find:
    """Finds a marker, or at the end of a text, an end token or the start of either."""
    starts = {each[:size] for each in markers + end_tokens for size in range(1, len(each) + 1)}
    partial = (re.escape(start) + r"\Z" for start in sorted(starts))
    whole = re.compile("|".join(map(re.escape, markers)) or "(?!)")
    either = re.compile("|".join((whole.pattern, *partial)))

    def find(text: str) -> re.Match[str] | None:
        if (near_end := len(text) - _BEFORE) <= 0:
            return either.search(text)
        found = whole.search(text)
        return found if found and found.start() < near_end else either.search(text, near_end)

    return find


class _Trimmed:
    """Collects one kind of text, and holds back the white space at its end."""

    def __init__(self) -> None:
        self.ready, self.space, self.has_begun = "", "", False

    def add(self, text: str, trims_start: bool) -> None:
        text = self.space + text
        if trims_start and not self.has_begun:
            text = text.lstrip()
        kept = text.rstrip() if len(self.space) < _MOST_SPACE else text
        self.space = text[len(kept) :]
        if kept:
            self.ready += kept
            self.has_begun = True


class Reader:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._regions = reading, reading.format.regions
        self._reasoning, self._text = _Trimmed(), _Trimmed()
        self._calls: list[Call] = []
        self.call_count = 0
        self._has_regions = bool(reading.region)
        self._has_given_up = False
        self._before = ""
        self._tail = ""  # It may be the start of a marker.
        self._held: list[str] = []
        self._held_size = self._due_size = 0
        self._awaited: tuple[str, ...] | None = None  # The markers that call for a job, if not all.
        self._has_news = False
        self._enter(reading.region)
        # A guide stops a model from reasoning, even if the prompt has opened that, unless the
        # engine is set to wait for the reasoning's end. The reply shows which it is.
        self._is_in_doubt = reading.is_guided and self._kind is Kind.REASONING
        if self._is_in_doubt:
            self._hold("", self._regions[self._region].closes)

    def add(self, text: str) -> None:
        if self._held:
            self._add_held(text)
        else:
            self._scan(self._tail + text)

    def job(self, is_last: bool) -> Job | None:
        """Returns the job that is due. `accept` or `give_up` must follow."""
        if not self._held or not (is_last or (self._has_news and self._held_size > self._due_size)):
            return None
        if self._is_in_doubt:
            self._settle(is_reasoning=self._has_news)
            return self.job(is_last)
        self._held = [text := "".join(self._held)]
        if is_last:
            text = self._without_end_token(text) + self._reading.format.closing_token
        elif found := _finder((), self._reading.format.end_tokens)(text):
            text = text[: -len(found[0])]
        return self._reading.job(self._region, self._before, text, is_last)

    def accept(self, job: Job, parsed: Parsed) -> None:
        pieces = parsed.pieces
        if job.is_last:
            if pieces and (last := pieces[-1])[0] != "calls":
                added = self._reading.format.closing_token
                pieces = [*pieces[:-1], (last[0], last[1].removesuffix(added), "")]
        for kind, text, name in pieces:
            self._put(kind, text, name)
        was_in_call, rest = self._awaited is not None, self._release()[parsed.read :]
        self._before = (self._before + job.text[: parsed.read])[-_BEFORE:]
        self._enter(parsed.region)
        if job.is_last:
            return
        if parsed.open_call:
            self._hold(rest, self._regions[parsed.open_call].closes)
            self._due_size = len(rest) * 5 // 4 if was_in_call and not parsed.read else 0
        elif parsed.read < len(job.text):
            self._hold(rest, None)
            self._due_size = len(rest) + max(_STEP, len(rest) // 4) * (not parsed.read)
        else:
            self._scan(rest)

    def give_up(self) -> None:
        """Passes on what is held, and the rest of the reply, without parsing it."""
        self._has_given_up, self._is_in_doubt = True, False
        self._enter(0)
        self._scan(self._release())

    def end(self) -> None:
        self._put(self._kind, self._without_end_token(self._tail), "")
        if not self.call_count:
            self._text.ready += self._text.space

    def take(self) -> tuple[str, str, list[Call]]:
        """Returns the reasoning, the text and the calls that are ready to be sent."""
        taken = self._reasoning.ready, self._text.ready, self._calls
        self._reasoning.ready, self._text.ready, self._calls = "", "", []
        return taken

    def _enter(self, number: int) -> None:
        self._region, region = number, self._regions[number]
        self._kind, self._markers = region.kind, region.closes
        self._watches_start = not (number or self._text.has_begun)
        for other in () if number else self._regions:
            self._markers += other.opens + other.opens_first * self._watches_start
        if self._has_given_up:
            self._markers = ()
        self._search = _finder(self._markers, self._reading.format.end_tokens)

    def _scan(self, text: str) -> None:
        if self._watches_start and self._text.has_begun:
            self._enter(self._region)
        found = self._search(text)
        passed, self._tail = (text[: found.start()], text[found.start() :]) if found else (text, "")
        if passed:
            self._put(self._kind, passed, "")
            self._before = (self._before + passed)[-_BEFORE:]
        if found and self._tail and found[0] in self._markers:
            self._hold(self._tail, None)
            self._has_news, self._due_size = True, len(found[0])

    def _hold(self, text: str, awaited: tuple[str, ...] | None) -> None:
        self._held, self._held_size, self._due_size = [text], len(text), 0
        self._awaited, self._has_news, self._tail = awaited, False, text[-_BEFORE:]

    def _add_held(self, text: str) -> None:
        self._held.append(text)
        self._held_size += len(text)
        if self._held_size > _MOST_HELD:
            self.give_up()
        elif self._awaited is None:
            self._has_news = True
        elif not self._has_news:
            # A pattern that ends with the text might match more, so one character has to follow.
            seen, known = self._tail + text, len(self._tail)
            self._tail = seen[-_BEFORE:]
            for marker in self._awaited:
                self._has_news |= seen.find(marker, max(known - len(marker), 0), -1) >= 0
            if self._is_in_doubt and self._held_size <= _BEFORE + len(text):
                if "".join(self._held).lstrip().startswith(("{", "[")):
                    self._settle(is_reasoning=False)

    def _settle(self, is_reasoning: bool) -> None:
        self._is_in_doubt = False
        text, closers = self._release(), self._regions[self._region].closes
        self._enter(self._region if is_reasoning or text.endswith(closers) else 0)
        self._scan(text)

    def _release(self) -> str:
        text, self._held, self._awaited, self._tail = "".join(self._held), [], None, ""
        return text

    def _without_end_token(self, text: str) -> str:
        ends = (token for token in self._reading.format.end_tokens if text.endswith(token))
        return text.removesuffix(next(ends, ""))

    def _put(self, kind: str, text: str, name: str) -> None:
        if kind == "text":
            self._text.add(text, self._has_regions)
        elif kind == "reasoning":
            self._reasoning.add(text, trims_start=True)
        elif kind == "markup":
            self._has_regions = True
        elif self._reading.is_parallel or not self.call_count:
            self._calls.append(Call(name, text))
            self.call_count += 1
