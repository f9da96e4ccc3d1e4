"""Who may change an owner's record, and what such a change must be warned of."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import fields

from mesh import humanize
from mesh.fleet import Fleet
from mesh.owner_limits import Excess
from mesh.owners import Caller, Owner
from mesh.ownership import Author
from mesh.spec import Spec
from mesh.spec_diff import Effect

_LEAST_LIKELY_QUOTA_BYTES = 2**20


def diff(before: Owner | None, after: Owner | None) -> tuple[Effect, list[str]]:
    """Returns the effect, and for a changed record the fields that differ, as a file names them."""
    if before == after:
        return Effect.UNCHANGED, []
    if before is None or after is None:
        return Effect.DELETED if before else Effect.CREATED, []
    names = (field.name for field in fields(Owner))
    changed = (name for name in names if getattr(before, name) != getattr(after, name))
    return Effect.CHANGED, [name.removesuffix("_bytes") for name in changed]


def forbidden(author: Author, name: str, before: Owner | None, after: Owner | None) -> str:
    """Says why an owner's token does not allow this, or returns "".

    An owner may apply its own record as it stands. The answer about any other record is always the
    same, so that nobody learns of one by guessing.
    """
    if not author.owner or (name == author.owner and after and after == before):
        return ""
    only = f"only the admin token may change the owner {name}, and this token is {author.owner}'s"
    if name != author.owner or after is None:
        return only
    what = f"differs in {', '.join(diff(before, after)[1])}" if before else "is not stored yet"
    return f"{only}. The document {what}. Have an admin apply it, or leave it out."


def refusal(fleet: Fleet, author: Author, before: Owner | None, after: Owner | None) -> str:
    """Says why the change would show a private owner's models to everybody, or returns ""."""
    was_private = before is not None and before.private
    if after and after.private and not was_private and (nodes := outdated_nodes(fleet)):
        return (
            f"the owner {after.name} cannot be made private: an earlier release runs on {nodes}, "
            "and would serve its models to everybody. Upgrade that first."
        )
    if not (before and _exposes(fleet, before, after)) or author.force:
        return ""
    if after is None:
        return (
            f"the owner {before.name} is private, and without its record everybody could see "
            "and call its models. Delete them first, or use --force."
        )
    return (
        f"the owner {before.name} is private, and this document would let everybody see and call "
        "its models, as it replaces the whole record. Give it private: true. To end the privacy, "
        "apply that document alone with --force."
    )


def _exposes(fleet: Fleet, before: Owner, after: Owner | None) -> bool:
    return before.private and not (after and after.private) and bool(fleet.models_of(before.name))


def warnings(fleet: Fleet, before: Owner | None, after: Owner | None) -> list[str]:
    found = []
    if before and _exposes(fleet, before, after):
        found.append("it is no longer private, so everybody can see and call its models")
    if before and after is None:
        specs = (fleet.specs[name] for name in fleet.models_of(before.name) if name in fleet.specs)
        if raised := sorted(spec.name for spec in specs if spec.priority > before.max_priority):
            found.append(
                f"max_priority no longer caps the priority of {humanize.listed(raised)}, which may "
                "then evict other models. Lower it in their files."
            )
    if after and after.memory_bytes == 0:
        found.append("memory is 0, so its models get no more copies. For no limit, leave it out.")
    if after and after != before:
        found += _too_tight(fleet, after)
    if (before is None) != (after is None) and (record := after or before):
        found += _kept_nodes(fleet, record.name, is_new=before is None)
    if after and (nodes := outdated_nodes(fleet)):
        found.append(f"an earlier release runs on {nodes}, and ignores these limits")
    return found


def _too_tight(fleet: Fleet, owner: Owner) -> Iterator[str]:
    reserved = fleet.reserved_by(owner.name)
    for field, limit, held in (
        ("memory", owner.memory_bytes, reserved.host_bytes),
        ("gpu_memory", owner.gpu_memory_bytes, reserved.on(0)),
    ):
        if limit and limit < _LEAST_LIKELY_QUOTA_BYTES:
            yield f"{field} is only {humanize.size(limit)}. Give it a unit, as in 8Gi."
        if limit is not None and held > limit:
            yield (
                f"it has reserved {humanize.size(held)}, which is over this {field}. Nothing new "
                "starts until it fits, and its spare copies are unloaded."
            )
    labels = {*owner.node_labels}
    if labels and not any(labels <= {*node.labels} for node in fleet.nodes.values()):
        yield f"no node has the labels {', '.join(owner.node_labels)}, so none can load its models"


def passed(excesses: Mapping[str, Excess | None]) -> str:
    """Returns the warning for the stored models that are over a record's limits, or ""."""
    if not (over := {model: excess for model, excess in excesses.items() if excess}):
        return ""
    return (
        f"these limits are passed by {humanize.listed(sorted(over))}, which may keep serving. "
        f"For {min(over)}, {over[min(over)].cause}."
    )


def unknown(fleet: Fleet, name: str, with_tokens: Collection[str]) -> str:
    """Returns the warning for a new record whose name may be misspelt, or ""."""
    if not with_tokens or name in with_tokens or fleet.models_of(name):
        return ""
    return "no model has this owner yet, and this node has no token for it. Check its name."


def _kept_nodes(fleet: Fleet, owner: str, is_new: bool) -> list[str]:
    """A record keeps the nodes labelled with its name, which may have had the label before it."""
    if not (nodes := sorted(n.id for n in fleet.nodes.values() if n.named_owner == owner)):
        return []
    label = f"the label owner={owner} on {humanize.listed(nodes)}"
    if not is_new:
        return [f"{label} no longer keeps other owners' models away"]
    held = {model for node in nodes for model, _ in fleet.ledger(node).orders}
    others = sum(model in fleet.specs and fleet.specs[model].owner != owner for model in held)
    moving = f", so {humanize.count(others, 'other model')} must move" if others else ""
    return [f"{label} now admits only its models{moving}. To share a node, remove the label."]


def unclaimed(owners: Iterable[str], specs: Collection[Spec]) -> str:
    """Returns the warning for a new model with no owner, if it comes with an owner that none of
    these `specs` names. Its author may take it for that owner's."""
    named = {spec.owner for spec in specs}
    if idle := [name for name in owners if name not in named]:
        whose = humanize.listed(idle)
        return f"it has no owner, so the limits and privacy of {whose} do not apply. Set its owner."
    return ""


def exposure(fleet: Fleet, on_volumes: Iterable[str], with_tokens: Iterable[str]) -> str:
    """Says whose tokens could serve the files of the private owners `on_volumes`, or returns "".
    A path or a claim needs no key, so only an owner's `sources` keep it from one."""
    unfenced = {name for name in with_tokens if not fleet.owner(name).sources}
    exposed = sorted(name for name in on_volumes if unfenced - {name})
    if not exposed:
        return ""
    readers = sorted(unfenced - {*exposed} if len(exposed) == 1 else unfenced)
    return (
        f"private models of {humanize.listed(exposed)} are on paths or claims, which "
        f"{humanize.listed(readers)} can list and serve"
    )


def may_read(caller: Caller, owner: str) -> bool:
    """Whether a caller may read all of a record. Its sources and keys are no other's business."""
    return caller.is_admin or caller.owner == owner


def outdated_nodes(fleet: Fleet) -> str:
    """Names the nodes that ignore owners' records, or returns ""."""
    return humanize.listed(sorted(node.id for node in fleet.nodes.values() if node.is_outdated))
