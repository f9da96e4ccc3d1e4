"""Which nodes can serve a revision, going by the model formats that each node publishes.

A node that publishes none is tried, and so is a part that names none. If that load fails for want
of a backend, the status notes a `Lack`, which rules the node out and costs the model no try.
Neither is tried across the two kinds of server: those with shared workers, and Triton.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from mesh import backends
from mesh.state import Lack, Node, Revision, Status


def lacking(status: Status, revision: Revision, node: Node) -> str:
    """Returns a format that the revision needs and the node lacks, or "" if none is known."""
    for lack in status.lacks:
        if lack.revision == revision.id:
            if (lack.node, lack.boot) == (node.id, node.boot) or _is_without(node, lack.format):
                return lack.format
    for part in revision.parts:
        if _is_without(node, part.needs_format):
            return part.needs_format
        if backends.of(part).in_workers != bool(node.processes):
            return backends.format_of(part.backend) or "python"
    return ""


def in_doubt(revision: Revision, node: Node) -> str:
    """Returns a format that the node lacks, and that the revision needs unless it brings it."""
    names = (backends.format_of(part.backend) for part in revision.parts if not part.needs_format)
    return next((name for name in names if _is_without(node, name)), "")


def unserved(status: Status, nodes: Iterable[Node]) -> str:
    """Returns a format that the target needs if each of the nodes lacks one, or else ""."""
    missing = ""
    for node in nodes:
        if not (status.target and (missing := lacking(status, status.target, node))):
            return ""
    return missing


def needs_set_up(revision: Revision) -> bool:
    """Whether a node that does not set up engines would run it with other settings or GPUs."""
    if revision.recipe.engine or revision.recipe.response_template:
        return True
    engines = (part.engine for part in revision.parts if part.engine)
    return any(each.llm_api or each.checkpoint for each in engines)


def hinted(revision: Revision) -> str:
    """Returns a format whose nodes have a package that the revision imports, or ""."""
    return next(filter(None, (backends.of(part).comes_with for part in revision.parts)), "")


def with_lack(status: Status, new: Lack, last_known: Callable[[str], Node | None]) -> Status:
    """Notes a lack, and forgets those of other revisions and of nodes that have left for good."""

    def holds(lack: Lack) -> bool:
        node = last_known(lack.node)
        return bool(node and node.boot == lack.boot and status.revision(lack.revision))

    return replace(status, lacks=(*filter(holds, status.lacks), new))


def _is_without(node: Node, name: str) -> bool:
    return bool(name and node.formats) and name not in node.formats
