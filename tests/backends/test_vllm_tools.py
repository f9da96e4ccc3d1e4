"""A small model of the family `hermes` calls tools on Triton's real vLLM backend."""

import openai
import pytest
from pydantic import BaseModel

from tests.backends.test_vllm import LOAD_S, PRIVATE
from triton_mesh.commands.local.process import HOST, free_port

pytestmark = [pytest.mark.backend("vllm"), pytest.mark.timeout(1800)]

MODEL = "name: agent\nsource: hf://ibm-granite/granite-4.0-350m\nengine: {max_model_len: 1024}\n"


class Weather(BaseModel):
    """Returns the weather in a city."""

    city: str


class Forecast(BaseModel):
    degrees: int


@pytest.fixture(scope="module")
def ask(launch_shared):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in PRIVATE.items():
            patch.setenv(name, value)
        mesh, rest = launch_shared(0, "--lease-ttl=30s"), f"{HOST}:{free_port()}"
        mesh.start_nodes(mesh.prepare(f"--rest-listen={rest}", "--memory=8Gi"))
        (file := mesh.folder / "agent.yaml").write_text(MODEL)
        mesh.admin("apply", file)
        report = mesh.await_status("agent", lambda r: r.state in ("ready", "retrying"), LOAD_S)
        assert report.state == "ready", report.reason
        usual = {"model": "agent", "temperature": 0, "max_tokens": 64}
        usual["tools"] = [openai.pydantic_function_tool(Weather, name="get_weather")]

        def ask(*messages, **fields):
            with client.chat.completions.stream(messages=messages, **usual, **fields) as stream:
                return stream.get_final_completion().choices[0].message

        with openai.OpenAI(base_url=f"http://{rest}/v1", api_key="-", max_retries=0) as client:
            yield ask


QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
NAMED = {"type": "function", "function": {"name": "get_weather"}}


@pytest.mark.parametrize("choice", ["auto", "required", NAMED], ids=["auto", "required", "named"])
def test_the_model_calls_the_tool(ask, choice):
    message = ask(QUESTION, tool_choice=choice, parallel_tool_calls=False)
    assert [call.function.parsed_arguments for call in message.tool_calls] == [Weather(city="Oslo")]


def test_with_a_response_format_it_calls_the_tool_and_then_answers_in_that_format(ask):
    message = ask(QUESTION, response_format=Forecast)
    [call] = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "17 degrees"}
    answer = ask(QUESTION, message.model_dump(warnings=False), result, response_format=Forecast)
    assert answer.parsed == Forecast(degrees=17)
