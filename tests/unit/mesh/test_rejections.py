"""A revision that was rolled back stays out, and an export restores the one that was serving."""

from dataclasses import replace

import pytest

from mesh import changes, rejections
from mesh import spec as specs
from mesh.changes import canary_held
from mesh.export import exported
from mesh.spec import Manager
from mesh.state import ModelState
from tests.unit.mesh.stage import Stage
from tests.unit.mesh.test_canary import LIMITS, held, report


def fail_canary(stage):
    report(stage, old=(100, 0, 0), new=(100, 30, 0))
    assert stage.status("m").rolled_back


@pytest.fixture
def stage():
    stage = held(canary_percent=50, limits=LIMITS)
    fail_canary(stage)
    return stage


def edit(stage, change):
    stage.put(change(stage.fleet.specs["m"]))


def export(stage):
    return exported(stage.fleet.specs["m"], stage.status("m"))


def reapplied(stage, asked):
    return changes.applied(stage.fleet.specs["m"], stage.status("m"), asked, uid="")


def by_the_old_source(stage):
    stage.apply("m", source="m")
    edit(stage, specs.retried)  # It is for the files that serve, and lifts nothing.
    stage.apply("m", source="v2")


def by_another_name(stage):
    stage.sources["copy"] = stage.sources["v2"]
    stage.apply("m", source="copy")


def by_a_rollback(stage):
    back = stage.status("m").serving
    edit(stage, lambda spec: specs.rolled_back(spec, back.recipe, back.id))
    stage.apply("m", source="v2")


def by_unload_and_load(stage):
    edit(stage, changes.unloaded)
    edit(stage, lambda spec: changes.loaded(spec, ModelState.FAILED, files_changed=False))
    assert stage.state("m").startswith("updating") and stage.state("m").endswith("r1 is loading")
    stage.finish("m")


def after_an_earlier_releases_planner(stage):
    stage.fleet.statuses["m"] = replace(stage.status("m"), rejected=())
    stage.apply("m", canary_percent=0)


ROADS = {
    "a label": lambda stage: stage.apply("m", labels=("team=ads",)),
    "no canary and no limits": lambda stage: stage.apply("m", canary_percent=0, limits=None),
    "a shadow": lambda stage: stage.apply("m", canary_percent=0, shadow_percent=10),
    "a controller": lambda stage: stage.apply("m", manager=Manager("Predictor a/m")),
    "a reload": lambda stage: edit(stage, specs.reloaded),
    "the old source": by_the_old_source,
    "another name": by_another_name,
    "a rollback": by_a_rollback,
    "unload and load": by_unload_and_load,
    "an upgrade": after_an_earlier_releases_planner,
}


@pytest.mark.parametrize("road", ROADS)
def test_only_a_retry_brings_the_same_files_back(stage, road):
    ROADS[road](stage)
    stage.new_planner()
    stage.elapse(3600)
    assert {stage.plain(copy.revision) for copy in stage.fleet.copies("m")} == {"r1"}
    assert stage.state("m").startswith("failed: ")
    assert "30% of its 100 requests failed" in changes.rejection(stage.fleet, "m")

    edit(stage, specs.retried)
    stage.finish("m")
    assert not stage.status("m").failure
    assert stage.status("m").target.id in {copy.revision for copy in stage.fleet.copies("m")}


def test_a_new_retry_annotation_is_a_retry_and_its_removal_is_not(stage):
    stage.apply("m", manager=Manager("Predictor a/m", retry="of long ago"))
    assert stage.status("m").rolled_back  # The object has only taken the model over.
    stage.apply("m", manager=Manager("Predictor a/m", retry="1"))
    stage.finish("m")
    assert canary_held(stage.fleet, "m")  # The earlier trial's figures are not held against it.
    fail_canary(stage)
    stage.apply("m", manager=Manager("Predictor a/m"))
    assert stage.status("m").rolled_back


@pytest.mark.parametrize(
    "change",
    [
        {"gpus": 0},
        {"helpers": ("tokenizer",)},
        {"chat_template": "other.jinja"},
        {"response_template": "hermes"},
    ],
    ids=str,
)
def test_the_same_files_get_a_trial_if_they_would_run_differently(stage, change):
    edit(stage, lambda spec: specs.revised(replace(spec, recipe=replace(spec.recipe, **change))))
    stage.finish("m")
    assert canary_held(stage.fleet, "m")


@pytest.mark.parametrize("change", [specs.revised, specs.reloaded, specs.retried])
def test_files_that_are_fixed_in_place_get_a_trial_and_the_earlier_ones_stay_out(stage, change):
    bad = stage.sources["v2"]
    stage.upload("v2")
    edit(stage, change)
    stage.finish("m")
    assert canary_held(stage.fleet, "m")
    stage.sources["v2"] = bad
    edit(stage, specs.reloaded)
    assert stage.status("m").rolled_back


