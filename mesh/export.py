"""What a backup says of a model, so that restoring it brings up what was serving.

A spec names the revision that was asked for last, which may be a canary, may fail to load or may
have been rolled back. On an empty mesh it would get every request. An export therefore has the
recipe of the revision that serves, the memory and labels that it served with, and two more fields:

- `under_way` names the source of a rollout that is going well. Applying the export to the same mesh
  then leaves that rollout alone.
- `rejected` has the fingerprints of files that were rolled back at the exported source itself. A
  model that is created from the export refuses them.
"""

from dataclasses import replace
from typing import NamedTuple

from mesh import packages, rejections
from mesh.spec import Spec
from mesh.state import ModelState, Needs, Status


class Exported(NamedTuple):
    spec: Spec
    note: str = ""  # How it differs from what was applied.
    warning: str = ""  # Why restoring it may not bring up what serves.


def exported(spec: Spec, status: Status | None) -> Exported:
    if status is None:
        return Exported(spec)
    status, note, warning = rejections.known(status), "", ""
    serving = status.current if old_one_answers(spec, status) else None
    if serving and not serving.recipe.is_written_as(spec.recipe):
        note = (
            f"{spec.name} is exported as revision {serving.id} from {serving.recipe.source}, which "
            f"serves. The revision from {spec.recipe.source} has not taken over."
        )
        under_way = "" if is_failing(status) else spec.recipe.source
        spec = replace(spec, recipe=serving.recipe, under_way=under_way)
        if status.served_with:
            spec = status.served_with.given_to(spec)
        elif serving.recipe.gpus == 0:  # No file may give such a revision GPU memory.
            spec = replace(spec, gpu_memory_bytes=0)

    source, target = spec.recipe.source, status.target
    rejected = tuple(
        each.fingerprint
        for each in status.rejected
        if each.source == source and rejections.matching(status, each.fingerprint)
    )
    if rejected:
        warning = (
            f"{spec.name}: {source} has held files that were rolled back, and a restore refuses to "
            "load those. Make sure that it holds good ones."
        )
    elif serving and target and target.recipe.is_written_as(serving.recipe):
        if packages.source_digest(target.digest) != packages.source_digest(serving.digest):
            warning = (
                f"{spec.name}: the files at {source} are no longer those of revision {serving.id}, "
                "which serves. A restore would load the new ones. Put the old ones back, or export "
                "again once the new ones have taken over."
            )
    return Exported(replace(spec, rejected=rejected[-rejections.REMEMBERED :]), note, warning)


def needs_of(spec: Spec) -> Needs:
    return Needs(spec.memory_bytes, spec.gpu_memory_bytes, spec.node_labels, spec.max_memory_bytes)


def is_failing(status: Status) -> bool:
    return status.is_falling_back or (status.failure is not None and status.failure.attempts > 0)


def old_one_answers(spec: Spec, status: Status) -> bool:
    """Whether the next request gets the serving revision. An idle model would load the new one."""
    held = (spec.canary_percent or spec.shadow_percent) and not spec.promoted
    return bool(status.wanted or held or status.failure or status.state is ModelState.BLOCKED)
