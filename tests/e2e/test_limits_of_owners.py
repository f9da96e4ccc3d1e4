"""A model that is over a later limit of its owner's keeps what it has, and gets no more."""

from dataclasses import replace

import pytest
from tritonclient.utils import InferenceServerException

from mesh.owners import Owner
from mesh.spec import Recipe
from tests.support.teams import claim_flags, client, team_flags, token_of
from triton_mesh import ErrorCode, MeshError
from triton_mesh.commands.local import traffic


def refused(call, *arguments, **options):
    with pytest.raises(MeshError) as raised:
        call(*arguments, **options)
    assert raised.value.code is ErrorCode.PERMISSION_DENIED, raised.value
    return raised.value.message


def test_a_model_over_a_later_limit_scales_and_moves_but_gets_no_new_files(take, tmp_path):
    mesh = take(2, *claim_flags(tmp_path, "theirs"), *team_flags(tmp_path, "lowered"))
    mesh.claim = tmp_path / "claims/models"
    model, name = mesh.controlled("lowered-model"), "lowered-model"
    for label in ("v1", "v2"):
        model.write(label, at=mesh.claim / label)
        spec = replace(model.spec(), recipe=Recipe(label, "theirs"), owner="lowered", priority=5)
        mesh.deploy(spec)
    revision = mesh.status(name).target_revision
    owner = Owner("lowered", sources=("pvc://models/own",), storage_keys=("theirs",))
    mesh.apply_owners(owner, Owner("lowered-heir", max_priority=5, sources=owner.sources))
    model.write("edited", at=mesh.claim / "v2")

    [holder] = mesh.holders(name)
    [other] = mesh.others(holder)
    with client(other, token_of("lowered")) as team, traffic.client(other.address) as stock:
        [change] = team.store([mesh.placed(spec)])
        assert change.outcome == "unchanged" and "priority 5 is above" in change.warning
        team.store([mesh.placed(replace(spec, max_copies=2))])
        assert "models/v2 is outside" in refused(team.reload, name)
        twin = mesh.placed(replace(spec, name="lowered-twin", priority=0))  # Its files are cached.
        assert "models/v2 is outside" in refused(team.store, [twin])
        assert "models/v1 is outside" in refused(team.rollback, name)
        with pytest.raises(InferenceServerException, match="outside the sources"):
            stock.load_model(name, headers={"authorization": f"Bearer {token_of('lowered')}"})
    assert "of the owner lowered-heir" in refused(mesh.apply, replace(spec, owner="lowered-heir"))

    assert holder.stop() == 0
    assert mesh.ask(name, other)
    assert mesh.status(name).target_revision == revision
    assert model.journal("loads")[-1] == f"{other.name} v2"
