"""Which files of a source are served as scikit-learn, XGBoost, LightGBM or MLflow, and as what.

The boosters' files are cut to their first bytes. `tests/e2e/test_saved_models.py` has whole ones.
"""

import bz2
import gzip
import json
import lzma
import pickle
import zlib
from fractions import Fraction

import pytest
from aiohttp import web

from mesh.spec import Recipe
from mesh.state import Revision
from sidecar.storage.files import BLOCK_BYTES
from sidecar.storage.layouts.formats import ANY_OF_TRITONS
from tests.storage.kit import MODEL, content, ensemble, refusal, tarred, under, write

PICKLE, OTHER = pickle.dumps(Fraction(1, 2)), pickle.dumps(Fraction(1, 3))
LABELS = pickle.dumps(["cat", "dog"])
JSON = b'{"learner":{"attributes":{},"feature_names":[]'
UBJSON = b"{L\0\0\0\0\0\0\0\x07learner{L\0\0\0\0\0\0\0\nattributes{"
TEXT = b"tree\nversion=v4\nnum_class=1\n"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
SETTINGS = "model-settings.json"
MLFLOW = {"MLmodel": b"flavors:\n  sklearn: {}\n", "model.pkl": PICKLE, "metadata/MLmodel": b""}
OWN = {SETTINGS: b'{"implementation": "model.Mine"}', "model.py": b"class Mine: ..."}


def settings(implementation="", **parameters):
    named = {"implementation": implementation} if implementation else {}
    return {SETTINGS: json.dumps(named | {"parameters": parameters}).encode()}


def stock(name, **parameters):
    classes = {"sklearn": "SKLearnModel", "xgboost": "XGBoostModel", "mlflow": "MLflowRuntime"}
    return settings(f"mlserver_{name}.{classes[name]}", **parameters)


async def inspected(node, source, **fields):
    recipe = Recipe(str(source), **fields)
    found = await node.storage.inspect("m", recipe)
    return Revision("r", recipe, found.digest, found.parts)


async def served(node, source, **fields):
    revision = await inspected(node, source, **fields)
    return revision.parts[0].backend, content(await node.fetch(revision) / "m")


@pytest.fixture(params=["folder", "archive"])
def source(request, tmp_path):
    def source(files):
        if request.param == "folder":
            return write(tmp_path / "m", files)
        return write(tmp_path, {"m.tgz": tarred(under("top", files))}) + "/m.tgz"

    return source


LONE = {
    "iris.joblib": (PICKLE, "sklearn", "model.joblib"),
    "IRIS.PKL": (pickle.dumps(Fraction(1), 0), "sklearn", "model.joblib"),
    "iris.pickle": (zlib.compress(PICKLE), "sklearn", "model.joblib"),
    "iris.joblib.gz": (gzip.compress(PICKLE), "sklearn", "model.joblib"),
    "iris.pkl.bz2": (bz2.compress(PICKLE), "sklearn", "model.joblib"),
    "iris.sav": (PICKLE, "sklearn", "model.joblib"),
    "iris.bin": (PICKLE, "sklearn", "model.joblib"),
    "iris": (lzma.compress(PICKLE), "sklearn", "model.joblib"),
    "trees.json": (JSON, "xgboost", "model.json"),
    "trees.ubj": (JSON, "xgboost", "model.json"),
    "binary.json": (UBJSON, "xgboost", "model.ubj"),
    "trees.bst": (UBJSON, "xgboost", "model.ubj"),
    "oldest.bst": (b"\0\0\0?\x7f\0\0\0", "xgboost", "model.bst"),
    "xgboost-model": (UBJSON + bytes(2 * BLOCK_BYTES), "xgboost", "model.ubj"),
    "leaves.bst": (TEXT, "lightgbm", "model.bst"),
    "leaves.txt": (TEXT, "lightgbm", "model.bst"),
}


@pytest.mark.parametrize("name", LONE)
async def test_a_file_gets_the_name_that_fits_its_content_wherever_it_lies(node, tmp_path, name):
    data, backend, place = LONE[name]
    write(tmp_path, {f"m/{name}": data, "m.tgz": tarred({name: data})})
    for source in (f"m/{name}", "m", "m.tgz"):
        assert await served(node, tmp_path / source) == (backend, {place: data}), source


async def test_an_address_needs_no_file_name(node, serve):
    async def download(_):
        return web.Response(body=PICKLE)

    url = await serve(download)
    for path in ("download", "iris.joblib"):
        assert await served(node, f"{url}/{path}") == ("sklearn", {"model.joblib": PICKLE})


