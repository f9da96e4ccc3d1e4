"""The lines that start a server in its pod, with a small Python program in the server's place."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from signal import SIGTERM

import psutil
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


def run(manifests, server, folder, lines, when_ready=lambda: None, code=SERVER, stop=SIGTERM):
    """Returns what the container's log would hold, and its exit status. As in a container, every
    process is killed as soon as the first one exits. With no `code`, the server is missing."""
    container = containers(find(manifests, "Deployment", NAME + "-other" * (server != "triton")))
    given = container[server]
    (folder / "bin").mkdir()
    program, log = folder / "bin" / server, folder / "container.log"
    if code:
        program.write_text(f"#!{sys.executable}\n{code}")
        program.chmod(0o755)
    environment = {each["name"]: each["value"] for each in given["env"]}
    environment |= {"PATH": f"{program.parent}:{os.defpath}", "LINES": str(lines)}
    # A shell cannot trap SIGINT if it inherits it as ignored, as in a background job.
    command = ["env", "--default-signal=INT", *start_script(given, folder), program]
    with log.open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, process_group=0)
    try:
        if code is SERVER:
            wait_until(lambda: "ready" in log.read_text())
            found = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
            assert [each.name() for each in found].count(server) == 1  # The sidecar goes by names.
            when_ready()
            process.send_signal(stop)
        process.wait(60)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return log.read_text().splitlines(), process.wait()


@pytest.mark.parametrize("server", ["triton", "mlserver"])
@pytest.mark.parametrize(
    ("code", "words", "status"),
    [
        (None, "not found", 127),
        ("print('x' * 60_000, 'the cause', flush=True); import os; os._exit(3)", "the cause", 3),
        ("print('the cause', flush=True); import os; os.kill(os.getpid(), 9)", "the cause", 137),
        ("import os, signal; os.fork() or signal.pause(); exit('the cause')", "the cause", 1),
    ],
    ids=["missing", "exits", "killed", "leaves a child"],
)
def test_a_server_that_dies_shows_why(manifests, tmp_path, server, code, words, status):
    shown, exited_with = run(manifests, server, tmp_path, 0, code=code)
    assert (words in "".join(shown), exited_with) == (True, status)
    assert words in (tmp_path / "server.log").read_text()


@pytest.mark.parametrize("stop", [SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_server_whose_status_is_the_containers(manifests, tmp_path, stop):
    shown, status = run(manifests, "triton", tmp_path, 0, stop=stop)
    assert (shown[-1], status) == ("stopping", 1)


@pytest.mark.parametrize("server", ["triton", "mlserver"])
def test_output_reaches_the_log_whole_and_a_bounded_file_at_once(manifests, tmp_path, server):
    file = tmp_path / "server.log"

    def shows_ready():
        try:
            return "".join(output.tail(file)[-1:]).startswith("ready")
        except OSError:  # It is being rotated.
            return False

    shown, _ = run(manifests, server, tmp_path, 32_000, lambda: wait_until(shows_ready))
    assert shown[-1] == "stopping"
    assert [int(line) for line in shown if line.isdigit()] == list(range(32_000))
    assert sum(each.stat().st_size for each in tmp_path.glob("server.log*")) <= 2 * 2**20
    kept = [int(line) for line in output.tail(file) if line.isdigit()]
    assert kept == list(range(32_000 - len(kept), 32_000))
    assert len(kept) > 5000  # Most of those are in the file that was rotated.


def test_output_still_reaches_the_log_if_the_file_cannot_be_written(manifests, tmp_path):
    for name in ("server.log", "server.log.1/server.log/taken"):
        (tmp_path / name).mkdir(parents=True)
    shown, _ = run(manifests, "triton", tmp_path, 15_000)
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
