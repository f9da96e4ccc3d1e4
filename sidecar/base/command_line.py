"""Builds a command line from functions, and runs it."""

import os
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from typing import Annotated

import typer


def group(commands: Iterable[Callable[..., None]]) -> typer.Typer:
    """Each function becomes the subcommand of its name."""
    app = typer.Typer(
        no_args_is_help=True,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for command in commands:
        summary = (command.__doc__ or "").split("\n")[0]
        app.command(command.__name__.rstrip("_").replace("_", "-"), short_help=summary)(command)
    return app


def execute(app: typer.Typer, arguments: Sequence[str]) -> int:
    """Runs the command that `arguments` name, and returns its exit code."""
    try:
        typer.main.get_command(app).main(arguments, prog_name="triton-mesh")
    except SystemExit as ended:
        return int(ended.code or 0)
    return 0


def quiet_grpc() -> None:
    """Turns off gRPC's own log, which would break up ours, and its fork handlers, which nothing
    here needs. gRPC reads these variables when it opens its first channel or server."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"triton-mesh {version('triton-mesh')}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Turn a fleet of NVIDIA Triton servers into one server that never goes away."""
