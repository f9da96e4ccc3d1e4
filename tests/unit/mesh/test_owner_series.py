from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from mesh.consumption.lines import OTHER
from mesh.consumption.series import LEAST_SERIES, QUIET_S, Measure, OwnerSeries

ONE = (1, 0, 0, 0, 0, 0, 0, 0)
CALL = st.tuples(st.sampled_from(["ads", "lab", "search"]), st.sampled_from("abcdefgh"))
ROOM, WAIT, RESTART = st.integers(0, 40), st.just(QUIET_S / 2), st.none()


@given(st.lists(CALL | CALL | ROOM | WAIT | RESTART, max_size=80))
def test_the_increase_between_scrapes_is_every_request_once_within_the_room(story):
    series, now, requests = OwnerSeries(), 0.0, 0
    last, increase = {}, Counter()

    def scrape(room):
        nonlocal last
        values = series.scraped(room, now)
        assert 2 * len(values) <= max(room, LEAST_SERIES)
        for labels in values.keys() & last.keys():
            before, value = last[labels][0], values[labels][0]
            increase[labels] += value - before if value >= before else value
        last = values

    for event in (*story, None):
        match event:
            case (caller, model):
                series.add((caller, model, "lab", False), ONE, now)
                requests += 1
            case int(room):
                scrape(room)
            case float(wait_s):
                now += wait_s
            case None:  # What comes after a node's last scrape is lost to Prometheus.
                scrape(40)
                scrape(40)
                series = OwnerSeries()
    assert increase.total() == requests


def test_past_the_room_for_models_an_owner_keeps_its_sum_and_a_quiet_series_makes_room():
    series = OwnerSeries()

    def requests(now):
        series.scraped(22, now)
        values = series.scraped(22, now).items()
        return {key[1:]: ok for key, (ok, _) in values if key.measure is Measure.REQUESTS}

    requests(0)
    for caller, model in [*(("ads", m) for m in "abcdefg"), ("lab", "a"), ("search", "a")]:
        series.add((caller, model, "lab", False), ONE, 0)
    rest = {("ads", OTHER): 2, ("lab", OTHER): 1, (OTHER, OTHER): 1}
    assert requests(1) == {("ads", model): 1 for model in "abcde"} | rest
    assert requests(QUIET_S + 1) == {(OTHER, OTHER): 1}
