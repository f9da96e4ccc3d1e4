"""Old Python names, and where each has gone. Whatever a release offered keeps importing.

An old module path gives the same module object as the new one. An old name is looked up when it
is first used, so nothing here imports a module that the program did not ask for.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

MODULES = {
    "mesh.admission": "mesh.traffic.shares",
    "mesh.agenda": "mesh.plan.work_queue",
    "mesh.condition": "mesh.plan.condition",
    "mesh.draft": "mesh.plan.draft",
    "mesh.eviction": "mesh.plan.eviction",
    "mesh.explain": "mesh.plan.explain",
    "mesh.moves": "mesh.plan.moves",
    "mesh.observe": "mesh.plan.observe",
    "mesh.placement": "mesh.plan.placement",
    "mesh.planner": "mesh.plan.planner",
    "mesh.resends": "mesh.traffic.resends",
    "mesh.retry": "mesh.plan.retry",
    "mesh.revisions": "mesh.plan.revisions",
    "mesh.rollout": "mesh.plan.rollout",
    "mesh.routing": "mesh.traffic.routing",
    "mesh.scaling": "mesh.plan.scaling",
    "mesh.sequences": "mesh.traffic.sequences",
    "mesh.supply": "mesh.plan.supply",
    "mesh.words": "mesh.humanize",
    "sidecar.admin.rights": "sidecar.calls.rights",
    "sidecar.channels": "sidecar.base.channels",
    "sidecar.front.admission": "sidecar.front.limits",
    "sidecar.front.caller": "sidecar.calls.caller",
    "sidecar.front.calls": "sidecar.calls.call",
    "sidecar.front.farewell": "sidecar.front.shutdown",
    "sidecar.front.requests": "sidecar.calls.requests",
    "sidecar.front.restarts": "sidecar.front.sequence_starts",
    "sidecar.front.server": "sidecar.grpc_port.server",
    "sidecar.front.waiting": "sidecar.front.router",
    "sidecar.front.wire": "sidecar.calls.wire",
    "sidecar.gauges": "sidecar.probes.gauges",
    "sidecar.host_memory": "sidecar.base.host_memory",
    "sidecar.http2.patience": "sidecar.http2.flood_budget",
    "sidecar.log": "sidecar.base.log",
    "sidecar.metrics": "sidecar.base.metrics",
    "sidecar.node.keeper": "sidecar.node.copy_manager",
    "sidecar.node.resident": "sidecar.node.local_copy",
    "sidecar.page.census": "sidecar.page.model_index",
    "sidecar.port": "sidecar.grpc_port.port",
    "sidecar.rest.runner": "sidecar.rest.gateway",
    "sidecar.runtime": "sidecar.base.runtime",
    "sidecar.signals": "sidecar.base.concurrency",
    "sidecar.store": "sidecar.records",
    "sidecar.store.codec": "sidecar.records.codec",
    "sidecar.store.events": "sidecar.records.events",
    "sidecar.store.identity": "sidecar.records.identity",
    "sidecar.store.keys": "sidecar.records.keys",
    "sidecar.store.membership": "sidecar.records.membership",
    "sidecar.store.view": "sidecar.records.view",
    "sidecar.tls": "sidecar.base.tls",
    "sidecar.units": "sidecar.base.units",
    "sidecar.web": "sidecar.probes.endpoints",
}

# By the module's present path. A new name without a path is in the same module. Wiring that could
# never be used alone, such as a process's metrics, leads to the class that has taken over its job.
NAMES = {
    "mesh.fleet": {"Book": "NodeLedger"},
    "mesh.plan.condition": {"state_of": "mesh.changes.state_of"},
    "mesh.plan.observe": {"record_failure": "mesh.plan.failures.record_failure"},
    "mesh.plan.placement": {
        "Bar": "Rejection",
        "Barred": "Rejected",
        "NoSpot": "NoPlacement",
        "Spot": "Placement",
    },
    "mesh.plan.work_queue": {"Agenda": "WorkQueue"},
    "sidecar.base.concurrency": {"Tokens": "InFlight"},
    "sidecar.base.log": {"Complaint": "ThrottledLog"},
    "sidecar.base.metrics": {
        **dict.fromkeys(("DECISIONS", "LOADS", "LOAD_TIME", "LOAD_WAIT", "LOOP_LAG"), "Metrics"),
        **dict.fromkeys(("PLANNING_SLICE", "RETRIES", "WAITING", "watch_loop_lag"), "Metrics"),
    },
    "sidecar.calls.call": {
        **{
            name: f"sidecar.calls.envelope.{name}"
            for name in (
                "OWN_PREFIX",
                "HOP",
                "FORGET",
                "OUTCOME",
                "HOLDERS",
                "Envelope",
                "envelope_of",
            )
        },
        **{
            name: f"sidecar.calls.errors.{name}"
            for name in ("CallError", "Refused", "NotOpen", "Full", "Lost", "from_peer")
        },
    },
    "sidecar.calls.caller": {"RelayOnly": "Callers", "of": "Callers", "stamp": "Callers"},
    "sidecar.calls.wire": {"renamed": "replaced"},
    "sidecar.cli.changes": {"follow": "sidecar.cli.outcome.Outcome"},
    "sidecar.cli.run": {"N": "sidecar.base.flags.T", "T": "sidecar.base.flags.T"},
    "sidecar.front.counting": {"TALLY": "RequestCounter", "Tally": "RequestCounter"},
    "sidecar.front.host": {"judge": "LocalCall"},
    "sidecar.front.links": {"Stream": "GrpcStream"},
    "sidecar.front.router": {"Attempt": "Request", "WaitingRoom": "RequestLimits"},
    "sidecar.front.sequence_starts": {"Restarts": "SequenceStarts"},
    "sidecar.front.shutdown": {"Farewell": "GracefulShutdown"},
    "sidecar.grpc_port.server": {
        "Context": "sidecar.grpc_port.handlers.Context",
        "call_of": "sidecar.grpc_port.inference.Inference",
    },
    "sidecar.http2.connection": {"Terms": "ConnectionLimits"},
    "sidecar.http2.flood_budget": {"Patience": "FloodBudget"},
    "sidecar.http2.frames": {"Breach": "ProtocolError"},
    "sidecar.node.copy_manager": {"Keeper": "CopyManager"},
    "sidecar.node.local_copy": {"Household": "CopyDependencies", "Resident": "LocalCopy"},
    "sidecar.node.meter": {"Dial": "UsageCounter"},
    "sidecar.page.guard": {"require_admin": "require_owner"},
    "sidecar.page.model_index": {"Census": "ModelIndex", "Censuses": "ModelIndexCache"},
    "sidecar.planning": {"P": "sidecar.base.concurrency.T"},
    "sidecar.records.codec": {"Illegible": "CorruptRecord"},
    "sidecar.relay.exchange": {"Answering": "Entry", "Desk": "RelayContext"},
    "sidecar.rest.errors": {"Unreadable": "BadJson"},
    "sidecar.rest.gateway": {"Runner": "aiohttp.web.AppRunner", "named": "Gateway"},
    "sidecar.rest.infer_request": {"Wishes": "OutputFormats"},
    "sidecar.storage.failures": {"Access": "StoreIdentity", "Refused": "StoreRejected"},
}

# Methods and attributes, as "Class.old": "new".
MEMBERS = {
    "mesh.fleet": {"Fleet.book": "ledger"},
    "sidecar.http2.connection": {
        "Connection.patience": "flood_budget",
        "Connection.shut_door": "refuse_new_streams",
    },
}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, _Alias())
        spec = PathFinder.find_spec(name, path) if name in NAMES or name in MEMBERS else None
        if spec and spec.origin:
            spec.loader = _WithOldNames(name, spec.origin)
        return spec


class _Alias(Loader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MODULES[module.__name__])


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        names = NAMES.get(self.name, {})

        def look_up(old: str) -> object:
            if old not in names:
                raise AttributeError(f"module {self.name!r} has no attribute {old!r}")
            path, _, new = names[old].rpartition(".")
            return getattr(import_module(path or self.name), new)

        vars(module)["__getattr__"] = look_up
        for old, new in MEMBERS.get(self.name, {}).items():
            owner, _, member = old.partition(".")
            setattr(getattr(module, owner), member, _Forward(new))


class _Forward:
    """A descriptor that reads another member of the same class or instance."""

    def __init__(self, member: str) -> None:
        self._member = member

    def __get__(self, instance: object, owner: type) -> object:
        return getattr(owner if instance is None else instance, self._member)
