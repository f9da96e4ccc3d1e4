"""Charges a revision with the deaths of Triton under its requests, and keeps a blamed one apart.

`mesh.killers` has the rules. Other models take a blamed revision's node only if they have no other,
and the blamed revision then gives way.
"""

from dataclasses import replace

from mesh import humanize, killers
from mesh.plan.draft import Act, Draft
from mesh.state import Charge, Testimony

_LOOK_EVERY_S = 1.0  # Another model's plan does not wake this one.


def testified(draft: Draft, revision: str, testimony: Testimony) -> None:
    before = killers.charge_of(draft.status, revision)
    charge = killers.after(before, revision, testimony, draft.now)
    _set(draft, revision, charge)
    if charge and killers.is_proven(charge) and not (before and killers.is_proven(before)):
        draft.say(
            Act.BLAME,
            f"{killers.accusation(draft.status, charge)}; keep it apart from other models",
        )


def keep(draft: Draft) -> None:
    for_s = draft.policy.blamed_for_s
    for charge in draft.status.charges:
        revision, blamed = charge.revision, killers.is_proven(charge)
        if draft.now >= charge.at + for_s or draft.in_the_future(charge.at):
            _set(draft, revision, None)
            if blamed:
                calm = f"it has killed no server for {humanize.duration(for_s)}"
                draft.say(Act.BLAME, f"revision {revision} may share a node again: {calm}")
            continue
        draft.wake(charge.at + for_s)
        for assignment in draft.live(revision) if blamed else ():
            draft.wake(draft.now + _LOOK_EVERY_S)
            if model := killers.neighbour(draft.fleet, draft.name, assignment.node):
                draft.unload(assignment, f"it may kill the server of {model}", names=model)


def _set(draft: Draft, revision: str, charge: Charge | None) -> None:
    others = tuple(each for each in draft.status.charges if each.revision != revision)
    draft.status = replace(draft.status, charges=(*others, charge) if charge else others)
