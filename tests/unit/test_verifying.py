"""What a wait for verdicts makes of the statuses that it is sent."""

import asyncio

import pytest

from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.records.codec import read
from triton_mesh import ErrorCode, MeshError, Statuses
from triton_mesh._verifying import Verifier

HELD = {"state": "updating", "canary_held": True}


class Following:
    def __init__(self, *models):
        self.warmed = []
        self.verifier = Verifier(dict.fromkeys(models or ["m"], 2), True, None, self._warm)

    async def _warm(self, *models):
        self.warmed += models

    def sees(self, result, name="m", generation=2, revision="r2", state="ready", **fields):
        """Returns whether the wait is over."""
        verdict = {"model": name, "generation": generation, "revision": revision}
        verdict |= {"result": result, "reason": f"it is {result}"}
        verdict |= {} if result == "unjudged" or not revision else {"new": {"revision": revision}}
        report = pb.ModelReport(
            name=name, state=state, target_revision=revision, verdict=verdict, **fields
        )
        self.verifier.note(read(Statuses, pb.StatusResponse(models=[report])))
        asyncio.run(self.verifier.act())
        return not self.verifier.pending

    def error(self):
        with pytest.raises(MeshError) as raised:
            self.verifier.outcome()
        return raised.value


def test_a_held_canary_is_waited_for_until_it_passes_and_a_timeout_has_its_figures():
    wait = Following()
    assert not wait.sees("pending", **HELD)
    assert wait.verifier.timed_out(5).message.endswith("m: it is pending")
    assert wait.sees("passed", **HELD)
    assert wait.verifier.outcome()[0].verdict.result == "passed"


def test_with_no_canary_it_takes_both_a_pass_and_the_takeover():
    wait = Following()
    assert not wait.sees("passed", state="updating") and not wait.sees("pending")
    assert wait.sees("passed")


def test_a_failure_ends_the_wait_once_the_old_revision_serves_and_other_models_have_theirs():
    wait = Following("m", "n")
    assert not wait.sees("failed", state="updating")
    assert not wait.sees("failed", state="failed", reason="30% failed")
    assert wait.sees("passed", name="n", **HELD)
    error = wait.error()
    assert (error.code, error.message) == (ErrorCode.MODEL_FAILED, "m is failed: 30% failed")
    assert [status.verdict.result for status in error.models] == ["failed", "passed"]


@pytest.mark.parametrize(
    ("result", "revision"), [("passed", "r3"), ("pending", ""), ("unjudged", "r2")]
)
def test_the_verdict_of_a_newer_spec_is_never_taken_for_its_own(result, revision):
    wait = Following()
    wait.sees("pending", **HELD)
    assert wait.sees(result, generation=3, revision=revision)
    assert wait.error().code is ErrorCode.CONFLICT and "r2 has no verdict" in wait.error().message


def test_a_newer_spec_that_leaves_the_revision_on_trial_does_not_end_the_wait():
    wait = Following()
    assert not wait.sees("pending", **HELD) and not wait.sees("pending", generation=3, **HELD)
    assert wait.sees("passed", generation=3, **HELD) and wait.verifier.outcome()


def test_a_watch_that_ends_with_no_verdict_fails_only_the_wait_that_it_ended_under():
    wait, later = Following(), Following()
    assert not wait.sees("pending") and wait.sees("expired")
    assert wait.error().message == "m: it is expired"
    assert later.sees("expired") and later.verifier.outcome()


def test_a_canary_that_nothing_judges_does_not_pass():
    wait = Following()
    assert wait.sees("unjudged", **HELD) and wait.error().message == "m: it is unjudged"


def test_only_an_idle_model_with_something_to_show_is_loaded_and_only_once():
    wait = Following("m", "settled")
    wait.sees("unjudged", name="settled", state="idle")
    assert not wait.sees("pending", state="idle") and not wait.sees("pending", state="idle")
    assert wait.warmed == ["m"]
