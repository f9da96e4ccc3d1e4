from mesh.fleet import Key, Kind
from mesh.owners import ANYONE
from mesh.spec import Recipe, Spec
from mesh.traffic.causes import Cause
from sidecar.front.counting import Failures, RequestCounter
from sidecar.records.view import View

NAMES = [f"m{number}" for number in range(500)]


class Counted:
    def __init__(self):
        self.view = View()
        self.counter = RequestCounter(self.view)

    def call(self, *models):
        self.view.apply([(Key(Kind.SPEC, m), Spec(m, Recipe(m))) for m in models], 0)
        for model in models:
            self.counter.count("ModelInfer", party := (ANYONE, model, ""), "OK", 0.0)
            self.counter.settle(party)

    def delete(self, *models):
        self.view.apply([(Key(Kind.SPEC, model), None) for model in models], 0)

    def labels(self):
        samples = (sample for family in self.counter.collect() for sample in family.samples)
        return {sample.labels["model"] for sample in samples if "outcome" in sample.labels}


def test_past_500_models_the_rest_share_a_label():
    counted = Counted()
    counted.call(*NAMES, "one more", "another")
    assert counted.labels() == {*NAMES, "(other)"}


def test_deleted_models_keep_their_labels_only_until_a_new_one_needs_one():
    counted = Counted()
    counted.call(*NAMES, "one more")
    counted.delete(*NAMES)
    counted.call(NAMES[0])
    assert counted.labels() == {*NAMES, "(other)"}
    counted.call("new")
    assert counted.labels() == {*NAMES, "(other)", "new"} - {NAMES[1]}


def test_the_models_that_fail_now_are_named_however_many_have_failed_before():
    failures = Failures()

    def named(cause, now):
        samples = failures.family(now).samples
        return {s.labels["model"]: s.value for s in samples if s.labels["cause"] == cause}

    for model in NAMES:
        failures.count(model, Cause.CALLER, 0)
    for model in NAMES:
        failures.count(model, Cause.PLATFORM, 0)
    assert named(Cause.PLATFORM, 0) == dict.fromkeys(NAMES[:50], 1) | {"(other)": 450}
    failures.count(NAMES[0], Cause.PLATFORM, 1000)
    assert named(Cause.PLATFORM, 1000) == {NAMES[0]: 2, "(other)": 450}
    failures.count("new", Cause.PLATFORM, 1000)
    assert "new" in named(Cause.PLATFORM, 1000)
