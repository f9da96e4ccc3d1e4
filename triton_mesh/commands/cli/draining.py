"""The command that drains a node."""

from typing import Annotated

import typer

from mesh.dry_run.forecast import Fate
from triton_mesh import DrainForecast, DrainProgress, ErrorCode, MeshError
from triton_mesh.commands.cli import forecasts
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
    node: Annotated[
        str | None, typer.Argument(metavar="[NODE]", help="Its name. Default: the one at --server.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what would happen; exit 1 if room is short.")
    ] = False,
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
    """Move the copies off a node. It answers throughout.

    \b
    triton-mesh drain host-a --dry-run
    triton-mesh drain host-a --wait
    """
    if (wait := wait or timeout is not None) and cancel:
        raise typer.BadParameter("choose one of --wait and --cancel")
    if dry_run and cancel:
        raise typer.BadParameter("choose one of --dry-run and --cancel")
    if dry_run:
        with connected(server) as mesh:
            _show_forecast(mesh.drain_dry_run(node), as_json)
        return
    last: DrainProgress | None = None

    def show(progress: DrainProgress) -> None:
        nonlocal last
        before, last = last, progress
        if as_json:
            print_json(progress, indent=None)
        if progress.stranded or progress.unfinished:
            fail(_timed_out(progress) + _why(progress))
        if not before or (before.phase, before.waiting_for) != (last.phase, last.waiting_for):
            names = ", ".join(progress.waiting_for)
            say(f"{last.node} is {last.phase}" + (f": {names}" if names else ""), err=as_json)
        for model, why in progress.reasons.items():
            if not before or before.reasons.get(model) != why:
                say(f"  {model} cannot move: {why}", err=as_json)

    with connected(server) as mesh:
        try:
            mesh.drain(node, wait=wait, cancel=cancel, timeout=timeout, on_change=show)
        except MeshError as error:
            if error.code is not ErrorCode.TIMEOUT:
                raise
            fail(
                "the drain is not over yet (--timeout), and goes on" + (_why(last) if last else "")
            )


def _show_forecast(forecast: DrainForecast, as_json: bool) -> None:
    if as_json:
        print_json(forecast)
    took = forecasts.how_long(forecast.duration_s, forecast.is_guess)
    said = [f"dry run of a drain of {forecast.node}", *forecasts.lines(forecast.copies)]
    said += [f"warning: {warning}" for warning in forecast.warnings]
    said += [f"{forecast.node} can be drained, in {took}"] if forecast.ok else []
    say("\n".join(said), err=as_json)
    if not forecast.ok:
        short = dict.fromkeys(c.model for c in forecast.copies if c.fate is Fate.NO_ROOM)
        fail(f"{forecast.node} cannot be drained: there is no room for {', '.join(short)}")


def _why(progress: DrainProgress) -> str:
    return "".join(f"\n  {model} cannot move: {why}" for model, why in progress.reasons.items())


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
