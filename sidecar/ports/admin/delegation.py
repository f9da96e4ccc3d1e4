"""Both ends of the Delegated service, which takes an admin call to the node that can carry it out.

The node that was called has checked the caller's token. The other node checks only its own key,
which a caller can know only by reading the mesh's etcd.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from google.protobuf.message_factory import GetMessageClass
from grpc import GenericRpcHandler, StatusCode

from mesh import humanize
from mesh.fleet import Fleet
from mesh.state import Node, Phase
from sidecar.front.peers import Peers
from sidecar.ports.grpc.handlers import Context, Screen, of_service
from sidecar.protocols.calls.envelope import KEY
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.pb import delegated_pb2

SERVICE = delegated_pb2.DESCRIPTOR.services_by_name["Delegated"]
_NODES_NAMED = 8


def handlers(drains: object, dry_runs: object, screen: Screen) -> GenericRpcHandler:
    """Each error gets the trailers by which the asking node tells it from a broken connection."""

    async def serve(method: Callable[[Any], Awaitable[Any]], request: Any, context: Context) -> Any:
        try:
            return await method(request)
        except CallError as error:
            context.set_trailing_metadata(error.trailers())
            raise

    owners = {
        "Drain": drains,
        "AwaitDrain": drains,
        "DryRunDrain": dry_runs,
        "DryRunApply": dry_runs,
    }
    methods = {name: partial(serve, getattr(owner, name)) for name, owner in owners.items()}
    return of_service(SERVICE, SimpleNamespace(**methods), screen)


async def ask(peers: Peers, node: Node, method: str, request: Any, timeout_s: float) -> Any:
    """A node of an earlier release answers UNIMPLEMENTED, and does nothing."""
    path, metadata = f"/{SERVICE.full_name}/{method}", ((KEY, node.transfer_key),)
    link = peers.link(node.address)
    reply = await link.unary(path, request.SerializeToString(), metadata, timeout_s)
    return GetMessageClass(SERVICE.methods_by_name[method].output_type).FromString(reply)


def registered(fleet: Fleet, name: str, now: float) -> Node:
    """Returns the node of this name, or raises an error that says why there is none."""
    node, lapse = fleet.nodes.get(name), fleet.lapsed.get(name)
    if node and node.phase is not Phase.GONE:
        return node
    if node or (lapse and lapse.node.phase is Phase.GONE):
        raise CallError(StatusCode.NOT_FOUND, f"{name} has exited")
    if lapse:
        ago = humanize.duration(max(now - lapse.at, 0))
        raise CallError(
            StatusCode.FAILED_PRECONDITION,
            f"{name} has lapsed: its lease ended {ago} ago, so the planner replaces its copies "
            f"anyway. If it still runs, leave its name out and give --server {lapse.node.address}",
        )
    known = ", ".join(fleet.node_ids[:_NODES_NAMED]) or "none"
    more = " and more" if len(fleet.node_ids) > _NODES_NAMED else ""
    details = f"there is no node named {name[:200]!r}. The mesh has {known}{more}"
    raise CallError(StatusCode.NOT_FOUND, details)