def test_a_rolled_back_reload_of_the_serving_files_bars_no_other():
    stage = Stage("a", "b", "c")
    stage.serve("m", copies=2, canary_percent=50, limits=LIMITS)
    edit(stage, specs.reloaded)
    stage.finish("m")
    fail_canary(stage)
    assert export(stage).warning == ""
    edit(stage, specs.reloaded)
    stage.finish("m")
    assert canary_held(stage.fleet, "m")


def test_only_the_latest_rejections_are_remembered(stage):
    for number in range(rejections.REMEMBERED):
        stage.apply("m", source=f"try-{number}")
        stage.finish("m")
        fail_canary(stage)
    sources = [each.source for each in stage.status("m").rejected]
    assert sources == [f"try-{number}" for number in range(rejections.REMEMBERED)]


def test_an_export_of_a_rolled_back_model_names_the_serving_revision_and_loads_nothing(stage):
    edit(stage, specs.reloaded)
    spec, note, warning = export(stage)
    assert (spec.recipe.source, spec.under_way, spec.rejected, warning) == ("m", "", (), "")
    assert "has not taken over" in note
    stage.put(reapplied(stage, spec))
    assert stage.status("m").proven and stage.plain(stage.status("m").target.id) == "r1"


def test_an_export_leaves_a_canary_alone_only_while_it_is_under_way():
    stage = held(canary_percent=50, limits=LIMITS)
    spec = export(stage).spec
    assert (spec.recipe.source, spec.under_way) == ("m", "v2")
    assert reapplied(stage, spec) is stage.fleet.specs["m"]
    assert reapplied(stage, replace(spec, under_way="")).recipe.source == "m"
    assert specs.applied(None, spec, uid="").under_way == ""
    fail_canary(stage)
    assert reapplied(stage, spec).recipe.source == "m"


def test_an_export_leaves_out_the_size_and_the_labels_that_block_a_new_revision():
    stage = Stage("a", "b")
    stage.serve("m")
    served = export(stage).spec
    stage.apply("m", source="v2", memory_bytes=2**40, node_labels=("gpu=none",))
    assert stage.state("m").startswith("blocked")
    spec = export(stage).spec
    assert spec == replace(served, under_way="v2", generation=2)
    assert reapplied(stage, spec) is stage.fleet.specs["m"]


def test_an_idle_model_is_exported_with_the_revision_that_would_answer():
    stage = Stage("a")
    stage.apply("m", min_copies=0)
    stage.apply("m", source="v2")
    assert export(stage).spec.recipe.source == "v2"
    stage.apply("m", canary_percent=10)
    assert export(stage).spec.recipe.source == "m"


def test_files_edited_in_place_are_warned_of_and_refused_once_they_are_rejected():
    stage = Stage("a", "b", "c")
    stage.serve("m", copies=2, canary_percent=50, limits=LIMITS)
    stage.upload("m")
    edit(stage, specs.reloaded)
    stage.finish("m")
    assert "no longer those of revision" in export(stage).warning
    fail_canary(stage)
    by_hand = stage.status("m").serving
    edit(stage, lambda spec: specs.rolled_back(spec, by_hand.recipe, by_hand.id))
    backup = export(stage)
    assert "were rolled back" in backup.warning

    empty = Stage("a", "b")
    empty.sources = stage.sources
    empty.put(specs.applied(None, backup.spec, uid="restored"))
    empty.wait_for("m")
    empty.elapse(3600)
    assert empty.loads == [] and "rolled back before the spec was exported" in empty.state("m")
    assert export(empty).spec.rejected == backup.spec.rejected
    edit(empty, specs.retried)
    assert empty.loading("m") and export(empty).spec.rejected == ()


def settle(stage):
    for _ in range(4):
        if stage.loading("m"):
            stage.finish("m")
        stage.elapse(5)


def test_files_that_have_served_are_not_rejected_for_a_reload_of_them_that_was():
    stage = Stage("a", "b", "c")
    stage.serve("m", copies=2, canary_percent=50, limits=LIMITS)
    edit(stage, specs.reloaded)
    stage.finish("m")
    fail_canary(stage)
    stage.apply("m", source="v3", canary_percent=0)
    settle(stage)
    status = stage.status("m")
    assert (status.proven, status.previous.recipe.source) == (True, "m")
    assert rejections.of(status, status.previous) is None


def test_a_retry_that_an_earlier_releases_planner_has_spent_lifts_nothing_later(stage):
    edit(stage, specs.retried)
    stage.finish("m")
    fail_canary(stage)
    stage.fleet.statuses["m"] = replace(stage.status("m"), last_retry=0, rejected=())
    stage.apply("m", canary_percent=0, limits=None)
    settle(stage)
    assert stage.status("m").rolled_back
    assert {stage.plain(copy.revision) for copy in stage.fleet.copies("m")} == {"r1"}
