"""Gives a chat template the tool calls of a chat's history in the shapes that templates read."""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from mesh.traffic.replies.families import family_of

Message = dict[str, Any]
# A message with images has this key, with their places among its parts. They are not in `content`.
IMAGES = "images"


class CallShape(NamedTuple):
    """Mistral's older templates write a system message only if the user has spoken last, and let
    an assistant speak only once in each turn."""

    folds_system: bool  # The system's text starts the user's last message.
    is_split: bool  # Text and each call have their own message, as Llama 3's template needs.
    defers_text: bool  # The text beside calls joins the assistant's answer that follows them.
    has_text_arguments: bool  # Most templates take an object. DeepSeek V3's takes its JSON.
    has_null_content: bool


SHAPES = [CallShape(*each) for each in product((False, True), repeat=5) if each[1] or not each[2]]


class BadArguments(Exception):
    def __init__(self, number: int, place: int) -> None:
        super().__init__(f"messages[{number}].tool_calls[{place}].function.arguments")


def prepared(messages: list[Message], template: str) -> list[Message]:
    """Returns the messages with arguments as objects, and with ids in the form that the model was
    trained on. Raises `BadArguments`."""
    family, count, result = family_of(template), 0, []
    ids: dict[str, str] = {}
    for number, message in enumerate(messages):
        calls = []
        for place, call in enumerate(message.get("tool_calls", ())):
            name, arguments = call["function"]["name"], _object(call["function"]["arguments"])
            if arguments is None:
                raise BadArguments(number, place)
            ids[call["id"]], count = _id_for(family, call["id"], name, count), count + 1
            function = {"name": name, "arguments": arguments}
            calls.append(call | {"id": ids[call["id"]], "function": function})
        if answered := message.get("tool_call_id"):
            own_id = ids.get(answered) or _id_for(family, answered, "", count)
            message = message | {"tool_call_id": own_id}
        result.append(message | {"tool_calls": calls} if calls else message)
    return result


def shaped(messages: list[Message], shape: CallShape) -> list[Message]:
    if shape.folds_system:
        messages = _with_system_folded(messages)
    if shape.defers_text:
        messages = _with_text_deferred(messages)
    split = _split(messages) if shape.is_split else messages
    return [_with_shape(each, shape) if "tool_calls" in each else each for each in split]


def _object(arguments: object) -> Message | None:
    try:
        found = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
        json.dumps(found, ensure_ascii=False).encode()  # No tokenizer takes half a surrogate pair.
    except (ValueError, RecursionError):
        return None
    return {} if found is None else found if isinstance(found, dict) else None


def _id_for(family: str, given: str, name: str, count: int) -> str:
    if family == "kimi-k2":
        return f"functions.{name}:{count}"
    if family != "mistral":
        return given
    is_usable = re.fullmatch("[a-zA-Z0-9]{9}", given[-9:])
    return given[-9:] if is_usable else hashlib.sha256(given.encode()).hexdigest()[:9]


def _with_shape(message: Message, shape: CallShape) -> Message:
    if shape.has_null_content and not _has_text(message):
        message = message | {"content": None}
    if not shape.has_text_arguments:
        return message
    calls = []
    for call in message["tool_calls"]:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls}


def _has_text(message: Message) -> bool:
    content = message["content"]
    return bool(content if isinstance(content, str) else any(part["text"] for part in content))


def _joined(first: Message, second: Message) -> Message:
    """Returns the second message, with the content of the first before its own."""
    contents = first["content"], second["content"]
    if all(isinstance(each, str) for each in contents):
        return second | {"content": "\n\n".join(filter(None, contents))}
    start, rest = ([{"type": "text", "text": c}] if isinstance(c, str) else c for c in contents)
    start = [*start, {"type": "text", "text": "\n\n"}]  # Or their ends could spell a special token.
    moved = {IMAGES: [place + len(start) for place in second[IMAGES]]} if IMAGES in second else {}
    return second | {"content": start + rest} | moved


def _with_system_folded(messages: list[Message]) -> list[Message]:
    first, *rest = messages
    users = [place for place, each in enumerate(rest) if each["role"] == "user"]
    if first["role"] != "system" or not users:
        return messages
    rest[users[-1]] = _joined(first, rest[users[-1]])
    return rest


def _with_text_deferred(messages: list[Message]) -> list[Message]:
    """All that an assistant says in a turn goes into its last message that has text."""
    result, speaker = list(messages), None
    for place in reversed(range(len(result))):
        if (message := result[place])["role"] == "user":
            speaker = None
        elif message["role"] == "assistant" and _has_text(message):
            if speaker is None or "tool_calls" not in message:
                speaker = place
            else:
                result[speaker] = _joined(message, result[speaker])
                result[place] = message | {"content": ""}
    return result


def _split(messages: list[Message]) -> Iterator[Message]:
    """Yields an assistant's text, and then each of its calls with the result of that call."""
    waiting: dict[str, list[Message]] = {}
    for message in messages:
        if message["role"] == "tool":
            yield from waiting.pop(message["tool_call_id"], ())
            yield message
            continue
        yield from (call for calls in waiting.values() for call in calls)
        waiting = {}
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        if "tool_calls" not in message or _has_text(message):
            yield rest
            rest = {"role": "assistant", "content": "" if isinstance(rest["content"], str) else []}
        for call in message.get("tool_calls", ()):
            waiting.setdefault(call["id"], []).append(rest | {"tool_calls": [call]})
    yield from (call for calls in waiting.values() for call in calls)
