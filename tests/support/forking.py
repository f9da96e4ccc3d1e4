"""Runs `triton-mesh` in real processes that start at once, by forking them from `fork_server.py`.

The tests of the README, the guides and chaos start it from scratch, as a user does.
"""

import functools
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from triton_mesh.commands.local.process import Process, python_module, wait_until

_PROGRAMS = [python_module(name) for name in ("sidecar", "triton_mesh")]
_PRELOADED = "sidecar.app.sidecar", "sidecar.app.rest", "triton_mesh.commands.cli"
# Two servers take turns, so that the nodes of a mesh do not all share one seed for `hash`.
_turns = itertools.cycle(range(2))
_starting = threading.Lock()


@functools.cache
def _server(_turn, release):
    """`release` is the folder of an earlier release, or "" for this one."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    preloaded = ["sidecar.app", "sidecar.cli"] if release else _PRELOADED
    command = [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), *preloaded]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    environment |= {"PYTHONPATH": release} if release else {}
    with theirs, tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command, stdin=theirs, stdout=output, stderr=output, env=environment, process_group=0
        )
        if not ours.recv(16):
            output.seek(0)
            raise RuntimeError(f"the fork server did not start:\n{output.read().decode()}")
    return ours, process


class _Fork:
    """The part of `subprocess.Popen` that `Process` uses. `arguments` follow `python -m`."""

    def __init__(self, arguments, streams, cwd, env, process_group=0, release=""):
        self._status, self._reading = None, threading.Lock()
        self._replies, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        request = json.dumps([process_group, arguments, str(cwd), env]).encode()
        with _starting, theirs:
            server, _ = _server(0 if release else next(_turns), release)
            socket.send_fds(server, [request], [each.fileno() for each in (theirs, *streams)])
        self.pid = int(self._replies.recv(16))

    def poll(self):
        with self._reading, suppress(BlockingIOError):
            if self._status is None:
                self._status = int(self._replies.recv(16, socket.MSG_DONTWAIT))
                self._replies.close()
        return self._status

    def wait(self, timeout_s=60):
        wait_until(lambda: self.poll() is not None, timeout_s, every_s=0.005)
        return self._status

    def send_signal(self, number):
        with self._reading:
            if self._status is None:
                os.kill(self.pid, number)


class ForkedProcess(Process):
    """Any other program than this release or an earlier one starts from scratch."""

    def _spawn(self, command, **options):
        release = ""
        if command[0] == "env":  # As `release.installed` gives it.
            _, setting, *command = command
            release = options["env"]["PYTHONPATH"] = setting.removeprefix("PYTHONPATH=")
        program = list(command[: len(_PROGRAMS[0])])
        if program not in _PROGRAMS:
            return subprocess.Popen(command, **options)
        with Path(os.devnull).open("rb") as nothing:
            streams = nothing, options["stdout"], options["stderr"]
            place = options["cwd"], options["env"], options["process_group"]
            return _Fork(command[len(program) - 1 :], streams, *place, release)


def cli(*arguments, stdin=None, env=None):
    """Run a command to its end. The result is like that of `subprocess.run`."""
    arguments = ["triton_mesh", *map(str, arguments)]
    with (
        tempfile.TemporaryFile("w+") as given,
        tempfile.TemporaryFile("w+") as output,
        tempfile.TemporaryFile("w+") as errors,
    ):
        given.write(stdin or "")
        given.seek(0)
        fork = _Fork(arguments, (given, output, errors), Path.cwd(), {**os.environ, **(env or {})})
        try:
            status = fork.wait(120)
        finally:
            fork.send_signal(signal.SIGKILL)
        output.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(arguments, status, output.read(), errors.read())
