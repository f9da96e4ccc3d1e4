"""Commands that change the mesh."""

import glob
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

import typer

from sidecar.base.flags import TIME
from triton_mesh import Change, DrainProgress, ErrorCode, Mesh, MeshError
from triton_mesh._connection import variable
from triton_mesh.commands.cli.common import (
    DEFAULT_SERVER,
    Json,
    Models,
    Selector,
    Server,
    connected,
    fail,
    parsed,
    print_json,
    say,
)
from triton_mesh.commands.cli.outcome import Outcome, reported

Wait = Annotated[bool, typer.Option("--wait", help="Until it serves; exit 1 if it cannot.")]
Timeout = Annotated[
    float | None,
    typer.Option(metavar="TIME", parser=partial(parsed, TIME), help="Wait, but no longer."),
]
Warm = Annotated[
    bool, typer.Option("--warm", help="Load on-demand models too; exit 1 at a failed load.")
]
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
        bool, typer.Option("--prune", help="Then delete the owner's models that are not listed.")
    ] = False,
    server: Server = DEFAULT_SERVER,
    force: Force = False,
    warm: Warm = False,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Create or change models.

    \b
    triton-mesh apply -f sentiment.yaml --wait
    triton-mesh apply -f models/ --owner ads --prune --warm --timeout 10m --json
    """
    if prune and not (owner or variable("OWNER_TOKEN")):
        raise typer.BadParameter("it needs --owner, to know whose to delete", param_hint="--prune")
    with reported(server, as_json) as outcome:
        _apply(
            outcome, files, dry_run, wait, timeout, owner=owner, warm=warm, prune=prune, force=force
        )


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


def delete(
    models: Models = None,
    server: Server = DEFAULT_SERVER,
    force: Force = False,
    selector: Selector = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only name them.")] = False,
    as_json: Json = False,
) -> None:
    """Delete models. Their copies finish their requests and unload.

    \b
    triton-mesh delete sentiment ranker
    triton-mesh delete 'trial-*' -l team=ads --dry-run
    """

    def change(mesh: Mesh, model: str) -> str:
        if dry_run:
            return f"{mesh.status(model).name} would be deleted"
        return mesh.delete(model, force=force)

    with reported(server, as_json) as outcome:
        _change_each(outcome, _chosen(outcome.mesh, models, selector), change)


def retry(
    models: Models = None,
    wait: Wait = False,
    server: Server = DEFAULT_SERVER,
    selector: Selector = "",
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Try failed loads again with a fresh budget, and revisions that were rolled back.

    \b
    triton-mesh retry 'tenant-*' --timeout 5m
    """
    with reported(server, as_json) as outcome:
        _change_each(outcome, _chosen(outcome.mesh, models, selector), Mesh.retry, wait, timeout)


def reload(
    models: Models = None,
    wait: Wait = False,
    server: Server = DEFAULT_SERVER,
    selector: Selector = "",
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Roll out what the models' sources hold now, as new revisions.

    \b
    triton-mesh reload sentiment --wait
    """
    with reported(server, as_json) as outcome:
        _change_each(outcome, _chosen(outcome.mesh, models, selector), Mesh.reload, wait, timeout)


def rollback(
    models: Models = None,
    wait: Wait = False,
    server: Server = DEFAULT_SERVER,
    to: Annotated[
        str | None, typer.Option(metavar="REVISION", help="Go to this one. Safe to repeat.")
    ] = None,
    selector: Selector = "",
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Return models to their previous revisions. A second rollback undoes the first.

    \b
    triton-mesh rollback sentiment --to 7f3a09c2 --wait
    """
    with reported(server, as_json) as outcome:
        names = _chosen(outcome.mesh, models, selector)
        if to is not None and len(names) > 1:
            raise typer.BadParameter("a revision belongs to one model", param_hint="--to")
        _change_each(outcome, names, lambda mesh, model: mesh.rollback(model, to=to), wait, timeout)


def warm(
    models: Models = None,
    wait: Wait = False,
    server: Server = DEFAULT_SERVER,
    selector: Selector = "",
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Load on-demand models now, as a request would. They can still be evicted.

    \b
    triton-mesh warm -l region=eu --wait
    """
    with reported(server, as_json) as outcome:
        names = _chosen(outcome.mesh, models, selector)
        outcome.mesh.warm(*names)
        outcome.say(f"warming {', '.join(names)}")
        if wait or timeout:
            outcome.wait(names, timeout, retries=False)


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


def _apply(
    outcome: Outcome, models: Any, dry_run: bool, wait: bool, timeout: float | None, **options: Any
) -> None:
    def show(change: Change) -> None:
        outcome.changes.append(change)
        verb = "would be " if dry_run else ""
        fields = f": {', '.join(change.fields)}" if change.fields else ""
        outcome.say(f"{change.model} {verb}{change.outcome}{fields}")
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


def _chosen(mesh: Mesh, patterns: Sequence[str] | None, selector: str) -> list[str]:
    if not (patterns or selector):
        raise typer.BadParameter("name a model, or give --selector", param_hint="MODEL")
    if patterns and not selector and [glob.escape(patterns[0])] == list(patterns):
        return list(patterns)  # A single name is checked in etcd, as the node's view may lag.
    if names := mesh.select(*patterns or (), selector=selector):
        return names
    raise MeshError(
        ErrorCode.NOT_FOUND, f"no model matches {' '.join([*(patterns or ()), selector])}".strip()
    )


def _change_each(
    outcome: Outcome,
    models: Sequence[str],
    change: Callable[[Mesh, str], str],
    wait: bool = False,
    timeout_s: float | None = None,
) -> None:
    """Changes the models one by one. A model that is refused does not stop the others."""
    changed = []
    for model in models:
        with outcome.noting_error():
            outcome.messages.append(message := change(outcome.mesh, model))
            outcome.say(message)
            changed.append(model)
        if outcome.errors and outcome.errors[-1].code is ErrorCode.UNAVAILABLE:
            return
    if wait or timeout_s:
        outcome.wait(changed, timeout_s)
