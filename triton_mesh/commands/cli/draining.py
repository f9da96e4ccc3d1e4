"""The command that drains a node."""

from typing import Annotated

import typer

from triton_mesh import DrainProgress, ErrorCode, MeshError
from triton_mesh.commands.cli.common import (
    DEFAULT_SERVER,
    Json,
    Server,
    Timeout,
    connected,
    fail,
    print_json,
    say,
)


def drain(
    wait: Annotated[
        bool, typer.Option("--wait", help="Until drained; exit 1 if models or work remain.")
    ] = False,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Take copies and traffic again.")
    ] = False,
    server: Server = DEFAULT_SERVER,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Move the copies off the node at --server. It answers throughout.

    \b
    triton-mesh drain --server 10.0.3.7:8033 --wait
    """
    if (wait := wait or timeout is not None) and cancel:
        raise typer.BadParameter("choose one of --wait and --cancel")

    def show(progress: DrainProgress) -> None:
        if as_json:
            print_json(progress, indent=None)
        if progress.stranded or progress.unfinished:
            fail(_timed_out(progress))
        names = ", ".join(progress.waiting_for)
        say(f"{progress.node} is {progress.phase}" + (f": {names}" if names else ""), err=as_json)

    with connected(server) as mesh:
        try:
            mesh.drain(wait=wait, cancel=cancel, timeout=timeout, on_change=show)
        except MeshError as error:
            late = error.code is ErrorCode.TIMEOUT
            fail("the drain is not over yet (--timeout), and goes on" if late else error.message)


def _timed_out(progress: DrainProgress) -> str:
    lines = [f"the drain of {progress.node} timed out."]
    if progress.unfinished:
        names = ", ".join(progress.unfinished)
        lines.append(
            f"These models are still finishing work there, which its exit would cut: {names}."
        )
    if progress.stranded:
        names = ", ".join(progress.stranded)
        lines.append(f"It serves these models until it exits, and no other node does: {names}")
    return " ".join(lines)
