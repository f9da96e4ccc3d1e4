"""Describes a model as a row of the list."""

from mesh import humanize, rejections
from mesh.changes import in_play, role_of, state_of
from mesh.files import fetching_on
from mesh.fleet import Fleet
from mesh.health import Ailment
from mesh.plan import retry
from mesh.state import Copy, ModelState, Status
from sidecar.ports.page.labels import Labelled, look
from sidecar.ports.page.survey import Survey
from sidecar.ports.page.traffic import Calls

Json = dict[str, object]

_COPIES_NAMED = 4
_TEXT_CHARACTERS = 2000


def row(fleet: Fleet, model: Labelled, survey: Survey, whole: bool) -> Json | None:
    name, traffic = model.name, survey.traffic
    if name not in fleet.specs:
        return None
    state, reason = state_of(fleet, name)
    status, held = fleet.status(name), fleet.copies(name)
    copies = [_copy(fleet, copy) for copy in held]
    copies.sort(key=lambda c: (c["look"] == "ready", c["role"] == "serving", c["node"]))
    missing = {node for node, models in traffic.out_of_date.items() if name in models}
    missing.update(copy.node for copy in held if copy.node in survey.silent)
    # A model with enough copies is ready, even when it has given up on a further one.
    gave_up = status is not None and retry.spent(status.failure, fleet.specs[name].retry)
    return {
        "name": name,
        "state": state,
        "badges": model.badges,
        "reason": reason if whole else clipped(reason),
        "failing": failures(name, survey),
        "revisions": revisions(fleet, name, survey),
        "calls": traffic.models.get(name, Calls())._asdict(),
        "missing": sorted(missing)[:_COPIES_NAMED],
        "changed_at": model.changed_at,
        "copy_count": len(copies),
        "copies": copies[:_COPIES_NAMED],
        "downloads": _downloads(fleet, name, survey),
        "can_retry": gave_up or state in (ModelState.FAILED, ModelState.RETRYING),
        "retry_question": retry_question(fleet, status),
    }


def retry_question(fleet: Fleet, status: Status | None) -> str:
    """Says what a retry would do to callers if it brings back a revision that was rolled back."""
    if not (status and status.target):
        return ""
    failure, rejected = status.failure, rejections.of(status, status.target)
    if not (found := failure if failure and failure.rolled_back else rejected):
        return ""
    spec = fleet.specs[status.model]
    share = f"{spec.canary_percent}%" if spec.canary_percent and status.serving else "all"
    if spec.shadow_percent and status.serving:
        share = f"a copy of {spec.shadow_percent}%"
    cause = clipped(found.cause)
    return (
        f"{cause[:1].upper()}{cause[1:]}.\n\n"
        f"Retry loads revision {status.target.id} again, and gives it {share} of the calls to "
        f"{status.model}."
    )


def revisions(fleet: Fleet, name: str, survey: Survey) -> list[Json]:
    return [
        {"id": revision.id, "role": role_of(fleet, name, revision.id)}
        | survey.traffic.revisions.get((name, revision.id), Calls())._asdict()
        for revision in in_play(fleet, name)
    ]


def failures(name: str, survey: Survey) -> str:
    if (failing := survey.traffic.failing.get(name)) is None:
        return ""
    whose = "its" if failing.ailment is Ailment.FAILING else "the new revision's"
    calls, failed = failing.latest
    unserved = survey.traffic.models[name].unserved
    cause = f"For the errors, run: triton-mesh logs {name}"
    if unserved and failing.ailment is Ailment.FAILING:
        cause = f"No copy answered {humanize.count(unserved, 'call')} in five minutes."
    return f"{failed:,} of {whose} last {calls:,} calls failed. {cause}"


def _downloads(fleet: Fleet, name: str, survey: Survey) -> list[Json]:
    nodes = sorted(fetching_on(fleet, name))  # The survey may be older than the records.
    under_way = [d for node in nodes for d in survey.downloads.get(node, ()) if d.model == name]
    fields = ("node", "peer", "done_bytes", "total_bytes", "trouble")
    return [{field: getattr(each, field) for field in fields} for each in under_way[:_COPIES_NAMED]]


def _copy(fleet: Fleet, copy: Copy) -> Json:
    role = role_of(fleet, copy.model, copy.revision)
    return {"node": copy.node, "look": look(fleet, copy), "role": role, **growth(copy)}


def growth(copy: Copy) -> Json:
    """Gives the true size of a copy that keeps growing, which its reservation may not show."""
    return {"grown_bytes": copy.growth.size_bytes} if copy.growth and copy.is_growing else {}


def clipped(text: str) -> str:
    return text if len(text) <= _TEXT_CHARACTERS else text[:_TEXT_CHARACTERS] + "…"
