"""Commands that list owners and delete their records. `apply` writes those."""

from typing import Annotated

import typer

from mesh import humanize
from triton_mesh import OwnerStatus
from triton_mesh.commands.cli.common import (
    DEFAULT_SERVER,
    Json,
    Server,
    connected,
    print_json,
    say,
    table,
)
from triton_mesh.commands.cli.outcome import reported

_COLUMNS = ("OWNER", "MODELS", "MEMORY", "GPU MEMORY", "MAX PRIORITY", "SHARE", "NOTES")


def owners(as_json: Json = False, server: Server = DEFAULT_SERVER) -> None:
    """Show each owner's limits, and the memory that its models reserve."""
    with connected(server) as mesh:
        found = mesh.owners()
    if as_json:
        print_json({"owners": found})
    elif found:
        table([_COLUMNS, *map(_row, found)])
    else:
        say("No owners yet. Apply a document of kind: Owner, or a model with an owner.")


def delete_owner(
    owner: Annotated[str, typer.Argument(metavar="OWNER")],
    force: Annotated[
        bool, typer.Option("--force", help="Also if that shows a private owner's models to all.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would do.")] = False,
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Delete an owner's record. Its models stay, with no quota and no cap on their priorities.

    \b
    triton-mesh delete-owner ads
    """
    with reported(server, as_json) as outcome:
        outcome.changes.append(
            made := outcome.mesh.delete_owner(owner, force=force, dry_run=dry_run)
        )
        outcome.say(f"owner {owner} {'would be ' if dry_run else ''}deleted")
        for warning in made.warning.splitlines():
            outcome.say(f"  warning: {warning}")


def _row(status: OwnerStatus) -> tuple[str, ...]:
    owner = status.owner
    lists = {"nodes": owner.node_labels, "sources": owner.sources, "keys": owner.storage_keys}
    notes = ["private" if owner.private else "", "" if status.has_record else "no record"]
    notes += (f"{name} {','.join(values)}" for name, values in lists.items() if values)
    return (
        owner.name,
        str(status.models),
        _use(status.reserved_bytes, owner.memory_bytes),
        _use(status.reserved_gpu_bytes, owner.gpu_memory_bytes),
        str(owner.max_priority),
        f"{owner.share:g}",
        "; ".join(filter(None, notes)),
    )


def _use(reserved_bytes: int, limit_bytes: int | None) -> str:
    limit = "" if limit_bytes is None else f" of {humanize.size(limit_bytes)}"
    return humanize.size(reserved_bytes) + limit
