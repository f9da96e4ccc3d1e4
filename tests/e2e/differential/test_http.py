"""Plain HTTP requests get from the mesh what they get from Triton."""

import json
import operator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.e2e.differential import exchanges
from tests.e2e.differential.exchanges import ONE, ROW, Exchange, infer, scores, tensor
from triton_mesh.commands.local.process import wait_until


def answers(sides, exchange):
    return [exchange.send(side.http) for side in sides]


def outline(value):
    """The keys of a document and the types of its values."""
    if isinstance(value, dict):
        return {key: outline(item) for key, item in value.items()}
    return [outline(value[0])] if value and isinstance(value, list) else type(value)


def narrowed(value, to):
    """Without the keys that `to` lacks, which must hold defaults."""
    if isinstance(value, dict):
        assert not any(value[key] for key in value.keys() - to.keys())
        return {key: narrowed(value[key], to[key]) for key in value.keys() & to.keys()}
    if isinstance(value, list):
        return [narrowed(*pair) for pair in zip(value, to, strict=True)]
    return value


@pytest.mark.parametrize("name", exchanges.ANSWERED)
def test_the_answer_is_the_same(sides, name):
    triton, mesh = answers(sides, exchanges.ANSWERED[name])
    assert triton.status == 200
    assert mesh == triton
    assert json.dumps(mesh.document) == json.dumps(triton.document)  # Order too, and 1 is not 1.0.


@pytest.mark.parametrize("name", exchanges.REFUSED)
def test_an_error_has_the_same_status_and_words(sides, name):
    triton, mesh = answers(sides, exchanges.REFUSED[name])
    assert triton.status >= 400
    assert mesh == replace(triton, content_type="application/json")


@pytest.mark.parametrize("name", exchanges.MALFORMED)
def test_a_malformed_body_gets_the_same_status_in_words_that_may_differ(sides, name):
    triton, mesh = answers(sides, exchanges.MALFORMED[name])
    assert mesh.status == triton.status >= 400
    assert outline(mesh.document) == {"error": str}


@pytest.mark.parametrize("model", ["mirror", "steps", "scores/versions/2"])
def test_a_config_differs_only_by_the_defaults_of_newer_fields(sides, model):
    triton, mesh = answers(sides, Exchange(f"/v2/models/{model}/config"))
    assert narrowed(mesh.document, triton.document) == triton.document


def test_not_a_number_comes_back(sides):
    triton, mesh = answers(sides, infer(tensor("FP32", [float("nan")])))
    assert repr(mesh) == repr(triton)
    assert "[nan]" in repr(mesh)


def test_a_large_json_tensor_comes_back(sides):
    rows = [[row + column / 8 for column in range(300)] for row in range(300)]
    triton, mesh = answers(sides, infer(tensor("FP32", rows, [300, 300])))
    assert mesh == triton
    assert mesh.status == 200


def test_a_sequence_id_may_take_all_64_bits(sides):
    parameters = {"sequence_id": 2**64 - 1, "sequence_start": True, "sequence_end": True}
    step = infer(ONE | {"shape": [1]}, path="/v2/models/steps/infer", parameters=parameters)
    triton, mesh = answers(sides, step)
    assert mesh == triton
    assert mesh.status == 200


def test_statistics_have_the_same_form_and_count_alike(sides):
    statistics = Exchange("/v2/models/scores/versions/1/stats")

    def counts():
        found = answers(sides, statistics)
        return [answer.document["model_stats"][0]["inference_count"] for answer in found]

    def counted(rows):
        """Triton counts a request after it has answered."""
        earlier = counts()
        answers(sides, scores(rows, "1"))
        wait_until(lambda: all(map(operator.gt, counts(), earlier)))
        return answers(sides, statistics)

    before = counted([ROW])
    triton, mesh = after = counted([ROW, ROW])
    assert outline(mesh.document) == outline(triton.document)
    for pair in zip(before, after, strict=True):
        [old], [new] = (answer.document["model_stats"] for answer in pair)
        assert (new["name"], new["version"]) == ("scores", "1")
        assert new["inference_count"] - old["inference_count"] == 2


def test_a_request_that_waits_past_its_timeout_is_rejected(sides):
    slow = scores([ROW] * 4, parameters={"hang_ms": 300, "timeout": 50_000})
    with ThreadPoolExecutor(8) as pool:
        triton, mesh = (
            {(a.status, a.document.get("error")) for a in pool.map(slow.send, [side.http] * 8)}
            for side in sides
        )
    assert mesh == triton
    assert len(mesh) == 2


def test_the_index_has_one_entry_for_a_model_where_triton_has_one_for_each_version(sides):
    triton, mesh = answers(sides, Exchange("/v2/repository/index", b'{"ready": true}'))
    assert [entry["version"] for entry in triton.document] == ["1", "1", "1", "2", "1"]
    states = {entry["name"]: entry["state"] for entry in triton.document}
    assert mesh.document == [{"name": name, "state": state} for name, state in states.items()]


def test_the_status_of_an_unknown_region_is_empty_where_triton_has_an_error(sides):
    triton, mesh = answers(sides, Exchange("/v2/systemsharedmemory/region/nope/status"))
    assert triton.status >= 400
    assert (mesh.status, mesh.document) == (200, [])
