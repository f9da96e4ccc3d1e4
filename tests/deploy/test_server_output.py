"""The lines that start a server in its pod, with a small Python program in the server's place."""

import os
import signal
import subprocess
import sys

import pytest

from sidecar.runtimes import output
from tests.deploy.chart import NAME, containers, find, render, start_script
from triton_mesh.commands.local.process import wait_until

SERVER = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
for number in range(int(os.environ["LINES"])):
    print(f"{number:099}")
print("ready", os.getpid())
signal.sigwait([signal.SIGTERM])
sys.exit("stopping")
"""


@pytest.fixture(scope="module")
def manifests():
    return render({"pools": {"other": {"runtime": "mlserver"}}})


def run(manifests, server, folder, lines, when_ready=lambda: None):
    """Returns what the container's log would hold."""
    container = containers(find(manifests, "Deployment", NAME + "-other" * (server != "triton")))
    given = container[server]
    (folder / "bin").mkdir()
    (program := folder / "bin" / server).write_text(f"#!{sys.executable}\n{SERVER}")
    program.chmod(0o755)
    environment = {each["name"]: each["value"] for each in given["env"]}
    environment |= {"PATH": f"{program.parent}:{os.environ['PATH']}", "LINES": str(lines)}
    command = [*start_script(given, folder), program]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            shown = []
            for line in process.stdout:
                shown.append(line.strip())
                if line.startswith("ready"):
                    assert int(line.split()[1]) == process.pid
                    when_ready()
                    process.send_signal(signal.SIGTERM)
        finally:
            process.kill()
    return shown


@pytest.mark.parametrize("server", ["triton", "mlserver"])
def test_output_reaches_the_log_whole_and_a_bounded_file_at_once(manifests, tmp_path, server):
    file = tmp_path / "server.log"

    def shows_ready():
        try:
            return "".join(output.tail(file)[-1:]).startswith("ready")
        except OSError:  # It is being rotated.
            return False

    shown = run(manifests, server, tmp_path, 32_000, lambda: wait_until(shows_ready))
    assert shown[-1] == "stopping"
    assert [int(line) for line in shown if line.isdigit()] == list(range(32_000))
    assert sum(each.stat().st_size for each in tmp_path.glob("server.log*")) <= 2 * 2**20
    kept = [int(line) for line in output.tail(file) if line.isdigit()]
    assert kept == list(range(32_000 - len(kept), 32_000))
    assert len(kept) > 5000  # Most of those are in the file that was rotated.


def test_output_still_reaches_the_log_if_the_file_cannot_be_written(manifests, tmp_path):
    for name in ("server.log", "server.log.1/server.log/taken"):
        (tmp_path / name).mkdir(parents=True)
    shown = run(manifests, "triton", tmp_path, 15_000)
    assert (sum(line.isdigit() for line in shown), shown[-1]) == (15_000, "stopping")


@pytest.mark.parametrize("name", ["server.log", "server.log.1"])
def test_a_link_in_the_files_place_shows_nothing(tmp_path, name):
    (tmp_path / "token").write_text("secret\n")
    (tmp_path / name).symlink_to(tmp_path / "token")
    if name == "server.log":
        with pytest.raises(OSError, match="symbolic links"):
            output.tail(tmp_path / "server.log")
    else:
        (tmp_path / "server.log").write_text("said\n")
        assert output.tail(tmp_path / "server.log") == ["said"]
