"""Lets a backup bring back a model that serves although it is over a later limit of its owner's.

The admin's export says in `admitted` what such a model has. A restore gives it those files and one
first load. In all else, it is held to the limits as it was before.
"""

from collections.abc import Collection
from dataclasses import replace

from mesh import owner_limits
from mesh.fleet import Fleet
from mesh.sources import is_in_mlflow
from mesh.spec import Admitted, Spec


def admitted_of(fleet: Fleet, spec: Spec) -> Admitted | None:
    """Returns the mark for an exported spec, unless no limit could stand in its restore's way."""
    owner, status = fleet.owners.get(spec.owner), fleet.status(spec.name)
    if owner is None:
        return None
    # Only the files show where a link, a step or an MLflow version leads.
    may_be_over = owner.sources or owner.storage_keys or is_in_mlflow(spec.recipe.source)
    if not (may_be_over or owner.has_quota or owner_limits.excess(owner, None, spec, None)):
        return None
    revisions = (status.current, status.target) if status else ()
    revision = next((r for r in revisions if r and r.recipe.is_written_as(spec.recipe)), None)
    if not (status and revision):
        return spec.admitted or Admitted()
    served = any(order.ready_at for order in status.assignments)
    loaded = owner.has_quota and (served or owner_limits.awaits_first_load(spec, status))
    return replace(owner_limits.files_of(revision), loaded=loaded)


def as_restored(spec: Spec, owners: Collection[str]) -> Spec:
    """Drops the mark unless the model's owner is among `owners`, whose records the admin applies
    with it. Whoever can put a record into that call can lift its limits anyway."""
    return replace(spec, admitted=None) if spec.admitted and spec.owner not in owners else spec


def stranded(fleet: Fleet, spec: Spec) -> str:
    """Returns the warning for a model that runs only because no node of its owner's can take it."""
    if not fleet.owner(spec.owner).node_labels:
        return ""
    if any(fleet.may_run(spec, node) for node in fleet.nodes.values()):
        return ""
    return (
        f"{spec.name}: no node has the labels {', '.join(fleet.labels_of(spec))}, which it and its "
        "owner ask for. After a restore, it is blocked until one has."
    )
