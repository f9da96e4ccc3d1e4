"""Decides when a node's view of the mesh is stale, and when callers stop waiting for a load.

etcd confirms a view with each reply on its watch, and a quiet watch asks for one every second. The
age of a healthy view is therefore about a second at most, however little happens in the mesh.
"""

from dataclasses import dataclass
from typing import NamedTuple

from mesh import humanize

STALE_AFTER_S = 3.0
# etcd elects a leader in 1 to 2 s, and a node takes 4 s to give up on a member that has frozen.
GIVE_UP_AFTER_S = 6.0
_REMIND_EVERY_S = 10.0


@dataclass(frozen=True, slots=True)
class Freshness:
    """How far the answers of one node can be trusted."""

    age_s: float = 0.0  # The time since etcd last confirmed the node's view.
    stale: bool = False
    cause: str = ""  # Why it is stale.
    no_planner: bool = False  # The view is fresh, but no node acts on what it shows.

    @property
    def sound(self) -> bool:
        return not (self.stale or self.no_planner)

    @property
    def warning(self) -> str:
        """The sentence for whoever reads from the view. It is empty if the view is sound."""
        if self.stale:
            age = humanize.duration(self.age_s)
            return f"this node's view of the mesh is {age} old, because {self.cause}"
        if self.no_planner:
            return "no node is the planner, so nothing is loaded or moved and no state is updated"
        return ""

    def differs_from(self, told: "Freshness") -> bool:
        """Whether this is news to a reader who was last `told` that."""
        changed = (self.stale, self.no_planner) != (told.stale, told.no_planner)
        return changed or self.age_s > told.age_s + _REMIND_EVERY_S


class Contact(NamedTuple):
    """What a node knows of its link to etcd."""

    age_s: float
    synced: bool = True  # It has read the mesh once.
    error: str = ""  # Why its latest attempt to follow etcd failed.
    lost_records: bool = False
    without_planner_s: float = 0.0  # How long etcd has been seen to name no planner.


def judge(contact: Contact) -> Freshness:
    if contact.synced and contact.age_s <= STALE_AFTER_S and not contact.lost_records:
        return Freshness(contact.age_s, no_planner=contact.without_planner_s > STALE_AFTER_S)
    if contact.error:
        cause = f"it is cut off from etcd ({contact.error})"
    elif contact.lost_records:
        cause = "etcd has lost the mesh's records, and the nodes are writing them back"
    elif not contact.synced:
        cause = "it has yet to read the mesh from etcd"
    else:
        cause = "etcd has not confirmed it since"
    return Freshness(contact.age_s, stale=True, cause=cause)


def why_no_load(contact: Contact) -> str:
    """Says why a caller would wait in vain for a load, or returns "" if one can come.

    Age alone is no reason, as a node that was itself paused has an old view and a healthy etcd.
    """
    if contact.error and contact.age_s > GIVE_UP_AFTER_S:
        return f"it is cut off from etcd ({contact.error})"
    if contact.without_planner_s > GIVE_UP_AFTER_S and not contact.lost_records:
        return "no node is the planner"
    return ""
