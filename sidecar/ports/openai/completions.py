"""The routes for completions and chats, and the documents that they answer with."""

import secrets
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial

import orjson
from aiohttp import web

from mesh.traffic.affinity import PROMPT_BYTES
from sidecar.ports.openai import errors, schema
from sidecar.ports.openai.answers import Answers, Delta, PromptSource, answering
from sidecar.ports.openai.chats import Chats
from sidecar.ports.openai.engines import Prompt
from sidecar.ports.openai.errors import BadRequest
from sidecar.ports.openai.models import Models
from sidecar.ports.rest import documents
from sidecar.ports.rest import errors as http_errors
from sidecar.ports.rest.documents import Document
from sidecar.ports.rest.events import EventStream
from sidecar.ports.rest.gateway import Gateway

_COMPLETION_TOKENS = 16  # OpenAI's default.
_MOST_ECHOED = 2**24


async def text(models: Models, gateway: Gateway) -> web.StreamResponse:
    asked, size_bytes = await read(gateway, schema.Completion)
    texts = [asked.prompt] if isinstance(asked.prompt, str) else asked.prompt
    if len(texts) * asked.n > schema.MOST_CHOICES:
        raise BadRequest(f"n times the prompts may be {schema.MOST_CHOICES} at most.", "n")
    if asked.echo and asked.n * sum(map(len, texts)) > _MOST_ECHOED:
        message = f"With echo, n times the prompts may have at most {_MOST_ECHOED:,} characters."
        raise BadRequest(message, "echo")

    async def as_it_is(text: bytes, *_: object) -> Prompt:
        return Prompt(text, _COMPLETION_TOKENS)

    encoded = await gateway.bodies.convert(size_bytes, lambda: [t.encode() for t in texts])
    inputs = [
        PromptSource(text[:PROMPT_BYTES], partial(as_it_is, prompt), text if asked.echo else "")
        for text, prompt in zip(texts, encoded, strict=True)
    ]
    answers = Answers(f"cmpl-{secrets.token_hex(12)}", asked, inputs)
    with answering(models, gateway, answers, size_bytes) as deltas:
        return await _reply(gateway, answers, deltas)


async def chat(chats: Chats, gateway: Gateway) -> web.StreamResponse:
    asked, size_bytes = await read(gateway, schema.Chat)
    request_id = f"chatcmpl-{secrets.token_hex(12)}"
    async with chats.answering(gateway, request_id, asked, size_bytes) as (answers, deltas):
        return await _reply(gateway, answers, deltas)


async def _reply(
    gateway: Gateway, answers: Answers, deltas: AsyncIterator[list[Delta]]
) -> web.StreamResponse:
    completion = _Completion(answers)
    if answers.asked.stream:
        return await _streamed(gateway, completion, deltas)
    texts = [[each.echo] for each in answers.inputs for _ in range(answers.asked.n)]
    held_bytes = sum(len(echo) for [echo] in texts)
    async for batch in deltas:
        for delta in batch:
            texts[delta.number].append(delta.text)
            held_bytes += len(delta.text)
        gateway.admission.expect(held_bytes, "the reply")
    body = await gateway.bodies.convert(held_bytes, partial(completion.whole, texts))
    return web.Response(body=body, content_type="application/json")


async def read(gateway: Gateway, kind: type[schema.R]) -> tuple[schema.R, int]:
    body = await gateway.body()
    return await gateway.bodies.convert(len(body), partial(schema.parse, kind, body)), len(body)


def with_list(document: Document, key: str, items: Iterable[bytes]) -> bytes:
    """Return the document as JSON, with a list of items that were encoded one at a time. An
    encoder keeps the interpreter's lock until it is done."""
    pieces = [piece for item in items for piece in (b",", item)]
    return b"".join((documents.opened(document, key), *pieces[1:], b"]}"))


async def _streamed(
    gateway: Gateway, completion: "_Completion", deltas: AsyncIterator[list[Delta]]
) -> web.StreamResponse:
    stream = EventStream(gateway)
    try:
        async for batch in deltas:
            await stream.write(documents.dump(c) for d in batch for c in completion.chunks(d))
        await stream.write([*map(documents.dump, completion.last_chunks()), b"[DONE]"])
    except http_errors.EXPECTED as error:
        if not stream.begun:
            raise
        gateway.admission.count(http_errors.as_counted(error))
        await stream.write([documents.dump(errors.described(error)[1])])
    return stream.response


class _Completion:
    """The documents that report the choices of one text completion or chat."""

    def __init__(self, answers: Answers) -> None:
        self._answers, self.asked, self.inputs = answers, answers.asked, answers.inputs
        self._is_chat = isinstance(answers.asked, schema.Chat)
        self._created = int(time.time())
        self._begun: set[int] = set()

    def whole(self, texts: list[list[str]]) -> bytes:
        """Return the reply that is not streamed. `texts` has the pieces of each choice's text."""
        choices = (
            self._choice(number, "message", "".join(pieces), is_first=True, is_last=True)
            for number, pieces in enumerate(texts)
        )
        head = self._head("chat.completion") | {"usage": self._answers.usage()}
        return with_list(head, "choices", map(orjson.dumps, choices))

    def chunks(self, delta: Delta) -> Iterator[Document]:
        number, text, is_last = delta[:3]
        head, echo = self._head("chat.completion.chunk"), self.inputs[number // self.asked.n].echo
        if number not in self._begun and (self._is_chat or echo):
            self._begun.add(number)
            yield head | {"choices": [self._choice(number, "delta", echo, is_first=True)]}
        if text:
            yield head | {"choices": [self._choice(number, "delta", text)]}
        if is_last:
            yield head | {"choices": [self._choice(number, "delta", "", is_last=True)]}

    def last_chunks(self) -> list[Document]:
        usage: Document = {"choices": [], "usage": self._answers.usage()}
        last = self._head("chat.completion.chunk") | usage
        return [last] if self.asked.stream_options.include_usage else []

    def _head(self, chats_object: str) -> Document:
        kind = chats_object if self._is_chat else "text_completion"
        return {
            "id": self._answers.id,
            "object": kind,
            "created": self._created,
            "model": self.asked.model,
        }

    def _choice(
        self, number: int, chats_key: str, text: str, is_first: bool = False, is_last: bool = False
    ) -> Document:
        message: Document = {"role": "assistant"} if is_first else {}
        message |= {"content": text} if is_first or text else {}
        content: Document = {chats_key: message} if self._is_chat else {"text": text}
        reason = self._answers.finish_reason(number) if is_last else None
        return {"index": number, **content, "logprobs": None, "finish_reason": reason}
