"""Tracks which of the server's models each copy is made of, so that equal parts load only once.

A step, or a model that is also a step, takes the name of an equal one that another copy has. A
helper is shared by its name alone, as Python code calls it by that.
"""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mesh import backends, gpus
from mesh.state import Part, Revision, Role, copy_name
from sidecar.runtimes.names import usual_name


@dataclass(eq=False, slots=True)
class ServedModel:
    name: str
    identity: object  # Parts of equal identity can be shared. None means that it cannot be.
    users: set[Hold] = field(default_factory=set)
    holds: set[Hold] = field(default_factory=set)  # Its users, and copies that are unloading it.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # Held to stage, load or unload.
    staged_at: float = 0.0
    unchecked_since: float = 0.0  # When its staging began. It is 0 once its files pass their check.


class Sharing:
    def __init__(self) -> None:
        self.models: dict[str, ServedModel] = {}

    def hold(self, model: str, revision: Revision, chosen: tuple[int, ...]) -> Hold:
        return Hold(self.models, model, revision, chosen)


class Hold:
    """Records that one copy uses its parts, from their staging until they have unloaded."""

    def __init__(
        self,
        models: dict[str, ServedModel],
        model: str,
        revision: Revision,
        chosen: tuple[int, ...],
    ) -> None:
        self.model, self.revision, self.gpus = model, revision, chosen
        self.parts: dict[str, ServedModel] = {}  # By the part's own name. `take` fills it.
        self.contents: Mapping[str, str] = {}  # A digest of the files that each part sees.
        # Returns the arguments that fit a part's engine to this node. See `Sizing`.
        self.fit: Callable[[Part, Mapping[str, Any]], Mapping[str, Any]] = lambda _part, _given: {}
        self._models = models

    @property
    def names(self) -> dict[str, str]:
        """The server's name for each part, the main one first."""
        usual = {p.name: usual_name(self.model, self.revision, p) for p in self.revision.parts}
        return usual | {part: model.name for part, model in self.parts.items()}

    def of(self, role: Role) -> list[ServedModel]:
        parts = self.revision.parts if self.parts else ()
        return [self.parts[part.name] for part in parts if part.role is role]

    def candidates(self) -> Iterator[ServedModel]:
        """Yields the loaded models that this copy would share."""
        return filter(None, map(self._equal, self.revision.parts))

    def idle_helpers(self) -> Iterator[ServedModel]:
        """Yields this copy's helpers that no copy uses, and that the server is not loading."""
        names = (part.name for part in self.revision.parts if part.role is Role.HELPER)
        known = filter(None, map(self._models.get, names))
        return (model for model in known if not (model.users or model.lock.locked()))

    def take(self) -> None:
        for part in self.revision.parts:
            name = usual_name(self.model, self.revision, part)
            if equal := self._equal(part):
                name = equal.name
            elif name in self._models and part.role is not Role.HELPER:
                name = copy_name(part.name, secrets.token_hex(4))
            self._use(part, name)

    def restore(self, names: Mapping[str, str]) -> None:
        """Claims the parts of a copy that an earlier run of the sidecar has loaded."""
        for part in self.revision.parts:
            self._use(part, names[part.name]).staged_at = time.time()

    def spoil(self) -> None:
        """Keeps further copies from sharing these parts, as one of them may be broken."""
        for model in self.parts.values():
            model.identity = None

    def release(self) -> None:
        for model in self.parts.values():
            model.users.discard(self)

    def end(self) -> None:
        """Forgets this copy, once the server has unloaded whatever it is going to."""
        self.release()
        for model in self.parts.values():
            model.holds.discard(self)
            if not model.holds and self._models.get(model.name) is model:
                del self._models[model.name]

    def _use(self, part: Part, name: str) -> ServedModel:
        model = self._models.setdefault(name, ServedModel(name, self._identity(part)))
        model.users.add(self)
        model.holds.add(self)
        self.parts[part.name] = model
        return model

    def _identity(self, part: Part) -> object:
        # Two ensembles' callers may use the same ids for their sequences.
        if part.role is Role.HELPER or part.backend == "ensemble" or part.sequence_idle_s:
            return None
        if backends.of(part).in_workers:  # It knows its model's name, and is never a step.
            return None
        if part.name not in self.contents:  # It was adopted, and may have changed its folder.
            return None
        asked = self.revision.recipe.gpus
        how = gpus.steering(part, self.revision.parts, asked)
        steered = how and (how, asked, self.gpus)
        return self.contents[part.name], part.version_numbers, steered, self.fit(part, {})

    def _equal(self, part: Part) -> ServedModel | None:
        identity = self._identity(part)
        for model in self._models.values() if identity else ():
            if model.identity == identity and model.users:
                own = [user for user in model.users if user.model == self.model]
                # A reload of the same files is meant to start them afresh.
                if not any(
                    part.role is Role.MAIN or u.revision.digest == self.revision.digest for u in own
                ):
                    return model
        return None
