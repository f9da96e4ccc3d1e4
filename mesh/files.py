"""Where a node gets a revision's files: from a peer that has them, and else from their source.

Of copies that start together, the one with the lowest ticket downloads, and the others wait for it.
"""

import zlib
from dataclasses import replace

from mesh.fleet import Fleet, Slot
from mesh.spec import Spec
from mesh.state import Copy, CopyState, Intent, ModelState, Node, Revision, Status

UNFINISHED = ""  # In a slot, this stands for the files of a download that has not finished.
_NODES_REMEMBERED = 4
STARTS_WITHIN_S = 2.0  # A copy that has not begun by then is not waited for.


def holders(fleet: Fleet, model: str, revision: Revision, asking: str = "") -> list[Node]:
    """Lists the nodes that have a revision's files, and then those that once had them. Each asking
    node gets another order, which spreads the transfers."""
    sure = [c.node for c in fleet.copies(model) if c.revision == revision.id and c.has_files]
    sure.sort(key=lambda node: zlib.crc32(f"{asking} {node}".encode()))
    ids = dict.fromkeys((*sure, *reversed(revision.kept_on)))
    nodes = (fleet.nodes.get(node) for node in ids if node != asking)
    return [node for node in nodes if node]


def other_revisions(status: Status, revision: str) -> list[Revision]:
    """Lists the model's other revisions, which may have most of the same files."""
    known = (status.serving, status.target, status.previous)
    return [other for other in known if other and other.id != revision]


def waits_for_peer(fleet: Fleet, copy: Copy, waited_s: float) -> bool:
    """Whether another node is about to have the files that this copy needs."""
    status = fleet.statuses.get(copy.model)
    for order in status.assignments if status else ():
        node = fleet.nodes.get(order.node)
        if order.revision != copy.revision or order.intent is Intent.UNLOAD:
            continue
        if order.node == copy.node or node is None:
            continue
        other, earlier = fleet.copy(copy.model, node.id, copy.revision), order.ticket < copy.ticket
        if other is None:
            if earlier and waited_s < STARTS_WITHIN_S:
                return True
        elif other.state is CopyState.STAGING and not other.has_files:
            if earlier or other.downloading:
                return True
    return False


class PeerSearch:
    """One copy's search for its files among its peers. Each holder is asked once, and once more if
    it has reported the files since."""

    def __init__(self, fleet: Fleet, copy: Copy, revision: Revision, timeout_s: float) -> None:
        self._fleet, self._copy, self._revision, self._timeout_s = fleet, copy, revision, timeout_s
        self._asked: set[tuple[str, bool]] = set()

    def next_peer(self) -> Node | None:
        copy = self._copy
        for node in holders(self._fleet, copy.model, self._revision, copy.node):
            theirs = self._fleet.copy(copy.model, node.id, self._revision.id)
            if (state := (node.id, theirs is not None and theirs.has_files)) not in self._asked:
                self._asked.add(state)
                return node
        return None

    def goes_on(self, waited_s: float, view_is_current: bool = True) -> bool:
        """Whether to wait for a peer, when none is left to ask. If not, the source is next. A
        peer's download may take any time, as it has a deadline of its own."""
        copy = self._copy
        others = (c for c in self._fleet.copies(copy.model) if c.node != copy.node)
        under_way = any(c.revision == copy.revision and c.downloading for c in others)
        in_time = waited_s <= self._timeout_s or (under_way and view_is_current)
        return in_time and waits_for_peer(self._fleet, copy, waited_s)


def fetching_on(fleet: Fleet, model: str) -> set[str]:
    """Returns the nodes that may be fetching a model's files, for a copy or for an inspection."""
    staging = (c for c in fleet.copies(model) if c.state is CopyState.STAGING and not c.has_files)
    inspection = status.inspection if (status := fleet.status(model)) else None
    return {copy.node for copy in staging} | ({inspection.node} if inspection else set())


def awaits(fleet: Fleet, slot: Slot) -> bool:
    """Whether the planner is still trying to load these files. A node then keeps them whatever its
    `--disk-cache`, or a large model would be downloaded anew for every try."""
    (model, revision), status = slot, fleet.status(slot[0])
    if not (status and status.wanted and (spec := fleet.specs.get(model))):
        return False
    if (status.watched or status.stand_in) and status.rival and status.rival.id == revision:
        return True  # A rollback would need them, and their source may have changed.
    if revision != UNFINISHED and not (status.target and status.target.id == revision):
        # An inspection may have brought files that the status has yet to name.
        older = (status.serving, *status.past)
        return bool(status.inspection) and not any(r and r.id == revision for r in older)
    kept = [order for order in status.assignments if order.intent is Intent.KEEP]
    if any(not order.ready_at for order in kept):
        return True
    if status.proven and len(kept) >= status.wanted:
        return False
    if failure := status.failure:
        return failure.attempts < spec.retry.attempts or not failure.next_try_at
    return bool(status.inspection) or status.state is ModelState.LOADING


def pinned_since(fleet: Fleet, status: Status) -> float:
    """When a copy that can hand on the target's files last became ready, or 0 if none can.

    While one can, a target that has taken over is not looked for at its source again.
    """
    if not (status.target and status.proven):
        return 0.0
    orders = (a for a in status.assignments if a.revision == status.target.id)
    copies = ((a, fleet.copy(status.model, a.node, a.revision)) for a in orders)
    ready = (a for a, copy in copies if copy and copy.has_files and copy.state is CopyState.READY)
    return max((order.ready_at for order in ready), default=0.0)


def commit_to_keep(fleet: Fleet, model: str, digest: str) -> str:
    """Returns the pin at which the target with this digest is looked for again, or "".

    A revision that has taken over, or that a rollback has named, keeps its commit, digest or
    version through any failure. One that has yet to work follows a tag that has moved to a fix.
    """
    spec, status = fleet.specs.get(model), fleet.statuses.get(model)
    if not (spec and status and status.target and status.target.digest == digest):
        return ""
    return status.target.parts[0].commit if status.proven or is_chosen(spec, status) else ""


def is_chosen(spec: Spec, status: Status) -> bool:
    """Whether a rollback has named the target, even if the spec has been revised since."""
    return status.target is not None and status.target.id in (spec.rollback_to, status.chosen)


def kept_on(revision: Revision, node: str) -> Revision:
    nodes = (*(other for other in revision.kept_on if other != node), node)
    return replace(revision, kept_on=nodes[-_NODES_REMEMBERED:])
