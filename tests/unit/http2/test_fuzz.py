"""The fuzzer, on fixed seeds."""

from tests.support.http2_fuzzer import Case, Tally
from tests.support.stream_fuzzer import fuzz_streams


def test_the_fuzzer_goes_deep_and_finds_nothing():
    tally = Tally()
    for seed in range(400):
        Case(seed, tally).run()
    assert tally.counts["streams finished"] > 100
    assert len(tally.reasons) >= 15


async def test_it_does_the_same_for_the_messages_of_streams():
    tally = Tally()
    for seed in range(400):
        fuzz_streams(seed, tally)
    assert min(tally.counts["streamed requests"], tally.counts["streamed replies"]) > 1000
    assert len(tally.reasons) >= 4
