"""Starts and stops the processes of a local cluster."""

import http.client
import secrets
import signal
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

from triton_mesh import Mesh, TlsFiles
from triton_mesh.commands.local import tools
from triton_mesh.commands.local.process import HOST, Process, free_port, listening, python_module
from triton_mesh.commands.local.tools import MLServerProgram, TritonProgram


def http_get(port: int, path: str, timeout_s: float = 5) -> tuple[int, str]:
    """Returns the status and the body. The status is 0 if nothing answers."""
    try:
        with closing(http.client.HTTPConnection(HOST, port, timeout=timeout_s)) as connection:
            connection.request("GET", path)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()
    except (OSError, http.client.HTTPException) as error:
        return 0, str(error)


class EtcdServer:
    process: Process

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.port = free_port()
        self.url, self.peer_url = f"http://{HOST}:{self.port}", f"http://{HOST}:{free_port()}"
        self.members = [self]
        self.flags: list[str] = []

    def start(self, *flags: str) -> None:
        self.spawn(*flags)
        self.await_ready()

    def spawn(self, *flags: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        members = ",".join(f"{member.folder.name}={member.peer_url}" for member in self.members)
        command = [
            tools.etcd(),
            f"--name={self.folder.name}",
            f"--data-dir={self.folder / 'data'}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={self.peer_url}",
            f"--initial-advertise-peer-urls={self.peer_url}",
            f"--initial-cluster={members}",
            "--auto-compaction-retention=10m",
            *self.flags,
            *flags,
        ]
        if len(self.members) == 1:  # A lone member can elect itself quickly.
            command += ["--heartbeat-interval=10", "--election-timeout=50"]
        self.process = Process("etcd", command, self.folder / "etcd.log")

    def await_ready(self) -> None:
        self.process.await_ready(lambda: http_get(self.port, "/health")[0] == 200)

    def kill(self) -> None:
        if hasattr(self, "process"):
            self.process.kill()


class TritonServer:
    process: Process

    def __init__(self, program: TritonProgram, folder: Path) -> None:
        self.folder, self.models = folder, folder / "models"
        self.port, self.http_port, self.metrics_port = free_port(), free_port(), free_port()
        self.address = f"{HOST}:{self.port}"
        self._program = program
        self._shm_prefix = f"triton_mesh_{secrets.token_hex(6)}_"
        self.models.mkdir(parents=True, exist_ok=True)

    @property
    def sidecar_flags(self) -> tuple[str, ...]:
        return f"--triton={self.address}", f"--triton-metrics={HOST}:{self.metrics_port}"

    def start(self, mode: str = "explicit") -> None:
        command = [
            *self._program.command,
            f"--model-repository={self.models}",
            f"--model-control-mode={mode}",
            "--strict-readiness=false",
            f"--backend-config=python,shm-region-prefix-name={self._shm_prefix}",
            *(f"--{kind}-address={HOST}" for kind in ("grpc", "http", "metrics")),
            f"--grpc-port={self.port}",
            f"--http-port={self.http_port}",
            f"--metrics-port={self.metrics_port}",
        ]
        log = self.folder / "triton.log"
        self.process = Process("Triton", command, log, self._program.environment)
        self.process.await_ready(lambda: listening(self.metrics_port))  # Triton opens it last.

    def kill(self) -> None:
        if hasattr(self, "process"):
            self.process.kill()
        for region in Path("/dev/shm").glob(f"{self._shm_prefix}*"):
            region.unlink(missing_ok=True)


class MLServer:
    process: Process

    def __init__(self, program: MLServerProgram, folder: Path) -> None:
        self.folder, self.models, self._program = folder, folder / "models", program
        self.port, self.http_port, self.metrics_port = free_port(), free_port(), free_port()
        self.address = f"{HOST}:{self.port}"
        self.sidecar_flags = (f"--mlserver={self.address}",)
        self.models.mkdir(parents=True, exist_ok=True)

    def start(self, load_at_startup: bool = False) -> None:
        settings = {
            "host": HOST,
            "grpc_port": self.port,
            "http_port": self.http_port,
            "metrics_port": self.metrics_port,
            "parallel_workers": self._program.workers,
            "load_models_at_startup": load_at_startup,
            "grpc_max_message_length": -1,
            "debug": False,
        }
        environment = {f"MLSERVER_{name.upper()}": str(value) for name, value in settings.items()}
        environment |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
        environment["PYTHONUNBUFFERED"] = "1"
        command = [str(self._program.home / "bin" / "mlserver"), "start", str(self.models)]
        self.process = Process("MLServer", command, self.folder / "mlserver.log", environment)
        self.process.await_ready(lambda: listening(self.port) and listening(self.http_port))

    def kill(self) -> None:
        if hasattr(self, "process"):
            self.process.kill()


class LocalNode:
    """A model server and its sidecar."""

    sidecar: Process
    process_type = Process

    def __init__(
        self, name: str, server: TritonServer | MLServer, flags: Sequence[str], port: int
    ) -> None:
        self.name, self.server, self.flags = name, server, list(flags)
        self.port, self.http_port = free_port(port), free_port()
        self.address = f"{HOST}:{self.port}"
        self.program = python_module("sidecar")
        self.environment: dict[str, str] = {}  # The sidecar's, for settings that are secret.

    @property
    def triton(self) -> TritonServer:
        assert isinstance(self.server, TritonServer)
        return self.server

    def start_sidecar(self) -> None:
        command = (
            *self.program,
            "run",
            f"--node-id={self.name}",
            f"--listen={self.address}",
            f"--http-listen={HOST}:{self.http_port}",
            *self.server.sidecar_flags,
            f"--model-dir={self.server.models}",
            *self.flags,
        )
        log = self.server.folder / "sidecar.log"
        self.sidecar = self.process_type(self.name, command, log, self.environment)

    def start(self) -> None:
        self.server.start()
        self.output_from = self.server.process.log.stat().st_size  # Models' output begins here.
        self.start_sidecar()
        self.await_ready()

    def await_ready(self) -> None:
        self.sidecar.await_ready(lambda: self.get("/ready")[0] == 200)

    def get(self, path: str, timeout_s: float = 5) -> tuple[int, str]:
        return http_get(self.http_port, path, timeout_s)

    def admin(self) -> Mesh:
        """A client that ignores the tokens and certificates of the environment."""
        return Mesh(self.address, token="", tls=TlsFiles())

    def stop(self, timeout_s: float = 130) -> int:
        """Stops the node as the kubelet does: SIGTERM to the sidecar, and the server's hook."""
        self.sidecar.signal(signal.SIGTERM)
        self.get("/prestop", timeout_s)
        self.server.process.signal(signal.SIGTERM)
        status = self.sidecar.wait(timeout_s)
        self.kill()
        return status

    def kill(self) -> None:
        if hasattr(self, "sidecar"):
            self.sidecar.kill()
        self.server.kill()


def start_together(nodes: list[LocalNode]) -> list[LocalNode]:
    with ThreadPoolExecutor() as pool:
        list(pool.map(LocalNode.start, nodes))
    return nodes


class Cluster:
    """No process of the cluster outlives its `with` block. `flags` go to every sidecar."""

    def __init__(
        self,
        folder: Path,
        flags: Sequence[str] = (),
        packages: Sequence[str] = (),
        etcd_members: int = 1,
        triton_flags: Sequence[str] = (),
        http_apis: bool = False,
        backends: Path | None = None,
        python_env: Path | None = None,
    ) -> None:
        """The HTTP APIs of etcd and Triton ask for no secret, and any web page can post to them.
        The sidecars need neither, so they are off without `http_apis`."""
        self.folder = folder
        members = [EtcdServer(folder / f"etcd-{number + 1}") for number in range(etcd_members)]
        for member in members:
            member.members = members
            member.flags.append(f"--enable-grpc-gateway={str(http_apis).lower()}")
        self.etcd = members[0]
        self.nodes: list[LocalNode] = []
        self._flags = [f"--etcd={','.join(member.url for member in members)}", *flags]
        self._packages, self._python_env, self._backends = packages, python_env, backends
        self._triton_flags = f"--allow-http={str(http_apis).lower()}", *triton_flags

    @cached_property
    def _triton(self) -> TritonProgram:
        """It is installed only when a node needs it."""
        triton = tools.triton(self._packages, self._python_env)
        if self._backends:
            triton = tools.with_backends(triton, self._backends, self.folder / "linked-backends")
        return replace(triton, command=(*triton.command, *self._triton_flags))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for node in self.nodes:
            node.kill()
        for member in self.etcd.members:
            member.kill()

    def __getitem__(self, name: str) -> LocalNode:
        return next(node for node in self.nodes if node.name == name)

    def start(self, count: int) -> list[LocalNode]:
        self.start_etcd()
        return start_together([self.prepare() for _ in range(count)])

    def start_etcd(self) -> None:
        for member in self.etcd.members:
            member.spawn()
        for member in self.etcd.members:
            member.await_ready()

    def add(self, *flags: str, mlserver: MLServerProgram | None = None) -> LocalNode:
        node = self.prepare(*flags, mlserver=mlserver)
        node.start()
        return node

    def prepare(
        self, *flags: str, port: int = 0, mlserver: MLServerProgram | None = None
    ) -> LocalNode:
        """Gives a new node its folder and ports, without starting it."""
        name = self.name_next_node()
        folder = self.folder / name
        server = MLServer(mlserver, folder) if mlserver else TritonServer(self._triton, folder)
        self.nodes.append(LocalNode(name, server, [*self._flags, *flags], port))
        return self.nodes[-1]

    def name_next_node(self) -> str:
        return f"node-{len(self.nodes) + 1}"
