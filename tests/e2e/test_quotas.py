"""An owner's quota holds on real nodes, and does not hold up a drain."""

import pytest
from tritonclient.utils import InferenceServerException

from mesh.owners import Owner
from tests.support.harness import MIB


def test_an_owner_at_its_quota_evicts_its_own_is_refused_at_once_and_still_drains(take):
    mesh = take(2, "--memory=4Gi", "--max-wait=1h")
    mesh.apply_owners(Owner("capped", memory_bytes=500 * MIB))
    idle, pinned = (mesh.controlled(f"capped-{name}") for name in ("idle", "pinned"))
    fields = {"owner": "capped", "memory_bytes": 400 * MIB}
    mesh.deploy(idle.spec(copies=0, **fields))
    assert mesh.ask("capped-idle")

    mesh.deploy(pinned.spec(**fields))
    numbers = "400 MiB of memory, and capped has 100 MiB left of its memory quota of 500 MiB"
    idle.await_event("unloads", 1)
    with pytest.raises(InferenceServerException, match=f"capped-idle is blocked: .*{numbers}"):
        mesh.ask("capped-idle")

    [holder] = mesh.holders("capped-pinned")
    [peer] = mesh.others(holder)
    with mesh.traffic("capped-pinned", peer) as traffic:
        with holder.admin() as admin:
            admin.drain()
        pinned.await_event("unloads", 1)
        traffic.await_more()
    assert (traffic.failures, len(idle.journal("loads"))) == ([], 1)

    mesh.apply_owners(Owner("capped", memory_bytes=800 * MIB))
    mesh.await_state("capped-idle", "ready")
