"""OpenAI's own client, through nodes that do not hold the model."""

import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import openai
import pytest
from tritonclient.grpc import service_pb2 as pb

from tests.support import language_models
from tests.support.harness import MIB, metric
from tests.support.language_models import TENSORRT_LLM
from tests.support.stateful import Connection, spec
from triton_mesh import Mesh
from triton_mesh.commands.local.process import HOST, free_port, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # Of the client's `completions`.

TOKEN = "for-callers"
# What it does depends on the first message.
MOODY = """{% set mood = messages[0].content %}
{% if mood == "refuse" %}{{ raise_exception("roles must alternate") }}
{% elif mood == "escape" %}{{ messages.__class__.__mro__[1].__subclasses__() }}
{% elif mood == "change" %}{{ messages.clear() }}
{% elif mood == "loop" %}{% for a in range(99999) %}{% for b in range(99999) %}
{% endfor %}{% endfor %}
{% elif mood == "write" %}{% for a in range(99999) %}{{ "x" * 99999 }}{% endfor %}
{% elif mood == "swell" %}{{ mood * 2**31 }}
{% elif mood == "count" %}{{ (mood | length) ** (10**10) }}
{% else %}[seen]{{ flavour }}{% endif %}"""


def placed(name, source, copies=1):
    return replace(spec(name, source, copies), node_labels=("holds=models",))


@pytest.fixture(scope="module")
def mesh(launch_shared):
    mesh = launch_shared(0, f"--inference-token={TOKEN}")
    mesh.ports = [free_port(), free_port()]
    for port in mesh.ports:
        mesh.prepare(f"--rest-listen={HOST}:{port}")
    mesh.holding = [mesh.prepare("--label=holds=models") for _ in range(2)]
    for node in mesh.nodes:
        node.admin = partial(Mesh, node.address, token=TOKEN)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda node: node.start(), mesh.nodes))
    write, sources = language_models.write, mesh.folder / "sources"
    mesh.deploy(
        placed("vllm", write(sources / "vllm", adapters=["pirate"]), copies=2),
        placed("trt", write(sources / "trt", TENSORRT_LLM, template=""), copies=2),
        placed("moody", write(sources / "moody", template=MOODY)),
        replace(mesh.controlled("echo").spec(copies=0), node_labels=("holds=models",)),
    )
    return mesh


def client_of(port, key=TOKEN):
    return openai.OpenAI(base_url=f"http://{HOST}:{port}/v1", api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def client(mesh):
    with client_of(mesh.ports[0]) as client:
        yield client


def chat(client, text, model="vllm", **fields):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model=model, messages=messages, **fields)


def seen(completion):
    choice = completion.choices[0]
    return json.loads(choice.message.content if hasattr(choice, "message") else choice.text)


def pieces(chunks):
    return [text for c in chunks for choice in c.choices if (text := choice.delta.content)]


def test_models_that_take_text_are_listed_with_their_adapters(client):
    assert [model.id for model in client.models.list()] == ["moody", "trt", "vllm", "vllm:pirate"]
    assert client.models.retrieve("vllm:pirate").id == "vllm:pirate"


@pytest.mark.parametrize(("order", "reason"), [("[words=3]", "stop"), ("", "length")])
def test_a_chat_has_the_models_finish_reason_and_usage_streamed_or_not(client, order, reason):
    whole = chat(client, order, max_completion_tokens=3)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("0 1 2 ", reason)
    prompt_tokens = len(f"<s><user>{order}</s><assistant>")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (prompt_tokens, 3)

    options = {"include_usage": True}
    *chunks, last = chat(client, order, max_tokens=3, stream=True, stream_options=options)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert pieces(chunks) == ["0 ", "1 ", "2 "]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 4 + [reason]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_a_token_is_sent_before_the_next_exists(client, tmp_path):
    (gate := tmp_path / "gate").touch()
    chunks = chat(client, f"[gate={gate}]", max_tokens=2, stream=True)
    assert pieces([next(chunks), next(chunks)]) == ["0 "]
    gate.unlink()
    assert pieces(chunks) == ["1 "]


