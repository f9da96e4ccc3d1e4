"""tritonclient's three clients get from the mesh what they get from Triton."""

import asyncio
import inspect
import json
from typing import NamedTuple

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from tests.e2e.differential.models import DATATYPES, INTEGERS

ONE = {"INT32": np.ones((1, 1), np.int32)}
ROWS = np.array([[0.1, 0.7, 0.2], [0.5, 0.2, 0.3]], np.float32)


class Failure(NamedTuple):
    status: str
    message: str


class Client:
    """One way to call the three, giving answers that can be compared."""

    def __init__(self, kind, side):
        self.http = kind == "http"
        self.api = {
            "grpc": tritonclient.grpc,
            "asyncio": tritonclient.grpc.aio,
            "http": tritonclient.http,
        }[kind]
        self.connection = self.api.InferenceServerClient(side.http if self.http else side.grpc)

    async def call(self, method, *arguments, **options):
        try:
            answer = getattr(self.connection, method)(*arguments, **options)
            return await answer if inspect.isawaitable(answer) else answer
        except InferenceServerException as error:
            return Failure(error.status().removeprefix("StatusCode."), error.message())

    async def infer(self, model, arrays, outputs=None, classes=0, compression=None, **options):
        inputs = [
            self.api.InferInput(datatype, array.shape, datatype).set_data_from_numpy(array)
            for datatype, array in arrays.items()
        ]
        if outputs:
            requested = self.api.InferRequestedOutput
            options["outputs"] = [requested(name, class_count=classes) for name in outputs]
        for prefix in ("request_", "response_") if self.http else ("",):
            options[f"{prefix}compression_algorithm"] = compression
        result = await self.call("infer", model, inputs, **options)
        if isinstance(result, Failure):
            return result
        reply = result.get_response()
        names = [o["name"] if self.http else o.name for o in _get(reply, "outputs")]
        return {"reply": reply} | {name: result.as_numpy(name).tolist() for name in names}


class Both:
    def __init__(self, kind, sides):
        self.triton, self.mesh = self.sides = [Client(kind, side) for side in sides]
        self.http = self.mesh.http

    async def call(self, *arguments, **options):
        expected = await self.triton.call(*arguments, **options)
        assert await self.mesh.call(*arguments, **options) == expected
        return expected

    async def infer(self, *arguments, **options):
        expected = await self.triton.infer(*arguments, **options)
        assert await self.mesh.infer(*arguments, **options) == expected
        return expected


@pytest.fixture(params=["grpc", "asyncio", "http"])
async def both(request, sides):
    both = Both(request.param, sides)
    yield both
    await asyncio.gather(both.triton.call("close"), both.mesh.call("close"))


def _get(answer, field):
    return answer[field] if isinstance(answer, dict) else getattr(answer, field)


def seen(answer):
    return json.loads(answer["SEEN"][0])


def sample(datatype):
    dtype = triton_to_np_dtype(datatype)
    if datatype in INTEGERS:
        return np.array([[np.iinfo(dtype).min, 1, np.iinfo(dtype).max]], dtype)
    if datatype == "BYTES":
        return np.array([[b"", b"\xff\0\xfe", "naïve ☃".encode()]], object)
    return np.array([[0, -1.5, np.inf]]).astype(dtype)


@pytest.mark.parametrize("datatype", DATATYPES)
async def test_every_datatype_comes_back_full_or_empty(both, datatype):
    full = sample(datatype)
    for array in (full, full[:0], full[:, :0]):
        assert (await both.infer("mirror", {datatype: array}))[datatype] == array.tolist()


async def test_many_inputs_keep_their_order_and_only_the_outputs_named_come_back(both):
    arrays = {datatype: sample(datatype) for datatype in reversed(DATATYPES)}
    answer = await both.infer("mirror", arrays, ["UINT8", "BYTES"], request_id="r-1")
    assert answer.keys() == {"reply", "UINT8", "BYTES"}
    assert _get(answer["reply"], "id") == "r-1"


async def test_a_batch_comes_back_whole(both):
    assert (await both.infer("scores", {"FP32": ROWS}))["FP32"] == ROWS.tolist()


async def test_parameters_reach_the_model(both):
    parameters = {"text": "☃", "large": 2**63 - 1, "flag": False, "fraction": 0.25}
    answer = await both.infer("mirror", ONE, parameters=parameters, timeout=10**7)
    assert (seen(answer)["parameters"], seen(answer)["timeout"]) == (parameters, 10**7)
    assert "FP32" in await both.infer("scores", {"FP32": ROWS}, priority=1)


@pytest.mark.parametrize("sequence", [5, "5", 2**63 - 1])
async def test_a_sequence_keeps_its_id_and_flags(both, sequence):
    step = {"INT32": np.ones(1, np.int32)}
    for flags, marks in (1, {"sequence_start": True}), (0, {}), (2, {"sequence_end": True}):
        answer = await both.infer("steps", step, sequence_id=sequence, **marks)
        assert (seen(answer)["sequence"], seen(answer)["flags"]) == (sequence, flags)


async def test_for_a_sequence_that_is_not_open_the_mesh_adds_the_possible_causes(both):
    step = {"INT32": np.ones(1, np.int32)}
    triton, mesh = [await side.infer("steps", step, sequence_id=9) for side in both.sides]
    assert mesh.status == triton.status
    assert mesh.message.startswith(f"{triton.message}. No copy has it open")


async def test_classification_gives_labels(both):
    answer = await both.infer("scores", {"FP32": ROWS}, ["FP32"], classes=1)
    assert answer["FP32"] == [[b"0.700000:1:dog"], [b"0.500000:0:cat"]]


