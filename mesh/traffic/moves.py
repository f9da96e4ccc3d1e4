"""When a generation whose copy has failed under it goes on at another copy, and from where.

The new copy gets the prompt with the text so far behind it, and limits that are lower by that
text's tokens. Each choice of a request moves by itself.

    The answer                          Then
    is not streamed, or has not begun   starts again, on any revision that takes new requests
    has begun                           goes on from its text, on the same revision
    has begun, and is guided            fails, as the new copy would start its grammar again

The rules:

- Only a failure of the copy moves a generation: a broken connection, a death that Triton has
  confirmed, a hang, or the end of a drain. A model's own error and a cancellation are no events.
- A generation moves at most `MOST_MOVES` times.
- Its prompt may be what kills copies. It therefore stops moving when a copy that took it over fails
  without having written anything, and each move is paid for from the node's `Resends`. A copy on a
  drained node was cut off by the drain, so neither rule counts it.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mesh import humanize
from mesh.state import ModelState, Phase
from mesh.traffic.affinity import Affinity
from mesh.traffic.request import Code, Effect, EntryNode, Fail, Head, Request
from mesh.traffic.routing import Holder, Route

MOST_MOVES = 3
MOST_KEPT_BYTES = 2**21  # About half a million tokens.
_AVOIDED_S = 1.0  # A copy that has just failed may still be listed, and its node may be dying.


class Transcript:
    """The text that a choice's copies have written, and how many tokens that stands for.

    An engine can report a token before its text: a token may be a part of a character, and vLLM
    keeps the last `held_characters` back in case they begin a stop word. That text dies with the
    copy and is written again, so its tokens must not count twice.
    """

    __slots__ = ("_marks", "_start", "characters", "held", "text", "tokens")

    def __init__(self, held_characters: int = 0) -> None:
        self.text = bytearray()  # It stops growing once it is past `MOST_KEPT_BYTES`.
        self.tokens = self.characters = 0
        self.held = held_characters
        # The characters and the tokens so far, after each of the last replies that had text.
        self._marks: deque[tuple[int, int]] = deque(maxlen=held_characters + 1)
        self._start = 0, 0  # The same, when the present copy began.

    @property
    def is_too_long(self) -> bool:
        return len(self.text) > MOST_KEPT_BYTES

    def add(self, text: str, tokens: int, is_whole: bool = True) -> None:
        """Take in a reply. It `is_whole` unless it has ended inside a character."""
        self.tokens += tokens
        if text:
            self.characters += len(text)
            if is_whole:
                self._marks.append((self.characters, self.tokens))
            if len(self.text) <= MOST_KEPT_BYTES:
                self.text += text[: MOST_KEPT_BYTES + 1].encode()

    def tokens_in_text(self) -> int:
        """Returns the number of tokens whose text has all come."""
        for characters, tokens in reversed(self._marks):
            if characters + self.held <= self.characters:
                return tokens
        characters_before, tokens_before = self._start
        if not self._marks:
            return tokens_before
        # The copy's first tokens came without text, so they are taken to be of one length.
        characters, tokens = self._marks[0]
        come, written = (n - characters_before for n in (self.characters, characters + self.held))
        return tokens_before + (tokens - tokens_before) * come // written

    def rewind(self) -> None:
        """Forget the tokens whose text the copy has taken with it."""
        self.tokens = self.tokens_in_text()
        self._marks.clear()
        self._start = self.characters, self.tokens


def remaining(sampling: Mapping[str, Any], tokens: int) -> dict[str, Any]:
    """Returns the sampling fields for the rest of an answer that has so many tokens."""
    limits = (field for field in ("max_tokens", "min_tokens") if field in sampling)
    return {**sampling, **{field: max(sampling[field] - tokens, 0) for field in limits}}


def why_not_continue(end_tokens: Sequence[str]) -> str:
    """`end_tokens` are those that the tokenizer puts after a prompt. An encoder-decoder model's
    does so, and such a model would answer the longer prompt from the start."""
    if not end_tokens:
        return ""
    return f"its tokenizer ends each prompt with {end_tokens[0]}, so it cannot go on from a text"


class Kind(NamedTuple):
    is_passed_on: bool  # Its text goes on as it comes, and cannot be taken back.
    is_guided: bool


class Move(NamedTuple):
    away_from: Holder
    revision: str  # The only one that may take the generation. Empty if it starts again.
    is_suspect: bool  # It was inside a server that may have died. See `mesh.killers`.


class Moves:
    """The moves of one choice."""

    def __init__(self, node: EntryNode, model: str) -> None:
        self._node, self._model = node, model
        self._count, self._cause = 0, ""
        self._follows_a_failure = False  # The present copy took over from one that failed.
        self._has_met_a_failure = False
        self._taken_over_at = 0  # The size of the text that it was given.

    def interrupted(
        self, holder: Holder, details: str, broke: bool, written: Transcript, kind: Kind, now: float
    ) -> Move | Fail:
        """The copy has failed under the generation, or else the connection to it `broke`."""
        node = self._node.fleet.nodes.get(holder.node)
        is_planned = node is not None and node.phase is Phase.DRAINED
        self._cause = f"{self._model} on {holder.node}: {details.rstrip('.')}"
        if why_not := self._why_not(written, kind, is_planned, now):
            return Fail("UNAVAILABLE", self.failure(why_not))
        goes_on = kind.is_passed_on and bool(written.text or written.tokens)
        self._count += 1
        self._follows_a_failure = not is_planned
        self._has_met_a_failure |= not is_planned
        self._taken_over_at = len(written.text) if goes_on else 0
        written.rewind()
        return Move(holder, holder.revision if goes_on else "", broke and not is_planned)

    def failure(self, why: str) -> str:
        """Returns what the caller is told if the latest interruption is the answer's end."""
        return f"{self._cause}. The answer did not move to another copy: {why.rstrip('.')}."

    def _why_not(self, written: Transcript, kind: Kind, is_planned: bool, now: float) -> str:
        model, resends = self._model, self._node.resends
        has_written = len(written.text) > self._taken_over_at
        if self._follows_a_failure and not (is_planned or has_written):
            resends.note_second_break(model, now)
            return "two copies in a row have failed under it, so its prompt may be the cause"
        if self._count == MOST_MOVES:
            if self._has_met_a_failure and not is_planned:
                resends.note_second_break(model, now, has_written)
            return f"it has moved {MOST_MOVES} times already"
        if kind.is_guided and kind.is_passed_on and written.text:
            return "it has begun, and guided decoding cannot go on from the middle. Ask again"
        if written.is_too_long:
            return f"it is longer than {humanize.size(MOST_KEPT_BYTES)}"
        return "" if is_planned else resends.spend(model, now, has_written)


