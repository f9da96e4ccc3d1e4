"""The canary guide's pipeline, against a command that only notes what it is asked."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from triton_mesh import ErrorCode
from triton_mesh.commands.cli.outcome import print_json

GUIDE = Path(__file__).parents[2] / "docs/guides/canary.md"
COMMAND = '#!/bin/sh\necho "$1" >> asked\n[ "$1" != apply ] || { cat answer; exit 1; }\n'


@pytest.mark.parametrize("code", ErrorCode)
def test_it_rolls_back_only_its_own_canary(tmp_path, capsys, code):
    print_json({"models": [{"serving_revision": "r1"}], "errors": [{"code": code}]})
    (tmp_path / "answer").write_text(capsys.readouterr().out)
    (programs := tmp_path / ".venv/bin").mkdir(parents=True)
    (programs / "python").symlink_to(sys.executable)
    (programs / "triton-mesh").write_text(COMMAND)
    (programs / "triton-mesh").chmod(0o755)
    script = re.search(r"cat > release.sh <<'END'\n(.*?)\nEND", GUIDE.read_text(), re.DOTALL)[1]
    assert subprocess.run(["sh", "-c", script], cwd=tmp_path, check=False).returncode == 1
    is_its_own = code in (ErrorCode.TIMEOUT, ErrorCode.MODEL_FAILED)
    assert (tmp_path / "asked").read_text().split() == ["apply"] + ["rollback"] * is_its_own
