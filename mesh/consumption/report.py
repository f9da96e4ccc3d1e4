"""What one reader is shown. The admin sees all, and an owner its own calls and its own models."""

from mesh.consumption.lines import Amounts, Line, enter
from mesh.fleet import Fleet
from mesh.owners import Caller
from mesh.privacy import PRIVATE, may_see_owner


class Report:
    def __init__(
        self, fleet: Fleet, reader: Caller, owner: str = "", model: str = "", by_owner: bool = False
    ) -> None:
        """`owner` keeps what is charged to that owner, which is its calls and its models' memory.
        With `by_owner`, all models are added up."""
        self._fleet, self._reader, self._own_name = fleet, reader, reader.name
        self._owner, self._model, self._by_owner = owner, model, by_owner
        self.calls: dict[tuple[str, str, str], Amounts] = {}  # By caller, model and its owner.
        self.memory: dict[tuple[str, str], Amounts] = {}  # By owner and model.

    def add(self, line: Line, amounts: Amounts) -> None:
        """Names are hidden before the filters apply, or a filter would confirm a guess. The owner
        in the line decides, so it makes no difference what has become of the model."""
        (caller, model, owner, was_private), fleet, reader = line, self._fleet, self._reader
        if not reader.is_admin:
            if self._own_name not in (caller, owner):
                return
            if caller != self._own_name and (
                was_private or not may_see_owner(fleet, reader, caller)
            ):
                caller = PRIVATE
            if not may_see_owner(fleet, reader, owner):
                model, owner = PRIVATE, ""
        if self._owner not in ("", caller or owner) or self._model not in ("", model):
            return
        if self._by_owner:
            model, owner = "", "" if caller else owner
        if caller:
            enter(self.calls, (caller, model, owner), amounts)
        else:
            enter(self.memory, (owner, model), amounts)