async def test_a_part_needs_its_format_and_has_no_versions(node, source):
    batching = {SETTINGS: b'{"max_batch_size": 16}', "3/iris.pkl": PICKLE}
    revision = await inspected(node, source(batching))
    [part] = revision.parts
    assert (part.needs_format, part.version_numbers, part.batch) == ("sklearn", (), 16)
    assert {path.name for path in (await node.fetch(revision) / "m").iterdir()} == {
        SETTINGS,
        "model.joblib",
    }


JOBLIB = {"model.joblib": PICKLE}
CODE = {"model.py": b"class Scaler: ...", "lib/text.py": b""}
CHOICES = {
    "its modules stay": ({"a.pkl": PICKLE, "b.py": b"", "c/d.py": b""}, "", "sklearn",
        JOBLIB | {"b.py": b"", "c/d.py": b""}),
    "one of them is model.py": (JOBLIB | CODE, "", "sklearn", JOBLIB | CODE),
    "they lie above it": ({"out/a.pkl": PICKLE} | CODE, "", "sklearn", JOBLIB | CODE),
    "data beside it": ({"a.pkl": PICKLE, "b.pkl": LABELS, "c.json": b'{"a": 1}'}, "", "sklearn",
        JOBLIB | {"b.pkl": LABELS, "c.json": b'{"a": 1}'}),
    "the one called model": ({"a.pkl": OTHER, "1/model.pkl": PICKLE}, "", "sklearn",
        JOBLIB | {"a.pkl": OTHER}),
    "the loader's first": (JOBLIB | {"model.pkl": OTHER}, "", "sklearn",
        JOBLIB | {"model.pkl": OTHER}),
    "the latest version": ({"9/model.pkl": OTHER, "10/a.pkl": PICKLE}, "", "sklearn", JOBLIB),
    "whatever an older one is": (under("1", OWN | MLFLOW) | under("2", JOBLIB), "", "sklearn",
        JOBLIB),
    "nothing in its way": ({"a.ubj": UBJSON, "model.json": b'{"a": 1}'}, "", "xgboost",
        {"model.ubj": UBJSON}),
    "by format": ({"a.pkl": OTHER, "b.txt": TEXT}, "lightgbm", "lightgbm",
        {"a.pkl": OTHER, "model.bst": TEXT}),
    "by format, beside ONNX": (JOBLIB | {"model.onnx": b"x"}, "sklearn", "sklearn",
        JOBLIB | {"model.onnx": b"x"}),
    "by format alone": ({"weights": b"BZh9"}, "sklearn", "sklearn", {"model.joblib": b"BZh9"}),
    "MLflow": (MLFLOW, "", "mlflow", MLFLOW),
    "MLflow from code": (MLFLOW | CODE, "", "mlflow", MLFLOW | CODE),
    "MLflow in a run": (under("artifacts/model", MLFLOW) | {"artifacts/plots/a.png": b""}, "",
        "mlflow", MLFLOW),
    "MLflow in versions": (under("2", MLFLOW) | {"1/MLmodel": b""}, "", "mlflow", MLFLOW),
    "MLflow's pickle": (MLFLOW, "sklearn", "sklearn",
        JOBLIB | {name: MLFLOW[name] for name in ("MLmodel", "metadata/MLmodel")}),
    "a project with its runs": (JOBLIB | {"mlruns/a/MLmodel": b""}, "", "sklearn",
        JOBLIB | {"mlruns/a/MLmodel": b""}),
}  # fmt: skip


@pytest.mark.parametrize(("files", "asked", "backend", "kept"), CHOICES.values(), ids=CHOICES)
async def test_the_model_is_chosen_among_a_folders_files(node, source, files, asked, backend, kept):
    assert await served(node, source(files), format=asked) == (backend, kept)


WITH_SETTINGS = {
    "its own code": (OWN, "", "model-settings", None),
    "its own code, for any format": (OWN | JOBLIB, "sklearn", "model-settings", None),
    "its own code around ONNX": (OWN | {"a.onnx": b""}, "", "model-settings", None),
    "in a version": (under("1", OWN), "", "model-settings", None),
    "a stock class's name": (settings("mine.SKLearnModel"), "", "model-settings", None),
    "a relative uri": (settings("a.B", uri="w/") | {"w/a": b""}, "", "model-settings", "w/"),
    "an absolute uri": (settings("a.B", uri="/opt/m/w/a") | {"w/a": b"", "a": b""}, "",
        "model-settings", "./w/a"),
    "KServe's folder": (settings("a.B", uri="file:///mnt/models/"), "", "model-settings", "./"),
    "one of two pickles": (stock("sklearn", uri="/mnt/models/b.pkl") | {"a.pkl": OTHER,
        "b.pkl": PICKLE}, "", "sklearn", "./model.joblib"),
    "the wrong suffix": (stock("xgboost", uri="a.json") | {"a.json": UBJSON}, "model-settings",
        "xgboost", "./model.ubj"),
    "MLflow below it": (stock("mlflow", uri="m") | under("m", MLFLOW), "", "mlflow", "./m"),
    "no implementation": (settings() | MLFLOW, "", "mlflow", "./"),
}  # fmt: skip


