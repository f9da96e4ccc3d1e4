"""Runs chat templates and response templates in processes of their own. A template is a model's
code: jinja's sandbox keeps it from Python, but only a process can be stopped once it loops or
swells.

A model uses one process at a time for prompts and one for replies, and more are started as more
models need them. So a slow template delays only its own model's new chats.
"""

import asyncio
import json
import marshal
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from grpc import StatusCode

from mesh.traffic.causes import Cause
from mesh.traffic.chats import TOOLS, Message, Tools
from mesh.traffic.replies.reader import Job, Parsed
from sidecar.ports.openai.errors import BadRequest
from sidecar.protocols.calls.chat import ChatSettings
from sidecar.protocols.calls.errors import CallError

_MOST_AT_ONCE = 32
_KEPT_IDLE = 2
_IDLE_S = 60.0
_PROGRAM = Path(__file__).with_name("template_worker.py")
_NEEDED_TO_START = ("PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH", "TZ")
# transformers imports numpy, which would reserve memory for a thread on each of the host's cores.
_SETTINGS = {"OPENBLAS_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error", "HF_HUB_OFFLINE": "1"}


class Templates:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MOST_AT_ONCE + 1, thread_name_prefix="templates")
        self._places = asyncio.Semaphore(_MOST_AT_ONCE)
        self._turns: WeakValueDictionary[tuple[str, bool], asyncio.Lock] = WeakValueDictionary()
        self._workers: set[_Worker] = set()
        # The idle workers, with the timers that retire them. The one that was used last comes last.
        self._idle: dict[_Worker, asyncio.TimerHandle] = {}

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for timer in self._idle.values():
            timer.cancel()
        for worker in self._workers:
            worker.stop()

    async def render(
        self,
        model: str,
        settings: ChatSettings,
        messages: list[Message],
        variables: Mapping[str, object],
        tools: Tools = (),
        needs_tools: bool = False,
    ) -> bytes:
        """If the chat `needs_tools`, a template that leaves them out is an error."""
        if not settings.template:
            raise BadRequest(
                f"{model} has no chat template. Put chat_template.jinja or tokenizer_config.json "
                "in its folder, name a file in its chat_template, or use /v1/completions.",
                "model",
            )
        job = settings._asdict() | {"messages": messages, "callers_variables": variables}
        job |= {"tools": list(tools), "needs_tools": needs_tools}
        outcome, result = await self._run(model, "render", job)
        if outcome == "done":
            return result
        text = result.decode(errors="replace")
        if outcome == "lost":
            raise _lost(model, int(text), messages[int(text)]["role"])
        if outcome == "image":
            raise BadRequest(
                f"The chat template of {model} has no place for an image of messages[{text}]. "
                "Send only text, or use a model that sees images.",
                f"messages[{text}]",
            )
        if outcome == "arguments":
            raise BadRequest(f"{text} must be the JSON of an object.", text)
        if outcome == "refused":
            raise BadRequest(f"The chat template of {model} refuses these: {text}", "messages")
        raise CallError(StatusCode.INTERNAL, f"the chat template of {model} {text}", Cause.MODEL)

    async def parse(self, model: str, job: Job) -> Parsed:
        """Raises `CallError`."""
        return Parsed(*await self._read(model, "parse", tuple(job)))

    async def reply_in(self, model: str, prompt_end: str, response_template: str) -> str:
        """Returns the start of the reply that a prompt has. Raises `CallError`."""
        return str(await self._read(model, "anchor", (prompt_end, response_template)))

    async def _read(self, model: str, task: str, job: object) -> Any:
        outcome, result = await self._run(model, task, job)
        if outcome != "done":
            why = result.decode(errors="replace")
            raise CallError(
                StatusCode.INTERNAL, f"the response template of {model} {why}", Cause.MODEL
            )
        return json.loads(result)

    async def _run(self, model: str, task: str, job: object) -> tuple[str, bytes]:
        async with self._turns.setdefault((model, task == "render"), asyncio.Lock()), self._places:
            worker = self._take_worker()
            running = asyncio.wrap_future(self._threads.submit(worker.run, task, job))
            running.add_done_callback(lambda _: self._rest(worker))
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                await asyncio.wait([running])  # The turn lasts as long as the worker is busy.
                raise

    def _take_worker(self) -> "_Worker":
        """Take an idle worker, and start a spare so that the next model does not wait for one."""
        while len(self._idle) < 2:
            self._workers.add(spare := _Worker())
            self._threads.submit(spare.start)
            self._idle = {spare: self._timer_for(spare)} | self._idle
        worker, timer = self._idle.popitem()
        timer.cancel()
        return worker

    def _rest(self, worker: "_Worker") -> None:
        self._idle[worker] = self._timer_for(worker)

    def _timer_for(self, worker: "_Worker") -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(_IDLE_S, self._retire, worker)

    def _retire(self, worker: "_Worker") -> None:
        if len(self._idle) > _KEPT_IDLE:
            del self._idle[worker]
            self._workers.remove(worker)
            self._threads.submit(worker.stop)


def _lost(model: str, number: int, role: str) -> BadRequest:
    if number == TOOLS:
        return BadRequest(
            f"The chat template of {model} leaves out tools. Name a file that reads them in the "
            "model's chat_template, or send none.",
            "tools",
        )
    is_order = role in ("system", "developer")
    way_out = "Move that text into a user's message" if is_order else "Send only what it reads"
    return BadRequest(
        f"The chat template of {model} leaves out text of messages[{number}], whose role is "
        f"{role}. {way_out}, or name another file in the model's chat_template.",
        f"messages[{number}]",
    )


class _Worker:
    """One process, which is started again if it has ended. Every method blocks."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()

    def start(self) -> subprocess.Popen[bytes]:
        with self._starting:
            if self._process is None or self._process.poll() is not None:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", _PROGRAM],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=_SETTINGS | {n: os.environ[n] for n in _NEEDED_TO_START if n in os.environ},
                    start_new_session=True,  # Ctrl-C starts a drain, which still needs it.
                )
            return self._process

    def stop(self) -> None:
        with self._starting:
            if self._process:
                self._process.kill()
                self._process.wait()

    def run(self, task: str, job: object) -> tuple[str, bytes]:
        """Returns the outcome and its text."""
        process = self.start()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            encoded = marshal.dumps(job)  # type: ignore[arg-type]
            process.stdin.writelines((f"{task} {len(encoded)}\n".encode(), encoded))
            process.stdin.flush()
            del encoded
        if header := process.stdout.readline().split():
            if len(text := process.stdout.read(int(header[1]))) == int(header[1]):
                return header[0].decode(), text
        process.communicate()
        if process.returncode == -signal.SIGPROF:
            return "failed", b"takes too long"
        return "failed", b"could not be run: its process ended with %d" % process.returncode
