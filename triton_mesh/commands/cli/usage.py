"""The command that shows what owners have consumed."""

import time
from contextlib import suppress
from datetime import date
from typing import Annotated

import typer

from mesh.consumption.periods import day_at, end_of_month
from sidecar.base.units import parse_duration
from triton_mesh import Consumption
from triton_mesh.commands.cli.common import (
    DEFAULT_SERVER,
    Json,
    Server,
    connected,
    print_json,
    say,
    table,
)


def usage(
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    owner: Annotated[
        str, typer.Option(metavar="NAME", help="Only its calls, and its models' memory.")
    ] = "",
    model: Annotated[str, typer.Option(metavar="NAME", help="Only this model.")] = "",
    by_owner: Annotated[bool, typer.Option("--by-owner", help="Add up all models.")] = False,
    month: Annotated[
        str, typer.Option(metavar="YYYY-MM", help="One month. The default is this one.")
    ] = "",
    since: Annotated[
        str, typer.Option(metavar="DAY", help="The first day, in UTC: 2026-03-09, or 7d ago.")
    ] = "",
    until: Annotated[str, typer.Option(metavar="DAY", help="The last day.")] = "",
) -> None:
    """Show requests, tokens and reserved memory by owner and model.

    \b
    triton-mesh usage --month 2026-03 --by-owner
    triton-mesh usage --owner ads --since 7d
    """
    first, last = _day(since, "--since"), _day(until, "--until")
    if month:
        if since or until:
            raise typer.BadParameter("give it without --since and --until", param_hint="--month")
        first = _month(month)
        last = end_of_month(first)
    with connected(server) as mesh:
        found = mesh.usage(owner=owner, model=model, since=first, until=last, by_owner=by_owner)
    if as_json:
        print_json(found)
        return
    _show(found, by_owner)
    if found.unanswered:
        nodes = ", ".join(found.unanswered)
        say(f"note: the latest figures may be missing from {nodes}, which did not answer", err=True)


def _show(found: Consumption, by_owner: bool) -> None:
    period = f"from {found.since} to {found.until} (UTC)"
    if not (found.calls or found.memory):
        say(f"Nothing that this token may see was used {period}.")
    if found.calls:
        say(f"Calls {period}, by the owner who made them:")
        calls = [
            ["CALLER", "MODEL", "MODEL-OWNER", "REQUESTS", "FAILED", "TOKENS-IN", "TOKENS-OUT"]
        ]
        estimates = [(c.estimated_input_tokens, c.estimated_output_tokens) for c in found.calls]
        if has_estimates := any(map(any, estimates)):
            calls[0] += ["ESTIMATED-IN", "ESTIMATED-OUT"]
        for each, estimated in zip(found.calls, estimates, strict=True):
            counts = each.requests, each.failures, each.input_tokens, each.output_tokens
            calls.append([each.caller, each.model, each.owner or "-", *map(str, counts)])
            calls[-1] += map(str, estimated if has_estimates else ())
        table((row[0], *row[3:]) if by_owner else row for row in calls)
        if has_estimates:
            say("Estimates are of further tokens, which nobody has counted.")
    if found.memory:
        gap = "\n" if found.calls else ""
        say(f"{gap}Memory reserved {period}, by the model's owner:")
        memory = [("OWNER", "MODEL", "HOST-GIB-HOURS", "GPU-GIB-HOURS")] + [
            (m.owner or "-", m.model, f"{m.host_gib_hours:.3f}", f"{m.gpu_gib_hours:.3f}")
            for m in found.memory
        ]
        table((row[0], *row[2:]) if by_owner else row for row in memory)


def _day(text: str, flag: str) -> date | None:
    if not text:
        return None
    with suppress(ValueError):
        return date.fromisoformat(text)
    with suppress(ValueError, OverflowError, OSError):
        if text[-1].isalpha():  # A bare 2026 is not meant as seconds.
            return day_at(time.time() - parse_duration(text))
    message = f"{text!r} is not a day. Write it like 2026-03-09, or like 7d for a week ago."
    raise typer.BadParameter(message, param_hint=flag)


def _month(text: str) -> date:
    try:
        return date.fromisoformat(f"{text}-01")
    except ValueError:
        message = f"{text!r} is not a month. Write it like 2026-03."
        raise typer.BadParameter(message, param_hint="--month") from None
