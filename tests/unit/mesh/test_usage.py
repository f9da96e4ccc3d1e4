from dataclasses import replace

import pytest

from mesh.state import Usage
from mesh.usage import WRITES_PER_TICK, worth_writing

BUSY = Usage("m", "a", concurrency=8, busy=True, last_used_at=100)
IDLE = Usage("m", "a", last_used_at=100)


@pytest.mark.parametrize(
    ("written", "change", "expected"),
    [
        (BUSY, {}, False),
        (BUSY, {"concurrency": 9, "last_used_at": 101}, False),
        (BUSY, {"concurrency": 10}, True),
        (BUSY, {"last_used_at": 105}, True),
        (BUSY, {"busy": False}, True),
        (BUSY, {"waiting": True}, True),
        (IDLE, {}, False),
        (IDLE, {"last_used_at": 101}, True),
        (replace(IDLE, concurrency=0.2), {"concurrency": 0}, True),
    ],
)
def test_only_a_change_that_tells_something_is_written(written, change, expected):
    measured = replace(written, **change)

    assert worth_writing([measured], {"m": written}) == ([measured] if expected else [])


def test_writes_are_bounded_and_waiting_callers_go_first():
    measured = [replace(BUSY, model=f"m{index}") for index in range(1000)]
    measured.append(Usage("cold", "a", waiting=True))
    chosen = worth_writing(measured, {})

    assert (len(chosen), chosen[0].model) == (WRITES_PER_TICK, "cold")
