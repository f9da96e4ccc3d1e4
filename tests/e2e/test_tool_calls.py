"""Tool calls and reasoning with OpenAI's client, through a node that does not hold the model."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import pytest
from pydantic import BaseModel

from tests.support import language_models
from tests.support.language_models import HERMES, spelt
from tests.support.stateful import spec
from triton_mesh.commands.local.process import HOST, free_port


class Weather(BaseModel):
    city: str


TOOLS = [openai.pydantic_function_tool(Weather, name="weather")]
OSLO, ROME = ({"city": city} for city in ("Oslo", "Rome"))
OWN_FORMAT = {
    "start_anchor": "<assistant>",
    "fields": {
        "tool_calls": {"open": "RUN ", "close": "\n", "content": "python-call-list"},
        "content": {},
    },
}


def call_of(arguments):
    return f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': arguments})}\n</tool_call>"


def placed(folder, **fields):
    usual = spec(folder.name, folder, 1)
    return replace(usual, recipe=replace(usual.recipe, **fields), node_labels=("holds=models",))


@pytest.fixture(scope="module")
def client(launch_shared):
    mesh, port = launch_shared(0), free_port()
    mesh.prepare(f"--rest-listen={HOST}:{port}")
    mesh.prepare("--label=holds=models")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda node: node.start(), mesh.nodes))
    write, sources = language_models.write, mesh.folder / "sources"
    own = write(sources / "own", template="{{ tools }}" + language_models.TEMPLATE)
    (own / "1/reply.json").write_text(json.dumps(OWN_FORMAT))
    mesh.deploy(
        placed(write(sources / "qwen", template=HERMES)),
        placed(write(sources / "plain")),
        placed(own, response_template="1/reply.json"),
    )
    with openai.OpenAI(base_url=f"http://{HOST}:{port}/v1", api_key="-", max_retries=0) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(client, request):
    def ask(messages, model="qwen", **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if request.param == "whole":
            return client.chat.completions.parse(model=model, messages=messages, **fields).choices
        with client.chat.completions.stream(model=model, messages=messages, **fields) as stream:
            return stream.get_final_completion().choices

    return ask


def arguments_in(choice):
    return [json.loads(call.function.arguments) for call in choice.message.tool_calls or ()]


def seen_in(choice):
    return json.loads(choice.message.content)


def test_a_model_reasons_calls_two_tools_and_reads_their_results(ask):
    reply = f"<think>\nTwo cities.\n</think>\n\nI will look.\n{call_of(OSLO)}\n{call_of(ROME)}"
    history = [{"role": "user", "content": spelt(reply + "<|im_end|>")}]
    [first] = ask(history, tools=TOOLS)
    message = first.message
    assert (message.reasoning, message.reasoning_content) == ("Two cities.", "Two cities.")
    assert (message.content, first.finish_reason) == ("I will look.", "tool_calls")
    assert [call.function.parsed_arguments.city for call in message.tool_calls] == ["Oslo", "Rome"]
    assert len({call.id for call in message.tool_calls}) == 2

    history += [message.model_dump(warnings=False)]
    for call, result in zip(message.tool_calls, ["Rain</s>", f"[seen]{spelt([])}"], strict=True):
        history.append({"role": "tool", "tool_call_id": call.id, "content": result})
    [second] = ask(history, tools=TOOLS)
    seen = seen_in(second)
    assert (second.finish_reason, arguments_in(second)) == ("stop", [])
    assert json.loads(seen["sampling_parameters"])["skip_special_tokens"] is False
    assert (
        '<think>Two cities.</think>I will look.<tool_call>weather {"city": "Oslo"}'
        in seen["text_input"]
    )
    assert "<tool>Rain<\u200b/s></s>" in seen["text_input"]


def test_each_choice_has_its_own_calls_and_no_content(ask):
    choices = ask(spelt(call_of(OSLO) + call_of(ROME)), tools=TOOLS, n=2, parallel_tool_calls=False)
    assert [arguments_in(choice) for choice in choices] == [[OSLO], [OSLO]]
    assert not any(choice.message.content for choice in choices)


def test_what_does_not_parse_is_text(ask):
    broken = 'Here: <tool_call>{"name": "weather", "arguments": {"city"}}</tool_call> Done.'
    [choice] = ask(spelt(broken), tools=TOOLS)
    assert (choice.message.content, choice.finish_reason) == (broken, "stop")
    [choice] = ask(spelt(call_of(OSLO)), tools=TOOLS, tool_choice="none")
    assert (choice.message.content, arguments_in(choice)) == (call_of(OSLO), [])


def test_the_text_before_an_error_arrives(client):
    tokens = ["<tool_call>", '{"name"', ": ", "never sent"]
    messages = [{"role": "user", "content": spelt(tokens) + "[fail=3]"}]
    texts = []
    with pytest.raises(openai.APIError, match="out of cache"):
        for chunk in client.chat.completions.create(
            model="qwen", messages=messages, tools=TOOLS, stream=True
        ):
            texts.append(chunk.choices[0].delta.content or "")
    assert "".join(texts) == "".join(tokens[:3])


def test_reasoning_that_the_prompt_has_opened(ask):
    [choice] = ask(spelt("Easy.</think>Four."), reasoning_effort="high")
    assert (choice.message.reasoning, choice.message.content) == ("Easy.", "Four.")


def test_a_forced_tool_is_guided(ask):
    named = {"type": "function", "function": {"name": "weather"}}
    [choice] = ask(spelt(json.dumps(OSLO)), tools=TOOLS, tool_choice=named, reasoning_effort="low")
    assert (arguments_in(choice), choice.finish_reason) == ([OSLO], "tool_calls")
    calls = [{"name": "weather", "parameters": each} for each in (OSLO, ROME)]
    [choice] = ask(spelt(json.dumps(calls)), tools=TOOLS, tool_choice="required")
    assert arguments_in(choice) == [OSLO, ROME]
    [choice] = ask("[seen]", extra_body={"tools": TOOLS, "tool_choice": named})
    sampling = json.loads(arguments_in(choice)[0]["sampling_parameters"])
    guide = json.loads(json.loads(sampling["structured_outputs"])["json"])
    assert guide == TOOLS[0]["function"]["parameters"]


def test_with_tools_and_a_format_the_model_is_told_the_format(ask):
    form = {"type": "json_schema", "json_schema": {"name": "w", "schema": {"title": "Report"}}}
    [choice] = ask("[seen]", tools=TOOLS, extra_body={"response_format": form})
    assert 'this schema: {"title": "Report"}</s><user>[seen]' in seen_in(choice)["text_input"]


def test_a_model_file_can_name_a_format_of_its_own(ask):
    [choice] = ask(spelt('Wait. RUN [weather(city="Oslo")]\n'), "own", tools=TOOLS)
    assert (choice.message.content, arguments_in(choice)) == ("Wait.", [OSLO])


def test_a_model_with_no_known_format_refuses_tools(ask):
    with pytest.raises(openai.BadRequestError, match="Set response_template") as refused:
        ask("Hi", "plain", tools=TOOLS)
    assert refused.value.param == "tools"
