"""Helm refuses the `models` that the model file's reader would refuse, and takes those it takes."""

import json
import runpy
from functools import reduce
from pathlib import Path

import jsonschema
import pytest

from mesh.owners import Owner
from sidecar.modelfile import owner, read
from sidecar.modelfile.model import interpret
from sidecar.modelfile.schema import SECTIONS, Model
from tests.deploy.chart import CHART, DEPLOY, find, render, template

TEXT = (CHART / "values.schema.json").read_text()
SCHEMA = jsonschema.Draft7Validator(json.loads(TEXT)["definitions"]["model"])
MODEL = {"name": "m", "source": "s3://models/m"}
FIELDS = [
    *((name,) for name in Model.model_fields),
    *((name, inner) for name, section in SECTIONS.items() for inner in section.model_fields),
]
VALUES = (
    *(None, True, -1, 0, 1, 2, 0.05, 1.5, 101, 2_000_000, "2", "true", "lots", "two words"),
    *("512Mi", "1.5 GB", "512m", "2 cores", "90s", "1h30m", "10%", "0.5%", "150%", "a=b"),
    *("ONNX", "onxx", "replace", "hermes", "1/reply.json", "s3://a/b", "s4://a/b", "/a/b"),
    *(["a"], ["a", "a"], ["a=b"], [["a"]], {"a": "b"}, {"a": {"b": "c"}}),
)
# The schema knows only that these are text, a list or a mapping. The Job checks the rest.
FREE = {"storage_key", "chat_template", "rejected", "engine"}
TOO_LONG = [("max_latency", "512m"), ("max_latency", "1h30m")]  # No pattern adds up a duration.


def as_read(value):
    """The reader gets every scalar as text."""
    if isinstance(value, dict):
        return {key: as_read(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(as_read, value))
    return value if value is None else json.dumps(value).strip('"')


def test_the_schema_is_the_one_that_the_reader_gives():
    updated = runpy.run_path(str(DEPLOY / "update_schema.py"))["updated"]
    assert updated(TEXT) == TEXT, "Run: make reference"


@pytest.mark.parametrize("field", FIELDS, ids=".".join)
def test_the_schema_and_the_reader_agree(field):
    differ = []
    for value in VALUES:
        model = MODEL | reduce(lambda inner, key: {key: inner}, reversed(field), value)
        is_read = not interpret(as_read(model), Path("/"))[1]
        if field[-1] in ("name", "source", "schema_path") and not isinstance(value, str | None):
            continue  # The chart wants these quoted.
        is_left_to_the_job = field[-1] in FREE or (field[-1], value) in TOO_LONG
        if SCHEMA.is_valid(model) != is_read and (is_read or not is_left_to_the_job):
            differ.append(value)
    assert differ == []


def test_helm_takes_models_that_use_every_kind_of_field():
    models = [
        MODEL | {"memory": "1.5Gi", "copies": 2, "helpers": "tokenizer", "format": "ONNX"},
        {"name": "a", "source": "a", "storage_key": "minio", "memory": 4_000_000_000, "gpus": 0},
        {"name": "b", "source": "hf://org/b", "engine": {"max_model_len": 8192, "new_flag": [1]}},
        {"name": "c", "source": "models:/c@best", "copies": {"min": 0, "max": 4}, "retry": None},
        {"name": "d", "source": "/d", "rollout": {"canary": "10%", "shadow": 0, "max_errors": 5}},
    ]
    assert find(render({"models": models}), "ConfigMap", "triton-mesh-models")


def test_helm_names_each_field_that_is_wrong():
    wrong = {"replicas": 2, "memory": "512m", "rollout": {"canary": 101, "max_error": "5%"}}
    result = template({"models": [MODEL, {"name": "n", "source": "s4://a/b"} | wrong]})
    assert result.returncode != 0
    for named in ("replicas", "1/memory", "1/rollout/canary", "max_error", "1/source"):
        assert named in result.stderr.replace(".", "/")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"copies": {"min": 3, "max": 2}}, "copies.max"),
        ({"rollout": {"canary": "10%", "shadow": 5}}, "rollout.shadow"),
        ({"gpus": 0, "gpu_memory": "1Gi"}, "gpus"),
        ({"format": "onnx", "engine": {"seed": 1}}, "engine"),
        ({"name": "first"}, "name"),
        ({"source": "models/m"}, "source"),
    ],
)
def test_helm_names_a_field_that_is_at_odds_with_another(fields, named):
    model = MODEL | fields
    result = template({"models": [MODEL | {"name": "first"}, model]})
    assert result.returncode != 0
    assert f"models[1] ({model['name']}): {named}: " in result.stderr


@pytest.mark.parametrize("field", [*owner.Document.model_fields])
def test_the_schema_and_the_reader_agree_on_an_owner(field):
    schema = jsonschema.Draft7Validator(json.loads(TEXT)["definitions"]["owner"])
    differ = []
    for value in (*VALUES, [], ["s3://a/b", "/c"], ["s3://a/*"]):
        document = {"kind": "Owner", "name": "ads", field: value}
        is_read = not owner.interpret(as_read(document))[1]
        if schema.is_valid(document) != is_read and (field != "name" or isinstance(value, str)):
            differ.append(value)
    assert differ == []


def test_the_job_can_prune_its_last_model_beside_an_owner(tmp_path):
    manifests = render({"models": [{"kind": "Owner", "name": "m", "memory": 4_000_000_000}]})
    listed = find(manifests, "ConfigMap", "triton-mesh-models")["data"]["models.yaml"]
    (file := tmp_path / "models.yaml").write_text(listed)
    assert read([str(file)], for_pruning=True) == [Owner("m", 4_000_000_000)]


def test_helm_refuses_an_owner_that_would_not_bind_its_model_or_is_listed_twice():
    private = {"kind": "Owner", "name": "m", "private": True}
    assert template({"models": [private, MODEL]}).returncode == 0
    assert "would not apply" in template({"models": [private, MODEL | {"owner": "m"}]}).stderr
    assert "models[0] has it too" in template({"models": [private, private]}).stderr
