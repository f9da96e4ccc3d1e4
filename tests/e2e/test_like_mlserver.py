"""The same calls go to a plain MLServer, and through a Triton node to one with the same files."""

import gzip
import http.client
import json
import re
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np
import pytest
import tritonclient.http as triton_http
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc
from tritonclient.utils import (
    InferenceServerException,
    serialize_byte_tensor,
    triton_to_np_dtype,
)

from mesh.spec import Recipe, RolloutLimits, Spec
from tests.support import classical, release
from tests.support.classical import WorkerModel
from tests.support.harness import metric
from triton_mesh.commands.local import traffic
from triton_mesh.commands.local.process import free_port, wait_until

TRAINING = """
import os, joblib, lightgbm, pandas, xgboost
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
iris = load_iris()
X, y = iris.data, iris.target
frame = pandas.DataFrame({"city": ["Oslo", "Zürich"] * 4, "age": [20, 21, 30, 31, 40, 41, 50, 51]})
columns = make_column_transformer(
    (OneHotEncoder(handle_unknown="ignore"), ["city"]), (StandardScaler(), ["age"])
)
numbers = LogisticRegression(max_iter=500).fit(X, y)
texts = make_pipeline(CountVectorizer(), LogisticRegression())
for name, model in {
    "numbers": numbers,
    "batched": numbers,
    "declared": numbers,
    "narrow": LogisticRegression(max_iter=500).fit(X[:, :3], y),
    "labels": LogisticRegression(max_iter=500).fit(X, iris.target_names[y]),
    "texts": texts.fit(["très bon film", "a bad film"], ["good", "bad"]),
    "frames": make_pipeline(columns, LogisticRegression()).fit(frame, [0, 1] * 4),
    "scaler": StandardScaler().set_output(transform="pandas").fit(X),
}.items():
    os.makedirs(name, exist_ok=True)
    joblib.dump(model, f"{name}/model.joblib")
xgboost.XGBClassifier(n_estimators=3, n_jobs=1).fit(X, y).save_model("xgb/model.json")
options = {"objective": "multiclass", "num_class": 3, "verbose": -1, "num_threads": 1}
lightgbm.train(options, lightgbm.Dataset(X, y), 3).save_model("lgb/model.bst")
"""
SKLEARN = {"implementation": "mlserver_sklearn.SKLearnModel"}
SETTINGS = {
    **dict.fromkeys(("numbers", "labels", "texts", "frames", "scaler"), SKLEARN),
    "batched": {**SKLEARN, "max_batch_size": 4, "max_batch_time": 0.05},
    "declared": {
        **SKLEARN,
        "platform": "classical",
        "versions": ["v1.2"],
        "parameters": {"version": "v1.2", "content_type": "np"},
        "inputs": [
            {
                "name": "x",
                "datatype": "FP64",
                "shape": [-1, 4],
                "parameters": {"content_type": "np"},
            }
        ],
        "outputs": [{"name": "predict", "datatype": "BYTES", "shape": [-1, 1]}],
    },
    "xgb": {"implementation": "mlserver_xgboost.XGBoostModel"},
    "lgb": {"implementation": "mlserver_lightgbm.LightGBMModel"},
    "mirror": {"implementation": "mirror_runtime.Mirror"},
}
# A generated id, and the time in an error of XGBoost's with the addresses in its trace.
_BY_CHANCE = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d\d:\d\d:\d\d|0x[0-9a-f]+")
TARGET, SERVING = ({"triton-mesh-revision": role} for role in ("target", "serving"))
_CONTENTS = {"FP64": "fp64", "FP32": "fp32", "INT64": "int64", "BYTES": "bytes", "BOOL": "bool"}


def tensor(data, datatype="FP64", name="x", **parameters):
    flat = np.array(data, object).ravel().tolist()
    fields = {"name": name, "datatype": datatype, "shape": list(np.shape(data)), "data": flat}
    return fields | ({"parameters": parameters} if parameters else {})


def asking(*inputs, outputs=(), **parameters):
    document = {"inputs": list(inputs)} | ({"parameters": parameters} if parameters else {})
    return document | ({"outputs": [{"name": name} for name in outputs]} if outputs else {})


