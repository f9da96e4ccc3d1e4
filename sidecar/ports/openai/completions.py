"""The routes for completions and chats, and the documents that they answer with."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from functools import partial

import orjson
from aiohttp import web

from mesh.traffic.affinity import PROMPT_BYTES
from sidecar.front.generations import OfferedCopy
from sidecar.ports.openai import errors, prompts, schema
from sidecar.ports.openai.answers import Answers, Delta, PromptSource, answering
from sidecar.ports.openai.chats import Chats
from sidecar.ports.openai.engines import EngineApi, Prompt
from sidecar.ports.openai.errors import BadRequest
from sidecar.ports.openai.json_limits import Tokens
from sidecar.ports.openai.logprobs import Report
from sidecar.ports.openai.models import Models
from sidecar.ports.rest import documents
from sidecar.ports.rest import errors as http_errors
from sidecar.ports.rest.documents import Document
from sidecar.ports.rest.events import EventStream
from sidecar.ports.rest.gateway import Gateway

_MOST_ECHOED = 2**24


async def text(models: Models, gateway: Gateway) -> web.StreamResponse:
    asked, size_bytes = await read(gateway, schema.Completion)
    if len(asked.prompt) * asked.n > schema.MOST_CHOICES:
        raise BadRequest(f"n times the prompts may be {schema.MOST_CHOICES} at most.", "n")
    texts = [each.json.decode() if isinstance(each, Tokens) else each for each in asked.prompt]
    echoes = [text if asked.echo else "" for text in texts]
    spelt, spelling = dict[tuple[int, str], Prompt](), asyncio.Lock()

    def check_echoes() -> None:
        if asked.n * sum(map(len, echoes)) > _MOST_ECHOED:
            most = f"at most {_MOST_ECHOED:,} characters"
            raise BadRequest(f"With echo, n times the prompts may have {most}.", "echo")

    async def render(place: int, engine: EngineApi, copy: OfferedCopy) -> Prompt:
        if not isinstance(ids := asked.prompt[place], Tokens):
            return await prompts.of_text(encoded[place], asked.add_special_tokens, engine, copy)
        async with spelling:  # One at a time, so that other callers get their turns.
            if (key := (place, copy.revision)) not in spelt:
                spelt[key] = await prompts.of_tokens(ids, engine, copy)
        prompt = spelt[key]
        if asked.echo:
            echoes[place] = prompt.text.decode()
            check_echoes()
        return prompt

    check_echoes()
    encoded = await gateway.bodies.convert(size_bytes, lambda: [t.encode() for t in texts])
    inputs = [
        PromptSource(text[:PROMPT_BYTES], partial(render, place))
        for place, text in enumerate(texts)
    ]
    answers = Answers(f"cmpl-{secrets.token_hex(12)}", asked, inputs)
    with answering(models, gateway, answers, size_bytes) as deltas:
        return await _reply(gateway, _Completion(answers, echoes), deltas)


async def chat(chats: Chats, gateway: Gateway) -> web.StreamResponse:
    asked, size_bytes = await read(gateway, schema.Chat)
    request_id = f"chatcmpl-{secrets.token_hex(12)}"
    async with chats.answering(gateway, request_id, asked, size_bytes) as (answers, deltas):
        return await _reply(gateway, _Completion(answers, [""]), deltas)


async def _reply(
    gateway: Gateway, completion: "_Completion", deltas: AsyncIterator[list[Delta]]
) -> web.StreamResponse:
    if completion.asked.stream:
        return await _streamed(gateway, completion, deltas)
    held_bytes = 0
    async for batch in deltas:
        held_bytes += sum(map(completion.keep, batch))
        gateway.admission.expect(held_bytes, "the reply")
    body = await gateway.bodies.convert(held_bytes, completion.whole)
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
            await stream.write(orjson.dumps(c) for d in batch for c in completion.chunks(d))
        await stream.write([*map(documents.dump, completion.last_chunks()), b"[DONE]"])
    except http_errors.EXPECTED as error:
        if not stream.begun:
            raise
        gateway.admission.count(http_errors.as_counted(error))
        await stream.write([documents.dump(errors.described(error)[1])])
    return stream.response


def _reasoning_and_calls(deltas: Sequence[Delta], is_streamed: bool) -> Document:
    """Older clients read `reasoning_content`. A chat's calls come whole, each in one piece."""
    reasoning = "".join(delta.reasoning for delta in deltas)
    calls: list[Document] = [
        ({"index": call.place} if is_streamed else {})
        | {"id": call.id, "type": "function"}
        | {"function": {"name": call.name, "arguments": call.arguments}}
        for delta in deltas
        for call in delta.calls
    ]
    fields: Document = {"reasoning": reasoning, "reasoning_content": reasoning, "tool_calls": calls}
    return {key: value for key, value in fields.items() if value}


