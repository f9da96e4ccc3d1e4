"""Installs the programs that the tests run, or says which cannot be had. `make test` runs it.

Each is taken from PATH if it is there.
"""

import os
import re
import shutil
import subprocess
import sys
from functools import partial

from tests.support import agent_libraries, classical, release
from triton_mesh.commands.local import tools
from triton_mesh.commands.local.tools import ToolMissing

# These go into the user's cache, without root.
_PACKAGES = {
    "docker-compose": {"conda": "docker-compose"},
    "docker-registry": {"debian": "docker-registry"},
    "grpcurl": {"conda": "grpcurl"},
    "h2load": {"debian": "nghttp2-client"},
    "helm": {"conda": "kubernetes-helm"},
    "kube-apiserver": {"conda": "kubernetes-server"},
    "nginx": {"debian": "nginx"},
    "oras": {"conda": "oras"},
    "promtool": {"debian": "prometheus", "conda": "prometheus"},
    "weed": {"conda": "seaweedfs"},
}
# These must be on PATH, so only root can install their Debian packages.
_SYSTEM_PACKAGES = {"chromium": "chromium", "curl": "curl", "ip": "iproute2"}
# The README and the chat guide have `dev` install these for their models.
MINILM_PACKAGES = ["--requirement", str(release.ROOT / "examples/models/requirements.txt")]
_CHAT_PACKAGES = re.findall(r"--pip (\S+)", (release.ROOT / "docs/guides/chat.md").read_text())


def program(name):
    """Return the program's path, after installing it if need be. Raises `ToolMissing`."""
    if name in _PACKAGES:
        return tools.program(name, **_PACKAGES[name])
    if found := shutil.which(name):
        return found
    raise ToolMissing(f"{name} is not on PATH. Install it (Debian: {_SYSTEM_PACKAGES[name]}).")


def _install_system_packages():
    lacking = [package for name, package in _SYSTEM_PACKAGES.items() if not shutil.which(name)]
    if lacking and os.geteuid() == 0 and shutil.which("apt-get"):
        environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        for arguments in (["update"], ["install", "--yes", *lacking]):
            subprocess.run(["apt-get", "-qq", *arguments], env=environment, check=False)


def main():
    _install_system_packages()
    programs = [partial(program, name) for name in (*_PACKAGES, *_SYSTEM_PACKAGES)]
    tritons = [partial(tools.triton, packages) for packages in (MINILM_PACKAGES, _CHAT_PACKAGES)]
    releases = [partial(release.installed, commit) for commit in (release.FIRST, release.LAST)]
    servers = [classical.program, partial(classical.program, mlflow=True)]
    servers.append(partial(tools.mlserver, ["sklearn"]))  # The one that `dev` chooses.
    missing = []
    for find in (tools.etcd, *tritons, *servers, agent_libraries.python, *programs, *releases):
        try:
            find()
        except ToolMissing as error:
            missing.append(str(error))
    sys.exit("\n\n".join(dict.fromkeys(missing)) or None)


if __name__ == "__main__":
    main()
