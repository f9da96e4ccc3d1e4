"""Carries out what `mesh.traffic.moves` decides for one choice, and counts the outcome."""

from time import monotonic
from typing import Any

from grpc import StatusCode

from mesh.traffic import moves
from mesh.traffic.moves import Kind, Move, Moves, Transcript
from mesh.traffic.request import Fail
from mesh.traffic.special_tokens import SpecialTokens
from sidecar.base.log import log
from sidecar.front.generations import Generation, Interrupted, OfferedCopy
from sidecar.front.router import error_of
from sidecar.front.streamed import ModelError
from sidecar.ports.openai.engines import Prompt
from sidecar.protocols.calls.chat import ChatSettings
from sidecar.protocols.calls.errors import CallError, Lost, Refused


class Mover:
    def __init__(self, generation: Generation) -> None:
        self._model, self._counter = generation.model, generation.router.metrics.moves
        self._moves = Moves(generation.router.node, generation.model)
        self.is_under_way = False  # No copy has replied since the last interruption.

    def begin(self, error: Interrupted, written: Transcript, kind: Kind) -> Move:
        """Raises `CallError` if the choice may not move."""
        self.end("failed")
        move = self._moves.interrupted(
            error.holder, error.details, error.broke, written, kind, monotonic()
        )
        if isinstance(move, Fail):
            self._counter.labels("refused").inc()
            raise error_of(move)
        where = {"model": self._model, "holder": error.holder.node, "tokens": written.tokens}
        log.info("moving a generation", **where, cause=error.details[:300])
        self.is_under_way = True
        return move

    def end(self, outcome: str) -> None:
        if self.is_under_way:
            self.is_under_way = False
            self._counter.labels(outcome).inc()

    def explained(self, error: CallError) -> CallError:
        """Returns the error to end the choice with. If it ends a move, it says so."""
        if self.is_under_way and not isinstance(error, ModelError):
            error = CallError(error.code, self._moves.failure(error.details), error.cause)
        self.end("failed")
        return error


async def rest_of(
    prompt: Prompt, sampling: dict[str, Any], written: Transcript, copy: OfferedCopy
) -> tuple[Prompt, dict[str, Any]]:
    """Returns the prompt and the sampling fields that go on from an answer's text. Raises
    `CallError` if the model would not take that text for its own."""
    try:
        settings = await copy.chat_settings()
    except (Refused, Lost):
        raise
    except CallError:  # A model that cannot chat can still complete a text.
        settings = ChatSettings("", {}, [])
    if why_not := moves.why_not_continue(() if prompt.is_complete else settings.end_tokens):
        raise CallError(StatusCode.UNAVAILABLE, why_not)
    text = written.text.decode()
    # The model has left its special tokens out, so what looks like one here was spelt in others.
    if not prompt.keeps_special_tokens and sampling.get("skip_special_tokens", True):
        text = SpecialTokens(settings.special_tokens).as_text(text)
    default_tokens = prompt.default_tokens - written.tokens
    longer = prompt._replace(text=prompt.text + text.encode(), default_tokens=default_tokens)
    return longer, moves.remaining(sampling, written.tokens)
