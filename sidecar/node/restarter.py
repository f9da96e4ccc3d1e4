"""Runs `mesh.restart`: hands this node's copies off, and has a stuck Triton fail its probe."""

from dataclasses import replace

from mesh import restart as rules
from mesh.restart import Restart
from sidecar.base.log import log
from sidecar.node.copy_manager import CopyManager
from sidecar.node.drainer import Drainer
from sidecar.records.membership import Membership
from sidecar.records.view import View

_TICK_S = 0.1


class Restarter:
    def __init__(
        self,
        view: View,
        membership: Membership,
        copies: CopyManager,
        drainer: Drainer,
        enabled: bool,
    ) -> None:
        self._view, self._membership, self._drainer = view, membership, drainer
        self._copies, self._enabled, self._restart = copies, enabled, Restart.NONE

    @property
    def due(self) -> bool:
        return self._restart is Restart.DUE

    async def run(self) -> None:
        membership = self._membership
        while self._enabled:
            if self._restart is Restart.NONE:
                await membership.changed.until(lambda: membership.node.needs_restart)
            view, node, held = self._view, membership.node, self._copies.held().values()
            self._set(rules.advance(self._restart, view.fleet, node, held, view.current))
            await membership.changed.wait(_TICK_S)

    def _set(self, restart: Restart) -> None:
        if restart is not self._restart:
            log.warning(f"restart of Triton: {restart}")
            self._restart, restarting = restart, restart is not Restart.NONE
            self._membership.describe(replace(self._membership.node, restarting=restarting))
            self._drainer.hold_for_restart(restart.drains)
