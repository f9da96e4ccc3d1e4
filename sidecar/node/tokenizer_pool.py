"""Runs the tokenizers of this node's copies, each in a process that lasts while it is in use.

A revision uses one process, for one job at a time. So a slow tokenizer delays only its own model.
"""

import asyncio
import os
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from grpc import StatusCode

from mesh import humanize
from sidecar.protocols.calls.chat import MOST_TOKENIZED_BYTES
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.pb.peer_pb2 import TokenizeRequest

_MOST_PROCESSES = 4
_IDLE_S = 300.0
_PROGRAM = Path(__file__).with_name("tokenizer_worker.py")
_NEEDED_TO_START = ("PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")

_Key = tuple[str, str]  # A model and its revision.


class TokenizerPool:
    def __init__(self) -> None:
        self._places = asyncio.Semaphore(_MOST_PROCESSES)
        self._turns: WeakValueDictionary[_Key, asyncio.Lock] = WeakValueDictionary()
        self._busy = 0
        # The idle workers, with the timers that retire them. The one that was used last comes last.
        self._idle: dict[_Key, tuple[_Worker, asyncio.TimerHandle]] = {}

    async def run(
        self, revision: str, job: TokenizeRequest, read: Callable[[], Awaitable[bytes]]
    ) -> bytes:
        """`read` gives the revision's tokenizer.json. Raises `CallError`."""
        if len(job.given) > MOST_TOKENIZED_BYTES:
            most = humanize.size(MOST_TOKENIZED_BYTES)
            raise CallError(StatusCode.INVALID_ARGUMENT, f"its tokenizer is given {most} at most")
        task = TokenizeRequest.Task.Name(job.task).lower() + "+special" * job.add_special_tokens
        key = job.model, revision
        async with self._turns.setdefault(key, asyncio.Lock()), self._places:
            file = b"" if key in self._idle else await read()
            worker = self._take(key)
            working = asyncio.create_task(asyncio.to_thread(worker.run, file, task, job.given))
            working.add_done_callback(lambda _: self._rest(key, worker))
            try:
                outcome, result = await asyncio.shield(working)
            except asyncio.CancelledError:
                await asyncio.wait([working])  # The turn lasts as long as the worker is busy.
                raise
        if outcome == "refused":
            raise CallError(StatusCode.INVALID_ARGUMENT, result.decode())
        if outcome == "failed":
            raise CallError(
                StatusCode.FAILED_PRECONDITION, f"its tokenizer fails: {result.decode()}"
            )
        return result

    def _take(self, key: _Key) -> "_Worker":
        self._busy += 1
        if key in self._idle:
            worker, timer = self._idle.pop(key)
            timer.cancel()
            return worker
        if len(self._idle) + self._busy > _MOST_PROCESSES:
            self._retire(next(iter(self._idle)))
        return _Worker()

    def _rest(self, key: _Key, worker: "_Worker") -> None:
        self._busy -= 1
        if worker.is_running:
            loop = asyncio.get_running_loop()
            self._idle[key] = worker, loop.call_later(_IDLE_S, self._retire, key)

    def _retire(self, key: _Key) -> None:
        worker, timer = self._idle.pop(key)
        timer.cancel()
        asyncio.get_running_loop().run_in_executor(None, worker.stop)


class _Worker:
    """One process, which also ends with the sidecar. Every method blocks."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def run(self, file: bytes, task: str, given: bytes) -> tuple[str, bytes]:
        """Returns the outcome and its text. The first job needs the tokenizer's file."""
        if not self._process:
            self._process = subprocess.Popen(
                [sys.executable, "-P", _PROGRAM],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={name: os.environ[name] for name in _NEEDED_TO_START if name in os.environ}
                | {"TOKENIZERS_PARALLELISM": "false"},
                start_new_session=True,  # Ctrl-C starts a drain, which still needs it.
            )
            if (loaded := self._ask(self._process, "load", file))[0] != "done":
                self.stop()
                return loaded
        return self._ask(self._process, task, given)

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()

    def _ask(self, process: subprocess.Popen[bytes], task: str, given: bytes) -> tuple[str, bytes]:
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.writelines((f"{task} {len(given)}\n".encode(), given))
            process.stdin.flush()
        if header := process.stdout.readline().split():
            if len(text := process.stdout.read(int(header[1]))) == int(header[1]):
                return header[0].decode(), text
        self.stop()
        return "failed", b"it takes too much time or memory"