FLOWERS = [[5.1, 3.5, 1.4, 0.2], [6.9, 3.1, 5.4, 2.1]]
ROWS, NARROW = tensor(FLOWERS), tensor([[5.1, 3.5, 1.4]])
TEXTS = tensor(["très bon", "bad"], "BYTES", content_type="str")
CITY = tensor(["Zürich", "Oslo"], "BYTES", "city", content_type="str")
AGE = tensor([33, 33], "INT64", "age")
ANSWERED = {
    "numbers": ("numbers", asking(ROWS)),
    "an id": ("numbers", asking(ROWS) | {"id": "a 1"}),
    "two outputs": ("numbers", asking(ROWS, outputs=["predict", "predict_proba"])),
    "FP32": ("numbers", asking(tensor(FLOWERS, "FP32"))),
    "a megabyte": ("numbers", asking(tensor(FLOWERS * 16_000), outputs=["predict_proba"])),
    "string labels": ("labels", asking(ROWS)),
    "texts": ("texts", asking(TEXTS, outputs=["predict_proba"])),
    "a data frame": ("frames", asking(CITY, AGE, outputs=["predict_proba"], content_type="pd")),
    "a data frame back": ("scaler", asking(ROWS, outputs=["transform"])),
    "a batch": ("batched", asking(ROWS)),
    "undeclared names": ("declared", asking(tensor(FLOWERS, "FP32", "other"))),
    "its version": ("declared/v1.2", asking(ROWS)),
    "XGBoost": ("xgb", asking(ROWS, outputs=["predict_proba"])),
    "LightGBM": ("lgb", asking(ROWS)),
    "parameters": ("mirror", asking(TEXTS, flag=True, count=2, text="é", sequence_id=4)),
    "an unknown content type": ("numbers", asking(ROWS, content_type="nope")),
    "no inputs": ("mirror", asking()),
    "an input named as an extension": ("mirror", asking(tensor([1.0], name="classification"))),
}
REFUSED = {
    "too few features": ("numbers", asking(NARROW)),
    "too few for XGBoost": ("xgb", asking(NARROW)),
    "too few for LightGBM": ("lgb", asking(NARROW)),
    "too few in a batch": ("batched", asking(NARROW)),
    "NaN": ("numbers", asking(tensor([[float("nan")] * 4]))),
    "data short of its shape": ("numbers", asking(ROWS | {"shape": [3, 4]})),
    "two inputs": ("numbers", asking(ROWS, NARROW)),
    "no input": ("numbers", asking()),
    "an unknown output": ("numbers", asking(ROWS, outputs=["nope"])),
    "an output that it lacks": ("numbers", asking(ROWS, outputs=["transform"])),
    "a missing column": ("frames", asking(CITY, content_type="pd")),
    "a version of none": ("numbers/1", asking(ROWS)),
    "another version": ("declared/v2", asking(ROWS)),
    **{f"its own {n}": ("mirror", asking(status=n)) for n in (400, 404, 418, 422, 500, 503)},
}
ONLY_JSON = {
    "an id that is not ASCII": ("numbers", asking(ROWS) | {"id": "ü"}),
    "nested data": ("numbers", asking(ROWS | {"data": FLOWERS})),
    "nulls": ("numbers", asking(ROWS) | {"id": None, "parameters": None, "outputs": None}),
    "a null in the data": ("xgb", asking(tensor([[None, 3.5, 1.4, 0.2]]))),
    "strings as they are": ("mirror", asking(tensor(["é"], "BYTES"))),
    "any parameter": ("mirror", asking(ratio=0.1, names=["a"], none=None, more={"a": 1})),
    "a reply that is not text": ("mirror", asking(not_text=True)),
    "a long error": ("mirror", asking(status=400, length=50_000)),
    "an unknown datatype": ("numbers", asking(ROWS | {"datatype": "FP65"})),
    "a long invalid request": ("numbers", {"inputs": [{"data": [0.5] * 20_000}]}),
    "a list": ("numbers", []),
    "no JSON": ("numbers", b'{"inputs": ['),
    "no body": ("numbers", b""),
}