class MovedRequest(Request):
    """Finds the copy that takes a generation over. Its caller may be in mid-answer, so it waits
    where a new request would fail: for room, for a node, and for the next try of a load."""

    __slots__ = ("_away_from",)

    def __init__(
        self, node: EntryNode, model: str, affinity: Affinity | None, move: Move, asked: str = ""
    ) -> None:
        """`asked` is the revision that the caller has named, if any."""
        super().__init__(node, model, b"", lambda _: Head(), affinity, (), move.revision or asked)
        self._away_from = move.away_from.node, move.away_from.revision

    def full(self, code: Code, details: str, now: float) -> Effect:
        return self.refused(details, True, (), now)

    def _offer(self, now: float) -> Effect:
        effect, is_early = super()._offer(now), now < self._started_at + _AVOIDED_S
        if isinstance(effect, Holder) and (effect.node, effect.revision) == self._away_from:
            return self._offer_again("", now) if is_early else effect
        return effect

    def _waits_out_trouble(self) -> bool:
        status = self._node.fleet.status(self._model)
        return status is not None and status.state is not ModelState.FAILED

    def _no_such_copy(self, route: Route) -> Fail | None:
        if route.revision_named(self._revision) == route.latest:
            return None  # The planner replaces a lost copy of a rollout's target too.
        details = f"its revision, {self._revision}, has been replaced by {route.serving}"
        return Fail("UNAVAILABLE", details)
