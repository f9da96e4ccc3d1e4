"""How a model looks to Triton's repository calls: index, load and unload."""

from mesh import changes
from mesh.changes import TROUBLE, state_of
from mesh.fleet import Fleet
from mesh.state import CopyState, ModelState


def index_entry(fleet: Fleet, model: str) -> tuple[str, str]:
    """Returns the model's state and reason in Triton's terms. An on-demand model is READY."""
    if fleet.specs[model].unloaded:
        return "UNAVAILABLE", "unloaded"
    state, reason = state_of(fleet, model)
    if state is ModelState.IDLE or any(c.state is CopyState.READY for c in fleet.copies(model)):
        return "READY", ""
    return "UNAVAILABLE" if state in TROUBLE else "LOADING", reason


def load_state(fleet: Fleet, model: str) -> tuple[ModelState, str]:
    """A model that was rolled back counts as ready. Otherwise a client that loads its models at
    start-up would undo the rollback."""
    status = fleet.status(model)
    return (ModelState.READY, "") if status and status.rolled_back else state_of(fleet, model)


def load_is_over(fleet: Fleet, model: str) -> bool:
    spec = fleet.specs.get(model)
    if spec is None or spec.unloaded:
        return True
    state, _ = state_of(fleet, model)
    return changes.settled(state, changes.canary_held(fleet, model), patient=False)