class Server(NamedTuple):
    address: str
    rest_port: int

    def rest(self, model, route="/infer", document=None, **headers):
        name, _, version = model.partition("/")
        path = f"/v2/models/{name}{version and f'/versions/{version}'}{route}"
        body = document if isinstance(document, bytes | None) else json.dumps(document).encode()
        headers = {"Content-Type": "application/json", **headers}
        with closing(http.client.HTTPConnection("127.0.0.1", self.rest_port, timeout=60)) as link:
            link.request("GET" if body is None else "POST", path, body, headers)
            reply = link.getresponse()
            text = reply.read()
        if reply.headers["Content-Encoding"]:
            text = gzip.decompress(text)
        told = [reply.headers[name] for name in ("Content-Type", "X-Score") if text]
        return reply.status, _BY_CHANCE.sub("", text.decode()), told

    def grpc(self, method, message, **options):
        unlimited = [("grpc.enable_retries", 0), ("grpc.max_receive_message_length", -1)]
        with grpc.insecure_channel(self.address, unlimited) as channel:
            call = getattr(service_pb2_grpc.GRPCInferenceServiceStub(channel), method)
            try:
                reply, ended = call.with_call(message, timeout=60, **options)
            except grpc.RpcError as error:
                return error.code().name, _BY_CHANCE.sub("", error.details()), []
        return "OK", reply, [pair for pair in ended.trailing_metadata() if pair[0][:3] != "ce-"]

    def stream(self, messages, **options):
        with grpc.insecure_channel(self.address, [("grpc.enable_retries", 0)]) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            return list(stub.ModelStreamInfer(iter(messages), timeout=60, **options))


def message_of(model, document, raw=True):
    def parameters(holder):
        kinds = {bool: "bool_param", int: "int64_param", str: "string_param"}
        return {k: {kinds[type(v)]: v} for k, v in holder.get("parameters", {}).items()}

    name, _, version = model.partition("/")
    message = pb.ModelInferRequest(
        model_name=name,
        model_version=version,
        id=document.get("id"),
        parameters=parameters(document),
        outputs=document.get("outputs"),
    )
    for given in document["inputs"]:
        datatype, data = given["datatype"], given["data"]
        added = message.inputs.add(
            name=given["name"],
            datatype=datatype,
            shape=given["shape"],
            parameters=parameters(given),
        )
        data = [text.encode() for text in data] if datatype == "BYTES" else data
        array = np.array(data, triton_to_np_dtype(datatype))
        if not raw:
            getattr(added.contents, f"{_CONTENTS[datatype]}_contents").extend(data)
        elif datatype == "BYTES":
            message.raw_input_contents.append(serialize_byte_tensor(array).item())
        else:
            message.raw_input_contents.append(array.tobytes())
    return message


def prepare(folder):
    saved = folder / "saved"
    for name, settings in SETTINGS.items():
        (saved / name).mkdir(parents=True)
        (saved / name / "model-settings.json").write_text(json.dumps({"name": name, **settings}))
    shutil.copy(Path(classical.__file__).with_name("mirror_runtime.py"), saved / "mirror")
    classical.train(saved, TRAINING)
    models = folder / "plain" / "models"
    for name in SETTINGS:
        shutil.copytree(saved / name, models / name)
    with classical.plain(models.parent, models) as plain, classical.started(folder / "own") as own:
        yield saved, plain, own


@pytest.fixture(scope="module")
def mesh(prepared, launch_shared):
    """It has `entry` on a Triton node, `holder` on the other, and `plain` beside them."""
    mesh, ports = launch_shared(0, "--memory=1Gi", "--lease-ttl=30s"), (free_port(), free_port())
    mesh.saved, plain, own = prepared
    flags = [f"--rest-listen=127.0.0.1:{port}" for port in ports]
    nodes = mesh.start_nodes(mesh.prepare(flags[0]), mesh.prepare_beside(own, flags[1]))
    mesh.entry, mesh.holder = map(Server, (node.address for node in nodes), ports)
    specs = (Spec(name, Recipe(str(mesh.saved / name))) for name in SETTINGS)
    mesh.deploy(mesh.controlled("echo").spec(), *specs)
    mesh.plain = Server(plain.address, plain.http_port)
    return mesh


def same(mesh, ask):
    expected = ask(mesh.plain)
    assert ask(mesh.entry) == expected
    return expected


