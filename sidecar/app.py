"""Wires one sidecar together, runs it, and takes it down in order."""

import asyncio
import secrets
import signal
import time
from collections.abc import Coroutine
from importlib.metadata import version
from ssl import SSLContext
from typing import Any

from aiohttp.web import AppRunner, TCPSite
from prometheus_client import REGISTRY

from mesh.state import Memory, Node, Phase
from sidecar import page, rest
from sidecar.admin.doctor import Doctor
from sidecar.admin.repository_api import RepositoryApi
from sidecar.admin.service import Admin
from sidecar.admin.specs import Specs
from sidecar.base import metrics, runtime
from sidecar.base.log import log
from sidecar.etcd.client import Etcd
from sidecar.front.host import Host
from sidecar.front.links import Link, Peers
from sidecar.front.router import Router
from sidecar.front.routes import Routes
from sidecar.front.sequence_starts import SequenceStarts
from sidecar.front.service import Service
from sidecar.front.shutdown import GracefulShutdown
from sidecar.front.waiting import WaitingRoom
from sidecar.grpc_port import server
from sidecar.grpc_port.port import Port
from sidecar.node.copy_manager import CopyManager
from sidecar.node.drainer import Drainer
from sidecar.node.inspector import Inspector
from sidecar.node.meter import Meter
from sidecar.node.watchdog import Watchdog
from sidecar.pb import admin_pb2_grpc
from sidecar.planning import Planning
from sidecar.probes import endpoints
from sidecar.probes.gauges import Gauges
from sidecar.records.events import Events
from sidecar.records.keys import Keys
from sidecar.records.membership import Membership
from sidecar.records.view import View
from sidecar.relay.link import RelayLink
from sidecar.settings import Address, Settings, Transport
from sidecar.storage import Storage
from sidecar.triton.control import Triton
from sidecar.triton.loader import Loader
from sidecar.triton.repository import Repository

_LAST_REQUESTS_S = 10.0


class CannotStart(Exception):
    pass


