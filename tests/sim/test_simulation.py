from collections import Counter

from mesh.plan.draft import Act
from tests.sim.events import EVENTS
from tests.sim.run import run
from tests.sim.sources import Hostility
from tests.sim.traffic import Outcome

SEEDS = 120
MISHAPS = (
    "batch of plans",
    "broken connection",
    "bystander",
    "adopted copy",
    "copy is hung",
    "copy is limping",
    "copy is overdue",
    "damaged file",
    "engine past its deadline",
    "generation that ends after a move",
    "late probe",
    "leak that has spent its budget",
    "cache that is named",
    "leak that is moved",
    "leak that is renewed",
    "move that finds no copy",
    "move that is refused",
    "later step of a sequence",
    "load without its backend",
    "node at its limit",
    "repair of a store that is rewound",
    "repair of a store that is wiped",
    "request given up on",
    "request with a known key",
    "shadow request",
    "this node needs a new Triton",
    "Triton cannot unload a copy",
    "restart of a stuck Triton",
    "retry of a killer",
    "slow download",
    "clean exit",
    "copy unloaded unseen",
    "copy on a GPU other than the first",
    "copy sized by a measurement",
    "broken transfer",
    "files evicted",
    "files from a peer",
    "full queue",
    "hostile text",
    "model's process died",
    "stopping Triton",
    "conflict",
    "drain timeout",
    "failed load",
    "fenced commit",
    "rebalance",
    "rerouted request",
    "slow load",
    "source on one node",
)


def test_invariants_hold_through_every_kind_of_fault():
    seen = sum((run(seed).seen for seed in range(SEEDS)), Counter())

    expected = (*EVENTS, *MISHAPS, *Hostility, *Act, *(f"request {outcome}" for outcome in Outcome))
    assert [kind for kind in expected if not seen[kind]] == []


def test_a_seed_replays_exactly():
    assert run(7).transcript == run(7).transcript != run(8).transcript
