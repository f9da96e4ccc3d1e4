"""Takes a dry run to the planner's node, and runs it there in turns with inference."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from grpc import StatusCode

from mesh.dry_run import applies, drains
from mesh.dry_run.rehearsal import Setting
from mesh.owners import Caller, Owner
from mesh.plan.draft import Policy
from mesh.spec import Spec
from mesh.state import Finding, Pace
from sidecar.base.concurrency import in_slices, in_steps
from sidecar.front.peers import Peers
from sidecar.ports.admin import delegation
from sidecar.protocols.calls.errors import CallError, Lost, Refused
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.protocols.pb import delegated_pb2
from sidecar.records import codec
from sidecar.records.view import View

_ADMITTED = 8  # One runs, and the others wait for it.
_RUNNING_S = 45.0  # With that wait.
_ELECTION_S = 8.0
_AGAIN_S = 0.2


class EarlierPlanner(CallError):
    """The planner's node runs a release that has no dry runs."""


class DryRuns:
    def __init__(
        self,
        node_id: str,
        view: View,
        peers: Peers,
        policy: Policy,
        pace: Pace,
        knows_usage: Callable[[], bool],
    ) -> None:
        self._node_id, self._view, self._peers = node_id, view, peers
        self._policy, self._pace, self._knows_usage = policy, pace, knows_usage
        self._admitted, self._running = 0, asyncio.Lock()

    async def ask_planner(self, method: str, request: Any) -> Any:
        """Waits out an election, as one follows each drain of a planner."""
        gives_up_at = time.monotonic() + _ELECTION_S
        while True:
            try:
                return await self._ask(method, request)
            except (Refused, Lost) as error:
                if time.monotonic() > gives_up_at or self._view.freshness.stale:
                    details = f"a dry run needs the planner, and {error}. Try again."
                    raise CallError(StatusCode.UNAVAILABLE, details) from None
            await asyncio.sleep(_AGAIN_S)

    async def DryRunDrain(self, request: pb.NodeRequest) -> pb.DrainForecast:
        async with self._turn() as setting:
            fleet = self._view.fleet
            delegation.registered(fleet, request.node, setting.now)
            forecast = await in_steps(drains.drain(fleet, request.node, setting))
        return codec.fill(pb.DrainForecast(), forecast)

    async def DryRunApply(self, request: delegated_pb2.Proposal) -> delegated_pb2.ModelForecasts:
        async with self._turn() as setting:
            specs = await in_slices(request.specs, lambda each: codec.read(Spec, each))
            findings = await in_slices(request.findings, lambda each: codec.read(Finding, each))
            owners = await in_slices(request.owners, lambda each: codec.read(Owner, each))
            pruned = tuple(request.pruned)
            setting = setting._replace(reader=Caller(request.reader.owner, request.reader.is_admin))
            proposal = applies.Proposal(
                tuple(specs), tuple(findings), pruned, request.warm, tuple(owners)
            )
            forecasts = await in_steps(applies.apply(self._view.fleet, proposal, setting))
        reply = delegated_pb2.ModelForecasts()
        await in_slices(forecasts, lambda each: codec.fill(reply.models.add(), each))
        return reply

    async def _ask(self, method: str, request: Any) -> Any:
        election = self._view.election
        if election and election.node == self._node_id:
            return await getattr(self, method)(request)
        if not (election and (planner := self._view.fleet.nodes.get(election.node))):
            raise Refused("no node is the planner")
        try:
            return await delegation.ask(self._peers, planner, method, request, _RUNNING_S + 5)
        except CallError as error:
            if error.code is StatusCode.UNIMPLEMENTED:
                details = f"the planner, {planner.id}, runs a release without dry runs. Upgrade it."
                raise EarlierPlanner(StatusCode.FAILED_PRECONDITION, details) from None
            if error.code is StatusCode.DEADLINE_EXCEEDED:
                raise Lost(f"{planner.id} does not answer") from None
            raise

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[Setting]:
        if self._admitted >= _ADMITTED:
            details = f"the planner has {_ADMITTED} dry runs to do already. Try again."
            raise CallError(StatusCode.UNAVAILABLE, details)
        self._admitted += 1
        try:
            async with asyncio.timeout(_RUNNING_S), self._running:
                if (freshness := self._view.freshness).stale:
                    raise Refused(f"{self._node_id} says: {freshness.warning}")
                if not self._knows_usage():
                    raise Refused(f"{self._node_id} is not planning at this moment")
                yield Setting(time.time(), self._policy, self._pace)
        except TimeoutError:
            details = f"the planner has not finished the dry run in {_RUNNING_S:.0f} s. Try again."
            raise CallError(StatusCode.UNAVAILABLE, details) from None
        finally:
            self._admitted -= 1
