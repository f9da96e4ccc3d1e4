"""Each model's route, worked out once and kept until the model or a node changes."""

from collections import Counter

from mesh.fleet import Touched
from mesh.state import Role
from mesh.traffic.routing import Route, route
from sidecar.base.concurrency import Pulse
from sidecar.records.view import View


class Routes:
    def __init__(self, view: View) -> None:
        self._fleet = view.fleet
        self._routes: dict[str, Route] = {}
        self._pulses: dict[str, Pulse] = {}
        self._watchers: Counter[str] = Counter()
        view.listeners.append(self._notice)

    def get(self, model: str) -> Route | None:
        found = self._routes.get(model)
        if found is None and (found := route(self._fleet, model)):
            self._routes[model] = found
        return found

    def decoupled(self, model: str) -> bool:
        """Whether a request may get any number of replies."""
        status = self._fleet.status(model)
        revisions = (status.target, status.serving) if status else ()
        parts = (part for revision in revisions if revision for part in revision.parts)
        return any(part.decoupled and part.role is not Role.HELPER for part in parts)

    async def changed(self, model: str, seen: Route, timeout_s: float) -> None:
        pulse = self._pulses.setdefault(model, Pulse())
        self._watchers[model] += 1
        try:
            await pulse.until(lambda: self.get(model) != seen, timeout_s)
        finally:
            self._watchers[model] -= 1
            if not self._watchers[model]:
                del self._watchers[model], self._pulses[model]

    def _notice(self, touched: Touched) -> None:
        if touched.nodes:
            self._routes.clear()
        for model in touched.models:
            self._routes.pop(model, None)
        for model in self._pulses.keys() if touched.nodes else self._pulses.keys() & touched.models:
            self._pulses[model].fire()
