"""What a node decides about a request as it arrives, from the model's route."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mesh import backends
from mesh.fleet import Fleet
from mesh.traffic.affinity import PROMPT_BYTES, Affinity
from mesh.traffic.limits import Bounds
from mesh.traffic.request import Head
from mesh.traffic.routing import Holder, Route


class Forms(NamedTuple):
    """The forms in which a model's copies take a client's HTTP request."""

    grpc: bool  # Translated into Triton's message.
    http: bool  # As it came. A server with workers treats JSON differently from gRPC.


def forms(fleet: Fleet, model: str) -> Forms:
    """Until a registered model has a revision, its requests are kept in both forms."""
    status = fleet.status(model)
    revisions = filter(None, (status.target, status.rival)) if status else ()
    if kinds := set(map(backends.in_workers, revisions)):
        return Forms(grpc=False in kinds, http=True in kinds)
    return Forms(grpc=True, http=model in fleet.specs)


def takes_http(fleet: Fleet, model: str, revision: str) -> bool:
    """A revision that this node has yet to hear of is taken to be like the others."""
    status = fleet.status(model)
    for known in (status.target, status.serving, status.previous) if status else ():
        if known and known.id == revision:
            return backends.in_workers(known)
    return bool(status and (status.target or status.serving)) and not forms(fleet, model).grpc


def affinity_of(
    key: str | None, route: Route | None, message: bytes, read_prompt: Callable[[bytes], bytes]
) -> Affinity | None:
    """The caller's own `key` comes first, and an empty one turns affinity off. With no key, the
    prompt is used if the model takes text and there is a choice of copies."""
    if key is not None:
        return Affinity(key.encode()) if key else None
    if route and route.takes_text and not route.no_choice and (prompt := read_prompt(message)):
        return Affinity(prompt[:PROMPT_BYTES], is_prompt=True)
    return None


def may_flow(route: Route | None, in_flight: Bounds) -> bool:
    """Whether a large request may go to a copy while it is still arriving. It may not if routing
    or a shadow must read it, if it would wait for a load, or if others need the room."""
    if route is None or route.stateful or route.takes_text or route.shadow_percent:
        return False
    return in_flight.has_spare and not route.cold


def better_copies(route: Route, node: str, revision: str, head: Head) -> Sequence[Holder]:
    """The copies that have the version that a forwarded request asks for, if this copy lacks it.
    The sender's view may be behind. A later step of a sequence stays where its sequence is."""
    having = route.to_version(head.version).holders
    lacking = {(h.node, h.revision) for h in route.holders if h not in having}
    return having if (node, revision) in lacking and (not head.step or head.step.start) else ()


def holders_to_name(route: Route | None) -> list[Holder]:
    """The copies that a refusal names, so that a sender with a stale view still finds the model."""
    shadow = route.shadows[0].revision if route and route.shadows else ""
    return [holder for holder in route.holders if holder.revision != shadow] if route else []


def serving_rival(route: Route | None, holder: Holder) -> Holder | None:
    """A copy of the old revision, if `holder` has a new revision that is on trial. If none is left,
    the result names that revision only, and so finds what this node remembers of it."""
    if route is None or holder.revision != route.latest or not route.rival:
        return None
    return next(iter(route.to_revision(route.rival).holders), holder._replace(revision=route.rival))
