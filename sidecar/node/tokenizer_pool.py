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
        self._unusable: dict[_Key, str] = {}  # Why. These are not read again for a while.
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
            if key not in self._idle and key not in self._unusable:
                await self._load(key, read)
            if key in self._unusable:
                raise CallError(StatusCode.FAILED_PRECONDITION, self._unusable[key])
            outcome, result = await self._ask(key, task, job.given)
        if outcome == "refused":
            raise CallError(StatusCode.INVALID_ARGUMENT, result.decode())
        if outcome != "done":
            raise CallError(
                StatusCode.FAILED_PRECONDITION, f"its tokenizer fails: {result.decode()}"
            )
        return result

    async def _load(self, key: _Key, read: Callable[[], Awaitable[bytes]]) -> None:
        try:
            outcome, why = await self._ask(key, "load", await read())
        except CallError as error:
            if error.code is not StatusCode.FAILED_PRECONDITION:
                raise
            self._unusable[key] = error.details
        else:
            if outcome == "done":
                return
            self._unusable[key] = f"its tokenizer does not load: {why.decode()}"
        asyncio.get_running_loop().call_later(_IDLE_S, self._unusable.pop, key)

    async def _ask(self, key: _Key, task: str, given: bytes) -> tuple[str, bytes]:
        worker = self._take(key)
        working = asyncio.create_task(asyncio.to_thread(worker.ask, task, given))
        working.add_done_callback(lambda _: self._rest(key, worker))
        try:
            return await asyncio.shield(working)
        except asyncio.CancelledError:
            await asyncio.wait([working])  # The turn lasts as long as the worker is busy.
            raise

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

    def ask(self, task: str, given: bytes) -> tuple[str, bytes]:
        """Returns the outcome and its text. The first job starts the process."""
        process = self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={name: os.environ[name] for name in _NEEDED_TO_START if name in os.environ}
            | {"TOKENIZERS_PARALLELISM": "false"},
            start_new_session=True,  # Ctrl-C starts a drain, which still needs it.
        )
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.writelines((f"{task} {len(given)}\n".encode(), given))
            process.stdin.flush()
        outcome, text = "failed", b"it takes too much time or memory"
        if header := process.stdout.readline().split():
            if len(read := process.stdout.read(int(header[1]))) == int(header[1]):
                outcome, text = header[0].decode(), read
        if outcome == "failed":
            self.stop()
        return outcome, text

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()
