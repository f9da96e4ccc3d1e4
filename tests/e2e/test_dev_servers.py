"""`triton-mesh dev` starts the model servers that its models need."""

import re
import signal
from contextlib import contextmanager

import numpy as np
import tritonclient.grpc as triton

from tests.support.processes import processes_in
from triton_mesh.commands.local import tools
from triton_mesh.commands.local.process import HOST, Process, free_port, python_module, wait_until
from triton_mesh.commands.local.traffic import client

CODE = """
from sklearn.base import BaseEstimator

class Doubler(BaseEstimator):
    def predict(self, rows):
        print("doubling", rows.size)
        return 2 * rows
"""
PICKLE = b"\x80\x02cdoubler\nDoubler\n)\x81."


def test_mlserver_starts_when_a_model_needs_it_and_triton_only_until_then(tmp_path):
    tools.mlserver(["sklearn"])
    port, work, scratch = free_port(), tmp_path / "work", tmp_path / "scratch"
    for folder in (work, scratch, tmp_path / "double"):
        folder.mkdir()
    (tmp_path / "double" / "doubler.py").write_text(CODE)
    (tmp_path / "double" / "model.joblib").write_bytes(PICKLE)
    command = python_module("triton_mesh", "dev", str(work), "--nodes=1", f"--port={port}")
    command += ["--rest=0", f"--page={free_port()}"]

    @contextmanager
    def running(log):
        dev = Process("dev", command, tmp_path / log, {"TMPDIR": str(scratch)})
        try:
            dev.await_ready(lambda: "until Ctrl-C" in dev.log.read_text())
            yield dev
            dev.signal(signal.SIGINT)
            assert dev.wait() == 0
            wait_until(lambda: not processes_in(scratch))
            assert list(scratch.iterdir()) == []
        finally:
            dev.kill()
            print(dev.log.read_text())

    def servers(dev):
        return re.findall(r"^node-\d +127\S+ +(\w+)", dev.log.read_text(), re.MULTILINE)

    def doubled():
        tensor = triton.InferInput("x", [1, 3], "FP64")
        tensor.set_data_from_numpy(np.array([[1.0, 2.0, 3.0]]))
        with client(f"{HOST}:{port}") as connection:
            return connection.infer("double", [tensor]).as_numpy("predict").tolist()

    with running("first.log") as dev:
        (tmp_path / "double").rename(work / "double")
        wait_until(lambda: "double is ready" in dev.log.read_text())
        assert doubled() == [[2, 4, 6]]
        wait_until(lambda: "node-2 | doubling 3" in dev.log.read_text())
        assert servers(dev) == ["Triton", "MLServer"]
    with running("second.log") as dev:
        assert servers(dev) == ["MLServer"]
        assert doubled() == [[2, 4, 6]]
