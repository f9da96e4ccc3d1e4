"""Commands that change models which are already in the mesh."""

import glob
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from triton_mesh import ErrorCode, Mesh, MeshError
from triton_mesh.commands.cli.common import (
    DEFAULT_SERVER,
    Force,
    Json,
    Models,
    Selector,
    Server,
    Timeout,
    Wait,
)
from triton_mesh.commands.cli.outcome import Outcome, reported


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


def promote(
    models: Models = None,
    wait: Wait = False,
    server: Server = DEFAULT_SERVER,
    revision: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this one, such as the one verified.")
    ] = None,
    selector: Selector = "",
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Give canaries or shadows all requests, unless they have failed. It is safe to repeat.

    \b
    triton-mesh promote sentiment --revision 7f3a09c2 --wait
    """
    with reported(server, as_json) as outcome:
        names = _chosen(outcome.mesh, models, selector)
        if revision is not None and len(names) > 1:
            raise typer.BadParameter("a revision belongs to one model", param_hint="--revision")

        def change(mesh: Mesh, model: str) -> str:
            promotion = mesh.promote(model, revision=revision)
            outcome.verdicts[model] = promotion.verdict
            return promotion.message

        _change_each(outcome, names, change, wait, timeout)


def rollback(
    models: Models = None,
    wait: Wait = False,
    server: Server = DEFAULT_SERVER,
    to: Annotated[
        str | None,
        typer.Option(metavar="REVISION", help="One that describe lists. Safe to repeat."),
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