class _Completion:
    """The documents that report the choices of one text completion or chat."""

    def __init__(self, answers: Answers, echoes: list[str]) -> None:
        """`echoes` has what goes before each prompt's choices, once those have begun."""
        self._answers, self.asked, self._echoes = answers, answers.asked, echoes
        self._is_chat = isinstance(answers.asked, schema.Chat)
        self._created = int(time.time())
        self._only_echoes = self.asked.max_tokens == 0
        self._begun: set[int] = set()
        self._kept: list[list[Delta]] = [[] for _ in range(len(echoes) * self.asked.n)]
        top = self.asked.alternatives
        self._logprobs = [] if top is None else [Report(self._is_chat, top) for _ in self._kept]

    def keep(self, delta: Delta) -> int:
        """Hold a piece of the reply that is not streamed, and return about how large it is."""
        number, kept = delta.number, self._kept[delta.number]
        size_bytes = len(delta.text) + (0 if kept else len(self._echo(number)))
        size_bytes += len(delta.reasoning) + sum(len(call.arguments) for call in delta.calls)
        if self._logprobs:
            size_bytes += self._logprobs[number].add(delta.logprobs)
        kept.append(delta._replace(logprobs=()) if delta.logprobs else delta)
        return size_bytes

    def whole(self) -> bytes:
        """Return the reply that is not streamed."""
        choices = map(self._whole_choice, range(len(self._kept)))
        head = self._head("chat.completion") | {"usage": self._answers.usage()}
        return with_list(head, "choices", map(orjson.dumps, choices))

    def chunks(self, delta: Delta) -> Iterator[Document]:
        number, text, is_last = delta[:3]
        head = self._head("chat.completion.chunk")
        if self.asked.stream_options.continuous_usage_stats:
            head["usage"] = self._answers.usage()
        if number not in self._begun:
            self._begun.add(number)
            if (echo := self._echo(number)) or self._is_chat:
                yield head | {"choices": [self._choice(number, "delta", echo, is_first=True)]}
        extras = [delta] if delta.reasoning or delta.calls else ()
        if (text or extras or delta.logprobs) and not self._only_echoes:
            choice = self._choice(number, "delta", text, extras=extras)
            if self._logprobs:
                self._logprobs[number].add(delta.logprobs)
                choice["logprobs"] = self._logprobs[number].take()
            yield head | {"choices": [choice]}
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

    def _echo(self, number: int) -> str:
        return self._echoes[number // self.asked.n]

    def _whole_choice(self, number: int) -> Document:
        kept = [] if self._only_echoes else self._kept[number]
        text = "".join((self._echo(number), *(delta.text for delta in kept)))
        extras = [delta for delta in kept if delta.reasoning or delta.calls]
        choice = self._choice(number, "message", text, is_first=True, is_last=True, extras=extras)
        return choice | ({"logprobs": self._logprobs[number].take()} if self._logprobs else {})

    def _choice(
        self,
        number: int,
        chats_key: str,
        text: str,
        is_first: bool = False,
        is_last: bool = False,
        extras: Sequence[Delta] = (),
    ) -> Document:
        message: Document = {"role": "assistant"} if is_first else {}
        message |= {"content": text} if is_first or text else {}
        if extras:
            message |= _reasoning_and_calls(extras, is_streamed=not is_first)
            message |= {"content": None} if is_first and not text else {}
        content: Document = {chats_key: message} if self._is_chat else {"text": text}
        reason = None
        if is_last:
            reason = "length" if self._only_echoes else self._answers.finish_reason(number)
        return {"index": number, **content, "logprobs": None, "finish_reason": reason}
