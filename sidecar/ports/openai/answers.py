"""Gets the choices of one request from a model. Each choice is one request to it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from sidecar.front.generations import Generation, OfferedCopy
from sidecar.ports.openai import biases, engines, guides, schema, tokens
from sidecar.ports.openai.choice import Choice
from sidecar.ports.openai.engines import EngineApi, Prompt
from sidecar.ports.openai.logprobs import Token, UpToStop
from sidecar.ports.openai.models import Models
from sidecar.ports.rest import errors as http_errors
from sidecar.ports.rest.documents import Document
from sidecar.ports.rest.gateway import Gateway
from sidecar.ports.rest.generate_bodies import outline_of
from sidecar.protocols.http2.outbox import Piece


class PromptSource(NamedTuple):
    """A text or a chat, from which each copy gets a prompt of its own."""

    start: str  # Prompts that start alike here start alike for the model.
    render: Callable[[EngineApi, OfferedCopy], Awaitable[Prompt]]


class CallDelta(NamedTuple):
    """A piece of a tool call. The first piece of each call has its id and its name."""

    place: int  # Among the choice's calls.
    arguments: str
    id: str = ""
    name: str = ""


class Delta(NamedTuple):
    """A piece of one choice. Within it, the reasoning comes first and the calls come last."""

    number: int
    text: str
    is_last: bool
    reasoning: str = ""
    calls: tuple[CallDelta, ...] = ()
    logprobs: tuple[Token, ...] = ()  # Of the model's tokens, whatever they have become.


class Answers:
    def __init__(
        self, request_id: str, asked: schema.Generating, inputs: list[PromptSource]
    ) -> None:
        self.id, self.asked, self.inputs = request_id, asked, inputs
        self._choices = [Choice() for _ in range(asked.n * len(inputs))]
        self.prompts: dict[int, Prompt] = {}  # What each choice's copy was given.
        self.called: set[int] = set()  # The choices that have called a tool.
        self._cut_here: set[int] = set()  # Choices whose models do not stop at their stop words.
        self._sent: dict[int, tuple[OfferedCopy, Prompt]] = {}  # Each choice's latest request.
        self._counted: dict[int, tokens.Count] = {}  # The prompts that the model has not counted.

    async def run(
        self, generation: Generation, adapter: str, size_bytes: int
    ) -> AsyncIterator[list[Delta]]:
        for number in range(len(self._choices)):
            given = self.inputs[number // self.asked.n]
            outline = outline_of(f"{self.id}-{number}", adapter + given.start)
            build = partial(self._build, number, given, adapter)
            generation.start(number, outline, size_bytes // len(self.inputs), build)
        unfinished = set(range(len(self._choices)))
        while unfinished and (events := await generation.events()):
            deltas: list[Delta] = []
            try:
                for number, reply, error in events:
                    if number not in unfinished:
                        continue
                    if error:
                        raise error
                    choice = self._choices[number]
                    text = choice.add(engines.output_of(reply)) if reply else choice.end()
                    if is_last := not reply or (choice.stopped and number in self._cut_here):
                        unfinished.remove(number)
                        await self._count(number)
                    deltas.append(Delta(number, text, is_last, logprobs=choice.take_logprobs()))
            except http_errors.EXPECTED:
                if deltas:  # The tokens before an error are not lost.
                    yield deltas
                raise
            yield deltas

    def finish_reason(self, number: int) -> str:
        reason = self._choices[number].finish_reason
        return "tool_calls" if number in self.called and reason != "length" else reason

    def usage(self) -> Document:
        """Returns the counts so far. They are whole once every choice is over."""
        prompt = sum(choice.input_tokens or 0 for choice in self._choices[:: self.asked.n])
        completion = sum(
            choice.uncounted_replies if choice.output_tokens is None else choice.output_tokens
            for choice in self._choices
        )
        counts: Document = {"prompt_tokens": prompt, "completion_tokens": completion}
        counts["total_tokens"] = prompt + completion
        return counts | ({"estimated": True} if any(c.is_estimated for c in self._choices) else {})

    async def _count(self, number: int) -> None:
        """Has the tokenizer count what the model has not, once the choice is over."""
        choice, (copy, prompt) = self._choices[number], self._sent.pop(number)
        await choice.count_output(copy)
        if choice.input_tokens is None:
            if (place := number // self.asked.n) not in self._counted:
                self._counted[place] = await tokens.count(copy, prompt.text, not prompt.is_complete)
            choice.input_tokens, is_estimate = self._counted[place]
            choice.is_estimated |= is_estimate

    async def _build(
        self, number: int, given: PromptSource, adapter: str, copy: OfferedCopy
    ) -> list[Piece]:
        engine, sampling = EngineApi(await copy.config()), self.asked.sampling()
        if "seed" in sampling:  # Or the choices of one prompt would all be the same.
            sampling["seed"] += number % self.asked.n
        sampling = engine.sampling_for(sampling, self.asked.n > 1)
        is_cut_here = "stop" in sampling and not engine.takes_stop_words
        (self._cut_here.add if is_cut_here else self._cut_here.discard)(number)
        prompt = self.prompts[number] = await given.render(engine, copy)
        if guide := prompt.guide or self.asked.guide:
            sampling |= await guides.sampling_for(guide, engine, copy)
        if bias := sampling.pop(biases.FIELD, None):
            sampling |= await biases.sampling_for(bias, bool(guide), engine, copy)
        has_logprobs = (
            "logprobs" in sampling
        )  # In one reply they could be too many to read at once.
        stream = (self.asked.stream or is_cut_here or has_logprobs) and engine.can_stream
        self._sent[number] = copy, prompt
        self._choices[number] = Choice(
            prompt.text if engine.echoes and not stream else b"",
            sampling.get("stop", ()) if engine.keeps_stop_words else (),
            sampling.get("max_tokens", prompt.default_tokens),
            prompt.context_tokens,
            stream and engine.accumulates,
            UpToStop(sampling.get("stop", ())) if has_logprobs else None,
        )
        return engine.generation(f"{self.id}-{number}", prompt, sampling, adapter, stream)


@contextmanager
def answering(
    models: Models, gateway: Gateway, answers: Answers, size_bytes: int
) -> Iterator[AsyncIterator[list[Delta]]]:
    """Yields the choices' pieces in batches. Leaving the block cancels what is not over."""
    generation, adapter = models.open(gateway.admission, answers.asked.model)
    generation.default_affinity(answers.asked.prompt_cache_key)
    with generation:
        yield answers.run(generation, adapter, size_bytes)
