"""`triton-mesh controller`."""

import asyncio
import re
from typing import Annotated

import typer

from mesh.autoscaling import ReplicaBounds
from mesh.owners import Owner
from sidecar.base import log
from sidecar.base.flags import ADDRESS, TIME_OR_ZERO
from sidecar.modelfile import owner as owner_file
from triton_mesh.commands.cli.common import DEFAULT_SERVER, Server, check_connection, fail, parsed
from triton_mesh.commands.controller.objects import Terms
from triton_mesh.commands.controller.status import Endpoints


def controller(
    server: Server = DEFAULT_SERVER,
    namespace: Annotated[
        str, typer.Option(metavar="NAME", help="Default: its service account's or kubeconfig's.")
    ] = "",
    owner: Annotated[
        str, typer.Option(metavar="NAME", help="Of its models. Default: the namespace's name.")
    ] = "",
    objects: Annotated[bool, typer.Option(help="Serve InferenceServices and Predictors.")] = True,
    on_demand: Annotated[
        bool, typer.Option("--on-demand", help="For objects that give no minReplicas.")
    ] = False,
    grpc_url: Annotated[
        str, typer.Option(metavar="URL", help="For their statuses. Default: from --server.")
    ] = "",
    rest_url: Annotated[str, typer.Option(metavar="URL", help="For their statuses.")] = "",
    scale: Annotated[
        str, typer.Option(metavar="DEPLOYMENT", help="Size it as the planner would like.")
    ] = "",
    min_replicas: Annotated[int, typer.Option(metavar="N", min=1, help="With --scale.")] = 2,
    max_replicas: Annotated[int, typer.Option(metavar="N", min=1, help="With --scale.")] = 8,
    scale_pool: Annotated[
        list[str] | None,
        typer.Option(metavar="POOL:DEPLOYMENT:MIN:MAX", help="The same for a --pool. Repeatable."),
    ] = None,
    up_after: Annotated[
        str, typer.Option(metavar="TIME", help="How long more pods must have been wanted.")
    ] = "10s",
    down_after: Annotated[
        str, typer.Option(metavar="TIME", help="The same for one fewer.")
    ] = "10m",
    metrics_listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Default: off.")] = "",
) -> None:
    """Serve ModelMesh's Kubernetes objects, and scale the mesh's Deployments."""
    try:
        from lightkube import ConfigError

        from triton_mesh.commands.controller import main
        from triton_mesh.commands.controller.mesh_view import WrongToken
        from triton_mesh.commands.controller.scaler import ScaledPool
    except ImportError:
        fail("The controller needs the extra: pip install '.[kubernetes]'")
    if not (objects or scale or scale_pool):
        raise typer.BadParameter(
            "it leaves nothing to do without --scale", param_hint="--no-objects"
        )
    if max_replicas < min_replicas:
        raise typer.BadParameter("it is below --min-replicas", param_hint="--max-replicas")
    if owner and (flaw := next(owner_file.flaws(Owner(owner)), None)):
        raise typer.BadParameter(flaw.message, param_hint="--owner")
    up_s = parsed(TIME_OR_ZERO, up_after, "--up-after")
    down_s = parsed(TIME_OR_ZERO, down_after, "--down-after")
    metrics = parsed(ADDRESS.if_empty(None), metrics_listen, "--metrics-listen")
    sizes = [("", scale, min_replicas, max_replicas)] if scale else []
    sizes += map(_pool, scale_pool or ())
    scaled = [
        ScaledPool(pool, name, ReplicaBounds(low, high, up_s, down_s))
        for pool, name, low, high in sizes
    ]
    check_connection(server)
    endpoints = Endpoints(grpc_url or f"grpc://{server}", rest_url) if objects else None
    log.configure("info")
    try:
        asyncio.run(
            main.run(server, namespace, endpoints, Terms(on_demand, owner), scaled, metrics)
        )
    except ConfigError as error:
        fail(f"cannot find a cluster: {error}. Run this in a pod, or set KUBECONFIG.")
    except ExceptionGroup as errors:
        if wrong := errors.subgroup(WrongToken):
            fail(str(wrong.exceptions[0]))
        raise
    except OSError as error:
        fail(f"the controller cannot start: {error}")


def _pool(text: str) -> tuple[str, str, int, int]:
    given = re.fullmatch(r"([^:]+):([^:]+):(\d+):(\d+)", text)
    if not (given and 1 <= int(given[3]) <= int(given[4])):
        why = f"{text!r} is not like vllm:triton-mesh-vllm:1:4, with MIN from 1 to MAX"
        raise typer.BadParameter(why, param_hint="--scale-pool")
    return given[1], given[2], int(given[3]), int(given[4])