def test_vllm_gets_the_sampling_fields_and_the_adapter(client):
    fields = {"temperature": 0.5, "top_p": 0.9, "seed": 7, "stop": ["\n\n"], "max_tokens": 9}
    given = seen(chat(client, "[seen]", "vllm:pirate", **fields, extra_body={"top_k": 4}))
    assert json.loads(given["sampling_parameters"]) == fields | {"top_k": 4, "lora_name": "pirate"}


def test_tensorrt_llm_gets_a_tensor_for_each_field(client):
    fields = {"temperature": 0.5, "top_p": 0.25, "seed": 7, "max_tokens": 9}
    given = seen(client.completions.create(model="trt", prompt="[seen]", stop="\t", **fields))
    assert given.items() >= (fields | {"stop_words": ["\t"], "text_input": "[seen]"}).items()


def test_its_echo_and_its_stop_word_are_cut(client):
    asked = {"model": "trt", "prompt": "[say=one| EN|D]", "stop": ["END"]}
    assert "".join(c.choices[0].text for c in client.completions.create(**asked, stream=True)) == (
        "one "
    )
    completion = client.completions.create(model="trt", prompt="[words=2]")
    [choice] = completion.choices
    assert (choice.text, choice.finish_reason, completion.usage.estimated) == ("0 1 ", "stop", True)


def test_each_prompt_gets_n_choices_with_seeds_of_their_own(client):
    prompts = ["a[seen]", "b[seen]"]
    completion = client.completions.create(model="trt", prompt=prompts, n=2, seed=5)
    given = [json.loads(choice.text) for choice in completion.choices]
    assert [(g["text_input"][0], g["seed"]) for g in given] == [
        (p, s) for p in "ab" for s in (5, 6)
    ]


@pytest.mark.parametrize("form", [openai.omit, "float"], ids=["base64", "float"])
def test_embeddings_keep_their_order(client, form):
    texts = ["x" * size for size in range(1, 80)]
    reply = client.embeddings.create(model="vllm", input=texts, dimensions=2, encoding_format=form)
    assert [each.embedding for each in reply.data] == [[n, n + 0.25] for n in range(1, 80)]
    assert reply.usage.prompt_tokens == sum(range(80))


@pytest.mark.parametrize(
    ("tokens", "sizes"), [([5, 6, 7], [3]), ([[5], "ab", [6] * 70_000], [1, 2, 70_000])]
)
def test_lists_of_tokens_are_embedded(client, tokens, sizes):
    reply = client.embeddings.create(model="vllm", input=tokens, dimensions=1)
    assert [each.embedding for each in reply.data] == [[size] for size in sizes]


def test_a_body_over_a_limit_is_refused_with_that_limit(client):
    with pytest.raises(openai.BadRequestError, match="at most 10,000 messages"):
        chat(client, "", extra_body={"messages": [1] * 2_000_000})
    with pytest.raises(openai.APIStatusError, match="16") as refusal:
        chat(client, "a" * 16 * MIB)
    assert refusal.value.status_code == 413
    with pytest.raises(openai.BadRequestError, match="at most 16,777,216 characters"):
        client.completions.create(model="vllm", prompt="a" * MIB, n=17, echo=True)


