"""Wires the controller together, and runs it until it is signalled."""

import asyncio
import signal
from collections.abc import Iterable

from lightkube import AsyncClient
from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

from sidecar.base.address import Address
from sidecar.base.concurrency import cancel_all
from triton_mesh.commands.controller.kube import Kube
from triton_mesh.commands.controller.mesh_view import MeshView
from triton_mesh.commands.controller.objects import Terms
from triton_mesh.commands.controller.reconciler import Reconciler
from triton_mesh.commands.controller.scaler import ScaledPool, Scaler
from triton_mesh.commands.controller.status import Endpoints


async def run(
    server: str,
    namespace: str,  # Empty means that of the service account or the kubeconfig.
    endpoints: Endpoints | None,  # None turns the serving of objects off.
    terms: Terms,
    scaled: Iterable[ScaledPool],
    metrics: Address | None,
) -> None:
    stop, registry, mesh = asyncio.Event(), CollectorRegistry(), MeshView(server)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    ProcessCollector(registry=registry)
    if metrics:
        start_http_server(metrics.port, metrics.host, registry)
    client = AsyncClient(namespace=namespace or None, field_manager="triton-mesh")
    async with client, asyncio.TaskGroup() as tasks:
        kube, duties = Kube(client), []
        if endpoints:
            reconciler = Reconciler(kube, mesh, endpoints, terms, registry)

            async def reconcile() -> None:
                await mesh.require_rights(terms.owner or kube.namespace)
                await reconciler.run()

            duties += [reconcile(), mesh.follow(reconciler.changed)]
            duties += [informer.run() for informer in reconciler.informers]
        duties += [Scaler(kube, mesh, pool).run() for pool in scaled]
        running = [tasks.create_task(duty) for duty in duties]
        await stop.wait()
        await cancel_all(running, again_after_s=0.5)
    await mesh.api.close()
