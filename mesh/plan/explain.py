"""Why a model is where it is, and what each node would say to one more copy."""

from dataclasses import dataclass

from mesh.changes import state_of
from mesh.fleet import Fleet
from mesh.footprint import arithmetic
from mesh.plan import eviction, placement
from mesh.plan.draft import Draft, Policy
from mesh.state import Assignment, Intent, Node

_COPIES_SEARCHED = 400  # For what could be evicted. This shares an event loop with inference.


@dataclass(frozen=True, slots=True)
class Explanation:
    headline: str
    nodes: tuple[tuple[str, str], ...]


def explain(fleet: Fleet, model: str, now: float, policy: Policy) -> Explanation:
    state, reason = state_of(fleet, model)
    headline = f"{model} is {state}" + (f": {reason}" if reason else "")
    status = fleet.status(model)
    revision = status and (status.target or status.serving)
    if not status or not revision:
        return Explanation(headline, ())
    draft = Draft(fleet, fleet.specs[model], now, policy, jitter=0.0)
    lines, searched = [], 0
    for node_id in fleet.node_ids:
        node = fleet.nodes[node_id]
        facts = [_holding(draft, a, node) for a in status.assignments if a.node == node_id]
        if not status.assignment(node_id, revision.id):
            facts.append(placement.verdict(draft, revision, node, searched < _COPIES_SEARCHED))
            searched += len(eviction.candidates_on(draft, node))
        if status.failure and node_id in status.failure.nodes:
            facts.append("has failed to load it")
        lines.append((node_id, "; ".join(facts)))
    return Explanation(headline, tuple(lines))


def _holding(draft: Draft, assignment: Assignment, node: Node) -> str:
    copy = draft.report(assignment)
    state = copy.shown if copy else "waiting for room or its turn to load"
    text = f"holds {assignment.revision} ({state})"
    if assignment.intent is Intent.UNLOAD:
        return f"{text}, ordered to unload"
    if revision := draft.status.revision(assignment.revision):
        parts = (copy and copy.corrected) or revision.parts
        gpus = len(node.capacity.gpu_bytes)
        used = [gpu for gpu, size in enumerate(assignment.footprint.gpu_bytes) if size]
        text += ": " + ", ".join(arithmetic(draft.spec, parts, gpus, g) for g in (None, *used))
    why = draft.why_leaving(assignment)
    return f"{text}, leaving as {why}" if why else text
