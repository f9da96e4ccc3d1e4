"""The fuzzer, on fixed seeds."""

from tests.support.http2_fuzzer import Case, Tally


def test_the_fuzzer_goes_deep_and_finds_nothing():
    tally = Tally()
    for seed in range(400):
        Case(seed, tally).run()
    assert tally.counts["streams finished"] > 100
    assert len(tally.reasons) >= 15
