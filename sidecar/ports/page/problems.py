"""Lists what is wrong with the mesh, in few enough words for a header or a tab's title."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from mesh import humanize
from mesh.changes import TROUBLE
from mesh.fleet import Fleet
from mesh.state import Node, Phase
from sidecar.ports.page.model_index import ModelIndex
from sidecar.ports.page.models import look

_NAMED = 2


def of(fleet: Fleet, index: ModelIndex) -> Iterator[str]:
    nodes = fleet.nodes.values()
    lost = [node for node, lapse in fleet.lapsed.items() if lapse.node.phase is not Phase.GONE]
    down = (node for node in nodes if not node.triton_up and node.phase is not Phase.DRAINED)
    yield from _by_server(down, "is down")
    if lost:
        yield f"no word from {_named(lost, 'node')}"
    drained = (fleet.ledger(node.id) for node in nodes if node.phase is Phase.DRAINED)
    copies = (copy for ledger in drained for copy in ledger.copies.values())
    if stranded := [copy.model for copy in copies if look(fleet, copy) == "leaving"]:
        yield f"a drain has stranded {_named(stranded, 'model')}"
    yield from _by_server((node for node in nodes if node.needs_restart), "needs a restart")
    if index.hung:
        yield f"no answers from a copy of {_named(index.hung, 'model')}"
    if troubled := [model for state in TROUBLE for model in index.by_state[state]]:
        yield f"trouble with {_named(troubled, 'model')}"


def _by_server(nodes: Iterable[Node], problem: str) -> Iterator[str]:
    ids = defaultdict(list)
    for node in nodes:
        ids[node.server_name].append(node.id)
    return (f"{server} {problem} on {_named(ids[server], 'node')}" for server in sorted(ids))


def _named(names: list[str], noun: str) -> str:
    return " and ".join(sorted(names)) if len(names) <= _NAMED else humanize.count(len(names), noun)
