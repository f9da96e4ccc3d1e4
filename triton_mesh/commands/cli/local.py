"""Commands that run a cluster on this machine."""

import fcntl
import signal
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from sidecar.base import host_memory
from sidecar.base.flags import PACKAGE_INDEX, SIZE
from triton_mesh import MeshError
from triton_mesh.commands.cli.common import DEFAULT_SERVER, fail, parsed, say, table
from triton_mesh.commands.local import tools
from triton_mesh.commands.local.cluster import Cluster, LocalNode
from triton_mesh.commands.local.process import HOST, LaunchError, free_port
from triton_mesh.commands.local.tools import ToolMissing


def demo(
    load_time: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long the model takes to load.")
    ] = 10,
) -> None:
    """Stop the node that has a model's only copy, and show that callers do not notice."""
    from triton_mesh.commands.local import demo  # `dev` does without tritonclient and numpy.

    with _workspace() as folder:
        if not demo.run(folder, load_time, Console(highlight=False, soft_wrap=True)):
            fail("The demo failed.")


def dev(
    repository: Annotated[
        Path | None,
        typer.Argument(exists=True, file_okay=False, help="A folder of models to serve."),
    ] = None,
    nodes: Annotated[
        int, typer.Option(min=1, max=16, help="How many of each model server, each with a sidecar.")
    ] = 3,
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
        typer.Option(metavar="PACKAGE", help="Install this for all models. Repeatable."),
    ] = None,
    package_index: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="TRITON_MESH_PACKAGE_INDEX",
            help="For each model's own requirements.txt, or '' for none. Default: pip's.",
        ),
    ] = None,
    page: Annotated[
        int,
        typer.Option(metavar="PORT", min=1, max=65535, help="Its status page's, if it is free."),
    ] = 8090,
    memory: Annotated[
        str, typer.Option(metavar="SIZE", help="Each node's. Default: a share of this machine's.")
    ] = "",
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", file_okay=False, help="Keep models and logs here between runs."
        ),
    ] = None,
    triton_arg: Annotated[
        list[str] | None, typer.Option(metavar="FLAG", help="Give this to Triton. Repeatable.")
    ] = None,
    backends: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", exists=True, file_okay=False, help="A folder of Triton backends to use."
        ),
    ] = None,
    python_env: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Run models' Python code in this environment, as it is."),
    ] = None,
    owner_tokens: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", exists=True, file_okay=False, help="A file of tokens for each owner."
        ),
    ] = None,
) -> None:
    """Run etcd, the model servers that are needed and sidecars on loopback until Ctrl-C.

    A model in REPOSITORY is reloaded when its files change, and its output is shown here.
    A requirements.txt in a model's folder is installed for that model alone, and
    REPOSITORY/requirements.txt for the servers.

    \b
    triton-mesh dev models --nodes 1 --triton-arg=--log-verbose=1
    """
    if pip and python_env:
        fail(f"--pip does not change the environment of --python-env. Install into {python_env}.")
    with ThreadPoolExecutor(1) as thread:  # pip answers while the storage's clients are imported.
        pips = thread.submit(tools.package_index)
        from triton_mesh.commands.local import servers, workbench
    if package_index is None:
        package_index = "" if python_env else _if_usable(pips.result())
    package_index = parsed(PACKAGE_INDEX, package_index, "--package-index")
    repository = repository and repository.resolve()
    packages = [*(pip or ()), *_requirements(repository)]
    share_bytes = (host_memory.for_models() or 0) // nodes
    flags = [f"--memory={parsed(SIZE.if_empty(share_bytes), memory, '--memory')}"]
    flags.append("--drain-linger=1s")  # No load balancer has to notice a drain here.
    flags += [f"--owner-tokens={owner_tokens.absolute()}"] if owner_tokens else []
    with (
        suppress(KeyboardInterrupt),
        _workspace(state) as folder,
        Cluster(
            folder,
            flags,
            packages,
            triton_flags=triton_arg or (),
            backends=backends,
            python_env=python_env,
        ) as cluster,
    ):
        formats = servers.formats_in(repository) if repository else set()
        rest = rest and free_port(rest)
        running = servers.Servers(
            cluster, nodes, packages, python_env, package_index, port, rest, page, say
        )
        cluster.start_etcd()
        running.serve(formats or [servers.A_TRITON_FORMAT])
        bench = workbench.Workbench(running, repository, say, _show_nodes)
        bench.start()
        first, rest_address = running.nodes[0], f"{HOST}:{rest}"
        server = "" if first.address == DEFAULT_SERVER else f" --server {first.address}"
        say("")
        if rest:
            say(
                f"REST is at http://{rest_address}/v2, and OpenAI's API at http://{rest_address}/v1"
            )
        say(f"Serving on {first.address} until Ctrl-C. Try: {sys.argv[0]} status{server}")
        bench.run()
        fail("Every sidecar has exited.")


def _show_nodes(nodes: list[LocalNode]) -> None:
    def row(node: LocalNode) -> tuple[str, ...]:
        http, server = f"http://{HOST}:{node.http_port}", node.server
        pid = str(node.sidecar.pid)
        return node.name, node.address, server.process.name, http, pid, str(server.folder)

    table([("NODE", "GRPC", "SERVER", "STATUS PAGE", "SIDECAR PID", "LOGS"), *map(row, nodes)])


def _if_usable(pips_index: str) -> str:
    try:
        return PACKAGE_INDEX.parse(pips_index)
    except ValueError as error:
        say(f"warning: pip's index-url is not used. For --package-index, {error}", err=True)
        return ""


def _requirements(repository: Path | None) -> list[str]:
    if repository is None or not (path := repository / "requirements.txt").exists():
        return []
    return ["--requirement", str(path.absolute())]


@contextmanager
def _workspace(kept: Path | None = None) -> Iterator[Path]:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with (
            _locked(kept) if kept else tempfile.TemporaryDirectory(prefix="triton-mesh-") as folder
        ):
            yield Path(folder).absolute()
    except (ToolMissing, LaunchError, MeshError, TimeoutError) as error:
        fail(str(error))


@contextmanager
def _locked(folder: Path) -> Iterator[Path]:
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((folder / "lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            fail(f"another cluster is using {folder}")
        except OSError as error:
            fail(f"cannot use {folder}: {error.strerror}")
        yield folder