@pytest.mark.parametrize("case", [*ANSWERED, *REFUSED, *ONLY_JSON])
def test_rest(mesh, case):
    model, document = (ANSWERED | REFUSED | ONLY_JSON)[case]
    status, *_ = same(mesh, lambda server: server.rest(model, document=document))
    assert case in ONLY_JSON or (status == 200) == (case in ANSWERED)


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("case", [*ANSWERED, *REFUSED])
def test_grpc(mesh, case, raw):
    message = message_of(*(ANSWERED | REFUSED)[case], raw)
    code, *_ = same(mesh, lambda server: server.grpc("ModelInfer", message))
    assert (code == "OK") == (case in ANSWERED)


@pytest.mark.parametrize("model", ["numbers", "mirror", "declared", "declared/v1.2", "declared/2"])
def test_metadata_and_readiness(mesh, model):
    named = dict(zip(("name", "version"), model.split("/"), strict=False))
    same(mesh, lambda server: server.grpc("ModelMetadata", pb.ModelMetadataRequest(**named)))
    same(mesh, lambda server: server.rest(model, ""))
    ready = (server.rest(model, "/ready") for server in (mesh.plain, mesh.entry))
    expected, found = [(status, json.loads(text or "null")) for status, text, _ in ready]
    assert found == expected
    code, reply, _ = mesh.entry.grpc("ModelReady", pb.ModelReadyRequest(**named))
    assert (
        reply.ready if expected[0] == 200 else (code, reply) == ("NOT_FOUND", expected[1]["error"])
    )


def test_headers_and_compression(mesh):
    body, message = json.dumps(asking(ROWS)).encode(), message_of("mirror", asking(ROWS))
    zipped = {"Content-Encoding": "gzip", "Accept-Encoding": "gzip", "X-Tenant": "a b"}
    found = same(
        mesh, lambda server: server.rest("mirror", "/infer", gzip.compress(body), **zipped)
    )
    assert "'x-tenant': 'a b'" in found[1] and found[2][1] == "7"
    assert mesh.holder.rest("mirror", "/infer", gzip.compress(body), **zipped) == found
    same(mesh, lambda server: server.rest("mirror", "/infer", body, **{"Content-Type": "text/csv"}))

    headers = [("x-key-bin", b"\xff"), ("mm-vmodel-id", "mirror")]
    options = {"metadata": headers, "compression": grpc.Compression.Gzip}
    found = same(mesh, lambda server: server.grpc("ModelInfer", message, **options))
    assert found[2] == [("x-score", "7")]
    message.model_name = ""
    for server in (mesh.entry, mesh.holder):
        assert server.grpc("ModelInfer", message, **options) == found


def test_the_meshs_own_headers_neither_reach_a_model_nor_come_from_it(mesh):
    document, secret = asking(all_headers=True), {"authorization": "Bearer secret"}
    message = message_of("mirror", document)
    _, reply, trailers = mesh.entry.grpc("ModelInfer", message, metadata=[*secret.items()])
    for seen in (str(reply), mesh.entry.rest("mirror", document=document, **secret)[1]):
        assert "Ce-Type" in seen and not re.search("Bearer|triton-mesh", seen)
    assert trailers == [("x-score", "7")]


def test_the_stock_http_client_with_json_and_with_binary_tensors(mesh):
    def labels(server, binary):
        rows = triton_http.InferInput("x", [2, 4], "FP64")
        rows.set_data_from_numpy(np.array(FLOWERS), binary_data=binary)
        with triton_http.InferenceServerClient(f"127.0.0.1:{server.rest_port}") as client:
            return client.infer("labels", [rows]).as_numpy("predict").ravel().astype(str).tolist()

    assert same(mesh, lambda server: labels(server, False)) == ["setosa", "virginica"]
    assert labels(mesh.entry, True) == ["setosa", "virginica"]


