"""The `audit` command, and its table, which `describe` shows too."""

from collections.abc import Iterable
from functools import partial
from typing import Annotated

import typer

from mesh import humanize
from mesh.events.audit import Token
from sidecar.base.flags import TIME
from triton_mesh import Actor, AuditRecord
from triton_mesh.commands.cli.common import (
    DEFAULT_SERVER,
    Json,
    Server,
    connected,
    parsed,
    print_json,
    say,
    table,
)

_COLUMNS = ("TIME", "ACT", "MODEL", "OUTCOME", "WHO", "CLAIMS", "FROM", "VIA", "NODE", "DETAIL")


def audit(
    model: Annotated[str, typer.Argument(metavar="MODEL", show_default=False)] = "",
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    owner: Annotated[
        str, typer.Option(metavar="NAME", help="Only this owner's acts, and those on its models.")
    ] = "",
    since: Annotated[
        float | None,
        typer.Option(metavar="TIME", parser=partial(parsed, TIME), help="Only recent ones: 10m."),
    ] = None,
    refused: Annotated[bool, typer.Option("--refused", help="Only refusals.")] = False,
    limit: Annotated[
        int | None, typer.Option("--limit", "-n", min=1, metavar="N", help="Only the last N.")
    ] = None,
) -> None:
    """Show who changed what, when and from where, and what was refused.

    \b
    triton-mesh audit sentiment
    triton-mesh audit --owner ads --refused --since 24h --json
    """
    with connected(server) as mesh:
        found = mesh.audit(
            model, owner=owner, since=since or 0.0, refused=refused, limit=limit or 0
        )
    if as_json:
        print_json(found)
        return
    show(found.records)
    note_dropped(found.dropped)
    if nodes := ", ".join(found.unaudited_nodes):
        say(f"note: changes that go through {nodes} leave no record until an upgrade", err=True)


def note_dropped(count: int) -> None:
    if count:
        records = humanize.count(count, "more audit record")
        say(f"note: {records} might match, but had to make room. See the sidecars' logs.", err=True)


def show(records: Iterable[AuditRecord]) -> None:
    table([_COLUMNS, *([cell or "-" for cell in _row(record)] for record in records)])


def _row(record: AuditRecord) -> tuple[str, ...]:
    actor, outcome = record.actor, "refused" if record.refused else "made"
    claims = (actor.claimed_user, actor.claimed_program, actor.claimed_object)
    return (
        humanize.moment(record.at),
        record.act,
        record.model,
        f"{outcome} ×{record.count}" if record.count > 1 else outcome,
        _who(actor),
        ", ".join(filter(None, claims)),
        actor.address,
        actor.via,
        actor.node,
        record.detail or record.refused,
    )


def _who(actor: Actor) -> str:
    if actor.owner:
        return f"owner:{actor.owner}" + (actor.fingerprint and f"#{actor.fingerprint}")
    return f"{actor.token}-token" if actor.token in (Token.INFERENCE, Token.WRONG) else actor.token
