"""Commands that change the mesh."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from mesh import changes
from mesh.spec import Recipe, Spec
from mesh.state import ModelState, Phase
from sidecar.admin.client import AdminClient
from sidecar.cli.common import DEFAULT_SERVER, Model, Server, connected, fail, say
from sidecar.pb.admin_pb2 import DrainProgress

Wait = Annotated[bool, typer.Option("--wait", help="Until it serves; exit 1 if it cannot.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Inspect the sources, and change nothing.")]
Owner = Annotated[str, typer.Option(metavar="NAME", help="Mark the models as this owner's.")]
Force = Annotated[
    bool, typer.Option("--force", help="Also a model that a Kubernetes object manages.")
]


def apply(
    files: Annotated[
        list[str],
        typer.Option("--file", "-f", metavar="FILE", help="A model file, a folder of them, or -."),
    ],
    wait: Wait = False,
    dry_run: DryRun = False,
    owner: Owner = "",
    prune: Annotated[
        bool, typer.Option("--prune", help="Delete the owner's models that are not listed.")
    ] = False,
    server: Server = DEFAULT_SERVER,
    force: Force = False,
) -> None:
    """Create or change models."""
    from sidecar import modelfile

    if prune and not owner:
        raise typer.BadParameter("it needs --owner, to know whose to delete", param_hint="--prune")
    try:
        specs = modelfile.read(files)
    except modelfile.ModelFileError as error:
        fail(f"{error}\nNothing was applied.")
    with connected(server) as client:
        _apply(client, specs, owner, prune, dry_run, wait, force)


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
) -> None:
    """Register every model of a Triton model repository."""
    if "://" not in repository and not storage_key:
        repository = str(Path(repository).expanduser().absolute())
    with connected(server) as client:
        specs = repository_specs(client, repository, storage_key, on_demand)
        _apply(client, specs, owner, False, dry_run, wait)


def delete(model: Model, server: Server = DEFAULT_SERVER, force: Force = False) -> None:
    """Delete a model. Its copies finish their requests and unload."""
    with connected(server) as client:
        say(client.change("Delete", model, force))


def retry(model: Model, wait: Wait = False, server: Server = DEFAULT_SERVER) -> None:
    """Try a failed model again now, with a fresh budget."""
    _change("Retry", model, wait, server)


def reload(model: Model, wait: Wait = False, server: Server = DEFAULT_SERVER) -> None:
    """Roll out what the model's source holds now, as a new revision."""
    _change("Reload", model, wait, server)


def rollback(
    model: Model,
    wait: Wait = False,
    server: Server = DEFAULT_SERVER,
    to: Annotated[
        str | None, typer.Option(metavar="REVISION", help="Go to this one. Safe to repeat.")
    ] = None,
) -> None:
    """Return a model to its previous revision. A second rollback undoes the first."""
    with connected(server) as client:
        say(client.change("Rollback", model) if to is None else client.rollback_to(model, to))
        if wait:
            _wait_for(client, [model])


def drain(
    wait: Annotated[
        bool, typer.Option("--wait", help="Until drained; exit 1 if models or work remain.")
    ] = False,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Take copies and traffic again.")
    ] = False,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Move the copies off the node at --server. It answers throughout."""
    if wait and cancel:
        raise typer.BadParameter("choose one of --wait and --cancel")
    with connected(server) as client:
        for progress in client.drain(wait, cancel):
            if progress.stranded or progress.unfinished:
                fail(_timed_out(progress))
            if wait and progress.phase == Phase.SERVING:
                fail(f"the drain of {progress.node} was cancelled")
            names = ", ".join(progress.waiting_for)
            say(f"{progress.node} is {progress.phase}" + (f": {names}" if names else ""))


def repository_specs(
    client: AdminClient, repository: str, storage_key: str = "", on_demand: bool = False
) -> list[Spec]:
    """Models that are registered already keep their settings. Says what else it finds."""
    found = client.survey_repository(repository, storage_key)
    for name, why in sorted(found.left_out.items()):
        say(f"{name} is left out: {why}")
    if not found.sources:
        fail(f"{repository} holds no model folders")
    known = {spec.name: spec for spec in client.export()}
    specs = []
    for name, source in sorted(found.sources.items()):
        spec = known.get(name) or Spec(name, Recipe(source), min_copies=int(not on_demand))
        named = found.helpers[name].names
        if added := [helper for helper in named if helper not in spec.recipe.helpers]:
            say(f"{name} needs {', '.join(added)}, going by its code")
        helpers = (*spec.recipe.helpers, *added)
        recipe = replace(spec.recipe, source=source, storage_key=storage_key, helpers=helpers)
        specs.append(replace(spec, recipe=recipe))
    return specs


def follow(client: AdminClient, models: Sequence[str], patient: bool = True) -> list[str]:
    """Print each step until every model has settled. Returns what went wrong."""
    started, troubles = time.monotonic(), []
    pending = dict.fromkeys(models, "")
    for update in client.watch(models) if models else ():
        for name in pending.keys() & update.deleted:
            troubles.append(f"{name} was deleted meanwhile")
            del pending[name]
        for report in update.models:
            if report.name not in pending:
                continue
            line = f"{report.name} is {report.state}" + (report.reason and f": {report.reason}")
            state = ModelState(report.state)
            lasting = report.failure.lasting
            if state in changes.TROUBLE and changes.settled(state, False, patient, lasting):
                troubles.append(line)
                del pending[report.name]
                continue
            if line != pending[report.name]:
                pending[report.name] = line
                say(f"{time.monotonic() - started:5.1f}s  {line}")
            if changes.settled(state, report.canary_held, patient):
                del pending[report.name]
        if not pending:
            break
    if pending:
        troubles.append(f"{client.server} has stopped. The change stands; ask another node.")
    return troubles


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


def _apply(
    client: AdminClient,
    specs: list[Spec],
    owner: str,
    prune: bool,
    dry_run: bool,
    wait: bool,
    force: bool = False,
) -> None:
    made = client.apply(specs, owner, prune, dry_run, check_files=True, force=force)
    for change in made:
        verb = "would be " if dry_run else ""
        fields = f": {', '.join(change.fields)}" if change.fields else ""
        say(f"{change.model} {verb}{change.outcome}{fields}")
        if change.warning:
            say(f"  warning: {change.warning}")
    if errors := [f"{change.model} cannot work: {change.error}" for change in made if change.error]:
        fail("\n".join(errors))
    if wait and not dry_run:
        _wait_for(client, [spec.name for spec in specs])


def _change(method: str, model: str, wait: bool, server: str) -> None:
    with connected(server) as client:
        say(client.change(method, model))
        if wait:
            _wait_for(client, [model])


def _wait_for(client: AdminClient, models: Sequence[str]) -> None:
    if troubles := follow(client, models):
        fail("\n".join(troubles))
