"""Who repairs a store that has lost records, and with what.

A node that finds etcd wiped, or restored from a snapshot, keeps the specs and statuses that it
last saw and says how recent they are. The node with the most recent becomes the planner, and
writes them back before it plans anything.
"""

from collections.abc import Mapping

from mesh.fleet import Fleet, Key, Kind, Record
from mesh.state import Node, Phase


def may_lead(fleet: Fleet, node: Node) -> bool:
    present = (other for other in fleet.nodes.values() if other.phase is not Phase.GONE)
    return all(other.remembers <= node.remembers for other in present)


def repairs(fleet: Fleet, stored: Mapping[Key, int], wiped: bool) -> dict[Key, Record | None]:
    """What to write. `fleet` has the remembered records, and `stored` the keys that are there.

    A spec in a wiped store was applied since, and stands. What a restored one holds is older.
    """
    writes: dict[Key, Record | None] = {}
    if not wiped:
        writes = {key: None for key in stored if key.kind in (Kind.SPEC, Kind.STATUS)}
    for kind, records in ((Kind.SPEC, fleet.specs), (Kind.STATUS, fleet.statuses)):
        for model, record in records.items():
            if not (wiped and Key(Kind.SPEC, model) in stored and Key(kind, model) in stored):
                writes[Key(kind, model)] = record
    return writes
