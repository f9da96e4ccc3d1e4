"""A program that renders chat templates as `transformers` does, and parses replies with it.

A job is a line with a task and a size, and then that many bytes in `marshal`'s format. The answer
is a line with an outcome and a size, and then a text. The program is run by its path, so
that it starts without importing the sidecar.
"""

import json
import marshal
import resource
import signal
import sys
from datetime import datetime
from functools import cache, lru_cache, partial
from importlib import import_module
from itertools import islice
from types import ModuleType
from typing import Any, NoReturn

from jinja2 import StrictUndefined, Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mesh.traffic import chat_calls, chats
from mesh.traffic.chats import Message, TemplateFailed, TemplateRefused, TextLost, Tools
from mesh.traffic.replies.reader import Job
from mesh.traffic.special_tokens import SpecialTokens

_CPU_S = 2.0
_BYTES_PER_CPU_S = 2**20  # A large job gets more time, at this rate.
_GRACE_S = 1.0
_MEMORY_BYTES = 2**30
_ADDED_CHARACTERS = 2**20  # To twice the size of the job.
# Left empty, it would run the turns together.
_UNKNOWN_END = StrictUndefined(
    "eos_token has no value. Put the tokenizer's tokenizer_config.json in the model's folder"
)


class _OverLimit(BaseException):
    """Ends the job. It is no `Exception`, because jinja catches those in places."""


class _GenerationTag(Extension):
    """It marks an assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: object) -> NoReturn:
    raise TemplateRefused(str(message)[:1000])


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@lru_cache(maxsize=64)
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment.from_string(source)


_special_tokens = lru_cache(maxsize=16)(SpecialTokens)


def _run(
    source: str, variables: dict[str, Any], limit: int, messages: list[Message], tools: Tools
) -> str:
    pieces, size = [], 0
    variables = variables | ({"tools": tools} if tools else {})
    try:
        for piece in _compiled(source).generate(variables | {"messages": messages}):
            pieces.append(piece)
            if (size := size + len(piece)) > limit:
                raise _OverLimit(f"writes more than {limit} characters")
    except (TemplateRefused, MemoryError):
        raise
    except TemplateSyntaxError as error:
        raise TemplateFailed(f"has a mistake in line {error.lineno}: {error.message}") from None
    except Exception as error:
        raise TemplateFailed(f"has raised {type(error).__name__}: {str(error)[:1000]}") from None
    return "".join(pieces)


def _as_text(value: Any, tokens: SpecialTokens) -> Any:
    if isinstance(value, dict):
        return {tokens.as_text(key): _as_text(each, tokens) for key, each in value.items()}
    if isinstance(value, list):
        return [_as_text(each, tokens) for each in value]
    return tokens.as_text(value) if isinstance(value, str) else value


def _messages_as_text(messages: list[Message], tokens: SpecialTokens) -> list[Message]:
    texts = iter(tokens.as_texts([text for each in messages for text in chats.texts_of(each)]))
    return [
        chats.with_texts(each, list(islice(texts, len(chats.texts_of(each)))))
        | {key: _as_text(each[key], tokens) for key in each.keys() - {"role", "content"}}
        for each in messages
    ]


def _render(job: dict[str, Any], limit: int) -> tuple[str, str]:
    template, tokens = job["template"], _special_tokens(tuple(job["special_tokens"]))
    variables: dict[str, Any] = {"add_generation_prompt": True, "tools": None, "documents": None}
    if not job["variables"]:
        variables["eos_token"] = _UNKNOWN_END
    variables |= _as_text(job["callers_variables"], tokens) | job["variables"]
    tools = _as_text(job["tools"], tokens)
    if not job["needs_tools"] and tools:  # The template gets them, and may leave them out.
        variables["tools"], tools = tools, []
    try:
        messages = _messages_as_text(chat_calls.prepared(job["messages"], template), tokens)
        # A tool's result may be anybody's text, such as a web page.
        markers = _special_tokens(tuple(job["markers"]))
        messages = [
            chats.with_texts(m, markers.as_texts(chats.texts_of(m))) if m["role"] == "tool" else m
            for m in messages
        ]
        run = partial(_run, template, variables, limit)
        return "done", chats.prompt_of(messages, template, run, tools)
    except chat_calls.BadArguments as place:
        return "arguments", str(place)
    except RecursionError:
        return "refused", "the arguments of a call are nested too deeply"
    except chats.ImageLost as lost:
        return "image", str(lost.number)
    except TextLost as lost:
        return "lost", str(lost.number)
    except TemplateRefused as refusal:
        return "refused", str(refusal)
    except TemplateFailed as failure:
        return "failed", str(failure)


@cache
def _parser() -> ModuleType:
    """The import takes a second and 50 MiB, so only a process that parses pays for it."""
    # transformers would import these if they are installed, and PyTorch alone is over the limit.
    sys.modules.update(dict.fromkeys(("torch", "PIL")))  # type: ignore[arg-type]
    return import_module("mesh.traffic.replies.parser")


def _parse(task: str, job: Any) -> tuple[str, str]:
    try:
        found = _parser().parse(Job(*job)) if task == "parse" else _parser().reply_in(*job)
    except MemoryError:
        raise
    except Exception as error:
        return "failed", f"has a mistake: {str(error)[:1000]}"
    return "done", json.dumps(found, ensure_ascii=False)


def _do_within_limits(task: str, job: bytes) -> tuple[str, str]:
    """The first timer interrupts a loop, and the process lives on. One long operation, such as a
    huge power, cannot be interrupted, so the second timer's signal ends the process."""
    cpu_s = _CPU_S + len(job) / _BYTES_PER_CPU_S

    def interrupt(*_: object) -> NoReturn:
        raise _OverLimit(f"takes too long: more than {cpu_s:.1f} s of CPU")

    if task != "render":
        _parser()
    signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, cpu_s)
        signal.setitimer(signal.ITIMER_PROF, cpu_s + _GRACE_S)
        if task != "render":
            return _parse(task, marshal.loads(job))
        return _render(marshal.loads(job), 2 * len(job) + _ADDED_CHARACTERS)
    except _OverLimit as excess:
        return "failed", str(excess)
    except MemoryError:
        return "failed", "takes too much memory: more than 1 GiB"
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    jobs, results = sys.stdin.buffer, sys.stdout.buffer
    while header := jobs.readline().split():
        outcome, text = _do_within_limits(header[0].decode(), jobs.read(int(header[1])))
        encoded = text.encode(errors="surrogatepass")
        results.writelines((f"{outcome} {len(encoded)}\n".encode(), encoded))
        results.flush()


if __name__ == "__main__":
    main()
