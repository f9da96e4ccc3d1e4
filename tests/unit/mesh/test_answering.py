"""The revision that is shown as serving is the one that the next call gets."""

import pytest

from mesh.changes import answering, in_play, role_of
from tests.unit.mesh.stage import Stage


def roles(stage):
    return [role_of(stage.fleet, "m", revision.id) for revision in in_play(stage.fleet, "m")]


@pytest.mark.parametrize("sources", [["v1", "v2"], ["v1", "v2", "v3"], ["v1", "v2", "v1"]])
def test_an_idle_model_shows_the_revision_that_a_call_then_loads(sources):
    stage = Stage("a")
    for source in sources:
        stage.apply("m", source, min_copies=0)
    promised = answering(stage.fleet, "m")
    assert promised.recipe.source == sources[-1]
    assert roles(stage) == ["serving"]
    stage.wait_for("m")
    stage.finish("m")
    assert [copy.revision for copy in stage.fleet.copies("m")] == [promised.id]


def test_an_idle_models_old_revision_still_answers_beside_a_canary():
    stage = Stage("a", "b")
    stage.apply("m", "v1", min_copies=0)
    stage.apply("m", "v2", canary_percent=10)
    assert answering(stage.fleet, "m").recipe.source == "v1"
    assert roles(stage) == ["serving", "canary"]
