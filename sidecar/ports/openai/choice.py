"""One choice of a completion, put together from a model's replies."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

from mesh.traffic.moves import Transcript
from sidecar.front.generations import OfferedCopy
from sidecar.ports.openai import tokens
from sidecar.ports.openai.engines import Output
from sidecar.ports.openai.logprobs import Token, UpToStop
from sidecar.ports.openai.tokens import Count

_UNFINISHED = "\N{REPLACEMENT CHARACTER}".encode()


class Choice:
    def __init__(
        self,
        echoed: bytes = b"",
        stop_words: Sequence[str] = (),
        limit: int = 0,
        context: int = 0,
        accumulates: bool = False,
        logprobs: UpToStop | None = None,
        held_characters: int = 0,
    ) -> None:
        """The model's text starts with `echoed`, and may run into one of the `stop_words`. Neither
        is passed on. `limit` is the most tokens that it may write, and `context` the most that it
        can hold with the prompt's. Either is 0 if it is not known. If the model `accumulates`,
        each of its replies repeats the one before. `logprobs` is given if those are wanted.
        `Transcript` explains `held_characters`."""
        self.written, self._has_moved = Transcript(held_characters), False
        self._passed_on = 0  # So many of the held characters have been sent all the same.
        self._echoed, self._stop_words = echoed, sorted(stop_words)
        self._limit, self._context = limit, context
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # Tokens split characters.
        self._accumulates, self._so_far, self._held = accumulates, b"", ""
        self.stopped = False  # It has run into a stop word.
        self._reason: str | None = None
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        self.is_estimated = False  # A count is from neither the model nor its tokenizer.
        self._logprobs, self._tokens = logprobs, tuple[Token, ...]()
        self._without_text: list[Token] = []  # If the copy dies, the next one writes these again.

    @property
    def finish_reason(self) -> str:
        """Why the choice ended. If the model does not say, the count of its tokens tells."""
        if self.stopped:
            return "stop"
        return self._reason or ("length" if self._is_at_its_limit else "stop")

    @property
    def is_finished(self) -> bool:
        """Whether the model has nothing more to write, though its request may not be over."""
        return self.stopped or bool(self._reason) or self._is_at_its_limit

    @property
    def _is_at_its_limit(self) -> bool:
        # More replies than the limit allows cannot have been a token each.
        replies = 0 if 0 < self._limit < self.written.tokens else self.written.tokens
        written = max(self.output_tokens or 0, replies)
        return 0 < self._context <= (self.input_tokens or 0) + written or 0 < self._limit <= written

    def add(self, output: Output) -> str:
        """Return the text that can be sent now, holding back what may begin a stop word."""
        self._reason = output.finish_reason or self._reason
        if output.input_tokens is not None and not self._has_moved:
            self.input_tokens = max(self.input_tokens or 0, output.input_tokens)
        if output.output_tokens is not None:
            self.output_tokens = (self.output_tokens or 0) + output.output_tokens
        if self.stopped:
            return ""
        new = self._new_in(output.text) if self._accumulates else output.text
        new, self._echoed = new.removeprefix(self._echoed), b""
        if self._logprobs:
            self._without_text += output.logprobs
            if new or output.finish_reason:
                self._tokens += self._logprobs.add(self._without_text, output.finish_reason)
                self._without_text = []
        text = self._decoder.decode(new)
        # A model that reports no counts is taken to send each token in a reply of its own.
        count = bool(new) if output.output_tokens is None else output.output_tokens
        self.written.add(text, count, not self._decoder.buffer)
        if not self._stop_words:
            return text
        text, start = self._held + text, self._passed_on
        if found := [at for word in self._stop_words if (at := text.find(word)) >= 0]:
            self.stopped, self._held = True, ""
            return text[start : min(found)]
        at = self._start_of_stop(text)
        self._held, self._passed_on = text[at:], max(start - at, 0)
        return text[start:at]

    def take_logprobs(self) -> tuple[Token, ...]:
        """Return those that can be sent now."""
        taken, self._tokens = self._tokens, ()
        return taken

    async def count_output(self, copy: OfferedCopy) -> None:
        """Set `output_tokens`, if the model has not. The choice must be over."""
        if self.output_tokens is not None:
            return
        written = self.written
        count = await tokens.count(copy, bytes(written.text))
        if count.is_estimate or written.is_too_long:
            self.is_estimated, replies = True, written.tokens  # A stream's are its tokens.
            size_bytes = max(len(written.text), written.characters)
            count = Count(replies) if replies > 1 else tokens.estimate(size_bytes)
        self.output_tokens = min(count.tokens, self._limit or count.tokens)

    async def recount(self, copy: OfferedCopy) -> None:
        """Before a move, corrects a count of replies with the tokenizer."""
        if self.output_tokens is None:
            if not (count := await tokens.count(copy, bytes(self.written.text))).is_estimate:
                self.written.tokens = count.tokens

    def end(self) -> str:
        if self._logprobs:
            self._tokens += self._logprobs.add(self._without_text, self.finish_reason)
        held = self._held[self._passed_on :]
        return "" if self.stopped else held + self._decoder.decode(b"", final=True)

    def resume(self, echoed: bytes, stop_words: Sequence[str]) -> None:
        """Another copy goes on from `written`. It cannot find one of the `stop_words` that begins
        before its own text, so that is done here."""
        self._echoed, self._so_far, self._has_moved = echoed, b"", True
        self._decoder.reset()
        self._without_text = []
        if self._logprobs:
            self._logprobs.take_back(self.written.held)
        if self.output_tokens is not None:
            self.output_tokens = self.written.tokens
        if stop_words and not self._stop_words:
            self._stop_words, text = sorted(stop_words), self.written.text.decode()
            self._held = text[self._start_of_stop(text) :]
            self._passed_on = len(self._held)

    def _new_in(self, text: bytes) -> bytes:
        # A character whose bytes have not all come is shown as U+FFFD, and is corrected later.
        before, self._so_far = self._so_far, text.removesuffix(_UNFINISHED)
        # A tokenizer may also take back the last space, as it does before a full stop.
        return self._so_far[len(before if text.startswith(before) else before.rstrip()) :]

    def _start_of_stop(self, text: str) -> int:
        """Returns where the end of the text that may begin a stop word starts."""
        starts = range(max(len(text) - max(map(len, self._stop_words)) + 1, 0), len(text))
        return next((at for at in starts if self._may_begin_stop(text[at:])), len(text))

    def _may_begin_stop(self, text: str) -> bool:
        at = bisect_left(self._stop_words, text)
        return at < len(self._stop_words) and self._stop_words[at].startswith(text)