@pytest.mark.parametrize(("asked", "served"), [("", "2"), ("1", "1"), ("2", "2")])
async def test_the_version_asked_for_answers(both, asked, served):
    answer = await both.infer("scores", {"FP32": ROWS}, model_version=asked)
    assert _get(answer["reply"], "model_version") == served


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
async def test_compressed_calls_are_answered(both, compression):
    array = np.arange(100_000, dtype=np.int32).reshape(2, -1)
    answer = await both.infer("mirror", {"INT32": array}, compression=compression)
    assert answer["INT32"] == array.tolist()


@pytest.mark.parametrize("both", ["grpc", "asyncio"], indirect=True)
async def test_a_call_past_its_deadline_ends_so(both):
    for client in both.sides:
        late = await client.infer("mirror", ONE, parameters={"hang_ms": 500}, client_timeout=0.1)
        assert late.status == "DEADLINE_EXCEEDED"


@pytest.mark.parametrize(
    ("model", "arrays", "options"),
    [
        pytest.param("nope", ONE, {}, id="unknown model"),
        pytest.param("mirror", ONE, {"model_version": "9"}, id="unknown version"),
        pytest.param("mirror", ONE, {"outputs": ["nope"]}, id="unknown output"),
        pytest.param("scores", ONE, {}, id="unknown input"),
        pytest.param("scores", {}, {}, id="missing input"),
        pytest.param("scores", {"FP32": ROWS[:, :2]}, {"request_id": "r"}, id="wrong shape"),
        pytest.param("scores", {"FP32": ROWS[0]}, {}, id="wrong rank"),
        pytest.param("scores", {"FP32": ROWS.repeat(3, 0)}, {}, id="batch too large"),
        pytest.param("steps", {"INT32": ONE["INT32"][0]}, {}, id="no sequence"),
        *(
            pytest.param("mirror", ONE, {"parameters": {"fail": code}}, id=f"model says {code}")
            for code in ("INTERNAL", "NOT_FOUND", "INVALID_ARG", "UNAVAILABLE", "UNSUPPORTED")
        ),
    ],
)
async def test_a_wrong_call_fails_with_the_same_code_and_words(both, model, arrays, options):
    assert isinstance(await both.infer(model, arrays, **options), Failure)


@pytest.mark.parametrize("method", ["is_model_ready", "get_model_metadata"])
async def test_readiness_and_metadata_agree(both, method):
    for model in ("mirror", ""), ("scores", ""), ("scores", "1"), ("scores", "9"), ("nope", ""):
        await both.call(method, *model)


@pytest.mark.parametrize("both", ["grpc", "asyncio"], indirect=True)
async def test_configs_agree(both):
    for model in ("mirror", ""), ("steps", ""), ("scores", "1"), ("scores", "9"), ("nope", ""):
        await both.call("get_model_config", *model)


async def test_the_server_is_live_and_ready(both):
    assert await both.call("is_server_live")
    assert await both.call("is_server_ready")


async def test_the_server_metadata_differs_only_by_five_extensions(both):
    triton, mesh = [await side.call("get_server_metadata") for side in both.sides]
    for field in "name", "version":
        assert _get(mesh, field) == _get(triton, field)
    theirs, ours = set(_get(triton, "extensions")), set(_get(mesh, "extensions"))
    assert ours <= theirs
    assert theirs - ours == {
        *("system_shared_memory", "cuda_shared_memory", "trace", "logging"),
        "model_repository(unload_dependents)",
    }


@pytest.mark.parametrize("kind", ["system", "cuda"])
async def test_no_shared_memory_is_listed_and_unregistering_all_of_it_succeeds(both, kind):
    assert not isinstance(await both.call(f"get_{kind}_shared_memory_status"), Failure)
    assert await both.call(f"unregister_{kind}_shared_memory") is None


async def test_only_triton_tries_to_register_shared_memory(both):
    region = "region", "/triton_mesh_absent", 8
    triton, mesh = [await s.call("register_system_shared_memory", *region) for s in both.sides]
    assert "/triton_mesh_absent" in triton.message
    assert mesh.status == ("501" if both.http else "UNIMPLEMENTED")
    assert "one host" in mesh.message


@pytest.mark.parametrize("call", [("get_trace_settings", "mirror"), ("get_log_settings",)])
async def test_only_triton_has_trace_and_log_settings(both, call):
    assert not isinstance(await both.triton.call(*call), Failure)
    refusal = await both.mesh.call(*call)
    assert refusal.status == ("501" if both.http else "UNIMPLEMENTED")


async def test_statistics_of_an_unknown_model_are_not_found_where_triton_says_invalid(both):
    answers = [await side.call("get_inference_statistics", "nope") for side in both.sides]
    expected = ["400", "404"] if both.http else ["INVALID_ARGUMENT", "NOT_FOUND"]
    assert [answer.status for answer in answers] == expected


async def test_the_mesh_loads_a_model_but_takes_no_config_with_it(both):
    assert await both.mesh.call("load_model", "mirror") is None
    assert await both.mesh.call("unload_model", "nope") is None
    refusal = await both.mesh.call("load_model", "mirror", config="{}")
    assert refusal.status == ("400" if both.http else "INVALID_ARGUMENT")


async def test_only_the_mesh_limits_the_size_of_a_request(both):
    arrays = {"INT64": np.zeros((1, 2**20 + 1), np.int64)}
    assert "SEEN" in await both.triton.infer("mirror", arrays, ["SEEN"])
    refusal = await both.mesh.infer("mirror", arrays, ["SEEN"])
    assert refusal.status == ("413" if both.http else "RESOURCE_EXHAUSTED")
    assert "--max-message-size" in refusal.message
