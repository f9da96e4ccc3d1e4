"""Describes the drains and rollouts that are under way, the worst first."""

import asyncio
from bisect import bisect_left

from mesh import humanize, privacy, promotions
from mesh.changes import state_of
from mesh.fleet import Fleet
from mesh.node.drain import hindrance
from mesh.owners import Caller
from mesh.state import Intent, Node, Phase, Status, TrialResult
from sidecar.base.concurrency import in_slices
from sidecar.ports.page import models
from sidecar.ports.page.labels import FIRST_UNTROUBLED, ROLLING_OUT, Labelled, look, ready
from sidecar.ports.page.model_index import ModelIndex, Search
from sidecar.ports.page.models import Json, clipped
from sidecar.ports.page.query import Query
from sidecar.ports.page.survey import Survey

_OF_EACH_KIND = 4  # Drains, troubled rollouts and other rollouts, so that none crowds out another.
_MODELS_NAMED = 5
_WORST_PHASES_FIRST = (Phase.DRAINED, Phase.HANDING_OFF, Phase.LINGERING, Phase.UNLOADING)
_NOT_SHOWN = (TrialResult.FAILED, TrialResult.UNJUDGED)


async def under_way(fleet: Fleet, index: ModelIndex, survey: Survey, query: Query) -> Json:
    caller, whole = query.caller, query.whole
    leaving = [node for node in fleet.nodes.values() if _is_draining(fleet, node)]
    leaving.sort(key=lambda node: (_WORST_PHASES_FIRST.index(node.phase), node.id))
    drains = [await _drain(fleet, node, caller) for node in leaving[:_OF_EACH_KIND]]
    names = await index.find(Search(label=ROLLING_OUT, caller=caller))

    def rank(name: str) -> int:
        return index.models[name].rank if name in index.models else FIRST_UNTROUBLED

    def rollouts(shown: list[str]) -> list[Json]:
        found = filter(
            None, map(index.models.get, privacy.visible(fleet, caller, shown[:_OF_EACH_KIND]))
        )
        return [row for it in found if (row := _rollout(fleet, it, survey, it.name == whole))]

    troubled = bisect_left(names, FIRST_UNTROUBLED, key=rank)
    rows = [
        *(drain for drain in drains if drain["stuck"]),
        *rollouts(names[:troubled]),
        *(drain for drain in drains if not drain["stuck"]),
        *rollouts(names[troubled:]),
    ]
    return {"rows": rows, "drains": len(leaving), "rollouts": len(names)}


def _is_draining(fleet: Fleet, node: Node) -> bool:
    """A drain that has timed out with a copy still to replace is not over."""
    if node.phase is Phase.DRAINED:
        return any(look(fleet, copy) == "leaving" for copy in fleet.ledger(node.id).copies.values())
    return node.phase not in (Phase.SERVING, Phase.GONE)


async def _drain(fleet: Fleet, node: Node, caller: Caller) -> Json:
    await asyncio.sleep(0)
    # A copy that was still loading has had no traffic to hand off.
    copies = [copy for copy in fleet.ledger(node.id).copies.values() if copy.served]
    copies = [copy for copy in copies if privacy.may_see(fleet, caller, copy.model)]
    looks = await in_slices(copies, lambda copy: look(fleet, copy))
    waiting = [copy.model for copy, kind in zip(copies, looks, strict=True) if kind == "leaving"]
    hindered = {model for model in waiting if hindrance(fleet, model)}
    named = sorted(waiting, key=lambda model: (model not in hindered, model))[:_MODELS_NAMED]
    return {
        "node": node.id,
        "phase": node.phase,
        "stuck": node.phase is Phase.DRAINED or bool(hindered),
        "released": looks.count("released"),
        "waiting": len(waiting),
        "waiting_for": [
            {"model": model, "why": _why(fleet, model), "hindered": model in hindered}
            for model in named
        ],
    }


def _why(fleet: Fleet, model: str) -> str:
    status = fleet.status(model)
    if status is None:
        return "it was deleted"
    if heirs := [a.node for a in status.assignments if a.intent is Intent.KEEP and not a.ready_at]:
        return clipped(f"loading on {', '.join(heirs)}")
    return (
        clipped(hindrance(fleet, model) or state_of(fleet, model)[1]) or "waiting for the planner"
    )


def _rollout(fleet: Fleet, model: Labelled, survey: Survey, whole: bool) -> Json | None:
    name = model.name
    status = fleet.status(name)
    if status is None or status.rival is None:
        return None
    reason = state_of(fleet, name)[1]
    return {
        "model": name,
        "badges": model.badges,
        "summary": _summary(fleet, status, model.labels[0]),
        "failing": models.failures(name, survey),
        "reason": reason if whole else clipped(reason),
        "percent": 100 if status.proven else status.target_percent,
        "verdict": _verdict(fleet, name),
        "revisions": models.revisions(fleet, name, survey),
    }


def _verdict(fleet: Fleet, model: str) -> Json | None:
    """Gives the verdict of the model's limits. That of a rollback is the model's reason already."""
    found, limits = promotions.standing(fleet, model), fleet.specs[model].limits
    if not (limits and limits.can_fail) or found.result in _NOT_SHOWN:
        return None
    return {"result": found.result, "reason": found.reason}


def _summary(fleet: Fleet, status: Status, shown_as: str) -> str:
    name, old = status.model, status.serving.id if status.serving else ""
    if status.watch and status.watched:
        until = humanize.moment(status.watch.until)
        return (
            f"It has taken over from {status.watch.previous}. Its limits keep watch until {until}."
        )
    match shown_as:
        case "held":
            field = "shadow" if status.shadow_percent else "canary"
            return (
                f"The {field} is held at {status.shadow_percent or status.target_percent}%, and "
                f"waits for you. To finish, run: triton-mesh promote {name}. "
                f"To give up, run: triton-mesh rollback {name}"
            )
        case "stalled" | "rolled-back":
            return f"The old revision, {old}, still serves."
    copies = ready(fleet, name, status.target.id if status.target else "")
    return f"{copies} of {humanize.count(status.wanted, 'copy')} ready"
