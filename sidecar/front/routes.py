"""Caches each model's route until the model changes, or a node comes or goes."""

from collections import Counter

from mesh.notices import MODEL_NOTICES, ModelNotice, NodeChanged
from mesh.traffic.routing import Route, route
from sidecar.base.concurrency import Pulse
from sidecar.records.view import View


class Routes:
    def __init__(self, view: View) -> None:
        self._fleet = view.fleet
        self._routes: dict[str, Route] = {}
        self._pulses: dict[str, Pulse] = {}
        self._watchers: Counter[str] = Counter()
        self._interrupts = 0
        self._places: dict[str, tuple[str, str]] = {}  # Each registered node's address and zone.
        for kind in MODEL_NOTICES:
            view.subscribe(kind, self._on_model)
        view.subscribe(NodeChanged, self._on_node)

    def get(self, model: str) -> Route | None:
        found = self._routes.get(model)
        if found is None and (found := route(self._fleet, model)):
            self._routes[model] = found
        return found

    async def changed(self, model: str, seen: Route, timeout_s: float) -> None:
        pulse = self._pulses.setdefault(model, Pulse())
        self._watchers[model] += 1
        before = self._interrupts
        try:
            await pulse.until(
                lambda: self.get(model) != seen or self._interrupts > before, timeout_s
            )
        finally:
            self._watchers[model] -= 1
            if not self._watchers[model]:
                del self._watchers[model], self._pulses[model]

    def interrupt(self) -> None:
        """End every wait for a change."""
        self._interrupts += 1
        for pulse in self._pulses.values():
            pulse.fire()

    def _on_model(self, notice: ModelNotice) -> None:
        self._routes.pop(notice.model, None)
        if pulse := self._pulses.get(notice.model):
            pulse.fire()

    def _on_node(self, notice: NodeChanged) -> None:
        """Clear the cache only if the node's address, zone or registration has changed. Routes
        use nothing else of a node."""
        node = self._fleet.nodes.get(notice.node)
        before = self._places.pop(notice.node, None)
        if node:
            self._places[node.id] = node.address, node.zone
            if self._places[node.id] == before:
                return
        self._routes.clear()
        for pulse in self._pulses.values():
            pulse.fire()
