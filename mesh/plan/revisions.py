"""Sets a model's target revision: follows the spec, and has a node inspect its source.

Every try starts with an inspection. That is how a source that was fixed, or changed under a
revision, is noticed without anything being downloaded. The exception is a revision that serves
from a node which can hand on its files: no failure of another copy may change what it is.
Nor is a revision that a rollback has chosen ever replaced by other files at its source.
"""

from dataclasses import replace

from mesh import backends, files, packages, rejections
from mesh.footprint import learnt
from mesh.plan import canary, retry, scores
from mesh.plan.draft import Act, Draft
from mesh.plan.failures import record_failure
from mesh.plan.filters import around
from mesh.state import (
    Engine,
    Fault,
    Finding,
    Inspection,
    ModelState,
    Node,
    Part,
    Phase,
    Problem,
    Rejected,
    Revision,
    Status,
    revision_id,
)

_BEFORE_THE_EXPORT = "a revision with these files was rolled back before the spec was exported"


def follow_spec(draft: Draft) -> None:
    draft.status = rejections.known(draft.status)
    if draft.status.rolled_back and draft.status.generation >= draft.spec.last_retry > 0:
        if not draft.status.inspection:  # An earlier release's planner does not note a retry.
            draft.status = replace(draft.status, last_retry=draft.spec.last_retry)
    spec, status = draft.spec, draft.status
    if status.uid != spec.recipe.uid:
        for assignment in draft.live():
            draft.unload(assignment, "the model was deleted")
        status = Status(
            spec.name,
            spec.recipe.uid,
            assignments=draft.status.assignments,
            last_ticket=status.last_ticket,
            rejected=tuple(
                Rejected(fingerprint, "", spec.recipe.source, _BEFORE_THE_EXPORT, draft.now)
                for fingerprint in spec.rejected
            ),
        )
    if status.generation == spec.generation:
        if status.target and status.target.recipe.format != spec.recipe.format:
            _aim_at(draft, None)  # An earlier release's planner has not seen the field.
        return
    draft.status = replace(
        status,
        generation=spec.generation,
        failure=None,
        serving_failure=None,
        unreadable=(),
        lacks=(),
        inspection=None,
        deaths=0,
        replacements=(),
        granted=tuple(replace(grant, generation=spec.generation) for grant in status.grants),
    )
    known = (status.target, status.serving, *status.past)
    if back := next((r for r in known if r and r.id == spec.rollback_to), None):
        draft.say(Act.ROLLOUT, f"roll back to {back.id}")
        _aim_at(draft, back)
        draft.status = replace(draft.status, chosen=back.id)
    elif status.target and status.target.recipe != spec.recipe:
        _aim_at(draft, None)
    elif status.failure and not files.pinned_since(draft.fleet, status):
        _ask(draft)  # The files may have been fixed in place.


def inspect(draft: Draft) -> None:
    if asked := draft.status.inspection:
        node = draft.fleet.nodes.get(asked.node)
        answers = draft.fleet.findings(draft.name)
        question = (asked.node, asked.ticket, asked.recipe)
        finding = next((f for f in answers if (f.node, f.ticket, f.recipe) == question), None)
        # An answer outlives its node, unless it speaks only of that node's mounts.
        local = finding and finding.problem and finding.problem.fault is Fault.UNREADABLE
        if finding and (node or not local):
            draft.status = replace(draft.status, inspection=None)
            _take(draft, finding)
        elif node is None or node.phase is not Phase.SERVING:
            _ask(draft)
    canary.uphold(draft)
    if not draft.status.inspection and _inspection_due(draft):
        failure = draft.status.failure
        if not (failure and files.pinned_since(draft.fleet, draft.status)):
            _ask(draft)
        elif not retry.spent(failure, draft.spec.retry):
            draft.status = replace(draft.status, failure=replace(failure, next_try_at=0.0))


