"""Runs the node's drain and the restart of its Triton, which share one hand-off."""

from dataclasses import replace

from mesh.node import drain, restart
from mesh.node.context import Context
from mesh.node.drain import Drain
from mesh.node.restart import Restart
from mesh.state import Phase

LAST_REQUESTS_S = 10.0  # What work in flight gets after a drain that has used all its time.


class Departure:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.drain, self.restart = Drain(), Restart.NONE
        self.asked = False  # Whether the node is leaving, and not only getting a new Triton.
        self.terminated_at = 0.0  # Once set, the process exits when drained, and cannot go back.
        self.exited = False  # The process is ending, so the drain will get no further.

    @property
    def may_exit(self) -> bool:
        return self.terminated_at > 0 and self.drain.phase is Phase.DRAINED

    def begin(self, now: float, terminate: bool = False) -> None:
        if terminate and not self.terminated_at:
            self.terminated_at = now
        if not self.asked:
            # A restart's drain starts over: the node was ready, so balancers still list it.
            self.asked = True
            self._set(drain.begin(Drain(), now))

    def cancel(self) -> bool:
        """Returns False if the node has been told to exit."""
        if not self.terminated_at:
            self.asked = False
            if not self.restart.drains:
                self._set(Drain())
        return not self.terminated_at

    def exit(self, requests_finished: bool, now: float) -> None:
        """Stop the drain where it stands, which lets a waiting pre-stop hook answer."""
        if requests_finished:  # Their copies may still be unloading, but only sequences are cut.
            copies = self._context.copies.values()
            stateful = {local.copy.model for local in copies if local.requests.sequences.any(now)}
            unfinished = tuple(model for model in self.drain.unfinished if model in stateful)
            self.drain = replace(self.drain, unfinished=unfinished)
        self.exited = True

    def needs_triton(self, now: float) -> bool:
        """Whether Triton's pre-stop hook must go on waiting."""
        settings = self._context.settings
        if self.exited or self.drain.phase is not Phase.DRAINED:
            return not self.exited
        allowed_s = settings.drain_timeout_s + settings.drain_linger_s + LAST_REQUESTS_S
        return bool(self.drain.unfinished) and now < self.drain.started_at + allowed_s

    def advance(self) -> None:
        context, settings = self._context, self._context.settings
        wants_restart = context.node.needs_restart or self.restart is not Restart.NONE
        if wants_restart and settings.restart_triton:
            self._advance_restart()
        if self.drain.phase is not Phase.SERVING and not self.exited:
            # A node that never joined has had no traffic to wait for.
            linger_s = settings.drain_linger_s if context.link.has_registered else 0.0
            fleet, held, timeout_s = context.fleet, context.held.values(), settings.drain_timeout_s
            new = drain.advance(self.drain, fleet, held, context.now, timeout_s, linger_s)
            self._set(replace(new, unfinished=self._at_work(new.unfinished)))

    def _at_work(self, models: tuple[str, ...]) -> tuple[str, ...]:
        """Keeps the models that have a request or a sequence on a copy that is unloading."""
        busy = {
            local.copy.model
            for local in (self._context.in_transit if models else ())
            if local.requests.in_flight or local.requests.sequences.any(self._context.now)
        }
        return tuple(model for model in models if model in busy)

    def _advance_restart(self) -> None:
        context, before = self._context, self.restart
        held, connected = context.held.values(), context.link.current
        self.restart = restart.advance(before, context.fleet, context.node, held, connected)
        if self.restart is not before:
            context.log("warning", f"restart of {context.node.server_name}: {self.restart}")
            context.describe(restarting=self.restart is not Restart.NONE)
            drains = self.asked or self.restart.drains
            self._set(drain.begin(self.drain, context.now) if drains else Drain())

    def _set(self, new: Drain) -> None:
        context, old, self.drain = self._context, self.drain, new
        if new == old:
            return
        timed_out = "the drain timed out; these models have"
        if new.unfinished and not old.unfinished:
            context.log("error", f"{timed_out} work running", models=new.unfinished)
        if new.stranded:
            context.log("error", f"{timed_out} no other copy", stranded=new.stranded)
        elif new.phase is not old.phase:
            context.log("info", f"node is {new.phase}")
        context.describe(phase=new.phase)
