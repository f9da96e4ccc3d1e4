"""Hands this node's figures to a peer, so that they outlive the node. See `mesh.figures`."""

import asyncio
from contextlib import suppress

from mesh.fleet import Fleet
from mesh.state import Phase
from sidecar.node.runner import NodeRunner
from sidecar.ports.admin.fan_out import FanOut

_HEIRS_TRIED = 16  # A node of an earlier release refuses at once.
_EACH_HEIR_S = 1.5
_AT_EXIT_S = 2.0


class Bequest:
    def __init__(self, node_id: str, fleet: Fleet, node: NodeRunner, fan_out: FanOut) -> None:
        self._node_id, self._fleet, self._node, self._fan_out = node_id, fleet, node, fan_out

    async def run(self) -> None:
        """Hands them over at the end of each drain, as a drained node may simply be killed."""
        changed, departure = self._node.changed, self._node.departure
        while True:
            await changed.until(lambda: departure.drain.phase is Phase.DRAINED)
            await self._hand_over()
            await changed.until(lambda: departure.drain.phase is not Phase.DRAINED)

    async def at_exit(self) -> None:
        """Hands them over once more, with the calls that have ended since the drain."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_AT_EXIT_S):
                await self._hand_over()

    async def _hand_over(self) -> None:
        statement = await self._node.books.statement(for_heir=True)
        if not (statement.tallies or statement.inherited):
            return
        me, nodes = self._node_id, self._fleet.nodes.values()
        heirs = sorted(nodes, key=lambda n: (n.phase is not Phase.SERVING, n.id < me, n.id))
        for heir in [node.id for node in heirs if node.id != me][:_HEIRS_TRIED]:
            if await self._fan_out.ask_all([heir], "KeepTallies", statement, _EACH_HEIR_S):
                return
