"""Sums a model up in a state and a reason, and decides whether callers should wait for it."""

from dataclasses import replace

from mesh import export, humanize, killers, rejections
from mesh.changes import TROUBLE
from mesh.plan import leaks, placement, quota_wording, retry, rollout, wording
from mesh.plan.draft import Draft, Remark
from mesh.plan.filters import Obstacle, Unfit
from mesh.plan.supply import Shortage
from mesh.state import CopyState, Intent, ModelState, Revision, Status


def describe(draft: Draft, shortage: Shortage | None) -> None:
    state, reason = _trouble(draft, shortage) or _progress(draft, shortage)
    status = draft.status
    if status.is_falling_back:
        reason = _falling_back(draft, reason if state in TROUBLE else "")
    over = quota_wording.over(draft) if draft.quota and draft.live() else ""
    notes = *killers.notes(status), *leaks.notes(draft), over, quota_wording.overgrown(draft)
    reason = "; ".join(filter(None, (*notes, reason)))
    if status.target and status.target.note and state is not ModelState.FAILED:
        reason = f"{reason}; {status.target.note}" if reason else status.target.note
    # An idle model whose new revision is in trouble can still load its old one.
    fallback = status.serving is not None and not status.wanted and not status.serving_failure
    hopeless = state in TROUBLE and all(map(draft.is_shadow, draft.live())) and not fallback
    refusal = f"{draft.name} is {state}: {reason}" if hopeless else ""
    if (state, reason, refusal) != (status.state, status.reason, status.refusal):
        draft.status = replace(status, state=state, reason=reason, refusal=refusal)
    if (state is ModelState.BLOCKED and _is_limited(draft, shortage)) != status.is_limited:
        draft.status = replace(draft.status, is_limited=not status.is_limited)
    if state in (ModelState.READY, ModelState.IDLE) and status.serving is None:
        if (needs := export.needs_of(draft.spec)) != status.served_with:
            draft.status = replace(draft.status, served_with=needs)
    _tell_trouble(draft)


def _is_limited(draft: Draft, shortage: Shortage | None) -> bool:
    """Whether what blocks the model is its owner's quota or `node_labels`."""
    spec, target = draft.spec, draft.status.target
    if not (target and (owner := draft.fleet.owners.get(spec.owner))):
        return False
    unfit = shortage.unfit if shortage else None
    if not draft.status.wanted:
        unfit = placement.unfit_even_if_empty(draft, target)
    if unfit and unfit.obstacle is Obstacle.LABELS and owner.node_labels:
        return any(node.matches(spec) for node in draft.fleet.nodes.values())
    return bool(draft.ungranted) or (unfit is not None and unfit.obstacle is Obstacle.QUOTA)


def _tell_trouble(draft: Draft) -> None:
    """Makes events of a block, and of the end of any trouble. Each failure has its own already."""
    status, stored = draft.status, draft.fleet.status(draft.name)
    is_news = not stored or (stored.state, stored.generation) != (status.state, status.generation)
    if status.state is ModelState.BLOCKED and is_news:
        draft.remark(Remark.BLOCK, f"blocked: {status.reason}")
    if status.state in TROUBLE:
        if not status.troubled_at:
            draft.status = replace(status, troubled_at=draft.now)
    elif status.troubled_at and not status.failure:
        loaded = status.target and draft.all_ready(status.target.id)
        if loaded or status.state is ModelState.IDLE:
            took = humanize.duration(max(draft.now - status.troubled_at, 0.0))
            draft.remark(Remark.RECOVER, f"{status.state} after {took} of being blocked or failing")
            draft.status = replace(status, troubled_at=0.0)


def _trouble(draft: Draft, shortage: Shortage | None) -> tuple[ModelState, str] | None:
    status, spec = draft.status, draft.spec
    target = status.target
    if draft.ungranted and not status.failure:
        return ModelState.BLOCKED, draft.ungranted
    if target and status.proven and status.wanted and _has_its_minimum(draft, target):
        return None
    failure = status.failure
    if status.is_falling_back:
        target, failure = status.serving, status.serving_failure if shortage else None
    elif failure and failure.rolled_back:
        return _rolled_back(draft, failure.cause)
    elif shortage and target and shortage.revision.id != target.id:  # It has a shadow.
        target, failure = shortage.revision, status.serving_failure
    loading = target is not None and any(not a.ready_at for a in draft.live(target.id))
    if failure and failure.next_try_at and not (loading and not failure.attempts):
        reason = retry.describe(failure, spec.retry)
        if retry.spent(failure, spec.retry):
            return ModelState.FAILED, f"{reason}. Fix it, then run: triton-mesh retry {spec.name}"
        return (ModelState.RETRYING, reason) if failure.attempts else None
    if target is None:
        return None
    unfit = shortage.unfit if shortage else None
    if not status.wanted:
        unfit = placement.unfit_even_if_empty(draft, target)
        if unfit:
            draft.wait_for_room()
    if unfit is None or unfit.temporary or loading:
        return None
    return ModelState.BLOCKED, _blocked(draft, target, unfit)


