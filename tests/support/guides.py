"""Runs the commands of a page of the manual, as they are written there."""

import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from triton_mesh.commands.local.process import Process

ROOT = Path(__file__).parents[2]


class Guide:
    """`folder` stands for a clone in which `make install` has run."""

    def __init__(self, page, folder):
        self.folder = folder
        (folder / ".venv").symlink_to(sys.prefix)
        shutil.copytree(ROOT / "examples", folder / "examples")
        text = (ROOT / "docs" / "guides" / page).read_text().replace("make install\n", "")
        self._blocks = iter(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))

    def set_up(self):
        """Runs the next block but for its last line, which is then the next block."""
        *before, last = next(self._blocks).splitlines()
        self._run("\n".join(before))
        self._blocks = iter([last, *self._blocks])

    @contextmanager
    def dev(self, auto_complete=True):
        """The next block, whose last line starts a cluster. The rest must run while it is up.

        To complete a config, Triton adds over a second to each load.
        """
        self.set_up()
        start = next(self._blocks).removesuffix(" | tee -i dev.log")  # It logs there anyway.
        start += "" if auto_complete else " --triton-arg=--disable-auto-complete-config"
        environment = {"TMPDIR": str(self.folder)}
        dev = Process("dev", shlex.split(start), self.folder / "dev.log", environment)
        try:
            dev.await_ready(lambda: "until Ctrl-C" in dev.log.read_text(), timeout_s=400)
            assert "on 127.0.0.1:8033" in dev.log.read_text(), "the guide needs this port free"
            yield dev
            assert list(self._blocks) == []
        finally:
            dev.kill()

    def step(self, status=0):
        """What the next block prints."""
        return self._run(next(self._blocks), status)

    def _run(self, script, status=0):
        done = subprocess.run(
            ["bash", "-ec", script],
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=200,
        )
        assert done.returncode == status, f"{script}\n{done.stdout}"
        return done.stdout
