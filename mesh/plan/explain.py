"""Why a model is where it is, and what each node would say to one more copy."""

from collections.abc import Iterator
from dataclasses import dataclass

from mesh import backends, gpus, humanize
from mesh.backends import Steering
from mesh.changes import state_of
from mesh.fleet import Fleet
from mesh.footprint import Basis, Sizing
from mesh.owners import ANYONE, Caller
from mesh.plan import eviction, quota_wording, spreading, wording
from mesh.plan.draft import Draft, Policy
from mesh.sources import pin_named
from mesh.state import NO_MEMORY, Assignment, Intent, Node, Part, Revision, Role

_COPIES_SEARCHED = 400  # For what could be evicted. This shares an event loop with inference.


@dataclass(frozen=True, slots=True)
class Explanation:
    headline: str
    nodes: tuple[tuple[str, str], ...]
    notes: tuple[str, ...] = ()  # Where its sizes come from, and how it gets its GPUs.


def explain(
    fleet: Fleet, model: str, now: float, policy: Policy, reader: Caller = ANYONE
) -> Explanation:
    state, reason = state_of(fleet, model)
    headline = f"{model} is {state}" + (f": {reason}" if reason else "")
    status = fleet.status(model)
    revision = status and (status.target or status.serving)
    if not status or not revision:
        return Explanation(headline, ())
    draft = Draft(fleet, fleet.specs[model], now, policy, jitter=0.0)
    draft.reader, lines, searched = reader, [], 0
    for node_id in fleet.node_ids:
        node = fleet.nodes[node_id]
        facts = [_holding(draft, a, node) for a in status.assignments if a.node == node_id]
        if not status.assignment(node_id, revision.id):
            facts.append(wording.of_node(draft, revision, node, searched < _COPIES_SEARCHED))
            searched += len(eviction.candidates_on(draft, node))
        if node.withheld != NO_MEMORY and not status.assignment(node_id, revision.id):
            facts.append(f"{node.server_name} keeps some of its memory from models")
        if status.failure and node_id in status.failure.nodes:
            facts.append("has failed to load it")
        lines.append((node_id, "; ".join(facts)))
    return Explanation(headline, tuple(lines), tuple(_notes(draft, revision)))


def _notes(draft: Draft, revision: Revision) -> Iterator[str]:
    """Explains the revision's sizes on a holder, or else on the node with the most GPU memory."""
    holders = {assignment.node for assignment in draft.live(revision.id)}
    nodes = draft.fleet.nodes.values()
    if not nodes:
        return
    yield from quota_wording.notes(draft)
    if in_one_zone := spreading.note(draft):
        yield in_one_zone
    if commit := revision.parts[0].commit:
        yield f"its files are those of {pin_named(revision.recipe.source, commit)}"
    node = max(nodes, key=lambda node: (node.id in holders, sum(node.capacity.gpu_bytes)))
    sizing = draft.sizing(revision, node, node.capacity)
    gpu = next((index for index, size in enumerate(sizing.memory().gpu_bytes) if size), None)
    for part in revision.parts:
        name = f"{part.name}: " if len(revision.parts) > 1 else ""
        counted = sizing.instances(part)
        if counted.total:
            yield f"{name}memory {_origin(sizing, part, None)}"
        if gpu is not None and counted.per_gpu[gpu]:
            yield f"{name}gpu_memory {_origin(sizing, part, gpu)}"
        if caveat := _caveat(sizing, revision, part):
            yield name + caveat


def _origin(sizing: Sizing, part: Part, gpu: int | None) -> str:
    size_bytes, basis = sizing.each(part, gpu)
    text = f"is {basis}: {humanize.size(size_bytes)} an instance"
    engine, declared = backends.engine_of(part), sizing.spec.gpu_memory_bytes
    if basis is Basis.MEASURED:
        return text
    checkpoint = part.engine and part.engine.checkpoint
    holds_weights = gpu is not None or not any(sizing.instances(part).per_gpu)
    if basis is Basis.GUESSED and holds_weights and checkpoint and checkpoint.token_bytes:
        text += ", from its weights and its context, which engine.max_model_len can shorten"
    elif engine and gpu is not None and size_bytes != declared:
        whose = "its model.json" if basis is Basis.DECLARED else "its backend's default"
        text += f", as {whose} takes {engine.gpu_share:.0%} of a GPU"
    elif basis is Basis.GUESSED:
        text += ", as is usual for its backend" if engine else ", from the size of its files"
    measured = part.measured_bytes if gpu is None else part.measured_gpu_bytes
    return f"{text} ({humanize.size(measured)} seen in use)" if measured else text


def _caveat(sizing: Sizing, revision: Revision, part: Part) -> str:
    """Says why the planner cannot choose a part's GPUs, where a user might expect it to."""
    asked, engine = revision.recipe.gpus, backends.engine_of(part)
    how = gpus.steering(part, revision.parts, asked)
    by_parameter = backends.of(part).steering is Steering.PARAMETER
    if how is Steering.NONE or (how is None and engine and engine.width > 1 and not by_parameter):
        count = humanize.count(engine.width if engine else gpus.to_choose(revision), "GPU")
        return f"{part.backend} cannot be told which GPUs to use, so it reserves the first {count}"
    if part.role is Role.HELPER and asked is not None and any(sizing.instances(part).per_gpu):
        return "a helper is shared between copies, so it reserves the GPUs of its own config"
    if how is None and engine and by_parameter and not engine.gpus:
        return "with no gpu_device_ids it may take every GPU, so it reserves them all; set gpus"
    return ""


def _holding(draft: Draft, assignment: Assignment, node: Node) -> str:
    copy = draft.report(assignment)
    state = copy.shown if copy else "waiting for room or its turn to load"
    text = f"holds {assignment.revision} ({state})"
    if assignment.intent is Intent.UNLOAD:
        return f"{text}, ordered to unload"
    if revision := draft.status.revision(assignment.revision):
        sizing = Sizing.of(draft.spec_of(revision.id), revision, node, assignment.gpus)
        if copy:
            sizing = Sizing.of_copy(draft.spec_of(revision.id), revision, node, copy)
        used = [gpu for gpu, size in enumerate(sizing.memory().gpu_bytes) if size]
        text += ": " + ", ".join(map(sizing.arithmetic, (None, *used)))
    why = draft.why_leaving(assignment)
    return f"{text}, leaving as {why}" if why else text
