"""Commands that run a cluster on this machine."""

import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from sidecar.admin.client import AdminError
from sidecar.base import host_memory
from sidecar.cli.changes import follow, repository_specs
from sidecar.cli.common import DEFAULT_SERVER, fail, say, table
from sidecar.local.cluster import Cluster, LocalNode
from sidecar.local.process import HOST, LaunchError, free_port
from sidecar.local.tools import ToolMissing


def demo(
    load_time: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long the model takes to load.")
    ] = 10,
) -> None:
    """Stop the node that has a model's only copy, and show that callers do not notice."""
    from sidecar.local import demo

    with _workspace() as folder:
        if not demo.run(folder, load_time, Console(highlight=False, soft_wrap=True)):
            fail("The demo failed.")


def dev(
    repository: Annotated[
        Path | None,
        typer.Argument(exists=True, file_okay=False, help="A Triton model repository to serve."),
    ] = None,
    nodes: Annotated[int, typer.Option(min=1, max=16, help="Tritons, each with a sidecar.")] = 3,
    port: Annotated[
        int, typer.Option(min=1, max=65000, help="The first node's gRPC port, if it is free.")
    ] = 8033,
    rest: Annotated[
        int,
        typer.Option(
            metavar="PORT", min=0, max=65535, help="Its REST port, if it is free. 0 is for none."
        ),
    ] = 8008,
    pip: Annotated[
        list[str] | None,
        typer.Option(metavar="PACKAGE", help="Install this for Python models. Repeatable."),
    ] = None,
) -> None:
    """Run etcd, Tritons and sidecars on loopback until Ctrl-C.

    Packages in REPOSITORY/requirements.txt are installed for its Python models.
    """
    packages = [*(pip or ()), *_requirements(repository)]
    flags = [f"--memory={host_memory.available_bytes() // nodes}"]
    with (
        suppress(KeyboardInterrupt),
        _workspace() as folder,
        Cluster(folder, flags, packages) as cluster,
    ):
        rest_address = f"{HOST}:{free_port(rest)}" if rest else ""
        first = cluster.start(nodes, port, [f"--rest-listen={rest_address}"] if rest else [])[0]
        table([("NODE", "GRPC", "STATUS PAGE", "SIDECAR PID", "LOGS"), *map(_row, cluster.nodes)])
        if repository:
            _serve(first, repository)
        server = "" if first.address == DEFAULT_SERVER else f" --server {first.address}"
        say("")
        if rest:
            say(
                f"REST is at http://{rest_address}/v2, and OpenAI's API at http://{rest_address}/v1"
            )
        say(f"Serving on {first.address} until Ctrl-C. Try: {sys.argv[0]} status{server}")
        while any(node.sidecar.running for node in cluster.nodes):
            time.sleep(0.5)
        fail("Every sidecar has exited.")


def _row(node: LocalNode) -> tuple[str, ...]:
    http = f"http://{HOST}:{node.http_port}"
    return node.name, node.address, http, str(node.sidecar.pid), str(node.triton.folder)


def _requirements(repository: Path | None) -> list[str]:
    if repository is None or not (path := repository / "requirements.txt").exists():
        return []
    return ["--requirement", str(path.absolute())]


def _serve(node: LocalNode, repository: Path) -> None:
    with node.admin() as admin:
        specs = repository_specs(admin, str(repository.absolute()))
        admin.apply(specs)
        for trouble in follow(admin, [spec.name for spec in specs], patient=False):
            say(trouble, err=True)


@contextmanager
def _workspace() -> Iterator[Path]:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="triton-mesh-") as folder:
            yield Path(folder)
    except (ToolMissing, LaunchError, AdminError, TimeoutError) as error:
        fail(str(error))
