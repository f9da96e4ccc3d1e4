"""The series that name a missing node and a late drain."""

import time
from types import SimpleNamespace

from mesh.fleet import key_of
from mesh.node.drain import Drain
from mesh.state import Memory, Node, Phase
from sidecar.ports.probes.troubles import Troubles
from sidecar.records.view import View


def named(troubles, name):
    [family] = (each for each in troubles.collect() if each.name == f"triton_mesh_{name}")
    return {next(iter(each.labels.values())): each.value for each in family.samples}


def test_a_node_whose_lease_ends_is_named():
    view, node = View(), Node("a", "", Memory())
    troubles = Troubles(view, SimpleNamespace(drain=Drain()), 100, 10)
    for record in (node, None):
        view.apply([(key_of(node), record)], time.time())
    assert named(troubles, "node_missing") == {"a": 1, "(other)": 0}


def test_a_drain_names_its_models_only_near_its_timeout_and_counts_those_past_20():
    models = tuple(f"m{number}" for number in range(40))
    departure = SimpleNamespace()
    troubles = Troubles(View(), departure, 10_000, 10)
    departure.drain = Drain(Phase.HANDING_OFF, time.monotonic() - 5000, waiting_for=models)
    assert named(troubles, "drain_late") == {"(other)": 0}
    departure.drain = Drain(Phase.HANDING_OFF, time.monotonic() - 8000, waiting_for=models)
    assert named(troubles, "drain_late") == dict.fromkeys(models[:20], 1) | {"(other)": 20}
