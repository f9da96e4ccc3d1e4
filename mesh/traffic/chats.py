"""Gives a chat template its messages in the shape that it reads, and checks that none is lost.

Some templates print a message's content as a string, some loop over its parts, and some take
either. Given the wrong shape, most raise no error: they print nothing, or Python's notation for a
list. So the template is first run on a chat of the same shape whose texts are marks, and the first
shape from which every mark comes through is used. The shape that the caller sent is tried first.
Tool calls have shapes too, and the tools' names get marks like any text.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum, IntEnum, auto
from itertools import product
from typing import Any, NamedTuple

from mesh.traffic import chat_calls
from mesh.traffic.chat_calls import IMAGES, CallShape

Message = dict[str, Any]  # Its `content` is a string, or a list of parts that each have a `text`.
Tools = Sequence[dict[str, Any]]
Render = Callable[[list[Message], Tools], str]  # Raises `TemplateFailed`.

# A mark has only digits, so a template that escapes text or changes its case leaves it whole.
_MARK_PREFIX = "7308154926"
_MARK = re.compile(_MARK_PREFIX + r"\d{8}")
# A key of each marked part. It appears in a prompt only if the template has printed a part whole.
_WHOLE_PART = "6295180437" * 2
_START_CHARACTERS = 32  # A text's first mark comes after these, as a template may test them.
TOOLS = -1  # It stands for the tools, in place of a message's number.
_ROLES = ("system", "user", "assistant")


class TemplateFailed(Exception):
    """The template has raised an error, which it might not for messages of another shape."""


class TemplateRefused(TemplateFailed):
    """The template's own objection to the messages."""


class TextLost(Exception):
    def __init__(self, number: int) -> None:
        self.number = number  # Of the first message that the prompt does not hold.


class ImageLost(Exception):
    def __init__(self, number: int) -> None:
        self.number = number  # Of the first message for whose image the prompt has no place.


class _Content(Enum):
    AS_SENT = auto()
    STRING = auto()
    PARTS = auto()
    ONE_PART = auto()


class _Flaw(IntEnum):
    """What has gone wrong with one shape of the messages. With an earlier flaw in this list, the
    template has got further."""

    LOSES_TEXT = auto()
    REFUSES = auto()
    FAILS = auto()
    PRINTS_PARTS = auto()


class _Shape(NamedTuple):
    contents: Mapping[str, _Content]  # By role. A developer's is shaped as the system's.
    keeps_developer: bool
    calls: CallShape


class _Marked(NamedTuple):
    messages: list[Message]
    tools: Tools
    owners: dict[str, int]  # Each mark that a prompt must hold, with its message's number.

    def lost_in(self, prompt: str) -> list[int]:
        found = set(_MARK.findall(prompt))
        return [number for mark, number in self.owners.items() if mark not in found]


def prompt_of(messages: list[Message], template: str, render: Render, tools: Tools = ()) -> str:
    """Renders a chat's prompt. Raises `TextLost`, `ImageLost` or `TemplateFailed`."""
    if tools and "tools" not in template:
        raise TextLost(TOOLS)
    shape, holds_marks = _best_shape(messages, tools, template, render)
    _check_images(messages, tools, shape, render)
    prompt = render(_shaped(messages, shape), tools)
    missing = _first_missing(messages, prompt)
    if holds_marks and missing is None:
        return prompt
    # The template may only have changed a text, as by escaping it. Marks inside the texts tell.
    marked = _marked(messages, tools, keeps_texts=True)
    try:
        lost = marked.lost_in(render(_shaped(marked.messages, shape), marked.tools))
    except TemplateFailed:
        lost = [] if missing is None else [missing]
    if lost:
        raise TextLost(lost[0])
    return prompt


def texts_of(message: Message) -> list[str]:
    content = message["content"]
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def with_texts(message: Message, texts: Sequence[str]) -> Message:
    """The message in the same shape, with other texts."""
    return message | {"content": texts[0] if isinstance(message["content"], str) else _parts(texts)}


def _check_images(messages: list[Message], tools: Tools, shape: _Shape, render: Render) -> None:
    """The template has to write a model's own token for each image. So the prompt must change if a
    message has one image less, and must not be the parts' notation."""
    numbers = [number for number, message in enumerate(messages) if IMAGES in message]
    if not numbers:
        return
    marked = _marked(messages, tools, keeps_texts=False)
    flaw, _ = _tried(_shaped(marked.messages, shape), marked, render)
    if flaw in (_Flaw.FAILS, _Flaw.PRINTS_PARTS):
        raise ImageLost(numbers[0])
    whole = render(_shaped(marked.messages, shape), marked.tools)
    for number in numbers:
        fewer = list(marked.messages)
        fewer[number] = fewer[number] | {IMAGES: fewer[number][IMAGES][:-1]}
        with suppress(TemplateFailed):
            if render(_shaped(fewer, shape), marked.tools) == whole:
                raise ImageLost(number)