@pytest.mark.parametrize(
    ("files", "asked", "backend", "uri"), WITH_SETTINGS.values(), ids=WITH_SETTINGS
)
async def test_settings_name_the_format_and_their_uri_follows_the_folder(
    node, source, files, asked, backend, uri
):
    found, kept = await served(node, source(files), format=asked)
    assert (found, json.loads(kept[SETTINGS]).get("parameters", {}).get("uri")) == (backend, uri)
    assert kept.get("model.joblib", PICKLE) == PICKLE


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_settings_from_windows_are_written_as_the_server_reads_them(node, source, encoding):
    said = {"implementation": "model.Mine", "parameters": {"extra": {"unit": "€"}}}
    text = json.dumps(said, ensure_ascii=False).encode(encoding)
    _, kept = await served(node, source(OWN | {SETTINGS: text}))
    assert json.loads(kept[SETTINGS].decode("ascii")) == said


@pytest.mark.parametrize("own", [{}, {"inputs": [{"name": "old"}], "max_batch_size": 4}])
async def test_a_schema_becomes_the_settings_tensors(node, source, tmp_path, own):
    tensor = {"name": "text", "datatype": "STRING", "shape": [-1, 1]}
    write(tmp_path, {"schema.json": json.dumps({"inputs": [tensor]}).encode()})
    files = JOBLIB | ({SETTINGS: json.dumps(own).encode()} if own else {})
    _, kept = await served(node, source(files), schema=str(tmp_path / "schema.json"))
    written = json.loads(kept[SETTINGS])
    assert written["inputs"] == [tensor | {"datatype": "BYTES"}]
    assert ("outputs" in written, written.get("max_batch_size")) == (
        False,
        own.get("max_batch_size"),
    )


REFUSED = [
    ({"a.pkl": PICKLE, "b.pkl": OTHER}, "", "(a.pkl, b.pkl). Name one as the source, rename it"),
    ({"a.pkl": PICKLE, "b/c.pkl": OTHER}, "", "several models or versions (a.pkl, b/c.pkl)"),
    ({"a.pkl": PICKLE, "b.json": JSON}, "", "Set format to sklearn or xgboost"),
    ({"a.bst": TEXT}, "xgboost", "a.bst is a LightGBM model. Set format to lightgbm."),
    (JOBLIB, "xgboost", "model.joblib is a pickle. Set format to sklearn."),
    (JOBLIB, "onnx", "If model.joblib is the model, set format"),
    (JOBLIB, "mlflow", "no model of the format mlflow, such as MLmodel"),
    (JOBLIB, "model-settings", "such as model-settings.json"),
    ({"a.onnx": b"x"}, "sklearn", "no model of the format sklearn, such as model.joblib"),
    ({"a.h5": b"x", "words.pkl": PICKLE}, "", "a.h5 is a Keras model"),
    ({"1/a.pkl": PICKLE, "2/notes.md": b""}, "sklearn", "no model of the format sklearn"),
    ({"a.pkl": pickle.dumps({"model": Fraction(1)})}, "", "Save the estimator alone"),
    ({"a.pkl": gzip.compress(LABELS)}, "", "a.pkl is a pickled dict, list or array"),
    ({"a.json": b'[\n  { "nodeid": 0'}, "", "Use save_model"),
    ({"a.txt": TEXT.replace(b"\n", b"\r\n")}, "", "Windows line endings"),
    ({"a.json": b"\xef\xbb\xbf" + JSON}, "", "a.json is a model with a byte order mark"),
    ({"a.pkl": POINTER, "scaler.pkl": PICKLE}, "", "a.pkl is a git-lfs pointer"),
    ({"model.pkl": LABELS, "scaler.pkl": PICKLE}, "", "model.pkl is a pickled dict"),
    ({"model.json": b"", "scaler.pkl": PICKLE}, "", "model.json is no model of a known format"),
    ({"model.cbm": b"CBM1", "scaler.pkl": PICKLE}, "", "scaler.pkl may be only a part of it"),
    ({"xgb.model": bytes(9), "scaler.pkl": PICKLE}, "", "xgb.model is no model of a known format"),
    ({"model.json": b'[{"nodeid": 0', "scaler.pkl": PICKLE}, "", "Use save_model"),
    ({"trees": UBJSON, "scaler.pkl": PICKLE}, "", "several formats (scaler.pkl, trees)"),
    ({"a.joblib": b""}, "", "a.joblib is empty"),
    ({"model.txt": POINTER}, "", "model.txt is a git-lfs pointer"),
    (MLFLOW | {"model.pkl": POINTER}, "", "is a git-lfs pointer"),
    ({SETTINGS: b'{"name": "m",\n}'}, "", f"{SETTINGS}, it is not JSON: "),
    ({SETTINGS: b"[]"}, "", "it is not a JSON object"),
    ({SETTINGS: b'{"max_batch_size": "many"}'}, "", "max_batch_size: Input should be"),
    (settings(), "", "names no implementation"),
    (settings("a.B", uri="s3://bucket/m"), "", "parameters.uri is the remote 's3://bucket/m'"),
    (settings("a.B", uri="../other"), "", "must be a path inside the model's folder"),
    (settings("a.B", uri="/etc/weights"), "", "must be a path inside the model's folder"),
    (settings("a.B", environment_tarball="e.tgz"), "", "environment_tarball cannot be used"),
    (settings("a.B", environment_path="env"), "", "environment_path cannot be used"),
    (stock("sklearn", uri="b.pkl") | JOBLIB, "", "names b.pkl, which is not there"),
    (stock("sklearn") | JOBLIB, "xgboost", "format is xgboost, but the implementation in"),
    (stock("xgboost") | JOBLIB, "", "is for xgboost, but"),
    (under("1", OWN) | under("2", OWN), "", f"versions (1/{SETTINGS}, 2/{SETTINGS}). Name one"),
]


