"""A model as a line of the list, and as a rollout."""

from mesh.changes import state_of
from mesh.fleet import Fleet
from mesh.plan import retry
from mesh.state import Copy, CopyState, Intent, ModelState, Phase

Json = dict[str, object]

_COPIES_NAMED = 4
_TEXT_CHARACTERS = 2000


def row(fleet: Fleet, name: str) -> Json | None:
    if name not in fleet.specs:
        return None
    state, reason = state_of(fleet, name)
    status = fleet.status(name)
    copies = sorted(fleet.copies(name), key=lambda c: (c.state is CopyState.READY, c.node))
    # A model with enough copies is ready, even when it has given up on a further one.
    gave_up = status is not None and retry.spent(status.failure, fleet.specs[name].retry)
    return {
        "name": name,
        "state": state,
        "reason": clipped(reason),
        "revision": status.current.id if status and status.current else "",
        "copy_count": len(copies),
        "copies": [{"node": c.node, "look": look(fleet, c)} for c in copies[:_COPIES_NAMED]],
        "can_retry": gave_up or state in (ModelState.FAILED, ModelState.RETRYING),
    }


def rollout(fleet: Fleet, name: str) -> Json | None:
    status = fleet.status(name)
    if status is None or status.serving is None:
        return None
    state, reason = state_of(fleet, name)
    target = status.target.id if status.target else ""
    return {
        "model": name,
        "state": state,
        "reason": clipped(reason),
        "from": status.serving.id,
        "to": target,
        "percent": 100 if status.proven else status.target_percent,
        "ready": sum(
            c.revision == target and c.state is CopyState.READY for c in fleet.copies(name)
        ),
        "wanted": status.wanted,
    }


def look(fleet: Fleet, copy: Copy) -> str:
    """How a copy is drawn: ready, loading, leaving, released, failed or lapsed."""
    node = fleet.nodes.get(copy.node)
    if node is None:
        return "lapsed"
    if copy.state is CopyState.FAILED:
        return "failed"
    if copy.state in (CopyState.STAGING, CopyState.LOADING):
        return "loading"
    order = fleet.ledger(copy.node).orders.get((copy.model, copy.revision))
    intent = order.intent if order else Intent.KEEP
    if copy.state is CopyState.UNLOADING or intent in (Intent.RELEASED, Intent.UNLOAD):
        return "released"
    return "ready" if intent is Intent.KEEP and node.phase is Phase.SERVING else "leaving"


def clipped(text: str) -> str:
    return text if len(text) <= _TEXT_CHARACTERS else text[:_TEXT_CHARACTERS] + "…"
