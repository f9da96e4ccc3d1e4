"""The calls of the admin client that are about owners' records."""

from collections.abc import Iterable
from typing import Any

from mesh.owners import Owner
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.protocols.pb import records_pb2
from sidecar.records.codec import fill, read
from triton_mesh._connection import Connection
from triton_mesh._errors import ErrorCode, MeshError
from triton_mesh._results import Change, OwnerStatus


async def change(
    connection: Connection,
    owners: Iterable[Owner] = (),
    *,
    deleted: Iterable[str] = (),
    dry_run: bool = False,
    force: bool = False,
    precedes_change: bool = False,
) -> list[Change]:
    messages = [fill(records_pb2.Owner(), owner) for owner in owners]
    request = pb.ChangeOwnersRequest(owners=messages, deleted=deleted, dry_run=dry_run, force=force)
    request.precedes_change = precedes_change
    reply = await _call(connection, "ChangeOwners", request)
    return [read(Change, each) for each in reply.changes]


async def listed(connection: Connection) -> list[OwnerStatus]:
    reply = await _call(connection, "ListOwners", pb.OwnersRequest())
    return [read(OwnerStatus, each) for each in reply.owners]


async def _call(connection: Connection, method: str, request: Any) -> Any:
    try:
        return await connection.call(method, request)
    except MeshError as error:
        if error.code is not ErrorCode.UNSUPPORTED:
            raise
        cause = f"{connection.server} runs a release without owners' records, or is no sidecar"
        raise MeshError(error.code, f"{cause}. Upgrade it, or check --server.") from None
