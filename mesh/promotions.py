"""Where a model's latest revision stands with its limits, and whether a user may promote it."""

from typing import NamedTuple

from mesh import changes, export, rejections, verdict
from mesh import spec as specs
from mesh.fleet import Fleet
from mesh.rollbacks import Refusal
from mesh.spec import Spec
from mesh.state import Figures, Status, TrialResult


class Judgement(NamedTuple):
    """The planner's verdict as it bears on the latest spec."""

    result: TrialResult
    reason: str
    revision: str = ""  # Empty until the planner has found the revision of the latest spec.
    new: Figures | None = None
    old: Figures | None = None


class Consent(NamedTuple):
    spec: Spec  # The one to store. It is the stored one if there is nothing to do.
    message: str


def standing(fleet: Fleet, model: str) -> Judgement:
    spec, status = fleet.specs[model], fleet.status(model)
    if not (status and status.target and status.generation == spec.generation):
        return Judgement(TrialResult.PENDING, "its revision is not known yet")
    target, trial = status.target.id, status.trial
    if not status.proven and (found := rejections.of(rejections.known(status), status.target)):
        if status.inspection:  # The files may have been fixed, or a retry may lift the rejection.
            return Judgement(TrialResult.PENDING, "its source is being inspected again")
        return Judgement(TrialResult.FAILED, found.cause, target, found.new, found.old)
    if spec.unloaded:
        return Judgement(
            TrialResult.UNJUDGED, "it is marked unloaded, so nothing is judged", target
        )
    if trial and (trial.generation, trial.new.revision) == (spec.generation, target):
        return Judgement(trial.result, verdict.explained(trial), target, trial.new, trial.old)
    if verdict.limits_in_force(spec, status):
        return Judgement(TrialResult.PENDING, f"the planner has not judged {target}", target)
    if not (status.proven or changes.canary_held(fleet, model)):
        return Judgement(TrialResult.PENDING, f"revision {target} has yet to serve", target)
    why = f"revision {target} is not being judged, as {_why_unjudged(spec, status)}"
    return Judgement(TrialResult.UNJUDGED, why, target)


def unverifiable(spec: Spec) -> str:
    """Says why no verdict on this spec would mean anything, or returns ""."""
    if (spec.canary_percent or spec.shadow_percent) and not (spec.limits and spec.limits.can_fail):
        return (
            f"{spec.name} cannot be verified, as a revision that failed every request would pass. "
            "Set rollout.max_errors or rollout.max_latency."
        )
    return ""


def decide(fleet: Fleet, spec: Spec, revision: str) -> Consent | Refusal:
    """`revision` names the only one that may be promoted, or is empty."""
    model, status, found = spec.name, fleet.status(spec.name), standing(fleet, spec.name)
    cannot = f"cannot promote {model}"
    if not (status and changes.is_inspected(fleet, model)):
        return Refusal(f"the planner has yet to see the latest spec of {model}. Try again.", True)
    if revision not in ("", found.revision):
        latest = f"{found.revision or 'the one'} from {spec.recipe.source}"
        whole = ". Give the whole id." if found.revision.startswith(revision) else ""
        return Refusal(f"{cannot}: its latest revision is {latest}, and not {revision[:40]}{whole}")
    if found.result is TrialResult.FAILED:
        return Refusal(f"{cannot}: {found.reason}. {rejections.way_out(model)}")
    if not status.target or (export.is_failing(status) and not status.proven):
        return Refusal(f"{cannot}: it is {status.state}: {status.reason}")
    if spec.rollback_to and not revision:
        return Refusal(f"{cannot}: a rollback has returned it to revision {spec.rollback_to}")
    is_held = status.serving and (spec.canary_percent or spec.shadow_percent)
    if spec.promoted == found.revision or not is_held:
        return Consent(
            spec, f"{model} is at revision {found.revision} already, or on its way there"
        )
    if why := changes.outdated_node(fleet, "promote"):
        return Refusal(f"{cannot}: {why} Or apply the model without its canary or shadow.")
    note = "" if found.result is TrialResult.PASSED else "warning: it has not been verified: "
    going = f"{model} is going to revision {found.revision} from {spec.recipe.source}"
    return Consent(specs.promoted(spec, found.revision), f"{going}\n  {note}{found.reason}")


def _why_unjudged(spec: Spec, status: Status) -> str:
    if not (spec.limits and spec.limits.can_fail):
        return "the model has neither rollout.max_errors nor rollout.max_latency"
    if spec.rollback_to:
        return "a rollback has chosen it"
    return "its rollout is over" if status.previous else "it is the model's first"
