import io
import json
import math
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh.spec import Recipe, RetryPolicy, Spec, Strategy
from mesh.state import revision_id
from sidecar.modelfile import ModelFileError, check, read, write

PLAIN = "name: a\nsource: s3://models/a\n"
A = Spec("a", Recipe("s3://models/a"))
B = Spec("b", Recipe("s3://models/b"))
ONNX = replace(A.recipe, format="onnx")
AS_JSON = [{"name": spec.name, "source": spec.recipe.source} for spec in (A, B)]
TWO = f"{PLAIN}---\nname: b\nsource: s3://models/b\n"
SERVICE = """\
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: a
  annotations: {serving.kserve.io/deploymentMode: ModelMesh}
spec:
  predictor:
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


def saved(content: str | bytes, name: str = "m.yaml") -> str:
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def specs_in(content: str | bytes) -> list[Spec]:
    return read([saved(content)])


def refusal(*paths: str) -> list[str]:
    with pytest.raises(ModelFileError) as caught:
        read(paths)
    lines = str(caught.value).splitlines()
    assert len(lines) == len(caught.value.mistakes)
    return lines


def service(*predictor: str) -> str:
    return SERVICE + "".join(f"    {line}\n" for line in predictor)


def test_every_field_reaches_the_spec() -> None:
    assert specs_in("""
        name: sentiment
        source: nlp/sentiment
        storage_key: minio
        owner: search
        memory: 512Mi
        max_memory: 1Gi
        gpu_memory: 2G
        gpus: 2
        copies: {min: 0, max: 4, concurrency: 2.5}
        node_labels: {zone: 1, gpu: a100}
        helpers: [tokenizer, no]
        retry: {attempts: 3, backoff: 500ms, max_backoff: 2m}
        rollout: {strategy: replace, canary: 10%}
        priority: -2
    """) == [
        Spec(
            "sentiment",
            Recipe("nlp/sentiment", "minio", ("tokenizer", "no"), gpus=2),
            memory_bytes=512 * 2**20,
            max_memory_bytes=2**30,
            gpu_memory_bytes=2 * 10**9,
            min_copies=0,
            max_copies=4,
            concurrency=2.5,
            node_labels=("gpu=a100", "zone=1"),
            retry=RetryPolicy(3, 0.5, 120),
            strategy=Strategy.REPLACE,
            canary_percent=10,
            priority=-2,
            owner="search",
        )
    ]


@pytest.mark.parametrize(
    ("line", "spec"),
    [
        ("copies: 2", replace(A, min_copies=2, max_copies=2)),
        ("copies: {min: 3}", replace(A, min_copies=3)),
        ("copies: {max: ~}\nmemory:\nretry: null", A),
        ("node_labels: [gpu=a100]", replace(A, node_labels=("gpu=a100",))),
        ("helpers: tok", replace(A, recipe=replace(A.recipe, helpers=("tok",)))),
        ("retry: {max_backoff: 1s}", replace(A, retry=RetryPolicy(10, 1, 1))),
        ("retry: {backoff: 1h}", replace(A, retry=RetryPolicy(10, 3600, 3600))),
    ],
)
def test_short_forms_mean_what_they_say(line: str, spec: Spec) -> None:
    assert specs_in(PLAIN + line) == [spec]


@pytest.mark.parametrize("name", ["007", "no", "1.10", "1e3", "0x1f", "2024-01-02", "x" * 128])
def test_a_name_stays_as_it_was_written(name: str) -> None:
    assert specs_in(f"name: {name}\nsource: /m")[0].name == name


FORMS: dict[str, str | bytes] = {
    "empty documents": f"---\n---\n# nothing\n---\n{TWO}---\n",
    "crlf": TWO.replace("\n", "\r\n"),
    "utf-8 mark": TWO.encode("utf-8-sig"),
    "marks of joined files": "\ufeff" + TWO.replace("---\n", "---\n\ufeff"),
    "utf-16": TWO.encode("utf-16"),
    "utf-16 without a mark": TWO.encode("utf-16-be"),
    "utf-32": TWO.encode("utf-32"),
    "no-break spaces": TWO.replace(" ", "\xa0"),
    "tabs at line ends": TWO.replace("\n", "\t\n\t\n"),
    "merge keys": "- &a {name: a, source: s3://models/a}\n- {name: b, <<: *a, source: s3://models/b}",
    "json": json.dumps(AS_JSON, separators=(",", ":")),
    "json with tabs": "\t" + json.dumps(AS_JSON, indent="\t"),
    "json lines": "\n".join(map(json.dumps, AS_JSON)),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_are_taken_as_people_save_them(form: str) -> None:
    assert specs_in(FORMS[form]) == [A, B]


def test_json_escapes_are_decoded() -> None:
    assert specs_in(json.dumps(AS_JSON[0] | {"owner": "é🙂"}))[0].owner == "é🙂"


def test_a_config_map_folder_is_read_once() -> None:
    saved(PLAIN, "map/..2026_01_01/a.yaml")
    Path("map/..data").symlink_to("..2026_01_01")
    Path("map/a.yaml").symlink_to("..data/a.yaml")
    saved(json.dumps(AS_JSON[1]), "map/b.JSON")
    saved("", "map/empty.yml")
    saved("{", "map/.a.yaml")
    saved("{", "map/notes.txt")
    assert read(["map"]) == [A, B]


def test_a_relative_source_starts_from_its_file(tmp_path: Path) -> None:
    saved("[{name: a, source: ./a}, {name: b, source: ../b/}]", "specs/m.yaml")
    sources = [spec.recipe.source for spec in read(["specs"])]
    assert sources == [f"{tmp_path}/specs/a", f"{tmp_path}/b"]


def test_a_source_may_start_from_the_home_folder(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HOME", "/home/ada")
    assert specs_in("name: a\nsource: ~/a")[0].recipe.source == "/home/ada/a"


def test_piped_sources_start_from_the_working_folder(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"name: a\nsource: models/a")))
    assert read(["-"])[0].recipe.source == f"{tmp_path}/models/a"


@pytest.mark.parametrize(
    ("line", "field", "way_out"),
    [
        ("memroy: 1Gi", "memroy", "Did you mean memory?"),
        ("gpuMemory: 1Gi", "gpuMemory", "Did you mean gpu_memory?"),
        ("replicas: 2", "replicas", "Did you mean copies?"),
        ("colour:", "colour", "Use one of: name, source"),
        ("retry: {atempts: 2}", "retry.atempts", "Did you mean attempts?"),
        ("retry: {memory: 1Gi}", "retry.memory", "indent it less"),
        ("retry: 3", "retry", "attempts, backoff, max_backoff"),
        ("retry: {attempts: 0}", "retry.attempts", "from 1 to"),
        ("retry: {backoff: soon}", "retry.backoff", "like 500ms"),
        ("retry: {max_backoff: 0}", "retry.max_backoff", "above 0s"),
        ("retry: {backoff: 2m, max_backoff: 1m}", "retry.max_backoff", "Raise it"),
        ("memory: 512m", "memory", "Write 512Mi or 512M"),
        ("max_memory: 1Gi\nmemory: 2Gi", "max_memory", "1Gi is below memory, which is 2Gi"),
        ("memory_limit: 1Gi", "memory_limit", "Did you mean max_memory?"),
        ("memory: [1Gi]", "memory", "like 512Mi"),
        ("copies: 0", "copies", "copies: {min: 0}"),
        ("copies: two", "copies", "like 2"),
        ("copies: {min:2}", "copies.min:2", "a colon and a space"),
        ("copies: {min: 3, max: 2}", "copies.max", "below the minimum of 3"),
        ("copies: {min: 0, max: 0}", "copies.max", "Leave it out"),
        ("copies: {concurrency: nan}", "copies.concurrency", "such as 8"),
        ("rollout: {strategy: serge}", "rollout.strategy", "Did you mean surge?"),
        ("rollout: {canary: 0.1}", "rollout.canary", "Write 10"),
        ("gpus: 0.5", "gpus", "not a number of GPUs"),
        ("gpus: -1", "gpus", "out of range"),
        ("priority: high", "priority", "not a whole number"),
        ("priority: 3000000000", "priority", "out of range"),
        ("rollout: {canary: 101}", "rollout.canary", "from 0 to 100"),
        ("helpers: [ok, my helper]", "helpers[1]", "as in my-helper"),
        ("helpers: [tok, tok]", "helpers[1]", "Keep one"),
        ("helpers: [tok__0123abcd]", "helpers[0]", "another ending"),
        (f"helpers: [{'x' * 129}]", "helpers[0]", "Keep it to 128"),
        ("node_labels: {gpu: }", "node_labels", "like {gpu: a100}"),
        ("name: b", "name", "first on line 1. Put a line of ---"),
        ("owner: !env TEAM", "owner", "tags"),
        ("retry: &loop {attempts: *loop}", "retry.attempts", "inside itself"),
    ],
)
def test_a_mistake_gives_file_line_field_and_way_out(line: str, field: str, way_out: str) -> None:
    [mistake] = refusal(saved(PLAIN + line))
    assert mistake.startswith(f"m.yaml:3: {field}: ")
    assert way_out in mistake


@pytest.mark.parametrize(
    ("content", "start", "way_out"),
    [
        ("name: a", "m.yaml:1: source: is missing", "s3://"),
        ("name: a\nsorce: /m", "m.yaml:2: sorce:", "Did you mean source?"),
        (PLAIN + "retry:\n\tattempts: 2", "m.yaml:4: not valid", "not tabs"),
        (PLAIN + "helpers: [a\nowner: b\n", "m.yaml:3: not valid", "bracket"),
        (PLAIN + "---\n<<: *a", "m.yaml:4: not valid", "in a list"),
        (f"```yaml\n{PLAIN}```", "m.yaml:1: not valid", "Remove the lines of ```"),
        ('// ours\n{"name": "a"}', "m.yaml:1: not valid", "comment with #"),
        (PLAIN.encode() + b"owner: \xe9", "m.yaml:3: this is not UTF-8", "Save"),
        (PLAIN + "owner: \x1b[0m", "m.yaml:3: the control character", "Remove"),
        ("\n\nhello", "m.yaml:3: this is not a model", "name:"),
        ("# nothing\n", "m.yaml: holds no model", "[]"),
        ('{"name": "a", "source": "/a"}\n\n{"name": "b"}', "m.yaml:3: source:", "missing"),
    ],
)
def test_a_broken_file_says_where_and_why(content: str | bytes, start: str, way_out: str) -> None:
    [mistake] = refusal(saved(content))
    assert mistake.startswith(start)
    assert way_out in mistake


def test_one_call_lists_the_mistakes_of_all_its_files() -> None:
    saved(PLAIN, "good.yaml")
    saved("name: b c\nsource: /b\nretry:\n  backoff: x\n---\n" + PLAIN, "bad.yaml")
    Path("none").mkdir()
    mistakes = refusal("good.yaml", "bad.yaml", "good.yml", "none")
    places = [mistake.split(": ")[0] for mistake in mistakes]
    assert places == ["bad.yaml:1", "bad.yaml:4", "bad.yaml:6", "good.yml", "none"]
    assert "also defined at good.yaml:1" in mistakes[2]
    assert "Did you mean good.yaml?" in mistakes[3]


def test_a_mistake_in_an_anchor_is_listed_once() -> None:
    [mistake] = refusal(saved("- &a\n  name: a\n  source: /a\n  memory: x\n- {<<: *a, name: b}"))
    assert mistake.startswith("m.yaml:4: memory:")


@pytest.mark.parametrize(
    "content",
    [
        "name: a\nsource: https://ada:hunter2@example.com/a.zip",
        "name: a\nsource: s3://ada:hunter2@models/a",
        'name: a\nsource: "https://ada:hunter2@example.com/a.zip',
        "{name: a, source:https://ada:hunter2@example.com/a.zip}",
        "name: https://ada:hunter2@example.com/a.zip\nsource: /a",
        service("model: {storageUri: 's3://ada:hunter2@models/a'}"),
    ],
)
def test_credentials_are_refused_and_not_repeated(content: str) -> None:
    assert "hunter2" not in "".join(refusal(saved(content)))


@pytest.mark.parametrize(
    ("predictor", "recipe"),
    [
        ("model: {modelFormat: {name: onnx}, storageUri: s3://models/a}", ONNX),
        ("model: {modelFormat: {name: triton}, storageUri: s3://models/a}", A.recipe),
        ("model: {modelFormat: {name: mlflow}, storageUri: /a}", Recipe("/a", format="mlflow")),
        ("lightgbm: {storageUri: /a}", Recipe("/a", format="lightgbm")),
        (
            "model: {modelFormat: {name: vLLM}, storageUri: s3://m/a}",
            Recipe("s3://m/a", format="vllm"),
        ),
        ("onnx: {storageUri: s3://models/a, resources: {}}", ONNX),
        ("model: {storageUri: s3://m/a, storage: {key: minio}}", Recipe("s3://m/a", "minio")),
        ("model: {storage: {key: minio, path: /onnx/a.onnx}}", Recipe("onnx/a.onnx", "minio")),
        ("model: {storage: {path: a}}", Recipe("a", "default")),
        ("model: {storageUri: pvc://claim/a}", Recipe("pvc://claim/a")),
        ("model: {storage: {path: a, parameters: {type: pvc, name: c}}}", Recipe("pvc://c/a")),
        ("model: {storage: {path: a, key: pvc1, parameters: {name: c}}}", Recipe("pvc://c/a")),
        (
            "model: {storageUri: https://a.blob.core.windows.net/c/m, storage: {schemaPath: s}}",
            Recipe(
                "https://a.blob.core.windows.net/c/m", schema="https://a.blob.core.windows.net/c/s"
            ),
        ),
        ("model: {storage: {path: a, schemaPath: s}}", Recipe("a", "default", schema="s")),
        (
            "model: {storageUri: s3://m/a, storage: {schemaPath: s}}",
            Recipe("s3://m/a", schema="s3://m/s"),
        ),
        ("model: {storage: {key: k, path: a, parameters: {bucket: b}}}", Recipe("s3://b/a", "k")),
        ("model: {storage: {path: a, parameters: {type: gcs, bucket: b}}}", Recipe("gs://b/a")),
        (
            "model: {storageUri: https://acme.blob.core.windows.net/c/a, storage: {key: k}}",
            Recipe("az://c/a", "k"),
        ),
    ],
)
def test_an_inference_service_applies_as_it_is(predictor: str, recipe: Recipe) -> None:
    assert specs_in(service(predictor)) == [Spec("a", recipe)]


def test_an_inference_service_keeps_its_replicas_canary_and_secret_key() -> None:
    text = service(
        "triton: {storageUri: s3://models/a}",
        "minReplicas: 0",
        "maxReplicas: 3",
        "canaryTrafficPercent: 10",
        "serviceAccountName: models",
    ).replace("ModelMesh}", "ModelMesh, serving.kserve.io/secretKey: minio}")
    recipe = Recipe("s3://models/a", "minio")
    assert specs_in(text) == [Spec("a", recipe, min_copies=0, max_copies=3, canary_percent=10)]


@pytest.mark.parametrize(
    ("spec", "recipe"),
    [
        ("{path: a, storage: {s3: {secretKey: k}}}", Recipe("a", "k")),
        (
            "{path: a, schemaPath: s, storage: {s3: {secretKey: k, bucket: b}}}",
            Recipe("s3://b/a", "k", schema="s3://b/s"),
        ),
        ("{path: /a, storage: {persistentVolumeClaim: {name: c}}}", Recipe("pvc://c/a")),
        ("{modelType: {name: onnx}, storage: {key: k, path: a}}", Recipe("a", "k", format="onnx")),
    ],
)
def test_a_predictor_applies_as_it_is_and_can_be_exported(spec: str, recipe: Recipe) -> None:
    text = f"kind: Predictor\nmetadata: {{name: a}}\nspec: {spec}"
    assert specs_in(text) == specs_in(write(specs_in(text))) == [Spec("a", recipe)]


def test_a_list_from_kubectl_applies_as_it_is() -> None:
    item = service("model: {storageUri: s3://models/a}", "maxReplicas: 0") + "status: {url: x}"
    indented = item.replace("\n", "\n  ")
    assert specs_in(f"apiVersion: v1\nitems:\n- {indented}\nkind: List") == [A]


@pytest.mark.parametrize(
    ("predictor", "field", "way_out"),
    [
        ("model: {storageUri: ftp://host/a}", "model.storageUri", "s3://"),
        ("model: {storageURI: s3://m/a}", "model.storageURI", "Did you mean storageUri?"),
        ("model: {modelFormat: {name: onnx}}", "model", "Add storageUri"),
        ("model: {storageUri: s3://m/a, storage: {path: a}}", "model.storage.path", "Keep one"),
        (
            "model: {storage: {path: a, parameters: {region: eu}}}",
            "model.storage.parameters.region",
            "storage key's file",
        ),
        ("{model: {storageUri: /a}, minReplica: 2}", "minReplica", "Did you mean minReplicas?"),
        ("{model: {storageUri: /a}, minReplicas: 3, maxReplicas: 2}", "maxReplicas", "Raise it"),
    ],
)
def test_what_cannot_be_honoured_is_said_in_the_resources_own_terms(
    predictor: str, field: str, way_out: str
) -> None:
    [mistake] = refusal(saved(service(predictor)))
    assert mistake.startswith(f"m.yaml:8: spec.predictor.{field}: ")
    assert way_out in mistake


def test_other_kubernetes_resources_are_refused() -> None:
    assert refusal(saved("apiVersion: v1\nkind: Secret\nstringData: {key: hunter2}")) == [
        "m.yaml:2: kind: 'Secret' is not a model. Apply only InferenceServices and Owners."
    ]


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"name": "a\n"}, "name"),
        ({"name": "a__0123abcd"}, "name"),
        ({"recipe": Recipe("")}, "source"),
        ({"recipe": Recipe("models/a")}, "source"),
        ({"recipe": Recipe("a", "../key")}, "storage_key"),
        ({"recipe": Recipe("/a", helpers=("../b",))}, "helpers[0]"),
        ({"memory_bytes": -1}, "memory"),
        ({"min_copies": -1}, "copies.min"),
        ({"concurrency": math.inf}, "copies.concurrency"),
        ({"node_labels": ("gpu",)}, "node_labels.gpu"),
        ({"node_labels": ("b=1", "a=1")}, "node_labels"),
        ({"retry": RetryPolicy(backoff_s=math.nan)}, "retry.backoff"),
        ({"canary_percent": 101}, "rollout.canary"),
        ({"owner": "a\nb"}, "owner"),
    ],
)
def test_a_spec_from_the_api_meets_the_same_rules(change: dict[str, Any], field: str) -> None:
    with pytest.raises(ValueError, match=f"^{re.escape(field)}: "):
        check(replace(A, **change))


def test_export_leaves_out_defaults_and_what_the_mesh_counts() -> None:
    stored = replace(A, recipe=replace(A.recipe, uid="u", reload=3), generation=4, rollback_to="r")
    sized = replace(B, memory_bytes=3 * 2**29, min_copies=2, max_copies=2)
    assert write([stored, sized]) == f"{TWO}memory: 1.5Gi\ncopies: 2\n"


NAMES = st.sampled_from(["007", "no", "null", "NULL", "1e3", "1_000"]) | st.from_regex(
    r"[A-Za-z0-9][A-Za-z0-9_.-]{0,8}", fullmatch=True
)
TEXT = st.sampled_from(["~", "<<", "a: b", " a ", "#a", "*a", "---"]) | st.text(
    st.characters(categories=("L", "N", "P", "S"), include_characters=" "), max_size=12
)


@st.composite
def specs(draw: st.DrawFn) -> Spec:
    storage_key = draw(st.just("") | NAMES)
    starts = ["s3://models/", "gs://models/", "" if storage_key else "/models/"]
    source = draw(st.sampled_from(starts)) + draw(NAMES)
    least = draw(st.integers(0, 3))
    waits_s = sorted(draw(st.sampled_from([2.0, 600.0]) | st.floats(1e-9, 1e7)) for _ in range(2))
    keys = TEXT.filter(lambda key: key and "=" not in key and " " not in key)
    labels = draw(st.dictionaries(keys, TEXT, max_size=3))
    helpers = tuple(draw(st.lists(NAMES, max_size=3, unique=True)))
    gpus = draw(st.none() | st.integers(0, 8))
    return Spec(
        draw(NAMES),
        Recipe(source, storage_key, helpers, gpus=gpus),
        memory_bytes=(memory_bytes := draw(st.integers(0, 2**63 - 1))),
        max_memory_bytes=draw(st.just(0) | st.integers(memory_bytes, 2**63 - 1)),
        gpu_memory_bytes=draw(st.integers(0, 2**20)) * 2**20 * (gpus != 0),
        min_copies=least,
        max_copies=draw(st.just(0) | st.integers(least, 4)),
        concurrency=draw(st.just(0.0) | st.floats(0.001, 1e30)),
        node_labels=tuple(sorted(f"{key}={value}" for key, value in labels.items())),
        retry=RetryPolicy(draw(st.integers(1, 12)), *waits_s),
        strategy=draw(st.sampled_from(Strategy)),
        canary_percent=draw(st.integers(0, 100)),
        priority=draw(st.integers(-(10**9), 10**9)),
        owner=draw(TEXT),
    )


@settings(deadline=None)
@given(st.lists(specs(), max_size=3, unique_by=lambda spec: spec.name))
def test_what_is_exported_reads_back_the_same(exported: list[Spec]) -> None:
    for spec in exported:
        check(spec)
    with tempfile.TemporaryDirectory() as folder:
        assert read([saved(write(exported), f"{folder}/m.yaml")]) == exported


@pytest.mark.parametrize("depth", [2000, 200_000])
@pytest.mark.parametrize(("opener", "closer"), [("[", "]"), ("[", ""), ('{"a":', "}"), ("- ", "")])
def test_endless_nesting_gets_a_message(tmp_path, depth, opener, closer):
    (path := tmp_path / "m.yaml").write_text(opener * depth + "1" + closer * depth)
    with pytest.raises(ModelFileError, match=r"m\.yaml:1: this is nested too deeply"):
        read([str(path)])


@pytest.mark.parametrize("name", ["hermes", "1/reply.json"])
def test_a_response_template_is_a_family_or_a_file_and_makes_another_revision(name: str) -> None:
    [spec] = read([saved(f"{PLAIN}response_template: {name}\n")])
    assert spec.recipe == replace(A.recipe, response_template=name)
    assert f"response_template: {name}" in write([spec])
    assert revision_id(spec.recipe, "files") != revision_id(A.recipe, "files")


@pytest.mark.parametrize(
    ("name", "words"), [("qwen", "The families are deepseek"), ("../x.json", "not a path from")]
)
def test_a_bad_response_template_is_refused(name: str, words: str) -> None:
    with pytest.raises(ModelFileError, match=words):
        read([saved(f"{PLAIN}response_template: {name}\n")])
