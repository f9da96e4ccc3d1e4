"""Has a model answer a chat, whichever route it came by."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

import structlog

from mesh.traffic.affinity import PROMPT_BYTES
from mesh.traffic.chats import Message, texts_of
from mesh.traffic.replies.reader import Reader, Reading
from sidecar.front.generations import OfferedCopy
from sidecar.ports.openai import prompts, schema
from sidecar.ports.openai.answers import Answers, CallDelta, Delta, PromptSource, answering
from sidecar.ports.openai.engines import EngineApi, Prompt
from sidecar.ports.openai.models import Models
from sidecar.ports.openai.templates import Templates
from sidecar.ports.openai.tools import ToolUse
from sidecar.ports.rest import errors as http_errors
from sidecar.ports.rest.gateway import Gateway
from sidecar.protocols.calls.chat import ChatSettings
from sidecar.protocols.calls.errors import CallError

log = structlog.get_logger()

_PROMPT_END_BYTES = 4096


class Chats:
    def __init__(self, models: Models, templates: Templates) -> None:
        self._models, self._templates = models, templates

    @asynccontextmanager
    async def answering(
        self, gateway: Gateway, request_id: str, asked: schema.Chat, size_bytes: int
    ) -> AsyncIterator[tuple[Answers, AsyncIterator[list[Delta]]]]:
        messages, tools = await gateway.bodies.convert(
            size_bytes, lambda: (asked.for_template(), ToolUse(asked))
        )
        chat = _Chat(self._templates, messages, tools, [image.base64 for image in asked.images])
        answers = Answers(request_id, asked, [PromptSource(_start_of(messages), chat.render)])
        with answering(self._models, gateway, answers, size_bytes) as deltas:
            yield answers, chat.read(answers, deltas)


class _Rendered(NamedTuple):
    settings: ChatSettings
    prompt: Prompt
    reading: Reading | None


class _Chat:
    """One chat's prompts, and the readers of its choices."""

    def __init__(
        self, templates: Templates, messages: list[Message], tools: ToolUse, images: list[bytes]
    ) -> None:
        self._templates, self._tools = templates, tools
        self._messages = messages + tools.added_messages
        self._model, self._images = "", images
        # The choices share a prompt, unless they go to copies of different revisions.
        self._rendered: list[_Rendered] = []
        self._rendering = asyncio.Lock()
        self._is_plain = True
        self._readers: dict[int, Reader | None] = {}

    async def render(self, engine: EngineApi, copy: OfferedCopy) -> Prompt:
        async with self._rendering:
            self._model, own, tools = copy.model, await copy.chat_settings(), self._tools
            if prompt := next((r.prompt for r in self._rendered if r.settings is own), None):
                return prompt
            settings = tools.settings(own)
            reading = self._reading(settings)
            variables = tools.variables(copy.model, settings.template)
            text = await self._templates.render(
                copy.model, settings, self._messages, variables, tools.offered, bool(tools.callable)
            )
            prompt = await prompts.of_chat(text, settings, engine, copy)
            prompt = prompt._replace(images=self._images)
            if reading := reading and await self._after(text, reading):
                self._is_plain = False
                needs = reading.format.needs_special_tokens(settings.special_tokens)
                prompt = prompt._replace(guide=tools.guide, keeps_special_tokens=needs)
            self._rendered.append(_Rendered(own, prompt, reading))
            return prompt

    def _reading(self, settings: ChatSettings) -> Reading | None:
        with self._unless_broken():
            return self._tools.reading(self._model, settings) if settings.template else None
        return None

    @contextmanager
    def _unless_broken(self) -> Iterator[None]:
        """A chat without tools can do without a response template that has a mistake."""
        try:
            yield
        except CallError as error:
            if self._tools.callable:
                raise
            _log_unparsed(error)

    async def _after(self, prompt: bytes, reading: Reading) -> Reading | None:
        """A chat template may begin the reply, as by opening its reasoning."""
        form, end = reading.format, prompt[-_PROMPT_END_BYTES:].decode(errors="ignore")
        if form.anchor is None:
            return reading._replace(region=form.opened_by(end))
        with self._unless_broken():
            begun = await self._templates.reply_in(self._model, end, form.template)
            job = reading.job_for_prompt(begun)
            return reading._replace(region=(await self._templates.parse(self._model, job)).region)
        return None

    async def read(
        self, answers: Answers, deltas: AsyncIterator[list[Delta]]
    ) -> AsyncIterator[list[Delta]]:
        try:
            async for batch in deltas:
                yield batch if self._is_plain else await self._read(answers, batch)
        except http_errors.EXPECTED:
            # The text before an error is not lost.
            cut = [Delta(number, "", is_last=True) for number in self._readers]
            rest = [delta._replace(is_last=False) for delta in await self._read(answers, cut)]
            if any(delta.text or delta.reasoning or delta.calls for delta in rest):
                yield rest
            raise

    async def _read(self, answers: Answers, batch: list[Delta]) -> list[Delta]:
        """The parser sees each choice once in a batch, at most."""
        read, last_places = [], {delta.number: place for place, delta in enumerate(batch)}
        for place, delta in enumerate(batch):
            if (number := delta.number) not in self._readers:
                prompt = answers.prompts[number]
                reading = next(each.reading for each in self._rendered if each.prompt is prompt)
                self._readers[number] = reading and Reader(reading)
            if not (reader := self._readers[number]):
                read.append(delta)
                continue
            reader.add(delta.text)
            if place == last_places[number] and (job := reader.job(delta.is_last)):
                try:
                    reader.accept(job, await self._templates.parse(self._model, job))
                except CallError as error:
                    _log_unparsed(error)
                    reader.give_up()
            if delta.is_last:
                reader.end()
                del self._readers[number]
            reasoning, text, calls = reader.take()
            if calls:
                answers.called.add(number)
                pieces = (
                    CallDelta(at, call.arguments, f"call_{secrets.token_hex(12)}", call.name)
                    for at, call in enumerate(calls, reader.call_count - len(calls))
                )
                delta = delta._replace(calls=tuple(pieces))
            if reasoning or text != delta.text:
                delta = delta._replace(text=text, reasoning=reasoning)
            read.append(delta)
        return read


def _log_unparsed(error: CallError) -> None:
    log.warning("a reply is passed on unparsed", cause=error.details)


def _start_of(messages: list[Message]) -> str:
    texts, size = [], 0
    for text in (text for message in messages for text in texts_of(message)):
        texts.append(text[:PROMPT_BYTES])
        if (size := size + len(text) + 1) > PROMPT_BYTES:
            break
    return "\n".join(texts)
