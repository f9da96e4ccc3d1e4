"""Has a model answer a chat, whichever route it came by."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from mesh.traffic.affinity import PROMPT_BYTES
from mesh.traffic.chats import Message, texts_of
from sidecar.front.generations import OfferedCopy
from sidecar.ports.openai import prompts, schema
from sidecar.ports.openai.answers import Answers, Delta, PromptSource, answering
from sidecar.ports.openai.engines import EngineApi, Prompt
from sidecar.ports.openai.models import Models
from sidecar.ports.openai.templates import Templates
from sidecar.ports.rest.gateway import Gateway
from sidecar.protocols.calls.chat import ChatSettings


class Chats:
    def __init__(self, models: Models, templates: Templates) -> None:
        self._models, self._templates = models, templates

    @asynccontextmanager
    async def answering(
        self, gateway: Gateway, request_id: str, asked: schema.Chat, size_bytes: int
    ) -> AsyncIterator[tuple[Answers, AsyncIterator[list[Delta]]]]:
        answers = Answers(request_id, asked, [await self._source(gateway, asked, size_bytes)])
        with answering(self._models, gateway, answers, size_bytes) as deltas:
            yield answers, deltas

    async def _source(self, gateway: Gateway, asked: schema.Chat, size_bytes: int) -> PromptSource:
        messages = await gateway.bodies.convert(size_bytes, asked.for_template)
        # The choices share a prompt, unless they go to copies of different revisions.
        made: list[tuple[ChatSettings, Prompt]] = []
        making = asyncio.Lock()

        async def render(engine: EngineApi, copy: OfferedCopy) -> Prompt:
            async with making:
                settings, variables = await copy.chat_settings(), asked.chat_template_kwargs
                if prompt := next((each for used, each in made if used is settings), None):
                    return prompt
                text = await self._templates.render(copy.model, settings, messages, variables)
                made.append((settings, await prompts.of_chat(text, settings, engine, copy)))
                return made[-1][1]

        return PromptSource(_start_of(messages), render)


def _start_of(messages: list[Message]) -> str:
    texts, size = [], 0
    for text in (text for message in messages for text in texts_of(message)):
        texts.append(text[:PROMPT_BYTES])
        if (size := size + len(text) + 1) > PROMPT_BYTES:
            break
    return "\n".join(texts)
