"""Finds and sorts the models for every open page. Only a model that has changed is read again."""

import asyncio
import time
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from mesh import privacy
from mesh.notices import MODEL_NOTICES, ModelNotice, NodeChanged, OwnerChanged
from mesh.owners import ANYONE, Caller
from sidecar.base.concurrency import in_slices
from sidecar.ports.page import labels
from sidecar.ports.page.labels import Labelled
from sidecar.ports.page.traffic import Calls, FleetTraffic
from sidecar.records.view import View

SORTS = ("name", "calls", "errors", "latency", "changed")
_SIFTED_AT_ONCE = 1000
_SORTED_PER_S = 5000  # This paces how often a long listing is made anew.
_LISTINGS_KEPT = 16
_NO_CALLS = Calls()


class Search(NamedTuple):
    words: tuple[str, ...] = ()
    label: str = ""
    sort: str = ""  # One of `SORTS`. If empty, exact names come first, and then the worst.
    descending: bool = False
    caller: Caller = ANYONE  # It finds only the models that this caller may see.
    owner: str = ""


class _Listing(NamedTuple):
    names: list[str]
    version: int
    good_until: float  # Even if something changes.


class ModelIndex:
    def __init__(self, view: View) -> None:
        self._view, self._fleet = view, view.fleet
        self.models: dict[str, Labelled] = {}
        self.by_label: defaultdict[str, set[str]] = defaultdict(set)
        self.limited: Counter[str] = Counter()  # How many models have that label, by owner.
        self._names: list[str] = []  # Sorted.
        self._traffic, self._version = FleetTraffic(), 0
        self._changed: set[str] | None = None  # None until a page first asks.
        self._listings: dict[Search, _Listing] = {}
        self._refreshing, self._listing = asyncio.Lock(), asyncio.Lock()
        for kind in MODEL_NOTICES:
            view.subscribe(kind, self._note_model)
        view.subscribe(NodeChanged, self._note_node)
        view.subscribe(OwnerChanged, self._note_owner)

    async def refresh(self, traffic: FleetTraffic) -> None:
        async with self._refreshing:
            if self._changed is None:
                self._changed = set(self._fleet.specs)
            changed = self._changed
            if traffic is not self._traffic:
                changed.update(self._traffic.failing, traffic.failing)
                self._traffic, self._version = traffic, self._version + 1
            # One at a time, so that a poll which is cancelled leaves the rest to the next.
            await in_slices((changed.pop() for _ in range(len(changed)) if changed), self._read)

    async def find(self, search: Search) -> list[str]:
        if (listing := self._still_good(search)) is None:
            async with self._listing:
                if (listing := self._still_good(search)) is None:
                    listing = await self._list(search)
        return listing.names

    def hidden_from(self, caller: Caller) -> set[str]:
        fleet = self._fleet
        owners = (name for name in fleet.owners if not privacy.may_see_owner(fleet, caller, name))
        return set[str]().union(*map(fleet.models_of, owners))

    def labelled(self, label: str, hidden: set[str]) -> set[str]:
        return self.by_label[label] - hidden if hidden else self.by_label[label]

    def _still_good(self, search: Search) -> _Listing | None:
        found = self._listings.get(search)
        good = found and (found.version == self._version or time.monotonic() < found.good_until)
        return found if good else None

    async def _list(self, search: Search) -> _Listing:
        version, key = self._version, self._key(search)
        labelled = self.by_label[search.label] if search.label else None
        is_few = labelled is not None and len(labelled) <= _SIFTED_AT_ONCE
        if search.owner:
            among = sorted(self._fleet.models_of(search.owner))
        else:
            among = sorted(labelled or ()) if is_few else self._names.copy()
        keys: dict[str, float] = {}

        def sift(start: int) -> None:
            some = map(self.models.get, among[start : start + _SIFTED_AT_ONCE])
            found = [m for m in some if m and (labelled is None or m.name in labelled)]
            if self._fleet.owners:
                found = [m for m in found if privacy.may_see(self._fleet, search.caller, m.name)]
            for word in search.words:
                found = [each for each in found if word in each.text]
            keys.update({each.name: key(each) for each in found})

        await in_slices(range(0, len(among), _SIFTED_AT_ONCE), sift)
        names = sorted(keys, key=keys.__getitem__)
        if search.sort == "name" and search.descending:
            names.reverse()
        rest_s = len(among) / _SORTED_PER_S if len(among) > _SIFTED_AT_ONCE else 0.0
        self._listings.pop(search, None)
        if len(self._listings) >= _LISTINGS_KEPT:
            del self._listings[next(iter(self._listings))]
        listing = self._listings[search] = _Listing(names, version, time.monotonic() + rest_s)
        return listing

    def _key(self, search: Search) -> Callable[[Labelled], float]:
        """Models that tie go by name. Those that have no latency or time come last either way."""
        calls, sign = self._traffic.models, -1 if search.descending else 1
        last = float("inf")
        keys: dict[str, Callable[[Labelled], float]] = {
            "": lambda m: -1 if m.name.lower() in search.words else m.rank,
            "name": lambda m: 0,
            "calls": lambda m: sign * calls.get(m.name, _NO_CALLS).requests,
            "errors": lambda m: sign * calls.get(m.name, _NO_CALLS).errors,
            "latency": lambda m: sign * calls.get(m.name, _NO_CALLS).p95_s or last,
            "changed": lambda m: sign * m.changed_at or last,
        }
        return keys[search.sort]

    def _read(self, model: str) -> None:
        self._version += 1
        if before := self.models.pop(model, None):
            for label in before.labels:
                self.by_label[label].remove(model)
            if labels.LIMITED in before.labels:
                self.limited[before.owner] -= 1
                if not self.limited[before.owner]:
                    del self.limited[before.owner]
        if model in self._fleet.specs:
            after = self.models[model] = labels.of(self._view, model, self._traffic)
            for label in after.labels:
                self.by_label[label].add(model)
            if labels.LIMITED in after.labels:
                self.limited[after.owner] += 1
            if not before:
                insort(self._names, model)
        elif before:
            del self._names[bisect_left(self._names, model)]

    def _note_model(self, notice: ModelNotice) -> None:
        self._note([notice.model])

    def _note_owner(self, _: OwnerChanged) -> None:
        self._version += 1
        self._listings.clear()

    def _note_node(self, notice: NodeChanged) -> None:
        self._note(model for model, _ in self._fleet.ledger(notice.node).copies)

    def _note(self, models: Iterable[str]) -> None:
        """A model that comes and goes between two polls leaves nothing behind."""
        if self._changed is not None:
            for model in models:
                if model in self._fleet.specs or model in self.models:
                    self._changed.add(model)
                else:
                    self._changed.discard(model)
