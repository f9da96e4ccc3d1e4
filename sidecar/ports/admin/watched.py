"""Decides which models a watch sends, as its caller's rights and the owners' privacy change."""

from collections.abc import Collection

from mesh import privacy
from mesh.fleet import Fleet
from mesh.notices import ModelNotice, OwnerChanged
from mesh.owners import Caller
from sidecar.base.concurrency import in_slices


class Watched:
    """A model that turns private is sent as deleted, and nothing is sent of it after that."""

    def __init__(self, fleet: Fleet, caller: Caller, only: Collection[str]) -> None:
        """With `only` empty, it watches every model."""
        self._fleet, self._caller, self._only = fleet, caller, set(only)
        self._unsent, self._known = set(only or fleet.specs), set(only)

    def note(self, model: str) -> None:
        if model in self._only or not self._only:
            self._unsent.add(model)

    def note_model(self, notice: ModelNotice) -> None:
        self.note(notice.model)

    def note_owner(self, notice: OwnerChanged) -> None:
        self._review(self._fleet.models_of(notice.owner))

    async def due(self, caller: Caller) -> list[str]:
        """Returns the models that have changed since the last call, as far as the caller sees."""
        if caller != self._caller:
            self._caller = caller
            self._review(self._fleet.specs)
        names, self._unsent = self._unsent, set()
        return list(filter(None, await in_slices(names, self._if_due)))

    def _review(self, models: Collection[str]) -> None:
        self._unsent.update(self._only.intersection(models) if self._only else models)

    def _if_due(self, model: str) -> str:
        if privacy.exists_for(self._fleet, self._caller, model):
            self._known.add(model)
        elif model in self._known:
            self._known.remove(model)
        else:
            return ""
        return model
