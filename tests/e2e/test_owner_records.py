"""Owners' records are applied, listed, exported and deleted like models, and bind changes."""

import base64
import json
from dataclasses import replace

import pytest

from mesh.owners import unreadable
from sidecar.modelfile.writer import as_yaml
from tests.support import teams
from tests.support.harness import MIB, etcd_call
from triton_mesh import ErrorCode, MeshError, Owner
from triton_mesh.commands.local.process import wait_until

ADS = Owner("ads", 512 * MIB, max_priority=5, storage_keys=("ads-key",))
SECRET = Owner("secret", sources=("/",), private=True)


@pytest.fixture(scope="module")
def cluster(launch_shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    flags = teams.team_flags(folder, "ads", "secret", "fenced") + teams.claim_flags(
        folder, "shared"
    )
    mesh = launch_shared(1, "--memory=1Gi", *flags)
    mesh.claim = folder / "claims/models"
    node, source = mesh.nodes[0], str(mesh.controlled("m").write())
    mesh.model = lambda name, **more: {"name": name, "source": source, "copies": {"min": 0}} | more
    with (
        teams.client(node, teams.ADMIN_TOKEN) as mesh.root,
        teams.client(node, teams.token_of("ads")) as mesh.ads,
        teams.client(node, "") as mesh.anyone,
    ):
        yield mesh


@pytest.fixture
def mesh(cluster, monkeypatch):
    monkeypatch.setenv("TRITON_MESH_ADMIN_TOKEN", teams.ADMIN_TOKEN)
    cluster.root.apply([ADS, SECRET, cluster.model("hidden", owner="secret")])
    yield cluster
    empty(cluster)


def empty(mesh):
    for model in mesh.root.select():
        mesh.root.delete(model)
    for each in mesh.root.owners():
        mesh.root.delete_owner(each.owner.name, force=True)


def stored(mesh):
    return mesh.root.specs(), [each.owner for each in mesh.root.owners()]


def refusal(call, *arguments, **options):
    with pytest.raises(MeshError) as raised:
        call(*arguments, **options)
    return raised.value


def refused(call, *arguments, **options):
    error = refusal(call, *arguments, **options)
    assert error.code is ErrorCode.PERMISSION_DENIED, error
    return error.message


def test_the_commands_apply_list_and_delete_an_owner(mesh, tmp_path):
    documents = [mesh.model("m", owner="ads", copies=1, memory="100Mi"), mesh.model("n", owner="x")]
    documents.append({"kind": "Owner", "name": "ads", "memory": "200Mi", "max_priority": 5})
    (file := tmp_path / "ads.json").write_text(json.dumps(documents))
    planned = mesh.cli("apply", "-f", str(file), "--dry-run").stdout
    assert "owner ads would be changed: memory, storage_keys\n  memory: 512Mi -> 200Mi\n" in planned
    assert mesh.root.owners()[0].owner == ADS

    applied = mesh.cli("apply", "-f", str(file), "--wait").stdout
    assert applied.startswith("owner ads changed: memory, storage_keys\nm created\n")
    assert [" ".join(row.split()) for row in mesh.cli("owners").stdout.splitlines()[1:]] == [
        "ads 1 100 MiB of 200 MiB 0 B 5 1",
        "secret 1 0 B 0 B 0 1 private; sources /",
        "x 1 0 B 0 B 0 1 no record",
    ]
    assert json.loads(mesh.cli("owners", "--json").stdout)["owners"][0]["models"] == 1

    assert "use --force" in refusal(mesh.root.delete_owner, "secret").message
    assert "everybody can see" in mesh.cli("delete-owner", "secret", "--force").stdout
    assert refusal(mesh.root.delete_owner, "secret").code is ErrorCode.NOT_FOUND
    told = [event.reason for event in mesh.root.events() if event.act == "owner"]
    assert told[-2:] == [
        "the owner ads was changed: memory 512 MiB -> 200 MiB, storage_keys",
        "the owner secret was deleted",
    ]


def test_an_apply_that_is_refused_in_any_part_changes_nothing(mesh):
    before, raised = stored(mesh), replace(ADS, max_priority=9)
    for documents, options, words in (
        ([raised, mesh.model("m", memroy=1)], {}, "Did you mean memory"),
        ([raised, Owner("secret"), mesh.model("m")], {}, "alone with --force"),
        ([Owner("new", share=0), mesh.model("m")], {}, "out of range"),
        ([raised, mesh.model("m", owner="ads", priority=10)], {}, "which is 9"),
        ([raised, mesh.model("m"), raised], {}, "also defined"),
        ([Owner("new"), mesh.model("m", owner="new")], {"owner": "ci"}, "would give it to ci"),
        ([raised], {"owner": "secret", "prune": True}, "every model would be pruned"),
    ):
        assert words in refusal(mesh.root.apply, documents, **options).message
    assert stored(mesh) == before


def test_a_refusal_by_a_limit_is_not_recorded_against_unchanged_models(mesh):
    mesh.ads.apply(same := mesh.model("same"))
    refused(mesh.ads.apply, [same, mesh.model("greedy", priority=9)])
    wait_until(lambda: mesh.root.audit("greedy", refused=True).records)
    assert not mesh.root.audit("same", refused=True).records


def test_a_dry_run_judges_models_by_the_owners_beside_them(mesh):
    model = mesh.model("m", owner="ads", copies=1, memory="100Mi", priority=9)
    raised = replace(ADS, max_priority=9)
    assert not mesh.root.apply([raised, model], dry_run=True)[1].error
    tight = replace(raised, memory_bytes=50 * MIB)
    assert "50 MiB" in mesh.root.apply([tight, model], dry_run=True)[1].error


def test_a_new_model_that_does_not_name_the_owner_beside_it_gets_a_warning(mesh):
    assert "privacy of secret do not apply" in mesh.root.apply([SECRET, mesh.model("m")])[1].warning
    made = mesh.root.apply([SECRET, mesh.model("n"), mesh.model("o", owner="secret")])
    assert [change.warning for change in made] == ["", "", ""]


def test_an_owners_pipeline_may_repeat_its_record_and_prunes_no_owner(mesh):
    mesh.ads.apply(mesh.model("stale"))
    made = mesh.ads.apply([mesh.model("m"), ADS], prune=True, verify=True)
    assert [(each.owner, each.model, each.outcome) for each in made] == [
        ("ads", "", "unchanged"),
        ("", "m", "created"),
        ("", "stale", "deleted"),
    ]
    mesh.ads.apply([], prune=True)
    before = stored(mesh)
    assert (list(before[0]), before[1]) == (["hidden"], [ADS, SECRET])
    for owner in (replace(ADS, share=9), SECRET):
        error = refusal(mesh.ads.apply, [owner, mesh.model("n")], force=True)
        assert error.code is ErrorCode.PERMISSION_DENIED
    assert refusal(mesh.ads.delete_owner, "ads").code is ErrorCode.PERMISSION_DENIED
    assert refusal(mesh.anyone.apply, ADS).code is ErrorCode.PERMISSION_DENIED
    assert stored(mesh) == before


def test_others_see_no_private_owner_and_nobody_elses_keys(mesh):
    assert [(each.owner, each.is_partial) for each in mesh.ads.owners()] == [(ADS, False)]
    [other] = mesh.anyone.owners()
    assert (other.owner, other.is_partial) == (replace(ADS, storage_keys=()), True)
    for client, names in ((mesh.ads, ["ads"]), (mesh.anyone, [])):
        with pytest.warns(UserWarning, match="may be partial"):
            assert [each["name"] for each in client.export() if "kind" in each] == names


def test_an_export_restores_owners_and_a_model_that_is_over_every_later_limit(mesh, tmp_path):
    mesh.controlled("over").write(at=mesh.claim / "over")
    over = {"name": "over", "source": "over", "storage_key": "shared", "owner": "ads"}
    mesh.root.apply(
        [Owner("ads", max_priority=5, storage_keys=("shared",)), over | {"priority": 5}], wait=True
    )
    [made] = mesh.root.apply(tight := Owner("ads", 1, sources=("pvc://models/ads",)))
    assert "these limits are passed by over," in made.warning
    mesh.await_state("hidden", "idle")
    backup = mesh.root.export()
    (file := tmp_path / "backup.yaml").write_text(as_yaml(backup))
    empty(mesh)

    mesh.root.apply(tight)
    [marked] = (each for each in backup if each["name"] == "over")
    assert "priority 5 is above" in refused(mesh.ads.apply, [tight, marked])
    assert "priority 5 is above" in refused(mesh.root.apply, marked)
    empty(mesh)

    restore = mesh.cli("apply", "-f", str(file), "--wait")
    assert restore.returncode == 0, restore.stderr
    assert mesh.ask("over")
    assert mesh.root.export() == backup
    assert "storage key shared" in refused(mesh.ads.reload, "over")


def test_doctor_names_an_owner_with_no_token_and_a_record_that_is_corrupt(mesh):
    def check():
        return next(check for check in mesh.root.doctor() if check.name == "owners")

    assert "private models of secret are on paths or claims, which ads" in check().finding
    mesh.root.delete("hidden")
    assert (check().ok, check().remedy) == (True, "")
    assert "Check its name" in mesh.root.apply(Owner("new"))[0].warning
    assert check().finding == "this node has no token for new"

    key = base64.b64encode(b"/triton-mesh/default/owner/ads").decode()
    etcd_call(mesh.etcd, "kv/put", {"key": key, "value": "/w=="})
    wait_until(lambda: [each.owner.name for each in mesh.anyone.owners()] == ["new"])
    assert "ads cannot be read" in check().finding
    assert "is corrupt" in refusal(mesh.ads.apply, mesh.model("m")).message
    assert "--force" in refusal(mesh.root.apply, ADS).message
    with pytest.warns(UserWarning, match="private, with no memory"):
        assert mesh.root.export()[0] == {
            "kind": "Owner",
            "name": "ads",
            "memory": 0,
            "private": True,
        }
    assert mesh.root.apply(unreadable("ads"), force=True)[0].outcome == "changed"
    mesh.root.apply([ADS, mesh.model("m", owner="ads")])
    assert mesh.root.owners()[0].owner == ADS


def test_a_new_model_is_refused_before_it_is_stored(mesh):
    owner = Owner("fenced", storage_keys=("shared",))
    for folder in ("own", "other"):
        mesh.controlled(f"fenced-{folder}").write(at=mesh.claim / folder / "fenced-model")
    own = {"name": "fenced-model", "source": "own/fenced-model", "storage_key": "shared"}
    own |= {"owner": "fenced", "copies": {"min": 0}}
    other, node = own | {"source": "other/fenced-model"}, mesh.nodes[0]
    with teams.client(node, teams.token_of("fenced")) as team:
        assert "priority 1 is above" in refused(team.apply, own | {"priority": 1})
        assert "(fenced and the default keys)" in refused(team.apply, own)
        assert "storage key shared is not" in refused(team.survey, "own", storage_key="shared")
        assert mesh.root.apply(own | {"priority": 1}, dry_run=True)  # No record binds the admin.

        mesh.root.apply(high := mesh.model("high", owner="fenced", priority=1))
        assert "while it has no record" in refused(team.apply, high | {"copies": 2})

        mesh.apply_owners(owner := replace(owner, sources=("pvc://models/own",)))
        for api in (team, mesh.root):
            for dry_run in (False, True):
                said = refused(api.apply, [own | {"name": "fenced-too"}, other], dry_run=dry_run)
                assert "other/fenced-model is outside the sources of the owner fenced" in said
        assert "outside the sources" in refused(team.survey, "other", storage_key="shared")
        assert len(team.survey("own", storage_key="shared").models) == 1
        wider = replace(owner, sources=())
        assert not any(change.error for change in mesh.root.apply([wider, other], dry_run=True))
        assert "only the admin" in refused(team.apply, [wider, other], dry_run=True)
        assert not team.select("fenced-*")

        # Only a node that reads the files can see a link.
        (mesh.claim / "own/fenced-model/link").symlink_to(mesh.claim / "other")
        assert "link that leads outside" in team.apply(own, dry_run=True)[0].error
        team.apply(own)
        mesh.await_status("fenced-model", lambda it: "link that leads outside" in it.reason)


def test_edited_files_reach_no_model_that_is_over_a_limit(mesh):
    helper, user = mesh.controlled("edited-helper"), mesh.controlled("edited-user")
    common = {"storage_key": "shared", "owner": "edited", "copies": {"min": 0}}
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
