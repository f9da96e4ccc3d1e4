"""Translates a model's state into ModelMesh's terms, as a merge patch of an object's status."""

from typing import NamedTuple

from mesh import humanize
from mesh.spec import Spec
from mesh.state import ModelState
from triton_mesh import ModelStatus
from triton_mesh.commands.controller.objects import Json, ModelObject, ObjectKind

_CONDITIONS = ("PredictorReady", "Ready")
_MESSAGE_CHARACTERS = 1000  # An Event takes 1,024.


class Endpoints(NamedTuple):
    grpc: str
    rest: str


class FailureInfo(NamedTuple):
    reason: str
    message: str
    location: str = ""
    revision: str = ""
    time: str = ""


class Summary(NamedTuple):
    ready: bool = False
    transition: str = "UpToDate"
    active: str = "Pending"
    target: str = ""
    copies: int = 0
    failed_copies: int = 0
    failure: FailureInfo | None = None


class Notice(NamedTuple):
    """The contents of a Kubernetes Event."""

    type: str
    reason: str
    message: str


def summarize(model: tuple[Spec, ModelStatus] | None, problem: str) -> Summary:
    """`model` is the one that the object manages, if there is one."""
    summary = _of_model(*model) if model else Summary(active="FailedToLoad")
    if not problem:
        return summary
    failure = FailureInfo("InvalidPredictorSpec", problem)
    return summary._replace(transition="InvalidSpec", target="", failure=failure)


def patch_for(of: ModelObject, summary: Summary, endpoints: Endpoints, now: float) -> Json | None:
    """Returns None if the object's status needs no change."""
    if of.kind is ObjectKind.PREDICTOR:
        patch = _of_predictor(summary, endpoints)
    else:
        patch = _of_inference_service(of, summary, endpoints, now)
    return patch if _changes(of.status, patch) else None


def says_ready(of: ModelObject) -> bool:
    conditions = of.status.get("conditions", ())
    ready = any((each.get("type"), each.get("status")) == ("Ready", "True") for each in conditions)
    return ready or of.status.get("available") is True


def notice_for(of: ModelObject, summary: Summary) -> Notice | None:
    """Returns the Event to emit, unless the object's status already shows the same."""
    status = of.status if of.kind is ObjectKind.PREDICTOR else of.status.get("modelStatus", {})
    if failure := summary.failure:
        message = _brief(failure.message)
        known = status.get("lastFailureInfo", {}).get("message") == message
        return None if known else Notice("Warning", failure.reason, message)
    if (summary.transition, summary.active) != ("UpToDate", "Loaded"):
        return None
    states = status if of.kind is ObjectKind.PREDICTOR else status.get("states", {})
    before = status.get("transitionStatus"), states.get("activeModelState")
    return None if before == ("UpToDate", "Loaded") else Notice("Normal", "Loaded", "It serves.")


def _of_model(spec: Spec, report: ModelStatus) -> Summary:
    state, aim = ModelState(report.state), report.target_revision
    ready = [copy for copy in report.copies if copy.state == "ready"]
    failed = sum(copy.state in ("failed", "stuck", "hung") for copy in report.copies)
    failure = _failure(state, report)
    aim_state = (
        "Loaded" if any(copy.revision == aim for copy in ready) else _unloaded(report, failure)
    )
    counts = len(report.copies), failed or int(aim_state == "FailedToLoad")
    on_call = not (spec.min_copies or spec.unloaded)
    if report.serving_revision in ("", aim) or state is ModelState.IDLE:
        serves = bool(ready) or (on_call and bool(aim) and not failure)
        return Summary(serves, "UpToDate", aim_state, "", *counts, failure)
    active = "Loaded" if ready else "Standby" if on_call else "Loading"
    transition = "BlockedByFailedLoad" if aim_state == "FailedToLoad" else "InProgress"
    return Summary(bool(ready) or on_call, transition, active, aim_state, *counts, failure)


def _failure(state: ModelState, report: ModelStatus) -> FailureInfo | None:
    """A failure stays on show during the next try, so that a retrying model does not flicker."""
    failure, revision = report.failure, report.target_revision
    if state is ModelState.BLOCKED:  # As ModelMesh said of a model that no pod could take.
        reason = "NoSupportingRuntime" if report.unserved_format else "RuntimeUnhealthy"
        return FailureInfo(reason, report.reason, revision=revision)
    if failure and failure.attempts and state is not ModelState.READY:
        return FailureInfo("ModelLoadFailed", failure.cause, failure.node, revision, failure.at)
    return None


def _unloaded(report: ModelStatus, failure: FailureInfo | None) -> str:
    if failure and (report.unserved_format or report.state != ModelState.BLOCKED):
        return "FailedToLoad"
    if report.state == ModelState.IDLE:
        return "Standby"
    return "Loading" if report.target_revision else "Pending"


def _of_predictor(summary: Summary, endpoints: Endpoints) -> Json:
    return {
        "available": summary.ready,
        "transitionStatus": summary.transition,
        "activeModelState": summary.active,
        "targetModelState": summary.target,
        "totalCopies": summary.copies,
        "failedCopies": summary.failed_copies,
        "grpcEndpoint": endpoints.grpc,
        "httpEndpoint": endpoints.rest,
        "lastFailureInfo": _failure_info(summary.failure, "modelId"),
    }


def _of_inference_service(
    of: ModelObject, summary: Summary, endpoints: Endpoints, now: float
) -> Json:
    urls = {"url": endpoints.grpc, "grpcUrl": endpoints.grpc, "restUrl": endpoints.rest or None}
    return {
        "observedGeneration": of.generation,
        "conditions": _conditions(of.status.get("conditions", []), summary, now),
        "url": endpoints.grpc,
        "components": {"predictor": urls},
        "modelStatus": {
            "transitionStatus": summary.transition,
            "states": {"activeModelState": summary.active, "targetModelState": summary.target},
            "copies": {"totalCopies": summary.copies, "failedCopies": summary.failed_copies},
            "lastFailureInfo": _failure_info(summary.failure, "modelRevisionName"),
        },
    }


def _conditions(present: list[Json], summary: Summary, now: float) -> list[Json]:
    """A patch replaces a whole list, so it repeats the conditions of other controllers."""
    by_type = {condition.get("type"): condition for condition in present}
    for kind in _CONDITIONS:
        status, before = str(summary.ready), by_type.get(kind, {})
        since = before.get("lastTransitionTime") if before.get("status") == status else None
        by_type[kind] = {"type": kind, "status": status}
        by_type[kind]["lastTransitionTime"] = since or humanize.moment(now)
        if summary.failure and not summary.ready:
            by_type[kind]["reason"] = summary.failure.reason
            by_type[kind]["message"] = _brief(summary.failure.message)
    return list(by_type.values())


def _failure_info(failure: FailureInfo | None, revision_key: str) -> Json | None:
    if failure is None:
        return None
    return {
        "reason": failure.reason,
        "message": _brief(failure.message),
        "location": failure.location or None,
        revision_key: failure.revision or None,
        "time": failure.time or None,
    }


def _brief(message: str) -> str:
    return humanize.shortened(message, _MESSAGE_CHARACTERS)


def _changes(present: object, patch: object) -> bool:
    if isinstance(patch, dict) and isinstance(present, dict):
        return any(_changes(present.get(key), value) for key, value in patch.items())
    return present != patch
