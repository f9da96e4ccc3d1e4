"""Bring a model's assignments in line with what the nodes report."""

from dataclasses import replace

from mesh.fleet import Fleet
from mesh.footprint import footprint
from mesh.plan import retry
from mesh.plan.draft import Act, Draft
from mesh.state import (
    Assignment,
    Copy,
    CopyState,
    Failure,
    Fault,
    Intent,
    Node,
    Phase,
    Problem,
)

_STEADY_AFTER_S = 600.0  # A copy that has lived so long is no part of a crash loop.


def observe(draft: Draft) -> None:
    for assignment in draft.status.assignments:
        node = draft.fleet.nodes.get(assignment.node)
        if node is None:
            _node_missing(draft, assignment)
        else:
            _compare(draft, assignment, node, draft.report(assignment))
    for copy in draft.fleet.copies(draft.name):
        if not draft.status.assignment(copy.node, copy.revision):
            _stray(draft, copy)


def record_failure(
    draft: Draft, revision: str, node: str, problem: Problem, earlier: int = 0
) -> None:
    """Count a failed try against a revision; against the spec's source if `revision` is empty.
    It follows at least so many `earlier` ones."""
    status, policy = draft.status, draft.spec.retry
    loaded = status.revision(revision)
    if revision and loaded is None:
        return  # Superseded meanwhile.
    for_target = loaded is None or loaded is status.target
    before = status.failure if for_target else status.serving_failure
    if earlier > (before.attempts if before else 0):
        before = replace(before or Failure(0, "", "", draft.now, draft.now), attempts=earlier)
    digest = loaded.digest if loaded else ""
    failure = retry.failed(before, problem, node, digest, policy, draft.now, draft.jitter)
    if for_target:
        draft.status = replace(status, failure=failure, inspection=None)
    else:
        draft.status = replace(status, serving_failure=failure)
    draft.say(Act.FAIL, retry.describe(failure, policy))


def given_up_at(fleet: Fleet, node: str, ttl_s: float) -> float:
    """When a node that is not registered stops being waited for."""
    lapse = fleet.lapsed.get(node)
    if lapse is None:
        return fleet.since + ttl_s  # Never seen: it may be about to register again.
    together = sum(abs(at - lapse.at) <= ttl_s for at in fleet.lapse_times)
    if lapse.node.phase is Phase.GONE or together < 2:
        return lapse.at
    return lapse.at + 2 * ttl_s  # Leases that lapse together point at etcd, not at the nodes.


def _node_missing(draft: Draft, assignment: Assignment) -> None:
    until = given_up_at(draft.fleet, assignment.node, draft.policy.lease_ttl_s)
    if draft.now < until and not draft.in_the_future(until - 2 * draft.policy.lease_ttl_s):
        draft.wake(until)
        return
    lapse = draft.fleet.lapsed.get(assignment.node)
    was_loading = lapse is None or any(
        (copy.model, copy.revision) == (draft.name, assignment.revision)
        and copy.state in (CopyState.STAGING, CopyState.LOADING)
        and lapse.node.phase is Phase.SERVING
        for copy in lapse.copies
    )
    _lose(draft, assignment, f"{assignment.node} is gone", was_loading)
    draft.rely_on_absence(assignment)


def _lose(draft: Draft, assignment: Assignment, why: str, maybe_loading: bool) -> None:
    draft.drop(assignment)
    if assignment.intent is Intent.UNLOAD:
        return
    if maybe_loading and not assignment.ready_at:
        problem = Problem(Fault.CRASHED, "the node died during the load")
        record_failure(draft, assignment.revision, assignment.node, problem)
    else:
        draft.say(Act.LOSE, f"lost {assignment.revision}: {why}")


def _compare(draft: Draft, assignment: Assignment, node: Node, copy: Copy | None) -> None:
    if assignment.boot != node.boot:
        if copy is None:
            _lose(draft, assignment, f"{node.id} restarted", node.phase is Phase.SERVING)
            return
        assignment = replace(assignment, boot=node.boot)
        draft.put(assignment)
    if assignment.intent is Intent.UNLOAD:
        if copy is None:
            draft.drop(assignment)
    elif copy and copy.problem and copy.ticket == assignment.ticket:
        draft.put(replace(assignment, intent=Intent.UNLOAD))
        _failed(draft, assignment, copy.problem)
    elif copy is None and not node.triton_up:
        draft.unload(assignment, "its Triton is down")
    elif copy is None and node.needs_restart:
        draft.unload(assignment, node.needs_restart)
    else:
        if copy and draft.ready(assignment) and not assignment.ready_at:
            assignment = replace(assignment, ready_at=draft.now, priority=0.0)
            _succeeded(draft, copy)
        revision = draft.status.revision(assignment.revision)
        if parts := (copy and copy.corrected) or (revision and revision.parts):
            size = footprint(draft.spec, parts, len(node.capacity.gpu_bytes))
            assignment = replace(assignment, footprint=size)
        draft.put(assignment)


def _failed(draft: Draft, assignment: Assignment, problem: Problem) -> None:
    status = draft.status
    is_target = status.target is not None and status.target.id == assignment.revision
    if problem.its_own and status.revision(assignment.revision):
        steady = assignment.ready_at and draft.now >= assignment.ready_at + _STEADY_AFTER_S
        draft.status = status = replace(status, deaths=1 if steady else status.deaths + 1)
    if problem.its_own and status.deaths > 1:  # The first death may be chance.
        again = replace(problem, cause=f"{problem.cause}, {status.deaths} times in a row")
        record_failure(draft, assignment.revision, assignment.node, again, status.deaths - 2)
    elif problem.fault is Fault.LOST:
        draft.say(Act.LOSE, f"lost {assignment.revision} on {assignment.node}: {problem.cause}")
    elif (
        problem.fault is Fault.UNREADABLE
        and status.target
        and is_target
        and status.target.seen_by != assignment.node
    ):
        # Probably a volume that only some nodes mount: no fault of the model's.
        draft.note_unreadable(draft.fleet.nodes[assignment.node])
        draft.say(Act.LOSE, f"{assignment.node} cannot load it: {problem.cause}")
    else:
        record_failure(draft, assignment.revision, assignment.node, problem)


def _succeeded(draft: Draft, copy: Copy) -> None:
    """A success resets the budget, and what Triton said of the copy sizes those that follow."""
    status = draft.status
    revision = status.revision(copy.revision)
    if revision is None:
        return
    learnt = replace(revision, parts=copy.corrected or revision.parts)
    if revision is status.target:
        inspection = None if status.failure else status.inspection
        unreadable = tuple(entry for entry in status.unreadable if entry.node != copy.node)
        draft.status = replace(
            status, target=learnt, failure=None, inspection=inspection, unreadable=unreadable
        )
    else:
        draft.status = replace(status, serving=learnt, serving_failure=None)


def _stray(draft: Draft, copy: Copy) -> None:
    """A copy with no assignment: its node was given up on, or has acted on an old order."""
    node = draft.fleet.nodes[copy.node]
    revision = draft.status.revision(copy.revision)
    if revision and copy.state is CopyState.READY:
        draft.assign(node, revision)
        draft.say(Act.ADOPT, f"adopt {copy.revision} on {node.id}: it is already loaded")
    elif copy.state is not CopyState.FAILED:
        stray = Assignment(node.id, copy.revision, draft.ticket(), node.boot)
        draft.unload(replace(stray, footprint=copy.reserved), "nothing asks for it")