class Sidecar:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        node = Node(
            settings.node_id,
            str(settings.advertise),
            Memory(settings.memory_bytes),
            settings.labels,
            triton_up=False,
            boot=secrets.token_hex(4),
            version=version("triton-mesh"),
        )
        keys = Keys(settings.mesh)
        self._etcd = etcd = Etcd(settings.etcd, settings.etcd_access)
        self._view = view = View(etcd, keys)
        self._membership = membership = Membership(
            etcd, keys, view, node, settings.policy.lease_ttl_s
        )
        self._planning = Planning(etcd, keys, view, membership, settings.policy)

        message_bytes = settings.limits.message_bytes
        link = RelayLink if settings.transport is Transport.RELAY else Link
        self._triton_link = link(str(settings.triton), message_bytes, peer=False)
        self._triton = triton = Triton(settings.triton)
        self._repository = repository = Repository(settings.model_dir)
        storage = Storage(
            repository.scratch,
            config_dir=settings.storage_config,
            stall_timeout_s=settings.download_stall_s,
            max_unpacked_bytes=settings.max_model_bytes,
            allowed=settings.allowed_sources,
        )
        self._copies = copies = CopyManager(
            settings, view, membership, repository, storage, Loader(triton)
        )
        self._watchdog = Watchdog(
            settings, triton, repository, membership, copies, self._triton_link.sever
        )
        self._inspector = Inspector(view, membership, storage)
        self._meter = meter = Meter(membership, lambda: {model for model, _ in copies.local_copies})
        self._drainer = Drainer(settings, view, membership, copies)

        self._peers = Peers(
            lambda address: link(address, message_bytes, peer=True, tls=settings.tls),
            settings.rights.inference_token,
        )
        routes = Routes(view)
        self._restarts = SequenceStarts(routes, self._peers)
        host = Host(copies, meter, self._triton_link, self._restarts)
        waiting = WaitingRoom(settings.limits, routes, meter)
        router = Router(node.id, settings.limits, view, routes, host, self._peers, waiting)
        repository_api = RepositoryApi(view, storage, settings.rights)
        self._service = Service(
            router, view, self._watchdog, repository_api, settings.rights, settings.limits.streams
        )
        self._rest = rest.create(self._service, message_bytes)
        self._health = server.Health(self._why_not_ready)
        events = Events(view)
        doctor = Doctor(settings, view, membership, triton, repository, self._peers, storage)
        self._admin = Admin(settings, view, storage, self._drainer, events, doctor)
        self._shutdown = GracefulShutdown(settings.limits.connection_age_s)
        self._port = Port(settings, self._service, self._health, self._shutdown)
        admin_pb2_grpc.add_AdminServicer_to_server(self._admin, self._port.grpc)  # type: ignore[no-untyped-call]
        self._http = endpoints.create(
            self._why_not_ready,
            self._drainer,
            self._watchdog,
            page.routes(view, events, Specs(view, storage), settings.rights),
        )
        self._was_interrupted = self._impatient = False
        REGISTRY.register(Gauges(view, membership, copies, self._drainer, self._service.tokens))

    async def run(self) -> int:
        """Returns the exit status. If any duty fails, all stop, and the error is raised."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._drainer.begin, True)
        loop.add_signal_handler(signal.SIGINT, self._interrupted)
        try:
            await self._open()
            async with asyncio.TaskGroup() as tasks:
                running = [tasks.create_task(duty) for duty in self._duties()]
                await self._drainer.changed.until(self._may_exit)
                finishing = tasks.create_task(self._finish_requests())
                finishing.add_done_callback(lambda _: self._drainer.changed.fire())
                await self._drainer.changed.until(lambda: finishing.done() or self._impatient)
                running.append(finishing)
                # A write that is cancelled can still land, and after the one that says goodbye.
                await self._membership.flushed(timeout_s=1)
                # A duty that is handling a failure as it is cancelled can miss the cancellation.
                while running := [task for task in running if task.cancel()]:
                    await asyncio.wait(running, timeout=0.5)
            await self._membership.leave()
        finally:
            await self._port.stop(0)
            for runner in (self._rest, self._http):
                if runner.server:
                    await runner.cleanup()
            for client in (self._triton_link, self._triton, self._etcd):
                await client.close()
        return 130 if self._impatient else 0

    async def _open(self) -> None:
        settings = self._settings
        tls, client_auth = settings.tls, settings.tls_client_auth
        try:
            await self._port.open()
        except OSError as error:
            raise CannotStart(
                f"cannot listen on {settings.listen} (--listen): {error.strerror}"
            ) from None
        await _listen(self._http, settings.http_listen, "--http-listen")
        if settings.rest_listen:
            context = tls.for_http(client_auth) if tls else None
            await _listen(self._rest, settings.rest_listen, "--rest-listen", context)
        # Only now: a second sidecar started by mistake must not clear the first one's downloads.
        try:
            self._repository.open()
        except OSError as error:
            raise CannotStart(f"cannot write to --model-dir: {error}") from None
        log.info("listening", grpc=str(settings.listen), http=str(settings.http_listen))

    async def _finish_requests(self) -> None:
        """Send GOAWAY, and give what is in flight the rest of the drain's time."""
        settings, drainer = self._settings, self._drainer
        deadline = drainer.terminated_at + settings.drain_timeout_s
        unlisted_at = drainer.drain.started_at + settings.drain_linger_s
        await self._shutdown.outlast_connections(unlisted_at, deadline)
        log.info("exiting", requests_in_flight=self._service.tokens.held)
        for watchers in (self._health, self._admin, self._service):
            watchers.close()
        grace_s = max(deadline - time.monotonic(), _LAST_REQUESTS_S)
        await self._shutdown.make_a_lull()
        await asyncio.gather(self._port.stop(grace_s), self._finish_rest(grace_s))

    async def _finish_rest(self, grace_s: float) -> None:
        for site in list(self._rest.sites):
            await site.stop()
        await self._service.tokens.idle(grace_s)
        if self._rest.server:
            await self._rest.cleanup()  # It waits for uploads, which hold no token yet.

    def _duties(self) -> list[Coroutine[Any, Any, None]]:
        fleet = self._view.fleet
        return [
            self._port.run(),
            self._view.run(),
            self._view.expire_lapsed(),
            self._watchdog.run(),
            self._join(),
            self._planning.run(),
            self._copies.run(),
            self._inspector.run(),
            self._meter.run(),
            self._drainer.run(),
            self._peers.run(lambda: {node.address for node in fleet.nodes.values()}),
            self._restarts.run(),
            metrics.watch_loop_lag(),
            runtime.give_memory_back(),
        ]

    async def _join(self) -> None:
        """Register once the node knows its capacity and what its Triton already holds."""
        await self._membership.changed.until(lambda: self._membership.node.triton_up)
        await self._membership.run()

    def _why_not_ready(self) -> str:
        node = self._membership.node
        if node.phase is not Phase.SERVING:
            return f"draining: {node.phase}"
        if not node.triton_up:
            return f"waiting for Triton: {self._watchdog.trouble.cause}"
        if not self._view.synced or not self._membership.has_registered:
            return f"waiting for etcd: {self._view.trouble.cause or self._membership.trouble.cause}"
        return ""

    def _interrupted(self) -> None:
        self._impatient = self._was_interrupted
        self._was_interrupted = True
        self._drainer.begin(terminate=True)

    def _may_exit(self) -> bool:
        drainer = self._drainer
        return self._impatient or (
            drainer.terminated_at > 0 and drainer.drain.phase is Phase.DRAINED
        )


async def _listen(
    runner: AppRunner, address: Address, flag: str, context: SSLContext | None = None
) -> None:
    await runner.setup()
    try:
        await TCPSite(runner, *address, ssl_context=context).start()
    except OSError as error:
        raise CannotStart(f"cannot listen on {address} ({flag}): {error.strerror}") from None
