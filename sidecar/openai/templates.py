"""Renders chat templates in processes of their own. A template is a model's code: jinja's sandbox
keeps it from Python, but only a process can be stopped once it loops or swells."""

import asyncio
import json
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

from sidecar.calls.chat import ChatSettings
from sidecar.calls.errors import CallError
from sidecar.openai.errors import BadRequest

_WORKERS = 2  # A model has one at a time, so a slow template leaves the other free.
_PROGRAM = Path(__file__).with_name("template_worker.py")
_NEEDED_TO_START = ("PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH", "TZ")


class Templates:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_WORKERS, thread_name_prefix="templates")
        self._workers: dict[int, subprocess.Popen[bytes]] = {}  # By thread.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._workers.values()):
            worker.kill()
            worker.wait()

    async def render(
        self,
        model: str,
        settings: ChatSettings,
        messages: list[dict[str, str]],
        variables: Mapping[str, object],
    ) -> str:
        if not settings.template:
            raise BadRequest(
                f"{model} has no chat template. Put chat_template.jinja or tokenizer_config.json "
                "in its folder, name a file in its chat_template, or use /v1/completions.",
                "model",
            )
        job = settings._asdict() | {"messages": messages, "callers_variables": variables}
        async with self._turns.setdefault(model, asyncio.Lock()):
            rendering = asyncio.wrap_future(self._threads.submit(self._in_worker, job))
            try:
                outcome, text = await asyncio.shield(rendering)
            except asyncio.CancelledError:
                await asyncio.wait([rendering])  # The turn lasts as long as the worker is busy.
                raise
        if outcome == "refused":
            raise BadRequest(f"The chat template of {model} refuses these: {text}", "messages")
        if outcome == "failed":
            raise CallError(StatusCode.INTERNAL, f"the chat template of {model} {text}")
        return str(text)

    def _in_worker(self, job: Mapping[str, object]) -> Any:
        worker = self._workers.get(threading.get_ident())
        if worker is None or worker.poll() is not None:
            worker = self._workers[threading.get_ident()] = subprocess.Popen(
                [sys.executable, "-P", _PROGRAM],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={name: os.environ[name] for name in _NEEDED_TO_START if name in os.environ},
                start_new_session=True,  # Ctrl-C starts a drain, which still needs it.
            )
        assert worker.stdin and worker.stdout
        with suppress(BrokenPipeError):
            worker.stdin.write(json.dumps(job).encode() + b"\n")
            worker.stdin.flush()
        if (line := worker.stdout.readline()).endswith(b"\n"):
            return json.loads(line)
        worker.communicate()
        if worker.returncode == -signal.SIGPROF:
            return "failed", "takes too long"
        return "failed", f"could not be rendered: its process ended with {worker.returncode}"
