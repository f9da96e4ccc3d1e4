"""`triton-mesh dev` and `demo`, and the example model, as the README has them."""

import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton

from tests.support.harness import cli, etcd_call
from tests.support.processes import processes_in
from tests.support.provision import MINILM_PACKAGES
from triton_mesh.commands.local import tools
from triton_mesh.commands.local.cluster import Cluster, TritonServer
from triton_mesh.commands.local.process import Process, listening, wait_until
from triton_mesh.commands.local.traffic import client

ROOT = Path(__file__).parents[2]
TEXTS = ["The server is restarting.", "The machine is being rebooted.", "Ich mag Pfannkuchen 🥞"]


def embed(address):
    tensor = triton.InferInput("TEXT", [len(TEXTS)], "BYTES")
    tensor.set_data_from_numpy(np.array(TEXTS, dtype=object))
    with client(address) as connection:
        return connection.infer("minilm", [tensor]).as_numpy("EMBEDDING")


def test_the_readme_serves_minilm_as_triton_itself_does_and_leaves_no_process_behind(tmp_path):
    program = tools.triton(MINILM_PACKAGES)
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    (tmp_path / ".venv").symlink_to(sys.prefix)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    start, *session = re.findall(r"^\.venv/.*", "".join(blocks), re.MULTILINE)
    dev = Process("dev", shlex.split(start), tmp_path / "dev.log", {"TMPDIR": str(scratch)})
    plain = TritonServer(program, tmp_path / "plain")
    try:
        dev.await_ready(lambda: "until Ctrl-C" in dev.log.read_text(), timeout_s=200)
        nodes = dict(re.findall(r"^(node-\d) +(\S+)", dev.log.read_text(), re.MULTILINE))
        status = cli("status", "--server", nodes["node-1"]).stdout
        assert re.search(r"minilm +ready", status), dev.log.read_text()
        [stranger, _] = [address for name, address in nodes.items() if name not in status]

        shutil.copytree(ROOT / "examples" / "models" / "minilm", plain.models / "minilm")
        plain.start(mode="none")
        through_mesh = embed(stranger)
        assert np.array_equal(through_mesh, embed(plain.address))
        alike, unlike = through_mesh[1:] @ through_mesh[0]
        assert alike > 0.4 > unlike

        assert nodes["node-1"] == "127.0.0.1:8033", "the README's commands need this port free"
        said = [
            subprocess.check_output(line, shell=True, cwd=tmp_path, text=True) for line in session
        ]
        assert said[0].startswith(" 1.00  The server")
        assert said[3] == said[0]
        assert re.search(r"minilm +load .* is draining", said[4])

        assert len(processes_in(scratch)) >= 6
        dev.signal(signal.SIGINT)
        assert dev.wait() == 0
        wait_until(lambda: not processes_in(scratch))
        assert list(scratch.glob("triton-mesh-*")) == []
    finally:
        plain.kill()
        dev.kill()


def test_a_web_page_finds_no_way_into_the_etcd_and_the_tritons_of_dev(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_etcd()
        (node := cluster.prepare()).triton.start()
        assert not listening(node.triton.http_port)
        with pytest.raises(AssertionError, match="404"):
            etcd_call(cluster.etcd, "kv/put", {"key": "YQ==", "value": "YQ=="})


def test_the_demo_reports_no_failure():
    demo = cli("demo", "--load-time=0.5")
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert re.search(r"^failures +0$", demo.stdout, re.MULTILINE)
    assert "lingering" in demo.stdout
