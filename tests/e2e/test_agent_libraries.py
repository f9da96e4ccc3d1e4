"""Agent libraries and the Responses API, through a node that does not hold the model."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import pytest

from tests.support import agent_libraries
from tests.support.language_models import VLLM
from tests.support.responses import events_of, outline_of, response_of
from tests.support.stateful import spec
from triton_mesh.commands.local.process import HOST, free_port, wait_until

BOTH_WAYS = [
    "agents responses",
    "agents chat",
    "langchain chat bind_tools",
    "langchain chat ToolStrategy",
    "langchain chat ProviderStrategy",
    "langchain responses bind_tools",
    "langchain responses ToolStrategy",
    "langchain responses ProviderStrategy",
    "litellm openai",
    "litellm hosted_vllm",
    "litellm responses",
]
STREAMED = [f"{name} streamed" for name in BOTH_WAYS]
OF_OPENAI = [
    f"openai {api} {way}" for api in ("chat", "responses") for way in ("create", "parse", "stream")
]
FINISHED = {
    "calls": [["find_city", "Ada"], ["get_weather", "Zürich"]],
    "report": {"city": "Zürich", "degrees": 17, "unit": "Réaumur"},
}
WITH_LOGPROBS = (VLLM[0] | {"return_logprobs": "BOOL"}, VLLM[1] | {"logprobs": "STRING"}, 0)
TOOL = {"type": "function", "name": "f", "parameters": {"type": "object", "properties": {}}}


def prepare(folder):
    with agent_libraries.programs(folder) as run:
        yield run


@pytest.fixture(scope="module")
def run(prepared):
    return prepared


@pytest.fixture(scope="module")
def url(launch_shared):
    mesh, address = launch_shared(0), f"{HOST}:{free_port()}"
    mesh.prepare(f"--rest-listen={address}")
    holder = mesh.prepare("--label=holds=models")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda node: node.start(), mesh.nodes))
    write, folder = agent_libraries.write_model, mesh.folder / "sources"
    sources = {
        "agent": write(folder / "agent", WITH_LOGPROBS, reasons="yes"),
        "silent": write(folder / "silent", (VLLM[0], {}, 0)),
        "unguided": write(folder / "unguided", guides="ignored"),
    }
    mesh.deploy(
        *(replace(spec(*each, 1), node_labels=("holds=models",)) for each in sources.items())
    )
    assert [mesh.holders(name) for name in sources] == [[holder]] * len(sources)
    return f"http://{address}/v1"


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
        yield client


def body_of(client, given, **fields):
    api = client.responses.with_streaming_response
    with api.create(**{"model": "agent", "input": given} | fields) as reply:
        return reply.read()


def both_ways(client, given, **fields):
    """Returns the response, which must be the same at the end of a stream."""
    whole = response_of(body_of(client, given, **fields))
    streamed = events_of(body_of(client, given, stream=True, **fields))[-1].response
    assert (outline_of(streamed), streamed.usage) == (outline_of(whole), whole.usage)
    unique = {"id", "created_at", "completed_at", "output"}
    assert streamed.model_dump(exclude=unique) == whole.model_dump(exclude=unique)
    return whole


@pytest.mark.parametrize("program", OF_OPENAI + BOTH_WAYS + STREAMED)
def test_a_program_calls_two_tools_and_returns_a_typed_object(run, url, program):
    assert run(program, url, "agent") == FINISHED


@pytest.mark.parametrize("program", [name for name in STREAMED if "Strategy" not in name])
def test_so_does_a_stream_from_a_model_with_no_finish_reason_or_counts(run, url, program):
    assert run(program, url, "silent") == FINISHED


def test_a_response_has_reasoning_text_and_parallel_calls(client):
    call = '<tool_call>\n{"name": "f",| "arguments": {"a": %d}}\n</tool_call>|\n|'
    said = "<think>|Hm.|</think>|\n\nTwo |calls.\n|" + call % 1 + call % 2
    response = both_ways(client, f"[say={said}]", tools=[TOOL], metadata={"a": "b"})
    kinds, _, texts = zip(*outline_of(response), strict=True)
    assert kinds == ("reasoning", "message", "function_call", "function_call")
    assert (*texts[:2], *map(json.loads, texts[2:])) == ("Hm.", "Two calls.", {"a": 1}, {"a": 2})
    assert (response.status, response.metadata) == ("completed", {"a": "b"})


def test_the_items_and_the_sampling_reach_the_model(client):
    given = [
        {"role": "user", "content": [{"type": "input_text", "text": "[seen]"}]},
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm."}],
        },
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a": 1}'},
        {"type": "function_call_output", "call_id": "c", "output": "2"},
    ]
    fields = {"instructions": "Add.", "temperature": 0.5, "max_output_tokens": 7}
    seen = json.loads(client.responses.create(model="agent", input=given, **fields).output_text)
    assert seen["text_input"].split("<|im_start|>")[1:] == [
        "system\nAdd.<|im_end|>\n",
        "user\n[seen]<|im_end|>\n",
        "assistant\n<think>\nHm.\n</think>\n\n\n"
        '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call><|im_end|>\n',
        "user\n<tool_response>\n2\n</tool_response><|im_end|>\n",
        "assistant\n",
    ]
    sampling = json.loads(seen["sampling_parameters"])
    assert (sampling["temperature"], sampling["max_tokens"]) == (0.5, 7)


def test_the_text_has_its_logprobs_and_not_those_of_the_reasoning(client):
    response = both_ways(client, "[say=<think>|Hm.|</think>|x|é]", top_logprobs=1)
    tokens = response.output[-1].content[0].logprobs
    assert [(each.token, len(each.top_logprobs)) for each in tokens] == [("x", 1), ("é", 1)]


def test_a_response_that_reaches_its_limit_is_incomplete(client):
    response = both_ways(client, "[words=9]", max_output_tokens=2)
    assert (response.status, response.usage.output_tokens) == ("incomplete", 2)
    assert outline_of(response) == [("message", "incomplete", "0 1 ")]


def test_a_models_error_is_a_status_before_the_first_token_and_a_failed_response_after(client):
    with pytest.raises(openai.BadRequestError, match="out of cache"):
        body_of(client, "[words=9][fail=0]", stream=True)
    response = events_of(body_of(client, "[words=9][fail=2]", stream=True))[-1].response
    assert (response.status, "out of cache" in response.error.message) == ("failed", True)
    assert outline_of(response) == [("message", "incomplete", "0 1 ")]


def test_a_token_is_sent_at_once_and_hanging_up_cancels_the_rest(client, tmp_path):
    (gate := tmp_path / "gate").touch()
    orders = f"[gate={gate}][pause_ms=20][cancelled={tmp_path / 'cancelled'}]"
    with client.responses.create(model="agent", input=orders, stream=True) as events:
        assert next(e for e in events if e.type == "response.output_text.delta").delta == "0"
    gate.unlink()
    wait_until((tmp_path / "cancelled").exists)


def test_an_error_from_the_copy_names_the_responses_own_field(client):
    form = {"type": "json_schema", "name": "a", "schema": {"type": "object"}}
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(model="unguided", input="[words=1]", text={"format": form})
    assert (refusal.value.param, "response_format" in refusal.value.message) == (
        "text.format",
        False,
    )


def test_the_routes_for_stored_state_say_that_there_is_none(client):
    api = client.responses
    for call in (api.retrieve, api.delete, api.cancel, api.input_items.list):
        with pytest.raises(openai.NotFoundError, match="stores no responses"):
            call("resp_1")
    with pytest.raises(openai.NotFoundError, match="or conversations"):
        client.conversations.create()
