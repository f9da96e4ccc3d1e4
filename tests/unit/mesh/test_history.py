"""Returning to earlier revisions, and applying again what a rollback has left."""

from dataclasses import replace

from mesh import changes, files, rollbacks
from mesh import spec as specs
from mesh.state import Part
from tests.unit.mesh.stage import START, Stage
from tests.unit.mesh.test_canary import LIMITS, held
from tests.unit.mesh.test_verdicts import report, settle


def released(count, **part):
    stage = Stage("a", "b")
    for number in range(1, count + 1):
        parts = (Part("main", commit=f"c{number}", signature="[]", **part),)
        stage.serve("m", source=f"v{number}", parts=parts)
        stage.elapse(60)
    return stage


def past(stage):
    return [each.recipe.source for each in stage.status("m").past]


def roll_back(stage, to=""):
    back, undone = (
        rollbacks.decide(stage.fleet, "m", to).revision,
        rollbacks.undone_by(stage.fleet, "m"),
    )
    stage.put(specs.rolled_back(stage.fleet.specs["m"], back.recipe, back.id, undone))


def warning(stage, source, digest=""):
    before, status = stage.fleet.specs["m"], stage.status("m")
    asked = replace(before, recipe=specs.Recipe(source))
    after = changes.applied(before, status, asked, uid="")
    after = changes.refreshed(after, status, digest) if digest else after
    return stage.plain(rollbacks.undoing(before, after, digest))


def test_the_last_five_revisions_are_kept_and_each_is_returned_to_at_its_pin():
    stage = released(8)
    assert past(stage) == ["v7", "v6", "v5", "v4", "v3"]
    oldest = stage.status("m").past[-1]
    assert (oldest.took_over_at, oldest.parts[0].signature) == (START + 120, "")
    assert "can go back to r7 or r6" in stage.plain(rollbacks.decide(stage.fleet, "m", "x").reason)

    stage.upload("v3")  # Its tag has moved on.
    roll_back(stage, oldest.id)
    assert files.commit_to_keep(stage.fleet, "m", oldest.digest) == "c3"
    settle(stage)
    assert (stage.status("m").current.id, stage.state("m")) == (oldest.id, "ready")
    assert past(stage) == ["v8", "v7", "v6", "v5", "v4"]
    assert rollbacks.decide(stage.fleet, "m", oldest.id) is None


def test_a_model_with_very_many_adapters_keeps_fewer():
    assert past(released(6, adapters=tuple(map(str, range(600))))) == ["v5", "v4"]


def test_a_planner_of_the_last_release_is_not_asked_for_a_revision_that_it_does_not_know():
    stage = released(3)
    stage.join("old", sets_up_engines=False)
    previous, earlier = stage.status("m").past
    assert rollbacks.decide(stage.fleet, "m", previous.id).revision == previous
    assert "old runs a release without" in rollbacks.decide(stage.fleet, "m", earlier.id).reason


def test_applying_what_a_rollback_has_left_says_so_until_the_source_changes():
    stage = released(2)
    roll_back(stage)
    settle(stage)
    stage.apply("m", labels=("a=b",))
    assert warning(stage, "v2") == "this undoes a rollback, which took it off revision r2 from v2"
    assert warning(stage, "v1") == warning(stage, "v3") == ""
    stage.serve("m", source="v3")
    assert warning(stage, "v2") == ""


def test_files_that_were_edited_in_place_undo_a_rollback_only_if_they_are_the_same():
    stage = released(1)
    stage.upload("v1")
    stage.put(specs.reloaded(stage.fleet.specs["m"]))
    settle(stage)
    roll_back(stage)
    settle(stage)
    assert "undoes a rollback" in warning(stage, "v1", digest=stage.sources["v1"][0])
    assert warning(stage, "v1") == warning(stage, "v1", digest="fixed") == ""


def test_giving_up_a_rejected_revision_leaves_nothing_to_undo():
    stage = held(canary_percent=50, limits=LIMITS)
    report(stage, new=(50, 50))
    roll_back(stage)
    assert warning(stage, "v2") == ""


def test_a_reload_of_files_that_were_put_back_ends_the_rollout_and_loads_nothing():
    stage = Stage("a", "b")
    stage.serve("m", canary_percent=10)
    served = stage.sources["m"]
    stage.upload("m")
    stage.put(specs.reloaded(stage.fleet.specs["m"]))
    settle(stage)
    stage.sources["m"], loads = served, len(stage.loads)
    stage.put(changes.refreshed(stage.fleet.specs["m"], stage.status("m"), served[0]))
    assert (stage.state("m"), len(stage.loads)) == ("ready", loads)
