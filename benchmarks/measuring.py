"""What measuring memory costs a full node: python -m benchmarks.measuring [--copies 100]

The sidecar's own code takes readings of a real Triton in this process, where its CPU can be told
from everything else. Triton's metrics are served as they are, with eight GPUs' gauges added.
"""

import argparse
import asyncio
import time

import psutil

from benchmarks.common import cluster_of, report
from mesh.fleet import Fleet
from mesh.node.context import NodeSettings
from mesh.node.machine import NodeMachine
from mesh.node.memory_watch import EVERY_S
from mesh.spec import Recipe, Spec
from mesh.state import NO_MEMORY, Node
from sidecar.base.address import Address
from sidecar.runtimes.repository import Repository
from sidecar.runtimes.triton.memory_reader import MemoryReader
from sidecar.runtimes.triton.staging import TritonStaging
from tests.support.deploying import deploy
from triton_mesh.commands.local import echo
from triton_mesh.commands.local.cluster import LocalNode, http_get
from triton_mesh.commands.local.process import HOST, Process, free_port, listening, python_module

_READINGS = 100
_IDLE_S = 60


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=100)
    copies = parser.parse_args().copies
    with cluster_of(1) as cluster:
        [node], source = cluster.nodes, Recipe(str(echo.write(cluster.folder / "echo")))
        deploy(node, [Spec(f"m{number}", source) for number in range(copies)])
        reading_s = asyncio.run(_reading_s(node, copies))
        sidecar = psutil.Process(node.sidecar.pid)
        sidecar.cpu_percent()
        time.sleep(_IDLE_S)
        idle_percent = sidecar.cpu_percent()
    measuring = f"a reading of {reading_s * 1e3:.1f} ms every {EVERY_S:.0f} s"
    report(
        [
            (f"with {copies} copies", "of a core"),
            (measuring, f"{reading_s / EVERY_S:.2%}"),
            ("the whole sidecar, idle", f"{idle_percent:.1f}%"),
        ]
    )
    return int(reading_s / EVERY_S >= 0.01)


async def _reading_s(node: LocalNode, copies: int) -> float:
    repository = Repository(node.triton.models, TritonStaging)
    repository.open()
    port, settings = free_port(), NodeSettings(2**36, 4, 600, 15, 110, 5, restart_triton=False)
    machine = NodeMachine(settings, Fleet(), Node(node.name, "", NO_MEMORY))
    reader, found = MemoryReader(repository.root, Address(HOST, port)), {}
    for (model, _), staged in repository.staged.items():
        local = machine.found(model, staged.revision, (), whole=True, loading=False, has_files=True)
        machine.lifecycle.staged(local, staged.names)
        found[local] = ()
    server = _serve_metrics(node, port)
    try:
        machine.triton_is_up(found, await reader.sample(with_gpus=True))
        started = time.process_time()
        for _ in range(_READINGS):
            machine.memory.take_in(await reader.sample(with_gpus=True))
        spent_s = time.process_time() - started
    finally:
        server.kill()
    reading = machine.memory.account.reading
    assert (len(reading.instances), len(reading.gpus)) == (copies, 8)
    return spent_s / _READINGS


def _serve_metrics(node: LocalNode, port: int) -> Process:
    (folder := node.triton.folder / "served").mkdir()
    gauges = "".join(
        f'nv_gpu_memory_{name}_bytes{{gpu_uuid="GPU-{gpu}"}} {size_bytes}\n'
        for name, size_bytes in (("total", 80 * 2**30), ("used", 2**30))
        for gpu in range(8)
    )
    (folder / "metrics").write_text(http_get(node.triton.metrics_port, "/metrics")[1] + gauges)
    command = python_module("http.server", f"--bind={HOST}", f"--directory={folder}", str(port))
    server = Process("metrics", command, folder / "log")
    server.await_ready(lambda: listening(port))
    return server


if __name__ == "__main__":
    raise SystemExit(main())