@pytest.mark.parametrize(("files", "asked", "why"), REFUSED, ids=[why for *_, why in REFUSED])
async def test_what_cannot_work_is_refused_with_the_way_out(node, source, files, asked, why):
    assert why in await refusal(inspected(node, source(files), format=asked))


@pytest.mark.parametrize(
    ("name", "data", "asked", "why"),
    [
        ("a.joblib", PICKLE, "onnx", "is a pickle. Set format to sklearn."),
        ("a.joblib", b"PK\x03\x04", "", "If skops wrote it"),
        ("a.pkl", POINTER, "", "is a git-lfs pointer"),
        ("a.json", b'{"a": 1}', "xgboost", "is a file of no known kind"),
        ("a.h5", b"x", "sklearn", "is a Keras model"),
        ("a.tar.gz", b"x", "sklearn", "is damaged or no archive"),
        (SETTINGS, OWN[SETTINGS], "", "Name the folder that it is in"),
        ("MLmodel", MLFLOW["MLmodel"], "", "Name the folder that it is in"),
    ],
)
async def test_so_is_a_lone_file(node, tmp_path, name, data, asked, why):
    write(tmp_path, {name: data})
    assert why in await refusal(inspected(node, tmp_path / name, format=asked))


@pytest.mark.parametrize(
    ("field", "value"),
    [("helpers", ("h",)), ("gpus", 1), ("engine", '{"dtype": "half"}'), ("chat_template", "t")],
)
async def test_fields_for_tritons_models_are_refused_by_name(node, source, field, value):
    why = await refusal(inspected(node, source(JOBLIB), **{field: value}))
    assert f"the format sklearn, which takes no {field}. Remove {field}" in why


@pytest.mark.parametrize("step", [JOBLIB, under("1", JOBLIB), MLFLOW, OWN, under("1", OWN)])
async def test_it_cannot_be_an_ensembles_step(node, tmp_path, step):
    write(tmp_path, under("m", ensemble("s")) | under("s", step))
    assert "a step must be one. Serve it as" in await refusal(inspected(node, tmp_path / "m"))


async def test_the_same_files_in_another_format_are_another_revision(node, source):
    both = source(JOBLIB | {"model.json": JSON})
    revisions = [await inspected(node, both, format=name) for name in ("sklearn", "xgboost")]
    assert revisions[0].digest != revisions[1].digest


