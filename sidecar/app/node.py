"""Builds the parts that look after the local model server and its copies."""

from dataclasses import replace
from functools import partial

from mesh.node.context import NodeSettings
from sidecar.app.parts import AppPart, Shutdown, closing
from sidecar.app.records import RecordsLayer
from sidecar.app.settings import Settings
from sidecar.base import advertising, local_token
from sidecar.base.log import ThrottledLog
from sidecar.base.metrics import Metrics
from sidecar.node.copy_worker import Tools
from sidecar.node.fetcher import Fetcher
from sidecar.node.inspector import Inspector
from sidecar.node.packages import Packages
from sidecar.node.runner import NodeRunner
from sidecar.node.serving import Serving
from sidecar.node.watchdog import Watchdog
from sidecar.protocols.grpc.endpoint import Flusher
from sidecar.runtimes.repository import Repository
from sidecar.storage import Secrets, Storage
from sidecar.storage.cache.limit import DiskLimit
from sidecar.storage.packages.index import Index
from sidecar.storage.packages.installer import Installer


class NodeLayer:
    def __init__(
        self, settings: Settings, metrics: Metrics, flusher: Flusher, records: RecordsLayer
    ) -> None:
        view, membership = records.view, records.membership
        self._settings, self._view, self._membership = settings, view, membership
        self._no_address = ThrottledLog("an address")
        self.runtime = runtime = settings.runtime()
        membership.describe(replace(membership.node, server=runtime.name))
        self.link = runtime.link(flusher, settings.limits.message_bytes)
        self.repository = repository = runtime.repository
        self.storage = storage = _storage(settings, repository)
        cache = repository.cache
        cache.limit = DiskLimit(repository.root, settings.disk_limit_bytes)
        self._packages = packages = Packages(
            _installer(settings), runtime.interpreter, self._publish_python
        )
        self.fetcher = Fetcher(
            view, cache, storage, packages, settings.tls, settings.load_timeout_s
        )
        self.runner = runner = NodeRunner(
            _rules(settings),
            view,
            Tools(membership, repository, self.fetcher, runtime),
            Inspector(settings.node_id, view.fleet, storage, cache, packages),
            metrics,
            settings.disk_cache_bytes,
        )
        self.watchdog = Watchdog(runner, self.link.sever, self._server_is_up)
        self.serving = Serving(runner)
        self.parts = [
            AppPart(runner.run),
            AppPart(self.watchdog.run),
            AppPart(self._join),
            closing(partial(runner.exit, requests_finished=False), Shutdown.DRAIN),
            closing(self.link.close, Shutdown.CLIENTS),
            closing(runtime.close, Shutdown.CLIENTS),
        ]

    def why_not_ready(self) -> str:
        """The text of a failing readiness probe, or "" if the node is ready."""
        view, membership = self._view, self._membership
        if self.runner.departure.asked:
            return f"draining: {membership.node.phase}"
        if self._no_address.cause:
            return f"waiting for an address: {self._no_address.cause}"
        if not membership.node.triton_up:
            return f"waiting for {self.runtime.name}: {self.watchdog.trouble.cause}"
        if missing := self.runner.machine.memory.gpus.missing:
            return f"waiting for {self.runtime.name}: {missing}"
        if membership.id_taken:
            return f"not registered: {membership.trouble.cause}"
        if not view.synced or not membership.has_registered:
            return f"waiting for etcd: {view.trouble.cause or membership.trouble.cause}"
        return ""

    async def _join(self) -> None:
        """Registers once the node knows its address, its capacity and what its server holds."""
        settings, membership = self._settings, self._membership
        address = await advertising.chosen(
            settings.advertise, settings.listen, settings.etcd, self._no_address
        )
        membership.describe(replace(membership.node, address=str(address)))
        await membership.changed.until(lambda: membership.node.triton_up)
        await membership.run()

    def _server_is_up(self) -> None:
        given = self._settings.model_config_name
        self.storage.config_name = given or self.runtime.config_name
        self._packages.forget()

    def _publish_python(self, tag: str) -> None:
        self.runner.machine.context.describe(python=tag)
        self.runner.wake()


def _rules(settings: Settings) -> NodeSettings:
    return NodeSettings(
        settings.memory_bytes,
        settings.max_loads,
        settings.load_timeout_s,
        settings.hung_after_s,
        settings.drain_timeout_s,
        settings.drain_linger_s,
        settings.restart_triton,
        settings.gpu_memory_bytes,
        settings.min_gpus,
        str(settings.triton_metrics),
    )


def _installer(settings: Settings) -> Installer | None:
    if not settings.package_index:
        return None
    index = Index(settings.package_index, settings.download_stall_s)
    return Installer(index, settings.max_model_bytes, settings.load_timeout_s)


def _storage(settings: Settings, repository: Repository) -> Storage:
    certificates, owners = (settings.tls, settings.etcd_access.tls), settings.rights.owners
    keys = (each.key_file for each in certificates if each and each.key_file)
    return Storage(
        repository.scratch,
        config_dir=settings.storage_config,
        stall_timeout_s=settings.download_stall_s,
        max_unpacked_bytes=settings.max_model_bytes,
        allowed=settings.allowed_sources,
        timeout_s=settings.load_timeout_s,
        claims_dir=settings.pvc_dir,
        reads_requirements=bool(settings.package_index),
        # No model may be given these files. `Storage` adds its keys and the clouds' credentials.
        secrets=Secrets(
            paths=(*keys, local_token.path().parent),
            key_folders=(owners.folder,) if owners else (),
            model_dir=settings.model_dir,
        ),
    )
