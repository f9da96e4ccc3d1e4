"""Decides which of a copy's failed requests count against its revision, by `mesh.interface`.

That takes the config of the copy, and during a rollout that of the serving revision, which may be
on another node. Each is asked for once, at the first failure that needs it. A failure does not
count while it waits for them, and keeps its revision from passing. A revision with no copy left is
known by its stored signature.
"""

import asyncio
from collections import deque
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tritonclient.grpc import service_pb2

from mesh import backends
from mesh.fleet import Fleet
from mesh.interface import Asked, Interface, Ruling, is_mistake, ruling, stored_in
from mesh.node.local_copy import LocalCopy
from mesh.node.meter import Meter
from mesh.owners import ADMIN
from mesh.state import Revision
from mesh.traffic import routing
from sidecar.base.concurrency import Pulse, in_slices
from sidecar.node.retrials import Offer, Retrials
from sidecar.protocols.calls import interfaces, wire
from sidecar.protocols.calls.call import Call
from sidecar.protocols.calls.errors import EXPIRED_IN_QUEUE, CallError, code_of

_BACKLOG = 1024
_ANSWER_S = 2.0
_AGAIN_S = 0.5
_HOLDERS_ASKED = 3


class _Case(NamedTuple):
    local: LocalCopy
    asked: Asked
    elapsed_s: float


class Referee:
    def __init__(self, fleet: Fleet, meter: Meter, node_id: str) -> None:
        self._fleet, self._meter = fleet, meter
        # By revision, for as long as the copy that they were needed for is on this node.
        self._known: WeakKeyDictionary[LocalCopy, dict[str, Interface]] = WeakKeyDictionary()
        self._undecided: deque[_Case] = deque(maxlen=_BACKLOG)
        self._arrived = Pulse()
        self.retrials = Retrials(fleet, node_id)

    def note_failure(self, local: LocalCopy, call: Call, error: BaseException, at: float) -> None:
        """Count a request that reached the copy `at` that time, and that Triton has answered with
        an error or that has run into its deadline."""
        history, elapsed_s = local.requests.history, monotonic() - at
        late = code_of(error, call.deadline) == "DEADLINE_EXCEEDED"
        ruled = self._ruling(call, local.revision, self._serving(local))
        if late and call.deadline is not None:
            history.note_timeout(max(min(call.deadline - at, elapsed_s), 0.0))
        elif ruled is Ruling.EXCUSED:
            history.note_excused(elapsed_s)
        elif ruled is Ruling.BY_RETRIAL:
            history.note_undecided(elapsed_s)
            self.retrials.add(call, partial(self._retried, local, elapsed_s))
        elif ruled is Ruling.COUNTS or (asked := interfaces.asked_by(call)) is None:
            history.total.note(elapsed_s, failed=True)
        elif 0 < asked.queue_timeout_s <= elapsed_s and str(error).endswith(EXPIRED_IN_QUEUE):
            history.note_timeout(asked.queue_timeout_s)  # The request bears the words out.
        else:
            history.note_undecided(elapsed_s)
            if not self._decide(case := _Case(local, asked, elapsed_s)):
                self._undecided.append(case)
                self._arrived.fire()

    def note_untranslatable(self, call: Call, revision: str) -> None:
        """Count a client's HTTP request that was meant for this revision, and never reached it."""
        status = self._fleet.status(call.model)

        def retried(is_answered: bool) -> None:
            if is_answered:
                self._meter.note_message(call.model, revision, False, monotonic())

        if status and status.rival and (reached := status.revision(revision)):
            if self._ruling(call, reached, status.rival) is Ruling.BY_RETRIAL:
                self.retrials.add(call, retried)

    async def run(self, offer: Offer) -> None:
        while True:
            await self._arrived.until(lambda: self._undecided)
            if not await self._catch_up(offer):
                await asyncio.sleep(_AGAIN_S)

    async def _catch_up(self, offer: Offer) -> bool:
        """Decide the failures that wait for a config. Returns whether none is left."""
        cases = [case for case in self._undecided if case.local.is_ready]
        self._undecided.clear()
        copies = {case.local for case in cases}
        needed = {(c, each) for c in copies for each in self._judges(c)}
        await asyncio.gather(*(self._learn(offer, local, revision) for local, revision in needed))
        decided = await in_slices(cases, self._decide)
        self._undecided.extend(case for case, done in zip(cases, decided, strict=True) if not done)
        for local in copies:
            self._meter.counter(local.copy.model)  # So that the planner is sent the new figures.
        return all(decided)

    def _ruling(self, call: Call, reached: Revision, serving: Revision) -> Ruling:
        spec = self._fleet.specs.get(call.model)
        return ruling(reached, serving, spec.limits if spec else None, call.envelope.shadow)

    def _retried(self, local: LocalCopy, elapsed_s: float, is_answered: bool) -> None:
        local.requests.history.decide(elapsed_s, its_own=is_answered)
        self._meter.counter(local.copy.model)  # So that the planner is sent the new figures.

    def _serving(self, local: LocalCopy) -> Revision:
        status = self._fleet.status(local.copy.model)
        return status.rival if status and status.rival else local.revision

    def _judges(self, local: LocalCopy) -> tuple[str, str]:
        """Returns the revisions whose configs stand for the copy's own, and for the serving one."""
        serving = self._serving(local).id
        return serving if backends.in_workers(local.revision) else local.revision.id, serving

    def _decide(self, case: _Case) -> bool:
        """Counts a failure against its revision or not. Returns False if a config is not known."""
        known = self._known.get(case.local, {})
        own, serving = map(known.get, self._judges(case.local))
        if own is None or (serving is None and is_mistake(case.asked, own, own)):
            return False
        its_own = not is_mistake(case.asked, own, serving or own)
        case.local.requests.history.decide(case.elapsed_s, its_own)
        return True

    async def _learn(self, offer: Offer, local: LocalCopy, revision: str) -> None:
        known, model = self._known.setdefault(local, {}), local.copy.model
        route, status = routing.route(self._fleet, model), self._fleet.status(model)
        revisions = (status.target, status.rival) if status else ()
        found = next((each for each in revisions if each and each.id == revision), None)
        if revision in known or not (route and found):
            return
        holders = sorted(
            route.to_revision(revision).holders, key=lambda h: h.node != local.copy.node
        )
        for holder in holders[:_HOLDERS_ASKED]:
            call = Call(
                "ModelConfig",
                model,
                wire.name_field(model),
                deadline=monotonic() + _ANSWER_S,
                caller=ADMIN,
            )
            with suppress(CallError, TimeoutError):
                async with asyncio.timeout(_ANSWER_S):
                    reply = await offer(call, holder)
                config = service_pb2.ModelConfigResponse.FromString(reply).config
                known[revision] = interfaces.interface_of(config, holder.versions, found.parts)
                return
        if stored := stored_in(found.parts):
            known[revision] = stored
