"""One choice of a completion, put together from a model's replies."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

from sidecar.front.generations import OfferedCopy
from sidecar.ports.openai import tokens
from sidecar.ports.openai.engines import Output
from sidecar.ports.openai.logprobs import Token, UpToStop
from sidecar.ports.openai.tokens import Count

_UNFINISHED = "\N{REPLACEMENT CHARACTER}".encode()
_MOST_COUNTED_BYTES = 4 * 2**20


class Choice:
    def __init__(
        self,
        echoed: bytes = b"",
        stop_words: Sequence[str] = (),
        limit: int = 0,
        context: int = 0,
        accumulates: bool = False,
        logprobs: UpToStop | None = None,
    ) -> None:
        """The model's text starts with `echoed`, and may run into one of the `stop_words`. Neither
        is passed on. `limit` is the most tokens that it may write, and `context` the most that it
        can hold with the prompt's. Either is 0 if it is not known. If the model `accumulates`,
        each of its replies repeats the one before. `logprobs` is given if those are wanted."""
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
        # What a model has written without counting it: the text, its size, and its replies.
        self._uncounted, self._uncounted_bytes, self.uncounted_replies = bytearray(), 0, 0

    @property
    def finish_reason(self) -> str:
        """Why the choice ended. If the model does not say, the count of its tokens tells."""
        if self.stopped:
            return "stop"
        if self._reason:
            return self._reason
        written = max(self.output_tokens or 0, self.uncounted_replies)
        is_full = 0 < self._context <= (self.input_tokens or 0) + written
        return "length" if is_full or 0 < self._limit <= written else "stop"

    def add(self, output: Output) -> str:
        """Return the text that can be sent now, holding back what may begin a stop word."""
        self._reason = output.finish_reason or self._reason
        if output.input_tokens is not None:
            self.input_tokens = max(self.input_tokens or 0, output.input_tokens)
        if output.output_tokens is not None:
            self.output_tokens = (self.output_tokens or 0) + output.output_tokens
        if self.stopped:
            return ""
        new, self._echoed = self._new_in(output.text).removeprefix(self._echoed), b""
        if self.output_tokens is None and new:
            self.uncounted_replies += 1
            self._uncounted_bytes += len(new)
            self._uncounted += new[: _MOST_COUNTED_BYTES - len(self._uncounted)]
        if self._logprobs:
            self._tokens += self._logprobs.add(output.logprobs, output.finish_reason)
        text = self._held + self._decoder.decode(new)
        if found := [at for word in self._stop_words if (at := text.find(word)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        longest = max(map(len, self._stop_words), default=0)
        starts = range(max(len(text) - longest + 1, 0), len(text))
        at = next((at for at in starts if self._may_begin_stop(text[at:])), len(text))
        self._held = text[at:]
        return text[:at]

    def take_logprobs(self) -> tuple[Token, ...]:
        """Return those that can be sent now."""
        taken, self._tokens = self._tokens, ()
        return taken

    async def count_output(self, copy: OfferedCopy) -> None:
        """Set `output_tokens`, if the model has not. The choice must be over."""
        if self.output_tokens is not None:
            return
        count = await tokens.count(copy, bytes(self._uncounted))
        if count.is_estimate or self._uncounted_bytes > len(self._uncounted):
            self.is_estimated, replies = True, self.uncounted_replies  # A stream's are its tokens.
            count = Count(replies) if replies > 1 else tokens.estimate(self._uncounted_bytes)
        self.output_tokens = min(count.tokens, self._limit or count.tokens)
        self._uncounted.clear()

    def end(self) -> str:
        if self._logprobs:
            self._tokens += self._logprobs.add((), self.finish_reason)
        return "" if self.stopped else self._held + self._decoder.decode(b"", final=True)

    def _new_in(self, text: bytes) -> bytes:
        if not self._accumulates:
            return text
        # A character whose bytes have not all come is shown as U+FFFD, and is corrected later.
        before, self._so_far = self._so_far, text.removesuffix(_UNFINISHED)
        # A tokenizer may also take back the last space, as it does before a full stop.
        return self._so_far[len(before if text.startswith(before) else before.rstrip()) :]

    def _may_begin_stop(self, text: str) -> bool:
        at = bisect_left(self._stop_words, text)
        return at < len(self._stop_words) and self._stop_words[at].startswith(text)
