"""Makes the prompt that gives a copy the tokens of a text, a list of ids or a rendered chat."""

from collections.abc import Sequence
from functools import partial

from mesh.traffic import prompts
from sidecar.front.generations import OfferedCopy
from sidecar.front.streamed import ModelError
from sidecar.ports.openai import tokens
from sidecar.ports.openai.engines import EngineApi, Prompt, answer_to
from sidecar.ports.openai.errors import unsupported
from sidecar.ports.openai.json_limits import Tokens
from sidecar.protocols.calls.chat import ChatSettings
from sidecar.protocols.pb.peer_pb2 import TokenizeRequest

_COMPLETION_TOKENS = 16  # OpenAI's default.


async def of_text(text: bytes, adds_special: bool, engine: EngineApi, copy: OfferedCopy) -> Prompt:
    if not (adds_special or engine.can_add_nothing):
        if await tokens.run(copy, TokenizeRequest.COUNT, b"", True, "add_special_tokens") != b"0":
            raise unsupported(engine.model, "add_special_tokens", "it always adds them to a text")
    return Prompt(text, _COMPLETION_TOKENS, is_complete=not adds_special)


async def of_tokens(ids: Tokens, engine: EngineApi, copy: OfferedCopy) -> Prompt:
    """The backends take only text, so the ids must be those of some text."""
    adds = not engine.can_add_nothing
    text = await tokens.run(copy, TokenizeRequest.SPELL, ids.json, adds, "prompt")
    return Prompt(text, _COMPLETION_TOKENS, is_complete=not adds)


async def of_chat(
    text: bytes, settings: ChatSettings, engine: EngineApi, copy: OfferedCopy
) -> Prompt:
    # Without the tokenizer's files, a template's `bos_token` is empty and the model has to add it.
    lacks_start = not settings.variables and "bos_token" in settings.template
    is_complete = engine.can_add_nothing and not lacks_start
    if not is_complete:
        start = await _start_tokens(text, settings, engine, copy)
        text = prompts.without_added(text, start, settings.end_tokens, settings.start_takes_spaces)
    stops_when_full = settings.is_engine or engine.is_like_vllm
    default_tokens = prompts.answer_tokens(settings.context_tokens, text, stops_when_full)
    return Prompt(text, default_tokens, settings.context_tokens, is_complete)


async def _start_tokens(
    text: bytes, settings: ChatSettings, engine: EngineApi, copy: OfferedCopy
) -> Sequence[str]:
    """Where the files leave it in doubt whether the tokenizer adds a start token, the model is
    given that token alone, and says whether it has read one token or two."""
    token = settings.doubtful_start
    if (
        token
        and engine.counts_input
        and text.startswith(token.encode(), prompts.after_spaces(text, 0))
    ):
        try:
            count = await copy.remembered("start", partial(_count_tokens, token, engine, copy))
        except ModelError:  # It is asked again for the next chat.
            count = 0
        if (added := count - 1 - len(settings.end_tokens)) in (0, 1):
            return [token] * added
    return settings.start_tokens


async def _count_tokens(text: str, engine: EngineApi, copy: OfferedCopy) -> int:
    return (await answer_to(text, {}, engine, copy)).input_tokens or 0
