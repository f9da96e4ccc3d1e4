"""Answers `usage`, from etcd and from what the nodes have yet to write."""

import asyncio
import time
from collections import defaultdict
from datetime import date

from grpc import StatusCode

from mesh.consumption import periods
from mesh.consumption.lines import Amounts
from mesh.consumption.report import Report
from mesh.fleet import Fleet
from mesh.owners import Caller
from mesh.state import Phase
from sidecar.base.concurrency import in_slices
from sidecar.ports.admin.fan_out import FanOut
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.etcd.client import EtcdError
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.records.codec import CorruptRecord
from sidecar.records.consumption import ConsumptionStore

_ASKING_S = 5.0
_READINGS = 4  # At once. Each can hold a month of the whole mesh.
_KIB_SECONDS = 2**20 * 3600  # In a GiB-hour.


class ConsumptionReader:
    def __init__(self, fleet: Fleet, fan_out: FanOut, store: ConsumptionStore) -> None:
        self._fleet, self._fan_out, self._store = fleet, fan_out, store
        self._reading = asyncio.Semaphore(_READINGS)
        self._turns = defaultdict[Caller, asyncio.Lock](asyncio.Lock)  # No caller takes them all.

    async def read(self, request: pb.ConsumptionRequest, reader: Caller) -> pb.ConsumptionResponse:
        try:
            since, until = (
                date.fromisoformat(d) if d else None for d in (request.since, request.until)
            )
            span = periods.span(since, until, periods.day_at(time.time()))
        except ValueError as error:
            raise CallError(StatusCode.INVALID_ARGUMENT, str(error)[:200]) from None
        fleet = self._fleet
        report = Report(fleet, reader, request.owner, request.model, request.by_owner)
        async with self._turns[reader], self._reading:
            asked = set(fleet.nodes)
            outboxes = await self._fan_out.ask_all(
                asked, "GetUnwritten", pb.NodesRequest(), _ASKING_S
            )
            # A node that has left by now has written all, unless it has only lapsed.
            lapsed = {n for n, lapse in fleet.lapsed.items() if lapse.node.phase is not Phase.GONE}
            silent = ((asked & fleet.nodes.keys()) | lapsed) - outboxes.keys()
            try:
                await self._store.read(span.periods, outboxes.values(), report.add)
            except EtcdError as error:
                details = f"usage is kept in etcd, which cannot be read: {error}"
                raise CallError(StatusCode.UNAVAILABLE, details) from None
            except CorruptRecord as error:
                details = (
                    f"{error}. Ask a node of a later release, or delete that key to go without it."
                )
                raise CallError(StatusCode.DATA_LOSS, details) from None
        response = pb.ConsumptionResponse(since=str(span.since), until=str(span.until))
        response.unanswered.extend(sorted(silent))
        await _fill(response, report)
        return response


async def _fill(response: pb.ConsumptionResponse, report: Report) -> None:
    def add_calls(names: tuple[str, str, str], amounts: Amounts) -> None:
        line = response.calls.add()
        line.caller, line.model, line.owner = names
        line.requests, line.failures, line.input_tokens, line.output_tokens = amounts[:4]
        line.estimated_input_tokens, line.estimated_output_tokens = amounts[6:]

    def add_memory(names: tuple[str, str], amounts: Amounts) -> None:
        line = response.memory.add()
        line.owner, line.model = names
        line.host_gib_hours, line.gpu_gib_hours = (each / _KIB_SECONDS for each in amounts[4:6])

    await in_slices(report.calls.items(), lambda item: add_calls(*item))
    await in_slices(report.memory.items(), lambda item: add_memory(*item))
