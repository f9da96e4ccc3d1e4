"""The bounds on each kind of series add up to less than the manual promises for a scrape."""

import time
from itertools import product
from types import SimpleNamespace

from grpc import StatusCode

from mesh.consumption.series import LEAST_SERIES
from mesh.fleet import key_of
from mesh.node.drain import Drain
from mesh.owners import ANYONE, Caller
from mesh.spec import Recipe, Spec
from mesh.tally import History
from mesh.traffic.causes import Cause
from sidecar.base.metrics import Metrics
from sidecar.front.caller_counts import CallerCounts
from sidecar.front.counting import RequestCounter
from sidecar.ports.probes import revisions, scrape, triton_metrics, troubles
from sidecar.records.view import View

MODELS = [f"m{number}" for number in range(1000)]
METHODS = 40  # There are fewer on all ports together.
GAUGES = 200  # They need fewer on a node with 16 GPUs, in a mesh of 100 pools.


def series_in(families):
    return sum(len(family.samples) for family in families)


def failing_copy(model):
    (history := History()).total.note(1, failed=True)
    copy = SimpleNamespace(model=model, revision="r", is_growing=True)
    requests, names = SimpleNamespace(history=history), {model: f"{model}__0123abcd"}
    return SimpleNamespace(copy=copy, size_bytes=1, requests=requests, names=names)


async def test_a_scrape_stays_under_10_000_series_with_every_bound_reached():
    view = View()
    counter, callers = RequestCounter(view), CallerCounts()
    view.apply([(key_of(spec), spec) for spec in (Spec(m, Recipe(m)) for m in MODELS)], 0)
    for model in MODELS:
        counter.count("ModelInfer", (ANYONE, model, ""), "OK", 0)
        counter.token_times(model)
        callers.of(Caller(model))
        counter.failures.count(model, Cause.PLATFORM, time.monotonic())
    for method, code in product(range(METHODS), StatusCode):
        counter.count(str(method), None, code.name, 0)
    untroubled = troubles.Troubles(view, SimpleNamespace(drain=Drain()), 100, 10)
    total = (
        series_in(counter.collect())
        + series_in(revisions.families([failing_copy(model) for model in MODELS]))
        + series_in(Metrics().registry.collect())
        + series_in(untroubled.collect()) * (1 + troubles._NAMED)
        + triton_metrics._SERIES_OF_MODELS
        + triton_metrics._OTHER_SERIES
        + GAUGES
        + LEAST_SERIES  # Owners' series shrink to these when the others leave no more room.
    )
    assert total < 10_000

    # Callers' series take their room from those that the server has for its models.
    own = total - triton_metrics._SERIES_OF_MODELS - triton_metrics._OTHER_SERIES
    own += series_in(callers.collect())
    lines = [f'nv_{n}{{model="{model}__0123abcd"}} 1' for n in range(5) for model in MODELS]
    lines += [f'custom{{key="{number}"}} 1' for number in range(1000)]
    copies = [failing_copy(model) for model in MODELS]
    room = scrape._MOST_SERIES - own
    passed_on = await triton_metrics.renamed("\n".join(lines), copies, most_series=room)
    assert 2800 < passed_on.count("\n") < 10_000 - own
