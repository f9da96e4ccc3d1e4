from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from mesh.fleet import Fleet, key_of
from mesh.owners import ANYONE, Caller, Owner
from mesh.spec import Recipe, Spec
from sidecar.ports.probes import triton_metrics
from sidecar.ports.probes.folded import Folded


def folded_for(caller):
    specs = (Spec(name, Recipe(name), owner="ads") for name in "ab")
    (fleet := Fleet()).apply([(key_of(r), r) for r in (Owner("ads", private=True), *specs)], 0)
    return Folded(fleet, caller)


def family(kind, labels, *series):
    made = kind("n", "", labels=labels)
    for *values, value in series:
        made.add_metric(values, *(value if isinstance(value, tuple) else [value]))
    return made


async def read(folded, *given):
    found = await folded.family(family(*given))
    return [(*sample.labels.values(), sample.value) for sample in found.samples]


async def test_a_stranger_gets_one_series_for_all_private_models_and_an_owner_gets_its_own():
    series = [("a", "r1", 1), ("open", "r2", 2), ("b", "r3", 4)]
    given = GaugeMetricFamily, ["model", "revision"], *series
    assert await read(folded_for(ANYONE), *given) == [series[1], ("(private)", "(private)", 5)]
    assert await read(folded_for(Caller("ads")), *given) == series


async def test_labels_that_name_a_private_owner_are_folded_too():
    given = CounterMetricFamily, ["owner", "caller"], ("search", "ads", 1), ("ads", "search", 2)
    found = await read(folded_for(ANYONE), *given)
    assert found == [("search", "(private)", 1), ("(private)", "search", 2)]


async def test_a_folded_counter_does_not_fall_when_a_model_s_series_goes():
    folded, kind = folded_for(ANYONE), (CounterMetricFamily, ["model"])
    assert await read(folded, *kind, ("a", 5), ("b", 2)) == [("(private)", 7)]
    assert await read(folded, *kind, ("b", 3)) == [("(private)", 8)]


async def test_histograms_are_added_bucket_by_bucket():
    series = ("a", ([("1.0", 1), ("+Inf", 2)], 3.0)), ("b", ([("1.0", 0), ("+Inf", 4)], 9.0))
    found = await read(folded_for(ANYONE), HistogramMetricFamily, ["model"], *series)
    assert [each[1:] for each in found] == [("1.0", 1), ("+Inf", 6), (6,), (12,)]


async def test_no_line_of_the_server_s_names_a_private_copy_under_any_label():
    lines = 'queue{model_name="a__0123abcd"} 1\nqueue{model_name="open__0123abcd"} 2\n'
    passed_on = await triton_metrics.renamed(lines, [], lambda model: model != "a")
    assert passed_on == lines.splitlines(keepends=True)[1]
