"""Child processes that log to a file and never outlive their parent."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
HOST = "127.0.0.1"

# This shell leads a process group, and kills the group when its input closes, which happens however
# the parent ends. Triton's model processes are in the group too.
_REAPER = "trap '' INT TERM HUP; read _; kill -KILL 0"
_handed_out: set[int] = set()


class LaunchError(Exception):
    pass


class Process:
    _spawn = subprocess.Popen

    def __init__(
        self, name: str, command: Sequence[str], log: Path, environment: Mapping[str, str] = {}
    ) -> None:
        self.name, self.log = name, log
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("TRITON_MESH_", "ETCD_"))
        }
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER], stdin=subprocess.PIPE, process_group=0
        )
        with log.open("ab") as output:
            self._child = self._spawn(
                command,
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**inherited, **environment},
                process_group=self._reaper.pid,
            )
        self.pid = self._child.pid

    @property
    def running(self) -> bool:
        return self._child.poll() is None

    def signal(self, number: signal.Signals) -> None:
        self._child.send_signal(number)

    def wait(self, timeout_s: float = 60) -> int:
        return self._child.wait(timeout_s)

    def kill(self) -> None:
        """Kills the process and all that it started."""
        if self._reaper.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._reaper.pid, signal.SIGKILL)
            self._reaper.communicate()
            self._child.wait()

    def await_ready(self, ready: Callable[[], object], timeout_s: float = 60) -> None:
        with suppress(TimeoutError):
            wait_until(lambda: not self.running or ready(), timeout_s)
            if self.running:
                return
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-15:])
        raise LaunchError(f"{self.name} did not start. Its log ends:\n{tail}")


def python_module(module: str, *arguments: str) -> list[str]:
    # -P: a folder named `mesh` or `sidecar` in the working folder must not shadow ours.
    return [sys.executable, "-P", "-m", module, *arguments]


def wait_until(condition: Callable[[], T], timeout_s: float = 60, every_s: float = 0.02) -> T:
    """A long wait asks less often, as the asking slows down the processes that it waits for."""
    began_at = time.monotonic()
    while not (result := condition()):
        if (waited_s := time.monotonic() - began_at) > timeout_s:
            raise TimeoutError(f"still waiting after {timeout_s:g} s")
        time.sleep(max(every_s, min(waited_s / 20, 5 * every_s, 0.1)))
    return result


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def free_port(preferred: int = 0) -> int:
    """Picks a port below the ephemeral range, so that no outgoing connection can take it."""
    while True:
        port, preferred = preferred or random.randrange(15000, 32000), 0
        with socket.socket() as probe, suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((HOST, port))
            if port not in _handed_out:
                _handed_out.add(port)
                return port