def _rolled_back(draft: Draft, cause: str) -> tuple[ModelState, str]:
    """The model counts as failed only once no inspection or load of the old one is pending."""
    status, way_out = draft.status, rejections.way_out(draft.name)
    under_way = ModelState.UPDATING if status.serving else ModelState.LOADING
    if status.inspection:
        return under_way, _inspecting(status)
    if status.serving is None:
        return ModelState.FAILED, f"{cause}. {way_out}"
    old = draft.live(status.serving.id)
    if old and not any(a.ready_at for a in old) and not status.serving_failure:
        return under_way, f"{cause}. Revision {status.serving.id} is loading"
    return ModelState.FAILED, f"{cause}. Revision {status.serving.id} serves. {way_out}"


def _falling_back(draft: Draft, trouble: str) -> str:
    status = draft.status
    rejected = rejections.of(status, status.target)
    assert rejected and status.serving
    old = f"{rejected.cause}. Revision {status.serving.id}"
    answers = any(map(draft.serves, draft.live(status.stand_in)))
    meanwhile = f", so {status.stand_in} still answers" if answers else ""
    return f"{old} cannot load{meanwhile}: {trouble}" if trouble else f"{old} is loading{meanwhile}"


def _inspecting(status: Status) -> str:
    return f"inspecting the source on {status.inspection.node}" if status.inspection else ""


def _has_its_minimum(draft: Draft, revision: Revision) -> bool:
    """Whether `copies.min` copies are ready. A leaving copy counts only if its node drains."""
    misplaced = [a for a in draft.leaving() if a.revision == revision.id and not draft.draining(a)]
    counted = len(draft.all_ready(revision.id)) - sum(map(draft.ready, misplaced))
    return counted >= max(draft.spec.min_copies, 1)


def _blocked(draft: Draft, target: Revision, unfit: Unfit) -> str:
    reason, way_out = wording.summary(draft, target, unfit)
    if ready := sum(map(draft.ready, draft.staying(target.id))):
        reason = f"{ready} of {draft.status.wanted} copies are ready; {reason}"
    if hung := next((a for a in draft.live() if draft.hung_for_good(a)), None):
        reason = f"its copy on {hung.node} is hung; {reason}"
    old = [a for a in draft.staying() if a.revision != target.id]
    if old and unfit.obstacle in (Obstacle.FULL, Obstacle.HELPER):
        return (
            f"{reason}. Revision {old[0].revision} keeps serving. "
            "Add a node, or allow a gap with rollout.strategy: replace."
        )
    return f"{reason}. {way_out}"


def _progress(draft: Draft, shortage: Shortage | None) -> tuple[ModelState, str]:
    status, spec = draft.status, draft.spec
    target = status.target
    under_way = ModelState.UPDATING if status.serving else ModelState.LOADING
    if target is None:
        return under_way, _inspecting(status) or wording.NO_NODE
    if not status.wanted:
        return (
            ModelState.IDLE,
            "unloaded on request" if spec.unloaded else "loads on its first request",
        )

    live, ready = draft.live(target.id), len(draft.all_ready(target.id))
    hung = [copy.node for copy in draft.hung if copy.state is CopyState.READY]
    unready = [a.node for a in live if not draft.ready(a)] if ready < len(live) else []
    loading = [node for node in unready if node not in hung]
    notes = []
    if status.shadow_percent:
        notes.append(f"revision {target.id} is a shadow for {status.shadow_percent}% of requests")
    elif status.serving:
        held = "is held at" if rollout.canary(draft) == status.target_percent > 0 else "has"
        notes.append(f"revision {target.id} {held} {status.target_percent}% of requests")
    elif 0 < ready < status.wanted:
        notes.append(f"{ready} of {status.wanted} copies are ready")
    if loading:
        notes.append(f"loading on {', '.join(loading[:8])}")
    if hung:
        notes.append(f"not answering on {', '.join(sorted(hung)[:8])}")
    leaving = [a for a in draft.leaving() if a.intent is not Intent.RELEASED]
    notes += sorted(set(filter(None, map(draft.why_leaving, leaving))))[:2]
    if shortage and shortage.unfit:
        notes.append(wording.summary(draft, target, shortage.unfit).cause)
    if status.failure and (shortage or loading):
        tries = humanize.count(status.failure.attempts, "failed attempt")
        notes.append(f"{tries}, the last with: {status.failure.cause}")
    enough = status.proven and ready >= max(spec.min_copies, 1)
    return ModelState.READY if enough else under_way, "; ".join(notes)
