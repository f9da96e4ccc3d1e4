"""The releases that this one must stay compatible with, as git has them."""

import io
import subprocess
import tarfile
from pathlib import Path

from sidecar.local.tools import ToolMissing

ROOT = Path(__file__).parents[2]
FIRST = "a1c86ff"


def checked_out(commit, folder):
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        raise ToolMissing(f"this clone lacks commit {commit}. Run: git fetch --unshallow")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder
