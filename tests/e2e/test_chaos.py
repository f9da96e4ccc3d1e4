"""The short form of benchmarks/chaos.py. The faults left out have tests of their own."""

from sidecar.local import tools
from tests.support import chaos
from tests.support.harness import needing


def test_no_request_fails_and_the_fleet_converges_after_each_fault(tmp_path):
    needing(tools.etcd)
    needing(tools.triton)
    kinds = [
        "freeze the planner",
        "kill a Triton",
        "kill an etcd member",
        "cut a node off from etcd",
    ]
    with chaos.arena(tmp_path, seed=5, outage_s=15, transport="mixed") as arena:
        outcomes = chaos.run(arena, kinds)
    assert {kind: outcome.failures for kind, outcome in outcomes.items()} == {k: [] for k in kinds}
    assert all(outcome.requests for outcome in outcomes.values())
