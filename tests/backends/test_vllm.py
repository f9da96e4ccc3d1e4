"""SmolLM2 on Triton's real vLLM backend, from a model file of one line.

The tests run in order on one cluster, as each load takes a minute or more.
"""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Literal

import openai
import PIL.Image
import pytest
from pydantic import BaseModel, ConfigDict, Field

from tests.storage.kit import write
from tests.support.checkpoints import FILES, SMOLLM2, engine_of, has_ended, processes_of
from triton_mesh.commands.local.process import HOST, free_port, wait_until

pytestmark = [
    pytest.mark.backend("vllm"),
    pytest.mark.timeout(1800),
    pytest.mark.filterwarnings("ignore:deprecated"),  # Of the client's `completions`.
]

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
LOAD_S = 900
QUESTIONS = ["What is the capital of France?", "Name three colours.", "Übersetze: 你好"]
PRIVATE = {"VLLM_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
PYTHON = f"{env}/bin/python3" if (env := os.environ.get("PYTHON_ENV")) else sys.executable
DIRECT = """
import json, sys
from vllm import LLM, SamplingParams

llm = LLM(**json.loads(sys.argv[1]))
greedy, found = SamplingParams(temperature=0, max_tokens=24, logprobs=3), []
for question in sys.argv[3:]:
    [result] = llm.chat([{"role": "user", "content": question}], greedy)
    [output], tokens = result.outputs, []
    for token, rivals in zip(output.token_ids, output.logprobs):
        top = sorted((each.logprob for each in rivals.values()), reverse=True)[:3]
        tokens.append([rivals[token].decoded_token, rivals[token].logprob, top])
    found.append({"text": output.text, "read": len(result.prompt_token_ids), "tokens": tokens})
with open(sys.argv[2], "w") as file:
    json.dump(found, file)
"""
# SmolLM2's own template has no tools.
WITH_TOOLS = (
    "<|im_start|>system\nWrite a name and arguments in <tool_call></tool_call>.\n"
    "{{ tools | tojson }}<|im_end|>\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


class City(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    name: str = Field(pattern="^[A-Z][a-z]{2,9}$")
    size: Literal["small", "large"]
    rank: int = Field(ge=1, le=99)
    has_port: bool


@pytest.fixture(scope="module")
def mesh(launch_shared):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in PRIVATE.items():
            patch.setenv(name, value)
        mesh = launch_shared(
            0, "--lease-ttl=30s", f"--drain-timeout={LOAD_S}s", f"--max-wait={LOAD_S}s"
        )
        rest = f"{HOST}:{free_port()}"
        entry = mesh.prepare(f"--rest-listen={rest}", "--memory=1Mi")
        mesh.start_nodes(entry, mesh.prepare("--memory=8Gi"), mesh.prepare("--memory=8Gi"))
        (file := mesh.folder / "chat.yaml").write_text(f"name: chat\nsource: hf://{REPOSITORY}\n")
        mesh.admin("apply", file)
        holder(mesh)
        options = {"base_url": f"http://{rest}/v1", "api_key": "none", "max_retries": 0}
        with openai.OpenAI(**options) as mesh.client:
            yield mesh


def holder(mesh, model="chat"):
    report = mesh.await_status(model, lambda r: r.state in ("ready", "retrying"), LOAD_S)
    assert report.state == "ready", report.reason
    [node] = mesh.holders(model)
    return node


def chat(mesh, text, model="chat", **options):
    options = {"temperature": 0, "max_tokens": 24} | options
    messages = [{"role": "user", "content": text}]
    return mesh.client.chat.completions.create(model=model, messages=messages, **options)


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def engine_arguments(mesh):
    [staged] = holder(mesh).triton.models.glob("chat__*/1/model.json")
    return staged.read_text()


@pytest.fixture(scope="module")
def direct(mesh, tmp_path_factory):
    """vLLM's own answers to the questions, from an engine with the copy's arguments."""
    output = (folder := tmp_path_factory.mktemp("direct")) / "answers.json"
    command = [PYTHON, "-c", DIRECT, engine_arguments(mesh), output, *QUESTIONS]
    subprocess.run(command, check=True, cwd=folder)
    return json.loads(output.read_text())


def test_greedy_answers_equal_those_of_vllm_called_directly(mesh, direct):
    for question, expected in zip(QUESTIONS, direct, strict=True):
        answer, text = chat(mesh, question), expected["text"]
        assert (answer.choices[0].message.content, answer.usage.prompt_tokens) == (
            text,
            expected["read"],
        )
        assert text_of(chat(mesh, question, stream=True)) == text
    assert "Paris" in direct[0]["text"]
    assert chat(mesh, QUESTIONS[0]).choices[0].finish_reason == "stop"


def test_logprobs_equal_those_of_vllm_called_directly(mesh, direct):
    def figures(*choices):
        tokens = (token for each in choices if each.logprobs for token in each.logprobs.content)
        return [[t.token, t.logprob, [each.logprob for each in t.top_logprobs]] for t in tokens]

    for question, expected in zip(QUESTIONS, direct, strict=True):
        ask = partial(chat, mesh, question, logprobs=True, top_logprobs=3)
        assert figures(*ask().choices) == expected["tokens"]
        assert figures(*(chunk.choices[0] for chunk in ask(stream=True))) == expected["tokens"]
    print(f"{sum(len(each['tokens']) for each in direct)} tokens")

    [cut] = chat(mesh, QUESTIONS[0], logprobs=True, stop=" is Paris").choices
    assert "".join(each.token for each in cut.logprobs.content) == cut.message.content
    assert direct[0]["text"].startswith(f"{cut.message.content} is Paris")


def test_fifty_answers_to_a_schema_are_all_valid(mesh):
    ask = partial(
        mesh.client.chat.completions.parse,
        model="chat",
        messages=[{"role": "user", "content": "Describe a city in JSON."}],
        response_format=City,
    )
    choices = [each for seed in (0, 25) for each in ask(n=25, seed=seed, max_tokens=500).choices]
    cities = [City.model_validate_json(each.message.content) for each in choices]
    print(f"{len(set(map(str, cities)))} different cities")
    assert len(cities) == 50 and len({city.name for city in cities}) > 10


def test_the_other_guides_are_kept_and_one_that_vllm_refuses_costs_no_copy(mesh):
    def guided(**fields):
        return chat(mesh, "Say hello.", extra_body=fields).choices[0].message.content

    engine = engine_of(holder(mesh))
    assert guided(response_format={"type": "json_object"}).lstrip().startswith(("{", "["))
    assert guided(guided_choice=["north", "south"]) in ("north", "south")
    assert re.fullmatch(r"\d{3}", guided(structured_outputs={"regex": r"\d{3}"}))
    for wrong in ({"json": {"type": "nonsense"}}, {"json": {"$ref": "#/none"}}, {"regex": "("}):
        with pytest.raises(openai.BadRequestError):
            guided(structured_outputs=wrong)
    assert guided(guided_choice=["yes"]) == "yes"
    assert engine_of(holder(mesh)) == engine


def test_logit_bias_forces_and_bans_tokens_and_any_other_bias_is_refused(mesh):
    def biased(biases):
        return chat(mesh, QUESTIONS[0], logit_bias=biases, max_tokens=8).choices[0].message.content

    url, asked = mesh.client.base_url.join("/tokenize"), {"prompt": " Paris"}
    [paris] = mesh.client.post(str(url), body=asked, cast_to=object)["tokens"]
    assert biased({paris: 100}) == " Paris" * 8
    assert " Paris" in biased({}) and " Paris" not in biased({paris: -100})
    for biases, why in (({paris: 5}, "only 100 and -100"), ({10**6: -100}, "no token 1000000")):
        with pytest.raises(openai.BadRequestError, match=why):
            biased(biases)


def test_a_prompt_of_token_ids_is_answered_as_its_text_is(mesh):
    url, text = mesh.client.base_url.join("/tokenize"), "<|im_start|>Übersetze 你好 to"
    ids = mesh.client.post(str(url), body={"prompt": text}, cast_to=object)["tokens"]
    ask = partial(mesh.client.completions.create, model="chat", temperature=0, echo=True)
    by_ids = ask(prompt=ids)
    assert (by_ids.choices, by_ids.usage.prompt_tokens) == (ask(prompt=text).choices, len(ids))


@pytest.mark.parametrize(
    ("backend", "route"), [("openai", "completions"), ("openai-chat", "chat/completions")]
)
def test_vllms_benchmark_runs_unedited(mesh, tmp_path, backend, route):
    url, tokenizer = mesh.client.base_url, json.loads(engine_arguments(mesh))["model"]
    command = [PYTHON, "-m", "vllm.entrypoints.cli.main", "bench", "serve", "--backend", backend]
    command += ["--host", HOST, "--port", str(url.port), "--endpoint", f"/v1/{route}"]
    command += ["--model", "chat", "--tokenizer", tokenizer, "--num-prompts", "8", "--ignore-eos"]
    command += ["--dataset-name", "random", "--random-input-len", "32", "--random-output-len", "8"]
    subprocess.run([*command, "--save-result", "--result-filename=out"], check=True, cwd=tmp_path)
    result = json.loads((tmp_path / "out").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (8, 64)


def test_a_forced_tools_arguments_fit_its_schema(mesh, tmp_path):
    source = shutil.copytree(json.loads(engine_arguments(mesh))["model"], tmp_path / "agent")
    (source / "chat_template.jinja").write_text(WITH_TOOLS)
    mesh.admin("apply", {"name": "agent", "source": str(source)})
    try:
        holder(mesh, "agent")
        ask = partial(
            mesh.client.chat.completions.create,
            model="agent",
            messages=[{"role": "user", "content": "Save a city."}],
            tools=[openai.pydantic_function_tool(City, name=name) for name in ("save", "show")],
            parallel_tool_calls=False,
            max_tokens=500,
            seed=1,
            n=5,
        )
        named = ask(tool_choice={"type": "function", "function": {"name": "show"}}).choices
        required = ask(tool_choice="required").choices
    finally:
        mesh.admin("delete", "agent")
    for choices, names in ((named, {"show"}), (required, {"save", "show"})):
        for choice in choices:
            [call] = choice.message.tool_calls
            assert call.function.name in names and City.model_validate_json(call.function.arguments)


def test_a_vision_model_sees_its_image_and_a_text_model_refuses_one(mesh):
    def colour_of(colour, model):
        PIL.Image.new("RGB", (64, 64), colour).save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        content = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": "What colour is this image?"},
        ]
        return chat(mesh, content, model).choices[0].message.content.lower()

    with pytest.raises(openai.BadRequestError, match="no place for an image"):
        colour_of("red", "chat")
    engine = {"mm_processor_kwargs": {"size": {"longest_edge": 512}}, "enforce_eager": True}
    mesh.admin("apply", {"name": "eyes", "source": f"hf://{VISION}", "engine": engine})
    try:
        holder(mesh, "eyes")
        for colour in ("red", "blue"):
            assert colour in colour_of(colour, "eyes")
    finally:
        mesh.admin("delete", "eyes")


def test_the_copy_keeps_within_the_size_that_was_worked_out_for_it(mesh):
    node = holder(mesh)
    sizes = [each.memory_info() for each in processes_of(node)]
    used_bytes = sum(size.rss - size.shared for size in sizes)
    reserved_bytes = mesh.node_report(node).reserved_bytes
    print(f"{used_bytes / 2**30:.2f} GiB in use, {reserved_bytes / 2**30:.2f} GiB reserved")
    assert reserved_bytes / 2 < used_bytes < reserved_bytes
    assert "memory is guessed" in mesh.cli("explain", "chat").stdout


def test_a_callers_mistake_is_a_400_and_costs_no_copy(mesh):
    engine = engine_of(holder(mesh))
    with pytest.raises(openai.BadRequestError, match="8192"):
        chat(mesh, "word " * 9000)
    cut = chat(mesh, QUESTIONS[0], stop=["Paris"]).choices[0]
    assert (cut.finish_reason, "Paris" in cut.message.content) == ("stop", False)
    assert chat(mesh, QUESTIONS[0], max_tokens=2).choices[0].finish_reason == "length"
    assert engine_of(holder(mesh)) == engine


@pytest.mark.parametrize(
    ("engine", "config", "words"),
    [
        ({"no_such_argument": 1}, {}, "no_such_argument.*correct engine"),
        ({}, {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "set engine"),
    ],
    ids=["argument", "remote code"],
)
def test_a_load_that_vllm_refuses_says_what_to_do(mesh, tmp_path, engine, config, words):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    files = FILES | {"config.json": json.dumps(SMOLLM2 | config).encode(), "own.py": code}
    model = {"name": tmp_path.name, "source": write(tmp_path / "source", files), "engine": engine}
    mesh.admin("apply", model | {"retry": {"attempts": 1}})
    report = mesh.await_status(tmp_path.name, lambda report: report.state == "failed", LOAD_S)
    mesh.admin("delete", tmp_path.name)
    print(report.reason)
    assert re.search(words, report.reason)
    assert not (tmp_path / "ran").exists()


def test_a_drain_under_eight_chats_fails_none(mesh):
    old, done = holder(mesh), threading.Event()
    processes, answered = processes_of(old), []

    def keep_chatting(number):
        while not done.wait(0.5):
            question = f"Count from {number} to 99."
            if number % 2:
                answered.append(text_of(chat(mesh, question, max_tokens=8, stream=True)))
            else:
                answered.append(chat(mesh, question, max_tokens=8).choices[0].message.content)

    with ThreadPoolExecutor(8) as pool:
        callers = [pool.submit(keep_chatting, number) for number in range(8)]
        try:
            wait_until(lambda: len(answered) >= 8, LOAD_S)
            with old.admin() as admin:
                admin.drain()
            wait_until(lambda: mesh.phase(old) == "drained", LOAD_S, every_s=1)
            before = len(answered)
            wait_until(lambda: len(answered) >= before + 16, LOAD_S)
        finally:
            done.set()
    assert [caller.exception() for caller in callers] == [None] * 8
    print(f"{len(answered)} chats")
    assert all(answered) and holder(mesh) is not old
    wait_until(lambda: all(map(has_ended, processes)))


def test_an_engine_that_dies_under_a_caller_is_replaced_and_the_answer_goes_on(mesh):
    processes = processes_of(node := holder(mesh))
    options = {"max_tokens": 100, "extra_body": {"ignore_eos": True}}
    ask = partial(chat, mesh, "Count from 1 to 99.", **options)
    undisturbed = ask()
    with ask(stream=True, stream_options={"include_usage": True}) as chunks:
        before = list(islice(chunks, 10))
        engine_of(node).kill()
        killed_at = time.monotonic()
        mesh.await_status("chat", lambda report: report.state != "ready")
        print(f"withdrawn after {time.monotonic() - killed_at:.1f} s")
        *after, last = chunks
    text, expected = text_of(before + after), undisturbed.choices[0].message.content
    print(f"ended after {time.monotonic() - killed_at:.0f} s; the same text: {text == expected}")
    assert (after[-1].choices[0].finish_reason, last.usage) == ("length", undisturbed.usage)
    assert text_of(after) and expected.startswith(text_of(before))
    wait_until(lambda: all(map(has_ended, processes)))
    assert "Paris" in chat(mesh, QUESTIONS[0]).choices[0].message.content


def test_an_engine_that_dies_unseen_is_withdrawn_and_leaves_no_process(mesh):
    processes = processes_of(node := holder(mesh))
    engine_of(node).kill()
    killed_at = time.monotonic()
    mesh.await_status("chat", lambda report: report.state != "ready")
    print(f"withdrawn after {time.monotonic() - killed_at:.1f} s")
    wait_until(lambda: all(map(has_ended, processes)))
    assert "vLLM's engine has died" in mesh.cli("logs", "chat").stdout