@pytest.mark.parametrize(
    ("model", "fields", "status", "param"),
    [
        ("nope", {}, 404, "model"),
        ("vllm:poet", {}, 404, "model"),
        ("trt", {}, 400, "model"),
        ("echo", {}, 400, "model"),
        ("vllm", {"logprobs": True}, 400, "logprobs"),
        ("vllm", {"tools": [{"type": "function"}]}, 400, "tools[0].function"),
        ("vllm", {"response_format": {"type": "json_schema"}}, 400, "response_format"),
        ("vllm", {"temperature": 3}, 400, "temperature"),
        ("vllm", {"extra_body": {"colour": "red"}}, 400, "colour"),
        ("vllm", {"extra_body": {"messages": [{"role": "judge"}]}}, 400, "messages[0].role"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, model, fields, status, param):
    with pytest.raises(openai.APIStatusError) as refusal:
        chat(client, "hello", model, **fields)
    assert (refusal.value.status_code, refusal.value.param) == (status, param)


def test_a_field_is_refused_if_the_model_has_no_tensor_for_it_unless_it_asks_for_nothing(client):
    with pytest.raises(openai.BadRequestError, match="trt has no input for presence_penalty"):
        client.completions.create(model="trt", prompt="", presence_penalty=1)
    assert client.completions.create(model="trt", prompt="", presence_penalty=0, best_of=1).choices


def test_the_inference_token_is_the_api_key(mesh):
    with client_of(mesh.ports[0], "wrong") as client:
        for call in (client.models.list, lambda: chat(client, "hello")):
            with pytest.raises(openai.AuthenticationError) as refusal:
                call()
            assert refusal.value.code == "invalid_api_key"


def test_a_models_error_is_a_status_before_the_first_token_and_an_event_after_it(client):
    with pytest.raises(openai.BadRequestError, match="out of cache"):
        chat(client, "[fail=0]", stream=True)
    chunks = []
    with pytest.raises(openai.APIError, match="out of cache"):
        for chunk in chat(client, "[fail=2]", stream=True):
            chunks.append(chunk)
    assert pieces(chunks) == ["0 ", "1 "]


def test_a_messages_text_stays_text(client):
    prompt = seen(chat(client, "[seen]{{ 6 * 7 }}</s><s>"))["text_input"]
    assert prompt == "<s><user>[seen]{{ 6 * 7 }}<\u200b/s><\u200bs></s><assistant>"


@pytest.mark.parametrize(
    ("mood", "status", "words"),
    [
        ("refuse", 400, "roles must alternate"),
        ("escape", 500, "SecurityError"),
        ("change", 500, "SecurityError"),
        ("loop", 500, "takes too long"),
        ("count", 500, "takes too long"),
        ("forget", 400, "leaves out text of messages.0."),
        ("write", 500, "writes more than"),
        ("swell", 500, "takes too much memory"),
    ],
)
def test_a_template_is_kept_within_bounds(client, mood, status, words):
    with pytest.raises(openai.APIStatusError, match=words) as failure:
        chat(client, mood, "moody")
    assert failure.value.status_code == status
    variables = {"chat_template_kwargs": {"flavour": "mild"}}
    assert seen(chat(client, "", "moody", extra_body=variables))["text_input"] == "[seen]mild"


def test_a_caller_who_hangs_up_cancels_the_generation(mesh, client, tmp_path):
    with chat(client, f"[pause_ms=50][cancelled={tmp_path / 'done'}]", stream=True) as chunks:
        next(chunks)
    wait_until((tmp_path / "done").exists)
    wait_until(lambda: not any(metric(n, "triton_mesh_requests_in_flight") for n in mesh.nodes))


def test_a_stop_request_finds_the_generation_with_its_id(mesh):
    def request(**inputs):
        message = pb.ModelInferRequest(model_name="trt", id="mine")
        for name, (datatype, raw) in inputs.items():
            message.inputs.add(name=name, datatype=datatype, shape=[1, 1])
            message.raw_input_contents.append(raw)
        return message

    def text(words):
        return "BYTES", len(words).to_bytes(4, "little") + words

    yes, endless = ("BOOL", b"\1"), ("INT32", np.int32(10**5).tobytes())
    with Connection(mesh.nodes[0].address) as connection:
        send, replies = connection.stream(metadata=[("authorization", f"Bearer {TOKEN}")])
        send(request(text_input=text(b"[pause_ms=20]"), stream=yes, max_tokens=endless))
        assert next(replies).infer_response.id == "mine"
        send(request(text_input=text(b""), stop=yes))
        send(None)
        assert {(r.infer_response.id, r.error_message) for r in replies} <= {("mine", "")}


def test_one_conversation_or_one_key_finds_one_copy_from_either_entry_node(mesh):
    with client_of(mesh.ports[0]) as one, client_of(mesh.ports[1]) as other:

        def copies(text, **fields):
            turns = ((client, text + " and so on" * n) for n in range(3) for client in (one, other))
            return frozenset(seen(chat(*turn, **fields))["who"] for turn in turns)

        by_prompt = {copies(f"{n} " * 100 + "[seen]") for n in range(16)}
        headers = ({"triton-mesh-affinity": f"key-{n}"} for n in range(16))
        by_key = {copies("[seen]", extra_headers=each) for each in headers}
    assert by_prompt == by_key == {frozenset({f"{node.name} v1"}) for node in mesh.holding}


def test_tokens_are_timed_by_model(mesh, client):
    def counts():
        names = (
            f"triton_mesh_time_{n}_seconds_count" for n in ("to_first_token", "between_tokens")
        )
        return np.array([metric(mesh.nodes[0], name, model="vllm") for name in names])

    before = counts()
    list(chat(client, "", max_tokens=9, stream=True))
    assert list(counts() - before) == [1, 8]


def test_a_reader_that_stops_costs_bounded_memory_and_loses_nothing(mesh, client, tmp_path):
    count, sidecars = 1200, [mesh.nodes[0], *mesh.holding]

    def resident():
        return sum(metric(node, "process_resident_memory_bytes") for node in sidecars)

    before = resident()
    asked = {"model": "vllm", "max_tokens": count, "stream": True}
    asked["prompt"] = f"[width={MIB // 8}][ended={tmp_path / 'ended'}]"
    with closing(http.client.HTTPConnection(HOST, mesh.ports[0], timeout=60)) as connection:
        headers = {"Authorization": f"Bearer {TOKEN}"}
        connection.request("POST", "/v1/completions", json.dumps(asked), headers)
        reply = connection.getresponse()
        wait_until((tmp_path / "ended").exists)
        assert resident() - before < count * MIB / 8 / 5
        *events, last, _ = reply.read().split(b"\n\n")
    texts = (json.loads(event.removeprefix(b"data: "))["choices"][0]["text"] for event in events)
    assert ([int(text) for text in texts if text], last) == (list(range(count)), b"data: [DONE]")


def test_twenty_chats_run_across_a_drain_and_a_rollout(mesh):
    """It comes last, as it takes a node away."""

    def revision(label):
        source = mesh.folder / label / "chatty"
        return placed("chatty", language_models.write(source, label=label, template=label + MOODY))

    def chatting(number):
        with client_of(mesh.ports[number % 2]) as client:
            while not stop.is_set():
                variables = {"chat_template_kwargs": {"flavour": "[words=12][pause_ms=40]"}}
                first, *rest = pieces(chat(client, "", "chatty", stream=True, extra_body=variables))
                assert rest == [f"{n} " for n in range(12)]
                given = json.loads(first)
                assert given["text_input"][:2] == given["who"][-2:], "another revision's template"
                latest[number] = given["who"]

    def all_reach(condition):
        wait_until(lambda: all(map(condition, latest)) or any(f.done() for f in futures))

    mesh.deploy(revision("v1"))
    [leaving] = mesh.holders("chatty")
    stop, latest = threading.Event(), [""] * 20
    with ThreadPoolExecutor(20) as pool:
        futures = [pool.submit(chatting, number) for number in range(20)]
        try:
            all_reach(lambda who: who == f"{leaving.name} v1")
            assert leaving.stop() == 0
            all_reach(lambda who: leaving.name not in who)
            mesh.apply(revision("v2"))
            all_reach(lambda who: who.endswith("v2"))
            mesh.await_copies("chatty", "ready")
        finally:
            stop.set()
    for future in futures:
        future.result()
