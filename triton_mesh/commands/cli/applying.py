"""Commands that create or change models from model files or a repository."""

from dataclasses import replace
from typing import Annotated, Any

import typer

from triton_mesh import Change, ErrorCode, MeshError
from triton_mesh._connection import variable
from triton_mesh.commands.cli import forecasts
from triton_mesh.commands.cli.common import (
    DEFAULT_SERVER,
    Json,
    Server,
    Timeout,
    Wait,
)
from triton_mesh.commands.cli.outcome import Outcome, reported

Warm = Annotated[
    bool, typer.Option("--warm", help="Load on-demand models too; exit 1 at a failed load.")
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Only say what would happen; exit 1 if it cannot work.")
]
Owner = Annotated[str, typer.Option(metavar="NAME", help="Mark the models as this owner's.")]


def apply(
    files: Annotated[
        list[str],
        typer.Option("--file", "-f", metavar="FILE", help="A model file, a folder of them, or -."),
    ],
    wait: Wait = False,
    dry_run: DryRun = False,
    owner: Owner = "",
    prune: Annotated[
        bool, typer.Option("--prune", help="Then delete the owner's models that are not listed.")
    ] = False,
    server: Server = DEFAULT_SERVER,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Also take a model from a Kubernetes object, or end an owner's privacy.",
        ),
    ] = False,
    warm: Warm = False,
    verify: Annotated[
        bool,
        typer.Option("--verify", help="Wait for each rollout's verdict; exit 1 unless it passes."),
    ] = False,
    reload: Annotated[
        bool, typer.Option("--reload", help="Also roll out files that were edited in place.")
    ] = False,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Create or change models, and owners' limits.

    \b
    triton-mesh apply -f sentiment.yaml --wait
    triton-mesh apply -f sentiment.yaml --reload --verify --timeout 20m
    triton-mesh apply -f models/ --owner ads --prune --warm --timeout 10m --json
    """
    if prune and not (owner or variable("OWNER_TOKEN")):
        raise typer.BadParameter("it needs --owner, to know whose to delete", param_hint="--prune")
    with reported(server, as_json) as outcome:
        outcome.verifies = verify
        flags = {"warm": warm, "prune": prune, "force": force, "verify": verify, "reload": reload}
        _apply(outcome, files, dry_run, wait, timeout, owner=owner, **flags)


def import_(
    repository: Annotated[str, typer.Argument(help="A folder or a bucket of model folders.")],
    on_demand: Annotated[
        bool, typer.Option("--on-demand", help="Load each model on its first request.")
    ] = False,
    storage_key: Annotated[
        str, typer.Option(metavar="NAME", help="The bucket's credentials.")
    ] = "",
    wait: Wait = False,
    dry_run: DryRun = False,
    owner: Owner = "",
    server: Server = DEFAULT_SERVER,
    warm: Warm = False,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Register every model of a repository: Triton's folders, pickles, boosters and so on.

    \b
    triton-mesh import s3://models/repository --on-demand --dry-run
    """
    with reported(server, as_json) as outcome:
        found = outcome.mesh.survey(repository, storage_key=storage_key, on_demand=on_demand)
        for note in found.notes:
            outcome.say(note)
        if not found.models:
            raise MeshError(ErrorCode.NOT_FOUND, f"{repository} holds no model folders")
        _apply(outcome, found.models, dry_run, wait, timeout, owner=owner, warm=warm)


def _apply(
    outcome: Outcome, models: Any, dry_run: bool, wait: bool, timeout: float | None, **options: Any
) -> None:
    def show(change: Change) -> None:
        outcome.changes.append(replace(change, verdict=None))  # The last one is in `verdicts`.
        verb = "would be " if dry_run else ""
        fields = f": {', '.join(change.fields)}" if change.fields else ""
        subject = change.model or f"owner {change.owner}"
        outcome.say(f"{subject} {verb}{change.outcome}{fields}")
        for line in forecasts.of_change(change):
            outcome.say(line)
        for warning in change.warning.splitlines():
            outcome.say(f"  warning: {warning}")

    made = outcome.mesh.apply(
        models,
        dry_run=dry_run,
        wait=wait or timeout is not None,
        timeout=timeout,
        on_stored=show,
        on_change=outcome.progress(),
        **options,
    )
    if errors := [f"{change.model} cannot work: {change.error}" for change in made if change.error]:
        raise MeshError(ErrorCode.MODEL_FAILED, "\n".join(errors))
