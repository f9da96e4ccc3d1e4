"""The latest errors of each model on this node, kept past its copies for `triton-mesh logs`."""

import time
from collections import OrderedDict
from dataclasses import dataclass

from mesh import humanize
from mesh.node.local_copy import LocalCopy
from sidecar.runtimes import names

_MODELS, _ERRORS_EACH, _LENGTH = 256, 16, 4000


@dataclass(slots=True)
class NotedError:
    revision: str
    during: str
    text: str
    uid: str  # The creation id of its model.
    at: float = 0.0
    count: int = 0


class Journal:
    def __init__(self) -> None:
        self._models: OrderedDict[str, OrderedDict[tuple[str, str, str], NotedError]] = (
            OrderedDict()
        )

    def note(self, local: LocalCopy, during: str, text: str) -> None:
        """Keep an error, or count it if it is a repeat."""
        model, revision = local.slot
        entries = self._models[model] = self._models.pop(model, OrderedDict())
        key = revision, during, humanize.shortened(text, _LENGTH)
        if (entry := entries.get(key)) is None:
            uid = local.revision.recipe.uid
            entry = entries[key] = NotedError(revision, during, _for_owner(local, key[2]), uid)
        entries.move_to_end(key)
        entry.at, entry.count = time.time(), entry.count + 1
        if len(entries) > _ERRORS_EACH:
            entries.popitem(last=False)
        if len(self._models) > _MODELS:
            self._models.popitem(last=False)

    def of(self, model: str, uid: str) -> list[NotedError]:
        """Leaves out the errors of a deleted model of that name, which may have been another's."""
        return [each for each in self._models.get(model, OrderedDict()).values() if each.uid == uid]


def _for_owner(local: LocalCopy, text: str) -> str:
    text = names.with_true_paths(text, names.source_folders(local.names, local.revision))
    return names.for_client(text, *local.slot, local.names).strip()