def _inspection_due(draft: Draft) -> bool:
    failure = draft.status.failure
    if failure is None or failure.next_try_at == 0:
        return draft.status.target is None or _half_read(draft)
    if retry.spent(failure, draft.spec.retry):
        return retry.earned(failure, draft.spec.retry, draft.fleet.usage(draft.name))
    target = draft.status.target
    if target and any(not a.ready_at for a in draft.live(target.id)):
        return False  # Another load is under way, and its outcome says more.
    if draft.now < failure.next_try_at and not draft.in_the_future(failure.at):
        draft.wake(failure.next_try_at)
        return False
    return True


def _half_read(draft: Draft) -> bool:
    """Whether the target was stored without its engine's settings, which are still to be read."""
    status = draft.status
    parts = status.target.parts if status.target and not status.failure else ()
    return any(map(backends.unread, parts))


def _ask(draft: Draft) -> None:
    status = draft.status
    node = _inspector(draft)
    if node is None:
        draft.status = replace(status, inspection=None)
        draft.needs_room = True
        return
    known = status.target.digest if status.target and not _half_read(draft) else ""
    inspection = Inspection(node.id, draft.ticket(), draft.spec.recipe, known)
    draft.status = replace(draft.status, inspection=inspection)
    draft.say(Act.INSPECT, f"inspect {draft.spec.recipe.source} on {node.id}")


def _inspector(draft: Draft) -> Node | None:
    status = draft.status
    unreadable = {entry.node for entry in status.unreadable if draft.unreadable(entry.node)}
    failed_on = status.failure.nodes if status.failure else ()
    # If one node sees other files than the rest, asking the first witness again keeps the
    # model from swinging between the two.
    witness = draft.fleet.nodes.get(status.target.seen_by) if status.target else None
    recipe = draft.spec.recipe

    def can_answer(node: Node) -> bool:
        is_plain = not (recipe.format or recipe.engine or recipe.response_template)
        understands = node.sets_up_engines or is_plain
        return understands and node.phase is Phase.SERVING and node.id not in unreadable

    def skips_packages(node: Node) -> bool:
        return bool(draft.fleet.installing_nodes) and not node.installs_packages

    def is_closed(node: Node) -> bool:
        return not draft.fleet.is_open_to(draft.spec.owner, node)

    if witness and can_answer(witness) and not (skips_packages(witness) or is_closed(witness)):
        if not status.failure or status.failure.node != witness.id:
            return witness

    def rank(node: Node) -> tuple[bool, int, bool, int]:
        """An older sidecar comes last, as it would overlook an engine's settings."""
        is_older = not node.sets_up_engines
        is_elsewhere = (not draft.fleet.may_run(draft.spec, node)) + is_closed(node)
        return is_older, is_elsewhere, skips_packages(node), scores.last_failure(node, failed_on)

    best = None
    for node in around(draft.fleet, draft.name):
        if can_answer(node):
            if not any(rank(node)):
                return node
            best = min(best or node, node, key=rank)
    return best