CHECKPOINT = {"config.json": b'{"model_type": "gpt2"}', "pytorch_model-1-of-1.bin": b"x"}
TRITONS = {
    "a pickle beside model.py": (MODEL | {"1/model.pkl": PICKLE}, "sklearn"),
    "the same with no config": ({"1/model.py": MODEL["1/model.py"], "1/a.pkl": PICKLE}, "sklearn"),
    "a class from another module": ({"1/model.py": b"from b import *", "1/a.pkl": PICKLE}, ""),
    "the same, loose": ({"model.py": MODEL["1/model.py"]} | JOBLIB, "sklearn"),
    "the tree backend": ({"config.pbtxt": b'backend: "fil"', "1/xgboost.json": JSON}, "xgboost"),
    "a config beside settings": (MODEL | OWN, "sklearn"),
    "an ONNX export": ({"a.onnx": b"x"} | JOBLIB, ""),
    "one in a folder": ({"onnx/a.onnx": b"x", "model.json": JSON}, ""),
    "one beside a project's runs": ({"a.onnx": b"x"} | under("mlruns/a", MLFLOW), ""),
    "one that MLflow has saved": ({"MLmodel": b"flavors:\n  onnx: {}", "model.onnx": b"x"}, ""),
    "a SavedModel of MLflow's": (
        {"MLmodel": b"flavors:\n  tensorflow: {}", "data/model/saved_model.pb": b"x"},
        "",
    ),
    "a checkpoint": (CHECKPOINT | {"args.pkl": PICKLE}, ""),
}


@pytest.mark.parametrize(("files", "kserves"), TRITONS.values(), ids=TRITONS)
async def test_a_model_for_triton_stays_one(node, source, files, kserves):
    tritons = await inspected(node, source(files), format=ANY_OF_TRITONS)
    for asked in ("", kserves):
        revision = await inspected(node, tritons.recipe.source, format=asked)
        assert (revision.digest, revision.parts) == (tritons.digest, tritons.parts)
        assert content(await node.fetch(revision)) == content(await node.fetch(tritons))


@pytest.mark.parametrize(
    "files",
    [
        {"a.onnx": b"x"} | settings("a.B"),
        {"a.onnx": b"x", SETTINGS: b"{"},
        {"artifacts/a.onnx": b"x", "MLmodel": b""},
        {"model.py": b"from base import *"} | JOBLIB,
        CHECKPOINT | settings("a.B"),
    ],
)
async def test_a_stored_revision_on_triton_keeps_its_files(node, source, files):
    tritons = await inspected(node, source(files), format=ANY_OF_TRITONS)
    stored = Revision("r", Recipe(tritons.recipe.source), tritons.digest, tritons.parts)
    assert await node.storage.has(stored)
    assert not (await node.storage.inspect("m", stored.recipe, stored.digest)).parts
    assert content(await node.fetch(stored)) == content(await node.fetch(tritons))


async def listed(node, folder, files):
    found = await node.storage.list_models(write(folder / "r", files))
    return {name: (source.removeprefix(f"{folder}/r/"), helpers) for name, source, helpers in found}


async def test_a_repository_lists_files_and_folders_under_the_names_that_clients_call(
    node, tmp_path
):
    files = {
        "iris.joblib.gz": gzip.compress(PICKLE),
        "twin.json": JSON,
        "twin.txt": TEXT,
        "churn/clf.pkl": PICKLE,
        f"folder/{SETTINGS}": b'{"name": "sentiment"}',
        f"broken/{SETTINGS}": b"{",
        "run/artifacts/model/MLmodel": b"",
        "settings.json": b'{"debug": true}',
        "requirements.txt": b"xgboost",
        "docs/notes.txt": b"tree",
    }
    entries = {"iris": "iris.joblib.gz", "sentiment": "folder"}
    entries |= {name: name for name in ("twin.json", "twin.txt", "churn", "broken", "run")}
    assert await listed(node, tmp_path, files) == {n: (entry, []) for n, entry in entries.items()}
    assert "one model" in await refusal(node.storage.list_models(str(tmp_path / "r/folder")))


async def test_the_pickles_that_tritons_models_read_are_not_listed(node, tmp_path):
    reads = b'open("../../scaler.pkl"); open("../../common/a.pkl")'
    names = b'parameters { key: "a" value { string_value: "$$TRITON_MODEL_DIRECTORY/../w/a.pkl" } }'
    files = under("a", {"config.pbtxt": names, "1/model.py": reads})
    files |= {"v/1/model.pkl": PICKLE, "v/1/train.py": reads, "labels.pkl": LABELS}
    files |= dict.fromkeys(("scaler.pkl", "common/a.pkl", "w/a.pkl", "iris.pkl"), PICKLE)
    (tmp_path / "r").mkdir()
    (tmp_path / "r/key.json").symlink_to(write(node.folder, {"key": b"{}"}) + "/key")  # Unreadable.
    assert await listed(node, tmp_path, files) == {
        "a": ("a", ["common", "scaler.pkl"]),
        "iris": ("iris.pkl", []),
        "v": ("v", []),
    }
