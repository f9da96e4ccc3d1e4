"""Who may see and call a model. To anybody else, a private model is one that does not exist."""

from mesh.fleet import Fleet
from mesh.owners import Caller


def may_see_owner(fleet: Fleet, caller: Caller, owner: str) -> bool:
    if caller.is_admin or caller.owner == owner:
        return True
    record = fleet.owners.get(owner)
    return not (record and record.private)


def may_see(fleet: Fleet, caller: Caller, model: str) -> bool:
    spec = fleet.specs.get(model)
    return spec is None or may_see_owner(fleet, caller, spec.owner)