def _take(draft: Draft, finding: Finding) -> None:
    status, failure = draft.status, draft.status.failure
    if finding.problem and finding.problem.fault is Fault.UNREADABLE:
        # One try asks every node in turn, since the path may be mounted on only one.
        draft.note_unreadable(draft.fleet.nodes[finding.node])
        if _inspector(draft):
            _ask(draft)
            return
        draft.status = replace(draft.status, unreadable=())
    if files.pinned_since(draft.fleet, status) and not _half_read(draft):
        return  # A copy has become ready meanwhile.
    if status.target and _half_read(draft):
        # Nobody has asked for a change, so files that are gone or different are not acted on.
        read = finding.parts if finding.digest == status.target.digest else ()
        parts = _with_engines(learnt(status.target.parts, read or status.target.parts))
        draft.status = replace(draft.status, target=replace(status.target, parts=parts))
        return
    if status.target and packages.python_in(status.target.digest) and not finding.problem:
        if finding.digest == packages.source_digest(status.target.digest):
            finding = replace(finding, digest=status.target.digest)  # 0.1.0 sees only the source.
    if status.target and files.is_chosen(draft.spec, status):
        finding = _held_to(draft, status.target, finding)
    if finding.problem:
        record_failure(draft, "", finding.node, finding.problem, digest=finding.digest)
        return

    spent = failure and retry.spent(failure, draft.spec.retry) and not failure.rolled_back
    if failure and spent and finding.digest == failure.digest:
        draft.status = replace(status, failure=replace(failure, at=draft.now))
        draft.say(Act.INSPECT, "not trying again: the files are those that failed")
        return
    if failure:
        draft.status = replace(status, failure=replace(failure, next_try_at=0.0))
    if status.target and status.target.digest == finding.digest:
        draft.status = replace(draft.status, target=replace(status.target, seen_by=finding.node))
        return
    if not status.wanted:
        draft.status = replace(draft.status, failure=None)  # Fixed, and there is nothing to load.
    changed = status.target and not packages.is_pending(status.target.digest) and status.target
    note = f"the files of {changed.id} changed at the source" if changed else ""
    found = revision_id(finding.recipe, finding.digest)
    revision = Revision(found, finding.recipe, finding.digest, finding.parts, finding.node, note)
    _aim_at(draft, files.kept_on(revision, finding.node) if finding.has_files else revision)
    if status.current and status.current.id != found:
        draft.say(Act.ROLLOUT, f"roll out {found}" + (f": {note}" if note else ""))


def _held_to(draft: Draft, chosen: Revision, finding: Finding) -> Finding:
    """If the source no longer has the chosen files, the next try looks for them on the nodes."""
    if finding.digest == chosen.digest and not finding.problem:
        return finding
    if files.holders(draft.fleet, draft.name, chosen):
        return replace(finding, digest=chosen.digest, problem=None, node=chosen.seen_by)
    cause = (
        f"a rollback chose revision {chosen.id}, but no node has kept its files, and those at "
        f"{chosen.recipe.source} have changed since. Restore them, or reload it to use these"
    )
    return replace(finding, problem=finding.problem or Problem(Fault.ERROR, cause))


def _with_engines(parts: tuple[Part, ...]) -> tuple[Part, ...]:
    """Gives the backend's default engine to each part whose settings could not be read."""
    return tuple(replace(p, engine=Engine()) if backends.unread(p) else p for p in parts)


def _aim_at(draft: Draft, revision: Revision | None) -> None:
    """Makes `revision` the target. The revision that gets requests keeps them for now."""
    draft.status = status = replace(draft.status, chosen="")
    current = status.current
    if not current and status.target and any(map(draft.serves, draft.live(status.target.id))):
        current = status.target  # Its first copy has only just loaded.
    elif not current and status.state is ModelState.IDLE and not draft.spec.min_copies:
        # It has never been called, but callers have been promised it.
        current = status.target and replace(status.target, never_loaded=True)
    elif superseded := status.target if not status.proven else None:
        for copy in draft.fleet.lapsed_copies(draft.name):
            draft.rely_on_absence(copy.node, copy.revision)
        carries_traffic = status.target_percent > 0 and not draft.spec.canary_percent
        for assignment in draft.live(superseded.id):
            if revision and revision.id == superseded.id:
                break
            serves = draft.serves(assignment) and not status.shadow_percent
            if not (serves and (carries_traffic or not _others_serve(draft))):
                draft.unload(assignment, "a newer spec has superseded it")
    if current and revision and current.id == revision.id:
        current = replace(current, recipe=revision.recipe)  # Its `format` may be new.
        draft.status = replace(
            draft.status, target=current, serving=None, proven=True, serving_failure=None
        )
    else:
        draft.status = replace(
            draft.status, target=revision, serving=current, proven=False, deaths=0
        )


def _others_serve(draft: Draft) -> bool:
    target = draft.status.target
    return any(draft.ready(a) for a in draft.staying() if target and a.revision != target.id)
