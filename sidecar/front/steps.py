"""Which ensembles have a step of a given name, so that a client can ask about it."""

from collections.abc import Iterator

from mesh import privacy
from mesh.notices import StatusChanged
from mesh.owners import Caller
from mesh.state import Role
from mesh.traffic.routing import Holder
from sidecar.front.routes import Routes
from sidecar.records.view import View


class Steps:
    def __init__(self, view: View, routes: Routes) -> None:
        self._fleet, self._routes = view.fleet, routes
        self._steps_of: dict[str, set[str]] = {}
        self._ensembles_of: dict[str, set[str]] = {}
        view.subscribe(StatusChanged, self._on_status)

    def ensembles(self, step: str, caller: Caller) -> list[str]:
        return sorted(privacy.visible(self._fleet, caller, self._ensembles_of.get(step, ())))

    def copies(self, step: str, caller: Caller) -> Iterator[tuple[str, Holder]]:
        """Yields the copies of each ensemble that has this step. Each holder's revision also names
        the step."""
        for model in self.ensembles(step, caller):
            route = self._routes.get(model)
            for holder in route.holders if route else ():
                yield model, at_step(holder, step)

    def _on_status(self, notice: StatusChanged) -> None:
        model, status = notice.model, self._fleet.statuses.get(notice.model)
        revisions = filter(None, (status.serving, status.target)) if status else ()
        steps = {
            p.name for revision in revisions for p in revision.parts if p.role is not Role.MAIN
        }
        for step in self._steps_of.pop(model, set()) - steps:
            self._ensembles_of[step].remove(model)
            if not self._ensembles_of[step]:
                del self._ensembles_of[step]
        for step in steps:
            self._steps_of[model] = steps
            self._ensembles_of.setdefault(step, set()).add(model)


def at_step(holder: Holder, step: str) -> Holder:
    return holder._replace(revision=f"{holder.revision}/{step}")
