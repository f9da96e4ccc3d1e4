"""An owner's priority, sources and storage keys hold on every way in which a model is changed."""

import json
from dataclasses import replace

import pytest
from tritonclient.utils import InferenceServerException

from mesh.owners import Owner
from mesh.spec import Recipe
from tests.support.teams import ADMIN_TOKEN, client, team_flags, token_of
from triton_mesh import ErrorCode, MeshError
from triton_mesh.commands.local import traffic


def start(take, folder, nodes, owner):
    """The keys `shared` and `theirs` both name the claim that holds every model's files."""
    (keys := folder / "keys").mkdir()
    for key in ("shared", "theirs"):
        (keys / key).write_text(json.dumps({"type": "pvc", "name": "models"}))
    flags = f"--storage-config={keys}", f"--pvc-dir={folder}/claims"
    mesh = take(nodes, *flags, *team_flags(folder, owner))
    mesh.claim = folder / "claims" / "models"
    return mesh


def refused(call, *arguments, **options):
    with pytest.raises(MeshError) as raised:
        call(*arguments, **options)
    assert raised.value.code is ErrorCode.PERMISSION_DENIED, raised.value
    return raised.value.message


def test_a_new_model_is_refused_before_it_is_stored(take, tmp_path):
    mesh, owner = start(take, tmp_path, 1, "fenced"), Owner("fenced", storage_keys=("shared",))
    for folder in ("own", "other"):
        mesh.controlled(f"fenced-{folder}").write(at=mesh.claim / folder / "fenced-model")
    labels = dict([mesh.label.split("=")])
    own = {"name": "fenced-model", "source": "own/fenced-model", "storage_key": "shared"}
    own |= {"owner": "fenced", "node_labels": labels, "copies": {"min": 0}}
    other, node = own | {"source": "other/fenced-model"}, mesh.nodes[0]
    with client(node, token_of("fenced")) as team, client(node, ADMIN_TOKEN) as admin:
        assert "priority 1 is above" in refused(team.apply, own | {"priority": 1})
        assert "(fenced and the default keys)" in refused(team.apply, own)
        assert "storage key shared is not" in refused(team.survey, "own", storage_key="shared")
        assert admin.apply(own | {"priority": 1}, dry_run=True)  # No record binds the admin.

        mesh.apply_owners(owner := replace(owner, sources=("pvc://models/own",)))
        for api in (team, admin):
            for dry_run in (False, True):
                said = refused(api.apply, [own | {"name": "fenced-too"}, other], dry_run=dry_run)
                assert "other/fenced-model is outside the sources of the owner fenced" in said
        assert "outside the sources" in refused(team.survey, "other", storage_key="shared")
        assert len(team.survey("own", storage_key="shared").models) == 1
        wider = replace(owner, sources=())
        assert not any(change.error for change in admin.apply([wider, other], dry_run=True))
        assert "only the admin" in refused(team.apply, [wider, other], dry_run=True)
        assert not team.select("fenced-*")

        # Only a node that reads the files can see a link.
        (mesh.claim / "own/fenced-model/link").symlink_to(mesh.claim / "other")
        assert "link that leads outside" in team.apply(own, dry_run=True)[0].error
        team.apply(own)
        mesh.await_status("fenced-model", lambda it: "link that leads outside" in it.reason)


def test_a_model_over_a_later_limit_scales_and_moves_but_gets_no_new_files(take, tmp_path):
    mesh = start(take, tmp_path, 2, "lowered")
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


def test_edited_files_reach_no_model_that_is_over_a_limit(take, tmp_path):
    mesh = start(take, tmp_path, 1, "edited")
    helper, user = mesh.controlled("edited-helper"), mesh.controlled("edited-user")
    common = {"storage_key": "shared", "owner": "edited", "copies": {"min": 0}}
    common["node_labels"] = dict([mesh.label.split("=")])
    models = [{"name": each.name, "source": each.name, **common} for each in (helper, user)]
    models[1]["helpers"] = [helper.name]
    for each in (helper, user):
        each.write(at=mesh.claim / each.name)
    mesh.admin("apply", models, wait=True)
    owner = Owner("edited", sources=(f"pvc://models/{helper.name}",), storage_keys=("shared",))
    mesh.apply_owners(owner)
    assert {change.outcome for change in mesh.admin("apply", models, reload=True)} == {"unchanged"}

    helper.write("v2", at=mesh.claim / helper.name)
    assert f"{user.name} is outside" in refused(mesh.admin, "apply", models, reload=True)
    assert user.name not in mesh.admin("reload", helper.name)
    mesh.apply_owners(replace(owner, sources=()))
    assert user.name in mesh.admin("reload", helper.name)
