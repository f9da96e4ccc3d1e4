"""ModelMesh's files as they are: loose models, schemas, claims and default keys."""

import json

import pytest

from mesh.sources import located
from mesh.spec import Recipe
from mesh.state import Revision
from sidecar.protocols import pbtxt
from sidecar.storage.sources.keys import default_key, read_key
from tests.storage.kit import MODEL, Node, content, refusal, tarred, under, write

SAVED = ("saved_model.pb", "variables/variables.index")
LAID_OUT = [f"1/model.savedmodel/{name}" for name in SAVED]
LAYOUTS = {
    "a SavedModel": (SAVED, LAID_OUT),
    "one in a folder": ([f"model.savedmodel/{name}" for name in SAVED], LAID_OUT),
    "one as a version": ([f"1/{name}" for name in SAVED], LAID_OUT),
    "one file of any name": (["mnist-8.onnx", "labels.txt"], ["1/model.onnx", "1/labels.txt"]),
    "the same as a version": (["3/mnist-8.onnx"], ["3/model.onnx"]),
    "the usual one of several": (
        ["onnx/model.onnx", "onnx/model.onnx_data", "onnx/int8.onnx", "model.safetensors"],
        ["1/model.onnx", "1/model.onnx_data"],
    ),
}
SCHEMA = {
    "inputs": [{"name": "text", "datatype": "BYTES", "shape": [-1, 1]}],
    "outputs": [{"name": "score", "datatype": "FP32", "shape": [-1]}],
}


@pytest.mark.parametrize(("given", "staged"), LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("packed", [False, True])
async def test_loose_files_get_tritons_layout(node, tmp_path, given, staged, packed):
    files = {name: name.encode() for name in given}
    write(tmp_path, {"m.tgz": tarred(under("m", files))} if packed else under("m", files))
    revision = await node.inspect(tmp_path / ("m.tgz" if packed else "m"))
    assert revision.parts[0].backend in ("tensorflow", "onnxruntime")
    assert content(await node.fetch(revision) / "m").keys() == set(staged)


@pytest.mark.parametrize(
    ("source", "name", "why"),
    [
        ("m", "m/1/model.h5", "model.h5 is a Keras model"),
        ("model.gguf", "model.gguf", "model.gguf is weights without code"),
    ],
)
async def test_what_triton_cannot_load_is_named(node, tmp_path, source, name, why):
    write(tmp_path, {name: b"x"})
    assert why in await refusal(node.inspect(tmp_path / source))


@pytest.mark.parametrize(
    ("files", "dims"),
    [
        ({"net.onnx": b""}, [[-1, 1], [-1]]),
        (
            {"1/model.onnx": b"", "config.pbtxt": b'max_batch_size: 8 input { name: "old" }'},
            [[1], [1]],
        ),
    ],
)
async def test_a_schema_gives_the_inputs_and_outputs(node, tmp_path, files, dims):
    write(tmp_path, under("m", files) | {"schema.json": json.dumps(SCHEMA).encode()})
    recipe = Recipe(str(tmp_path / "m"), schema=str(tmp_path / "schema.json"))
    found = await node.storage.inspect("m", recipe)
    folder = await node.fetch(Revision("r", recipe, found.digest, found.parts))
    settings = pbtxt.parsed((folder / "m" / "config.pbtxt").read_bytes())
    tensors = (*settings.input, *settings.output)
    assert [(each.name, list(each.dims)) for each in tensors] == [
        ("text", dims[0]),
        ("score", dims[1]),
    ]

    write(tmp_path, {"schema.json": b'{"inputs": [{"name": "x", "datatype": "FLOAT"}]}'})
    assert "inputs: 0: datatype" in await refusal(node.storage.inspect("m", recipe))


async def test_a_claim_is_a_folder_under_the_mounts_and_is_fenced_like_one(tmp_path):
    for claim in ("open", "closed"):
        write(tmp_path / "mounts" / claim / "m")
    node = Node(tmp_path, claims_dir=tmp_path / "mounts", allowed=["pvc://open/"])
    assert await node.files("pvc://open/m") == under("m", MODEL)
    assert "--allow-source" in await refusal(node.inspect("pvc://closed/m"))


def test_a_url_without_a_key_takes_the_default_of_its_type(node):
    node.add_key("default_s3", {"type": "s3"})
    headers = {"Accept": ["a", "b"]}
    node.add_key("default_http", {"type": "http", "url": "https://ours.test", "headers": headers})
    urls = ("s3://bucket/m", "gs://bucket/m", "https://ours.test/m.tgz", "https://other.test/m.tgz")
    keys = [default_key(node.folder, located(url, "")) for url in urls]
    assert keys == ["default_s3", "", "default_http", ""]
    assert read_key(node.folder, "default_http")["headers"] == {"Accept": "a, b"}


async def test_import_finds_what_each_models_code_names(node, tmp_path):
    def model(name, code):
        return under(name, MODEL | {"1/model.py": code.encode()})

    steps = b'ensemble_scheduling { step { model_name: "caller" } }'
    write(
        tmp_path / "r",
        model("caller", 'pb.InferenceRequest(model_name="middle")')
        | model(
            "middle", "sys.path.append(dirname(dirname(dirname(__file__)))); import common.text"
        )
        | model("reader", 'open(Path(__file__).parents[2] / "middle" / "vocab.txt")')
        | model("innocent", 'log("middle", "common"); raise SystemExit("never run")')
        | model("broken", "def (")
        | {
            "pipeline/config.pbtxt": steps,
            "common/text.py": b'open("../words.txt")',
            "words.txt": b"a",
        },
    )
    needs = ["common", "middle", "words.txt"]
    listed = await node.storage.list_models(str(tmp_path / "r"))
    assert {model.name: model.helpers for model in listed} == {
        "caller": needs,
        "pipeline": needs,
        "reader": needs,
        "middle": ["common", "words.txt"],
        "innocent": [],
        "broken": [],
    }