def _best_shape(
    messages: list[Message], tools: Tools, template: str, render: Render
) -> tuple[_Shape, bool]:
    """Also returns whether every mark came through. If no shape does that, the best is the one
    that gives the most telling error."""
    marked = _marked(messages, tools, keeps_texts=False)
    tried: list[list[Message]] = []
    flawed: dict[tuple[_Flaw, int, bool], _Shape] = {}
    for shape in _shapes(template, any("tool_calls" in each for each in messages)):
        if (shaped := _shaped(marked.messages, shape)) in tried:
            continue
        tried.append(shaped)
        flaw, lost = _tried(shaped, marked, render)
        if flaw is None:
            return shape, True
        has_parts = any(isinstance(message["content"], list) for message in shaped)
        flawed.setdefault((flaw, lost, has_parts), shape)
    return flawed[min(flawed)], False


def _tried(shaped: list[Message], marked: _Marked, render: Render) -> tuple[_Flaw | None, int]:
    """What goes wrong with these messages, and how many marks are lost."""
    try:
        prompt = render([_with_telltale(message) for message in shaped], marked.tools)
    except TemplateFailed as failure:
        return _Flaw.REFUSES if isinstance(failure, TemplateRefused) else _Flaw.FAILS, 0
    if _WHOLE_PART in prompt or f"{{'{_MARK_PREFIX}" in prompt:
        return _Flaw.PRINTS_PARTS, 0
    lost = len(marked.lost_in(prompt))
    return _Flaw.LOSES_TEXT if lost else None, lost


def _shapes(template: str, has_calls: bool) -> Iterator[_Shape]:
    """As in vLLM, a template is given the role `developer` only if it names that role."""
    names_developer = "'developer'" in template or '"developer"' in template
    alike = [(content,) * len(_ROLES) for content in _Content]
    mixed = list(product((_Content.STRING, _Content.PARTS), repeat=len(_ROLES)))
    for keeps_developer in (True, False) if names_developer else (False,):
        for contents, calls in product(
            alike + mixed, chat_calls.SHAPES[: None if has_calls else 1]
        ):
            yield _Shape(dict(zip(_ROLES, contents, strict=True)), keeps_developer, calls)


def _shaped(messages: list[Message], shape: _Shape) -> list[Message]:
    if not shape.keeps_developer and any(each["role"] == "developer" for each in messages):
        messages = _with_one_system_message(messages)
    usual = shape.contents["system"]
    shaped = [m | {"content": _content(m, shape.contents.get(m["role"], usual))} for m in messages]
    return [_with_images(m) if IMAGES in m else m for m in chat_calls.shaped(shaped, shape.calls)]


def _with_images(message: Message) -> Message:
    parts = list(message["content"])
    for place in message[IMAGES]:
        parts.insert(place, {"type": "image"})
    return {key: value for key, value in message.items() if key != IMAGES} | {"content": parts}


def _content(message: Message, wanted: _Content) -> object:
    if wanted is _Content.AS_SENT or IMAGES in message:
        return message["content"]
    if wanted is _Content.PARTS:
        return _parts(texts_of(message))
    text = "\n".join(texts_of(message))
    return text if wanted is _Content.STRING else _parts([text])


def _parts(texts: Sequence[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """As vLLM does, it joins the developer's and the system's messages, and puts them first."""
    orders = [each for each in messages if each["role"] in ("system", "developer")]
    others = [each for each in messages if each["role"] not in ("system", "developer")]
    if len(orders) == 1:
        return [orders[0] | {"role": "system"}, *others]
    texts = ("\n".join(texts_of(each)) for each in orders)
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def _marked(messages: list[Message], tools: Tools, keeps_texts: bool) -> _Marked:
    """Each text gets a mark at its end, and a long one gets another near its start. An assistant's
    has only the first, because templates rightly remove the reasoning with which it starts."""
    owners: dict[str, int] = {}

    def mark(number: int) -> str:
        owners[made := f"{_MARK_PREFIX}{len(owners):08}"] = number
        return made

    def with_marks(text: str, number: int) -> str:
        if not text.strip():
            return text
        if not keeps_texts:
            return mark(number)
        if messages[number]["role"] == "assistant" or len(text) <= 2 * _START_CHARACTERS:
            return text + mark(number)
        return text[:_START_CHARACTERS] + mark(number) + text[_START_CHARACTERS:] + mark(number)

    def call_with_marks(call: Message, number: int) -> Message:
        arguments = call["function"]["arguments"]
        if arguments:
            arguments = {mark(number): mark(number)} | (arguments if keeps_texts else {})
        name = call["function"]["name"] + mark(number)
        return call | {"function": {"name": name, "arguments": arguments}}

    marked = []
    for number, message in enumerate(messages):
        marked.append(with_texts(message, [with_marks(text, number) for text in texts_of(message)]))
        if calls := message.get("tool_calls"):
            marked[-1]["tool_calls"] = [call_with_marks(call, number) for call in calls]
    functions = (tool["function"] for tool in tools)
    named = [each | {"name": each["name"] + mark(TOOLS)} for each in functions]
    return _Marked(marked, [{"type": "function", "function": each} for each in named], owners)


def _with_telltale(message: Message) -> Message:
    if not isinstance(content := message["content"], list):
        return message
    return message | {"content": [part | {_WHOLE_PART: ""} for part in content]}


def _first_missing(messages: list[Message], prompt: str) -> int | None:
    """The number of the first message whose text is not in the prompt, after those before it."""
    at = 0
    for number, message in enumerate(messages):
        for text in map(str.strip, texts_of(message)):
            if (at := prompt.find(text, at)) < 0:
                return number
            at += len(text)
    return None
