"""Which revisions of a model have been rolled back, and whether another one is the same again.

A revision's id also depends on the name of its source and on a reload counter. Neither changes what
runs, so a rejection goes by a fingerprint that leaves them out. `mesh.plan.canary` makes and
upholds rejections, and the admin API reads them to answer a command.
"""

import hashlib
from dataclasses import replace

from mesh.packages import source_digest
from mesh.spec import Recipe
from mesh.state import Figures, Rejected, Revision, Status

REMEMBERED = 16  # Rejections for each model. The oldest is forgotten first.


def fingerprint(recipe: Recipe, digest: str) -> str:
    """Hashes the files and the settings that change how they run. `digest` covers the schema."""
    fields = (digest, str(recipe.gpus), recipe.chat_template, *sorted(recipe.helpers))
    fields += (recipe.engine,) if recipe.engine else ()
    fields += (f"response={recipe.response_template}",) if recipe.response_template else ()
    return hashlib.sha256("\0".join(fields).encode()).hexdigest()[:16]


def fingerprint_of(revision: Revision) -> str:
    """Its packages do not count, or any new release of one would let the same files in again."""
    return fingerprint(revision.recipe, source_digest(revision.digest))


def matching(status: Status, wanted: str, revision_id: str = "") -> Rejected | None:
    """Returns the rejection that keeps out a revision with the `wanted` fingerprint, if any.

    A reload of the files that serve can be rolled back too. That rejects only the one revision.
    """
    found = next((each for each in status.rejected if each.fingerprint == wanted), None)
    if found and (found.files_served or _serves(status, wanted)):
        return found if found.revision == revision_id else None
    return found


def of(status: Status, revision: Revision | None) -> Rejected | None:
    if not (revision and status.rejected):
        return None
    return matching(status, fingerprint_of(revision), revision.id)


def with_target(
    status: Status, cause: str, at: float, new: Figures | None = None, old: Figures | None = None
) -> Status:
    """Returns the status with its target added to the rejected revisions."""
    target = status.target
    assert target
    files = fingerprint_of(target)
    added = Rejected(
        files, target.id, target.recipe.source, cause, at, _serves(status, files), new, old
    )
    others = without_target(status).rejected
    return replace(status, rejected=(*others, added)[-REMEMBERED:])


def without_target(status: Status) -> Status:
    assert status.target
    lifted = fingerprint_of(status.target)
    return replace(status, rejected=tuple(r for r in status.rejected if r.fingerprint != lifted))


def known(status: Status) -> Status:
    """Adds the rejection for a rollback that release 0.1.0 has noted only as a failure."""
    if status.rolled_back and status.failure and status.target and not of(status, status.target):
        return with_target(status, status.failure.cause, status.failure.at)
    return status


def way_out(model: str) -> str:
    return (
        f"Apply other files, give up with `triton-mesh rollback {model}`, or give these files "
        f"another trial with: triton-mesh retry {model}"
    )


def _serves(status: Status, files: str) -> bool:
    return status.current is not None and fingerprint_of(status.current) == files
