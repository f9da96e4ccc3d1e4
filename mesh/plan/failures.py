"""Decides whether a failed load, a death or a hang costs a model a try or makes it a suspect."""

from dataclasses import replace

from mesh import backends, blame, files, formats
from mesh.plan import apart, placement, retry
from mesh.plan.draft import Act, Draft
from mesh.state import Assignment, Failure, Fault, Lack, Problem, Revision

_STEADY_AFTER_S = 600.0  # A copy that has lived so long is no part of a crash loop.


def copy_failed(draft: Draft, assignment: Assignment, problem: Problem) -> None:
    status, node = draft.status, assignment.node
    target = status.target if status.target and status.target.id == assignment.revision else None
    revision = status.revision(assignment.revision)
    if problem.testimony and revision:
        apart.testified(draft, assignment.revision, problem.testimony)
    if problem.its_own and revision:
        _died(draft, assignment, problem)
    elif problem.fault is Fault.LOST:
        draft.say(Act.LOSE, f"lost {assignment.revision} on {node}: {problem.cause}", node=node)
    elif problem.fault is Fault.CRASHED:
        copy = draft.report(assignment)  # Its load may have begun before the order to be alone.
        alone = assignment.alone and bool(copy and copy.alone)
        crashed(draft, replace(assignment, alone=alone), problem, witnessed=True)
    elif problem.fault is Fault.UNREADABLE and target and target.seen_by != node:
        # Probably a volume that only some nodes mount: no fault of the model's.
        draft.note_unreadable(draft.fleet.nodes[node])
        draft.say(Act.LOSE, f"{node} cannot load it: {problem.cause}", node=node)
    elif revision and (name := backends.missing(problem.cause, revision.parts)):
        lack = Lack(node, assignment.boot, revision.id, name)
        draft.status = formats.with_lack(draft.status, lack, draft.fleet.last_known)
        draft.say(Act.LOSE, f"{node} cannot load it: it lacks {backends.named(name)}", node=node)
    else:
        record_failure(draft, assignment.revision, node, problem)


def crashed(draft: Draft, assignment: Assignment, problem: Problem, witnessed: bool) -> None:
    """Counts a death during a load. It is not `witnessed` if the node only went silent."""
    revision = assignment.revision
    if assignment.alone or (witnessed and not blame.has_loaded(draft.status, revision)):
        _suspect(draft, revision)
    record_failure(draft, revision, assignment.node, problem, excused=not assignment.alone)


def acquit(draft: Draft, revision: str) -> None:
    others = tuple(each for each in draft.status.suspects if each != revision)
    draft.status = replace(draft.status, suspects=others)


def steady(draft: Draft, assignment: Assignment) -> bool:
    return assignment.ready_at > 0 and draft.now >= assignment.ready_at + _STEADY_AFTER_S


def record_failure(
    draft: Draft,
    revision: str,
    node: str,
    problem: Problem,
    earlier: int = 0,
    excused: bool = False,
    digest: str = "",
) -> None:
    """Counts a failed try against a revision, or against the spec's source if `revision` is empty.
    At least `earlier` tries count as made before it. `digest` is that of the source's files."""
    status, policy = draft.status, draft.spec.retry
    loaded = status.revision(revision)
    if revision and loaded is None:
        return  # Superseded meanwhile.
    for_target = loaded is None or loaded is status.target
    before = blame.failure_of(status, revision) or Failure(0, "", "", draft.now, draft.now)
    forgiven = tuple(f for f in before.forgiven if not (excused and f is problem.fault))
    before = replace(before, attempts=max(before.attempts, earlier), forgiven=forgiven)
    digest = loaded.digest if loaded else digest
    failure = retry.failed(before, problem, node, digest, policy, draft.now, draft.jitter)
    if failure.lasting and loaded and _untried_node(draft, loaded, failure):
        failure = replace(failure, lasting=False, next_try_at=draft.now)
    if problem.resumable and loaded:  # The next try goes where the download can go on.
        kept = files.kept_on(loaded, node)
        status = replace(status, target=kept) if for_target else replace(status, serving=kept)
    if for_target:
        draft.status = replace(status, failure=failure, inspection=None)
    else:
        draft.status = replace(status, serving_failure=failure)
    draft.say(Act.FAIL, retry.describe(failure, policy), node=node)


def _died(draft: Draft, assignment: Assignment, problem: Problem) -> None:
    draft.died.append(assignment)
    deaths = 1 if steady(draft, assignment) else draft.status.deaths + 1
    draft.status = replace(draft.status, deaths=deaths)
    if deaths == 1:  # It may be chance.
        draft.say(
            Act.LOSE,
            f"lost {assignment.revision} on {assignment.node}: {problem.cause}",
            node=assignment.node,
        )
        return
    if problem.with_triton:
        _suspect(draft, assignment.revision)
    again = replace(problem, cause=f"{problem.cause}, {deaths} times in a row")
    record_failure(draft, assignment.revision, assignment.node, again, deaths - 2)


def _suspect(draft: Draft, revision: str) -> None:
    status = draft.status
    suspects = filter(status.revision, dict.fromkeys((*status.suspects, revision)))
    draft.status = replace(status, suspects=tuple(suspects))


def _untried_node(draft: Draft, revision: Revision, failure: Failure) -> bool:
    """Whether a node on which the revision has not yet failed could take the copy."""
    nodes = (node for node in draft.fleet.nodes.values() if node.id not in failure.nodes)
    return len(failure.nodes) < retry.NODES_REMEMBERED and any(
        placement.accepts(draft, revision, node) for node in nodes
    )