@pytest.mark.parametrize("via", ["entry", "holder"])
def test_a_stream_mixes_both_runtimes_in_order(mesh, via):
    echo = asking(tensor([7], "INT64", "IN"))
    asked = [("mirror", asking(ROWS)), ("echo", echo), ("numbers", asking(NARROW))]
    asked += [("batched", asking(tensor([[n, 3.0, n, 1.0]]))) for n in (1.0, 4.0, 5.0, 9.0)]
    messages = [message_of(*each) for each in asked]
    replies = getattr(mesh, via).stream(messages * 2)
    with pytest.raises(grpc.RpcError, match="X has 3 features"):
        getattr(mesh, via).stream(messages[2:], metadata=[("triton_grpc_error", "true")])
    found = [reply.error_message or reply.infer_response for reply in replies]
    assert [each.model_name for each in (found.pop(8), found.pop(1))] == ["echo"] * 2
    del messages[1]
    assert found == [mesh.plain.grpc("ModelInfer", message)[1] for message in messages] * 2


def test_calls_that_mlserver_lacks_are_answered(mesh):
    def counts(model=""):
        entries = client.get_inference_statistics(model).model_stats
        stats = {entry.name: entry.inference_stats for entry in entries}
        return {name: np.array([it.success.count, it.fail.count]) for name, it in stats.items()}

    with traffic.client(mesh.entry.address) as client:
        config = client.get_model_config("declared", "v1.2", as_json=True)["config"]
        assert (config["name"], config["backend"]) == ("declared", "sklearn")
        assert config["input"] == [{"name": "x", "data_type": "TYPE_FP64", "dims": ["-1", "4"]}]
        assert json.loads(mesh.entry.rest("lgb", "/config")[1])["backend"] == "lightgbm"
        for ask in (client.get_model_config, client.get_inference_statistics):
            with pytest.raises(InferenceServerException, match="declared with version 2 not found"):
                ask("declared", "2")

        before = counts()
        assert before.keys() >= {"echo", *SETTINGS}
        for rows in (ROWS, ROWS, NARROW):
            mesh.entry.rest("labels", document=asking(rows))
        assert (counts("labels")["labels"] - before["labels"]).tolist() == [2, 1]

        assert client.get_server_metadata().name == "triton"
        client.unload_model("scaler")
        wait_until(lambda: not client.is_model_ready("scaler"))
        client.load_model("scaler")
        assert "scaler" in {m.name for m in client.get_model_repository_index().models}
        assert mesh.entry.rest("scaler", document=asking(ROWS, outputs=["transform"]))[0] == 200
    server = mesh.holder.grpc("ServerMetadata", pb.ServerMetadataRequest())[1]
    assert (server.name, server.version[:3]) == ("mlserver", "1.7")


def test_calls_that_it_cannot_serve_are_refused_by_name(mesh):
    classes = asking(ROWS) | {"outputs": [{"name": "predict", "parameters": {"classification": 2}}]}
    for route, name in {
        "/infer": "classification",
        "/generate": "generate",
        "/generate_stream": "generate",
        "/infer_stream": "infer_stream",
    }.items():
        status, text, _ = mesh.entry.rest("numbers", route, classes)
        assert status == 501 and f"{name} is refused" in text
    message = message_of("numbers", asking(ROWS, outputs=["predict"]))
    message.outputs[0].parameters["classification"].int64_param = 2
    code, details, _ = mesh.entry.grpc("ModelInfer", message)
    assert code == "UNIMPLEMENTED" and "classification is refused" in details


@pytest.mark.side_by_side
def test_a_request_waits_for_a_model_of_either_runtime_that_has_just_been_applied(mesh):
    mesh.apply(Spec("fresh", Recipe(str(mesh.saved / "texts")), min_copies=0))
    assert mesh.entry.rest("fresh", document=asking(TEXTS))[0] == 200
    mesh.apply(mesh.controlled("fresh-echo").spec())
    assert mesh.entry.rest("fresh-echo", document=asking(tensor([7], "INT64", "IN")))[0] == 200


def hold_canary(mesh, spec):
    mesh.apply(replace(spec, canary_percent=50, limits=RolloutLimits(5, min_requests=20)))
    mesh.await_status(spec.name, lambda report: report.canary_held)


def verdict(mesh, model):
    return mesh.await_status(model, lambda r: r.failure and r.failure.rolled_back).reason


