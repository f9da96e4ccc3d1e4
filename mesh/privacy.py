"""Who may see and call a model. To anybody else, a private model is one that does not exist.

    What is read                        How it keeps a private model out
    a call about one model, or a list   `may_see`
    a forwarded request                 `may_serve`
    a text that is made for one reader  `name_for`, with that reader
    a text that is stored               `name_for`, with `ANYONE`; a node's by `why_restart`
    an event, which outlasts changes    `stamped` as it is written, and `shown` as it is read
    a metric's labels                   `label_for`, and `mesh.folding`

No text is ever searched for names. A model may be called "room" or "idle", and the gaps in a
sentence would then give its name away.
"""

from collections.abc import Iterable
from dataclasses import replace

from mesh.fleet import Fleet
from mesh.owners import Caller
from mesh.ownership import Author
from mesh.spec import Deletion, Spec
from mesh.state import Event, Mention, Node

UNNAMED = "a private model"
PRIVATE = "(private)"  # In place of a name, in a label or a column.
LEFT_OUT = "the reason is left out, as it names a private model"
_NAMING_OWNERS = ("owner", "caller")


def may_see_owner(fleet: Fleet, caller: Caller, owner: str) -> bool:
    return _admits(_if_private(fleet, owner), caller)


def may_see(fleet: Fleet, caller: Caller, model: str) -> bool:
    return _admits(private_to(fleet, model), caller) and not _is_in_doubt(fleet, caller, model)


def may_serve(fleet: Fleet, caller: Caller, model: str) -> bool:
    """Whether a forwarded request may have a copy. A node can hold one without knowing whose it is,
    as after a restart, and any client can claim to be a peer."""
    if model in fleet.specs:
        return may_see(fleet, caller, model)
    if fleet.known_public is not None:
        return model in fleet.known_public
    return model in fleet.statuses and not (fleet.owners or fleet.owner_deletions)


def exists_for(fleet: Fleet, caller: Caller, model: str) -> bool:
    return model in fleet.specs and may_see(fleet, caller, model)


def visible(fleet: Fleet, caller: Caller, models: Iterable[str]) -> list[str]:
    return [model for model in models if may_see(fleet, caller, model)]


def private_to(fleet: Fleet, model: str) -> str:
    """Returns the model's owner if the model is private, or else "". A deleted model stays
    private, as its copies, figures and events outlast its spec."""
    if spec := fleet.specs.get(model):
        return _if_private(fleet, spec.owner)
    return _of_deleted(fleet, fleet.deletions.get(model))


def name_for(fleet: Fleet, reader: Caller, model: str) -> str:
    return model if may_see(fleet, reader, model) else UNNAMED


def names_for(fleet: Fleet, reader: Caller, models: Iterable[str]) -> list[str]:
    """Lists each name once, and so does not tell how many of the models are private."""
    names = dict.fromkeys(name_for(fleet, reader, model) for model in models)
    return sorted(names, key=UNNAMED.__eq__)


def why_restart(fleet: Fleet, reader: Caller, node: Node) -> str:
    """Returns `Node.needs_restart`, which names stuck models, as this reader may have it."""
    sees_all = all(may_see(fleet, reader, model) for model in node.stuck)
    return node.needs_restart if sees_all else node.needs_restart_unnamed


def label_for(fleet: Fleet, caller: Caller, label: str, value: str) -> str:
    """Returns the value that this caller gets for one label of a metric."""
    if label == "model":
        return value if may_see(fleet, caller, value) else PRIVATE
    return PRIVATE if label in _NAMING_OWNERS and not may_see_owner(fleet, caller, value) else value


def name_taken(fleet: Fleet, author: Author, before: Spec | None, asked: Spec) -> str:
    """Refuses a private model's name, and says no more of it than that. What the controller is told
    goes into an object's status, so it is told no more than that object's owner would be."""
    if before is None:
        return ""
    is_its_own = before.manager and before.manager.name == author.manager
    for_an_object = author.manager and not (author.owner or author.force or is_its_own)
    if may_see_owner(fleet, Caller(asked.owner) if for_an_object else author.caller, before.owner):
        return ""
    return f"the name {asked.name} is not available. Give the model another."


def deletion_of(fleet: Fleet, model: str, before: Spec | None, at: float) -> Deletion:
    owner = before.owner if before else ""
    return Deletion(model, at, owner, was_private=bool(_if_private(fleet, owner)))


def stamped(fleet: Fleet, event: Event, others: Iterable[str] = ()) -> Event:
    """Notes who may read the event, and the `others` that its reason names."""
    owner = private_to(fleet, event.model)
    mentions = tuple(Mention(model, private_to(fleet, model)) for model in dict.fromkeys(others))
    return replace(event, private_to=owner, mentions=mentions) if owner or mentions else event


def stamped_change(fleet: Fleet, event: Event, spec: Spec | None) -> Event:
    """Like `stamped`, for a user's change. The fleet may not have the model's `spec` yet."""
    owners = (_if_private(fleet, s.owner) for s in (spec, fleet.specs.get(event.model)) if s)
    return replace(event, private_to=next(filter(None, owners), ""))


def shown(fleet: Fleet, caller: Caller, event: Event) -> Event | None:
    """Returns the event as the caller may read it, if it may. A model is kept out if it was private
    at the time, or if it has become so since."""

    def sees(model: str, was_private_to: str) -> bool:
        if _is_in_doubt(fleet, caller, model):
            return False
        deletion = fleet.deletions.get(model)
        if deletion and event.at <= deletion.at:  # Another model may have its name by now.
            is_private_to = _of_deleted(fleet, deletion)
        else:
            is_private_to = private_to(fleet, model)
        return _admits(was_private_to, caller) and _admits(is_private_to, caller)

    if not (sees(event.model, event.private_to) and may_see_owner(fleet, caller, event.owner)):
        return None
    if all(sees(each.model, each.private_to) for each in event.mentions):
        return event
    return replace(event, reason=LEFT_OUT, mentions=())


def _admits(private_to: str, caller: Caller) -> bool:
    return not private_to or caller.is_admin or caller.owner == private_to


def _is_in_doubt(fleet: Fleet, caller: Caller, model: str) -> bool:
    """A node reads the owners before the specs, so a spec that it has leaves no doubt."""
    if (public := fleet.known_public) is None or caller.is_admin or not model:
        return False
    return model not in fleet.specs and model not in public


def _if_private(fleet: Fleet, owner: str) -> str:
    record = fleet.owners.get(owner)
    return owner if record and record.private else ""


def _of_deleted(fleet: Fleet, deletion: Deletion | None) -> str:
    if deletion is None:
        return ""
    return deletion.owner if deletion.was_private else _if_private(fleet, deletion.owner)
