"""Brings the mesh in step with the objects, and their statuses in step with the mesh.

A change only says which name to look at. Models come first, and then statuses, a batch at a time.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import islice

from prometheus_client import CollectorRegistry, Counter, Gauge

from mesh.spec import Spec
from mesh.state import ModelState
from sidecar.base.concurrency import Pulse
from sidecar.base.log import log
from triton_mesh import ErrorCode, MeshError
from triton_mesh.commands.controller import objects, status
from triton_mesh.commands.controller.decisions import Decision, decide
from triton_mesh.commands.controller.informer import Informer
from triton_mesh.commands.controller.kube import KUBE_ERRORS, Kube, cause_of
from triton_mesh.commands.controller.mesh_view import CALL_TIMEOUT_S, MeshView
from triton_mesh.commands.controller.objects import GROUP, Json, ModelObject, ObjectKind, Terms
from triton_mesh.commands.controller.status import Endpoints

_APPLIED_AT_ONCE = 128
_WRITTEN_AT_ONCE = 8
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.5, 60.0
_ABOUT_THE_SPEC = (ErrorCode.INVALID, ErrorCode.CONFLICT, ErrorCode.PERMISSION_DENIED)


class Reconciler:
    def __init__(
        self,
        kube: Kube,
        mesh: MeshView,
        endpoints: Endpoints,
        terms: Terms,
        registry: CollectorRegistry,
    ) -> None:
        self._kube, self._mesh, self._endpoints = kube, mesh, endpoints
        self.informers = [Informer(kube, kind, terms, self.changed) for kind in ObjectKind]
        self._undecided: dict[str, None] = {}
        self._unreported: dict[str, None] = {}
        self._in_flux: dict[
            str, None
        ] = {}  # Loading or updating. Reported last, as they may settle.
        self._failures: dict[str, int] = {}
        # The last patch of each object, with the versions before and after it. A definition can
        # drop fields, and then the status never equals the patch.
        self._patched: dict[str, dict[ObjectKind, tuple[str, str, int]]] = {}
        self._work = Pulse()
        self._writes = Counter(
            "triton_mesh_controller_writes", "By what was written.", ["kind"], registry=registry
        )
        behind = "Names that have yet to be looked at."
        Gauge("triton_mesh_controller_backlog", behind, registry=registry).set_function(
            self._backlog
        )
        served = Gauge(
            "triton_mesh_controller_objects", "By their status.", ["ready"], registry=registry
        )
        for ready in (False, True):
            served.labels(str(ready).lower()).set_function(partial(self._count, ready))

    def changed(self, names: Iterable[str] | None) -> None:
        if names is None:
            names = [*self._mesh.models, *(n for each in self.informers for n in each.objects)]
        self._undecided.update(dict.fromkeys(names))
        self._work.fire()

    async def run(self) -> None:
        while True:
            await self._work.until(lambda: self._mesh.current and self._backlog())
            if self._undecided:
                await self._change_models(_take(self._undecided, _APPLIED_AT_ONCE))
            names = _take(self._unreported or self._in_flux, _WRITTEN_AT_ONCE)
            await asyncio.gather(*(self._attempt([name], self._report, name) for name in names))
            await asyncio.sleep(0)

    def _backlog(self) -> int:
        return len(self._undecided) + len(self._unreported) + len(self._in_flux)

    def _count(self, ready: bool) -> int:
        found = (list(each.objects.values()) for each in self.informers)  # On another thread.
        return sum(status.says_ready(each) is ready for some in found for each in some)

    def _objects(self, name: str) -> list[ModelObject]:
        return [each.objects[name] for each in self.informers if name in each.objects]

    def _decide(self, name: str) -> Decision:
        model, listed = self._mesh.models.get(name), [i.kind for i in self.informers if i.listed]
        return decide(self._kube.namespace, self._objects(name), model and model.spec, listed)

    async def _change_models(self, names: list[str]) -> None:
        decisions = {name: self._decide(name) for name in names}
        for name, decision in decisions.items():
            model = self._mesh.models.get(name)
            in_flux = model and model.report.state in (ModelState.LOADING, ModelState.UPDATING)
            if not decision.holds_back_status:  # The watch will queue those again.
                (self._in_flux if in_flux else self._unreported)[name] = None
        if specs := [decision.apply for decision in decisions.values() if decision.apply]:
            await self._attempt([spec.name for spec in specs], self._apply, specs)
        for name, decision in decisions.items():
            if decision.orphan_of:
                await self._attempt([name], self._delete, decision.orphan_of, name)

    async def _apply(self, specs: list[Spec]) -> None:
        try:
            await asyncio.wait_for(self._mesh.api.store(specs), CALL_TIMEOUT_S)
        except MeshError as error:
            if error.code not in _ABOUT_THE_SPEC:
                raise
            if len(specs) > 1:  # One that is refused must not hold up the others.
                for spec in specs:
                    await self._attempt([spec.name], self._apply, [spec])
                return
            for each in self._objects(specs[0].name):
                if each.spec == specs[0]:
                    await self._write_status(each, error.message)
            raise
        self._writes.labels("apply").inc(len(specs))
        log.info("applied", models=", ".join(spec.name for spec in specs))

    async def _delete(self, kind: ObjectKind, name: str) -> None:
        """Asks the API server first, as the informer's list may have missed the object."""
        resource = await self._kube.get(kind, name)
        if resource is None or objects.read(kind, resource) is None:
            manager = objects.title_of(kind, self._kube.namespace, name)
            await asyncio.wait_for(self._mesh.api.delete(name, manager=manager), CALL_TIMEOUT_S)
            self._writes.labels("delete").inc()
            log.info("deleted", model=name)

    async def _report(self, name: str) -> None:
        decision, found = self._decide(name), self._objects(name)
        if not found:
            self._patched.pop(name, None)
        if not decision.holds_back_status:
            for each in found:
                await self._write_status(each, decision.problems.get(each.kind, ""))

    async def _write_status(self, of: ModelObject, problem: str) -> None:
        model = self._mesh.models.get(of.name)
        own = model if model and model.report.manager == of.title else None
        summary = status.summarize(own, problem)
        patch: Json | None = status.patch_for(of, summary, self._endpoints, time.time())
        patched = self._patched.setdefault(of.name, {})
        *versions, digest = patched.get(of.kind, ("", "", 0))
        if patch is None or (of.resource_version in versions and digest == hash(summary)):
            return
        if version := await self._kube.patch_status(of.kind, of.name, of.resource_version, patch):
            patched[of.kind] = of.resource_version, version, hash(summary)
            self._writes.labels("status").inc()
            if notice := status.notice_for(of, summary):
                about = {"apiVersion": f"{GROUP}/{of.kind.version}", "kind": of.kind}
                await self._kube.emit(about | {"name": of.name, "uid": of.uid}, notice)

    async def _attempt(
        self, names: list[str], act: Callable[..., Awaitable[None]], *arguments: object
    ) -> None:
        """Runs `act`. If that fails, these names are queued again after a backoff."""
        before = {name: self._failures.get(name) for name in names}
        try:
            await act(*arguments)
        except (*KUBE_ERRORS, MeshError) as error:
            log.warning("cannot reconcile", models=", ".join(names[:3]), cause=cause_of(error))
            self._retry(names)
        else:
            for name in names:
                if self._failures.get(name) == before[name]:  # `act` may have tried it alone.
                    self._failures.pop(name, None)

    def _retry(self, names: list[str]) -> None:
        count = min(self._failures.get(name, 0) for name in names)
        self._failures.update(dict.fromkeys(names, count + 1))
        wait_s = min(_FIRST_RETRY_S * 2 ** min(count, 10), _LONGEST_RETRY_S)
        asyncio.get_running_loop().call_later(wait_s, self.changed, names)


def _take(queue: dict[str, None], most: int) -> list[str]:
    names = list(islice(queue, most))
    for name in names:
        del queue[name]
    return names
