"""The fuzzer, on fixed seeds."""

from benchmarks import fuzz


def test_the_fuzzer_goes_deep_and_finds_nothing():
    tally = fuzz.Tally()
    for seed in range(400):
        fuzz.Case(seed, tally).run()
    assert tally.counts["streams finished"] > 100
    assert len(tally.reasons) >= 15
