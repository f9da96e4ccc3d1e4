import gc
import weakref

import pytest

from sidecar.base import runtime


class Cycle:
    def __init__(self):
        self.itself = self


def is_frozen(thing):
    return not any(other is thing for other in gc.get_objects())


@pytest.fixture
def freezer(monkeypatch):
    monkeypatch.setattr(runtime, "_FREEZE_EVERY_RECORDS", 3)
    monkeypatch.setattr(runtime, "_THAW_EVERY_FREEZES", 3)
    yield runtime.Freezer()
    gc.unfreeze()


def test_records_that_replace_frozen_ones_are_frozen_in_their_turn(freezer):
    freezer.note("abc")
    replacement = Cycle()
    freezer.note("ab")
    assert not is_frozen(replacement)
    freezer.note("c")
    assert is_frozen(replacement)


def test_a_few_records_that_keep_changing_cause_no_freeze(freezer):
    record = Cycle()
    freezer.note("ab" * 100)
    assert not is_frozen(record)


def test_a_cycle_caught_by_a_freeze_is_collected_in_the_end(freezer):
    call = Cycle()
    alive = weakref.ref(call)
    freezer.note("abc")
    del call
    freezer.note("abc")
    assert alive()
    freezer.note("abc")
    assert not alive()