@pytest.mark.side_by_side
def test_a_canary_is_blamed_only_for_what_the_old_revision_answers(mesh):
    def failures(rows):
        message, options = message_of("judged", asking(rows)), {"metadata": [*TARGET.items()]}
        [streamed] = mesh.entry.stream([message], **options)
        code, *_ = mesh.entry.grpc("ModelInfer", message, **options)
        status, *_ = mesh.entry.rest("judged", document=asking(rows), **TARGET)
        return bool(streamed.error_message) + (code != "OK") + (status != 200)

    mesh.deploy(Spec("judged", Recipe(str(mesh.saved / "numbers"))))
    hold_canary(mesh, Spec("judged", Recipe(str(mesh.saved / "narrow"))))
    for mistake in (tensor([[1.0]]), tensor([[float("nan")] * 4]), tensor([[1.0] * 5])) * 3:
        assert failures(mistake) == 3
    assert mesh.entry.rest("judged", document=b"{", **TARGET)[0] == 422
    assert [failures(rows) for rows in (*[NARROW] * 6, ROWS)] == [0] * 6 + [3]
    # The verdict may come after the second of the three.
    assert re.search("(10% of its 20|14.3% of its 21) requests failed", verdict(mesh, "judged"))


@pytest.mark.side_by_side
def test_a_canary_that_leaves_triton_is_judged_by_the_old_config(mesh, tmp_path):
    def status(number, name="IN"):
        document = asking(tensor([number], "INT64", name))
        return mesh.entry.rest("leaving", document=document, **TARGET)[0]

    mesh.deploy(mesh.controlled("leaving").spec())
    hold_canary(mesh, WorkerModel(tmp_path, "leaving").spec())
    assert mesh.entry.rest("leaving", document=b"{", **TARGET)[0] == 422
    assert [status(-1, "NOPE") for _ in range(5)] == [500] * 5
    assert [status(number) for number in range(17, -3, -1)] == [200] * 18 + [500] * 2
    assert "10% of its 20 requests failed" in verdict(mesh, "leaving")


@pytest.mark.side_by_side
def test_in_a_rollout_between_runtimes_each_copy_gets_its_own_form(mesh, tmp_path):
    def answered_by_mlserver():
        status, text, _ = mesh.entry.rest("moving", document=asking(tensor([7], "INT64", "IN")))
        assert status == 200, text
        who = json.loads(text)["outputs"][1]
        assert ("parameters" in who) == (who["data"] == ["old"])  # A translation has none.
        return "parameters" in who

    mesh.deploy(WorkerModel(tmp_path, "moving", "old").spec())
    new, seen = mesh.controlled("moving").spec(), set()
    mesh.apply(replace(new, shadow_percent=100))
    mesh.await_status("moving", lambda report: report.canary_held)
    assert answered_by_mlserver()
    wait_until(lambda: metric(mesh.nodes[0], "triton_mesh_shadow_requests_total", outcome="ok"))
    hold_canary(mesh, new)
    wait_until(lambda: seen.add(answered_by_mlserver()) or len(seen) == 2, every_s=0.01)

    # Triton takes no null for an id. That counts against the canary, which never gets the request.
    document = asking(tensor([7], "INT64", "IN")) | {"id": None}
    assert mesh.entry.rest("moving", document=document, **SERVING)[0] == 200
    assert {mesh.entry.rest("moving", document=document, **TARGET)[0] for _ in range(20)} == {500}
    assert "requests failed" in verdict(mesh, "moving")


def test_a_node_of_the_last_release_is_refused_what_it_would_garble(mesh):
    """It comes last, as that node stays in the mesh."""
    old = mesh.prepare(f"--rest-listen=127.0.0.1:{(port := free_port())}")
    old.program = release.installed(release.LAST)
    old.start()
    entry = Server(old.address, port)
    status, text, _ = entry.rest("numbers", document=asking(ROWS))
    assert status == 200 and json.loads(text)["outputs"][0]["data"] == [0, 2]
    for model, document in (ANSWERED["a data frame"], ("mirror", asking(ratio=0.5))):
        status, text, _ = entry.rest(model, document=document)
        assert status == 503 and "release 0.1.0" in text
    message = message_of(*ANSWERED["a data frame"])
    assert entry.grpc("ModelInfer", message)[:2] == mesh.plain.grpc("ModelInfer", message)[:2]
