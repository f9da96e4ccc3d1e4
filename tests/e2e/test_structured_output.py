"""Guides, logprobs, biases and counts of tokens, through a node that holds no model."""

import base64
import json
from types import SimpleNamespace

import openai
import pytest
import requests
from pydantic import BaseModel

from tests.support import language_models
from tests.support.language_model_tokenizers import Shape, ids_of_chat, load
from tests.support.language_models import TENSORRT_LLM, VLLM
from tests.support.stateful import spec
from triton_mesh.commands.local.process import HOST, free_port, listening, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # Of the client's `completions`.

FULL = (
    VLLM[0] | {"return_logprobs": "BOOL", "image": "STRING"},
    VLLM[1] | {"logprobs": "STRING"},
    0,
)
GUIDED = dict.fromkeys(("guided_decoding_guide_type", "guided_decoding_guide"), "STRING")
OVER_PARTS = (
    "{% for m in messages %}{% for p in m.content %}"
    "{{ '(image)' if p.type == 'image' else p.text }}{% endfor %}{% endfor %}"
)
MODELS = {
    "new": (FULL, {"biases": "yes", "template": OVER_PARTS}),
    "old": (VLLM, {"guides": "guided_decoding", "biases": "fails"}),
    "deaf": (VLLM, {"guides": "ignored", "template": OVER_PARTS}),
    "trt": ((TENSORRT_LLM[0] | GUIDED, *TENSORRT_LLM[1:]), {}),
    "bare": (TENSORRT_LLM, {}),
}
SCHEMA = {"type": "object", "properties": {"b": {"type": "null"}, "a": {"default": None}}}
WITH_SCHEMA = {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA}}


@pytest.fixture(scope="module")
def served(launch_shared):
    mesh, port, sources = launch_shared(1), free_port(), []
    for name, (engine, parameters) in MODELS.items():
        sources.append(language_models.write(mesh.folder / "sources" / name, engine, **parameters))
    folder = Shape().write(mesh.folder / "sources/trt/1")
    mesh.prepare(f"--rest-listen={HOST}:{port}").start_sidecar()  # It has no Triton.
    mesh.deploy(*(spec(source.name, source) for source in sources))
    wait_until(lambda: listening(port))
    url = f"http://{HOST}:{port}"
    with openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client:
        yield SimpleNamespace(client=client, url=url, tokenizer=load(folder))


@pytest.fixture
def client(served):
    return served.client


def asking(text):
    return [{"role": "user", "content": text}]


def chat(client, model, text, **fields):
    return client.chat.completions.create(model=model, messages=asking(text), **fields)


def seen(client, model, **fields):
    return json.loads(chat(client, model, "[seen]", **fields).choices[0].message.content)


@pytest.mark.parametrize(
    ("model", "name"), [("new", "structured_outputs"), ("old", "guided_decoding")]
)
def test_vllm_gets_a_guide_under_the_name_that_its_version_knows(client, model, name):
    def guide(**fields):
        return json.loads(json.loads(seen(client, model, **fields)["sampling_parameters"])[name])

    assert guide(response_format=WITH_SCHEMA) == {"json": json.dumps(SCHEMA, separators=(",", ":"))}
    assert guide(response_format={"type": "json_object"}) == {"json_object": True}
    assert guide(extra_body={"guided_choice": ["yes", "no"]}) == {"choice": ["yes", "no"]}
    assert guide(extra_body={"structured_outputs": {"regex": r"\d+"}}) == {"regex": r"\d+"}


def test_tensorrt_llm_gets_a_guide_as_two_tensors(client):
    def guide(**fields):
        return list(map(seen(client, "trt", **fields).get, GUIDED))

    kind, text = guide(response_format=WITH_SCHEMA)
    assert (kind, json.loads(text)) == ("json_schema", SCHEMA)
    assert guide(response_format={"type": "json_object"}) == ["json", None]
    assert guide(extra_body={"guided_choice": ["a+", "b"]}) == ["regex", r"a\+|b"]


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # As the client writes `parsed`.
def test_the_clients_parse_returns_an_object_whose_message_can_be_sent_back(client):
    class City(BaseModel):
        name: str

    messages = asking('[say={"name": |"Oslo"}]')
    answer = client.chat.completions.parse(model="new", messages=messages, response_format=City)
    message = answer.choices[0].message
    assert message.parsed == City(name="Oslo")
    history = [*messages, message, message.to_dict(warnings=False), *asking("again")]
    assert client.chat.completions.create(model="new", messages=history).choices


@pytest.mark.parametrize(
    ("model", "field", "value", "why"),
    [
        ("deaf", "response_format", WITH_SCHEMA, "it ignores structured_outputs"),
        ("bare", "response_format", WITH_SCHEMA, "no input guided_decoding_guide"),
        ("deaf", "logit_bias", {"7": 5}, "has had no effect"),
        ("old", "logit_bias", {"7": 5}, "has had no effect"),
        ("trt", "logit_bias", {"7": 5}, "no input"),
        ("deaf", "logprobs", True, "no input return_logprobs"),
        ("trt", "logprobs", True, "no input return_logprobs"),
        ("new", "stop_token_ids", [7], "only vLLM's own backend"),
        ("new", "min_tokens", 9, "from 0 to max_tokens, 8"),
    ],
)
def test_what_a_model_would_not_honour_is_refused_by_name(client, model, field, value, why):
    with pytest.raises(openai.BadRequestError, match=why) as refusal:
        chat(client, model, "hello", max_tokens=8, extra_body={field: value})
    assert refusal.value.param == field


def test_a_model_that_applies_biases_gets_them(client):
    assert chat(client, "new", "", logit_bias={"7": -2.5, "8": 0}).choices[0].message.content == "7"


def test_images_reach_the_model_in_their_order_with_their_places_in_the_prompt(client):
    files = [base64.b64encode(b"GIF89a\1\0\1\0" + end).decode() for end in (b"one", b"two")]
    urls = [{"url": f"data:image/gif;base64,{file}"} for file in files]
    first, second = ({"type": "image_url", "image_url": url} for url in urls)
    content = [first, {"type": "text", "text": "[seen]"}, second]
    given = json.loads(chat(client, "new", content).choices[0].message.content)
    assert (given["text_input"], given["image"]) == ("(image)[seen](image)", files)
    for model, why in (("deaf", "has no input image"), ("old", "no place for an image")):
        with pytest.raises(openai.BadRequestError, match=why):
            chat(client, model, content)


def test_a_chats_logprobs_are_the_same_streamed_or_not(client):
    asked = {"logprobs": True, "top_logprobs": 2, "n": 2}
    whole = chat(client, "new", "[say=x|é]", **asked).choices
    first, second = whole[1].logprobs.content
    assert (second.token, second.logprob, second.bytes) == ("é", -1, [195, 169])
    assert [(each.token, each.logprob) for each in first.top_logprobs] == [("a", -0.5), ("x", -1)]
    with client.chat.completions.stream(
        model="new", messages=asking("[say=x|é]"), **asked
    ) as stream:
        streamed = stream.get_final_completion().choices
    assert [each.logprobs for each in streamed] == [each.logprobs for each in whole]


def test_a_completions_logprobs_have_their_offsets_and_the_chosen_token(client):
    asked = {"model": "new", "prompt": "[say=one| two]", "logprobs": 1}
    whole = client.completions.create(**asked).choices[0].logprobs
    assert (whole.tokens, whole.text_offset) == (["one", " two"], [0, 3])
    assert whole.top_logprobs == [{"a": -0.5, "one": -1}, {"a": -0.5, " two": -1}]
    *chunks, _ = client.completions.create(**asked, stream=True)
    assert [chunk.choices[0].logprobs.text_offset for chunk in chunks] == [[0], [3]]


@pytest.mark.parametrize(("most", "reason"), [(3, "length"), (4, "stop")])
def test_the_tokenizer_counts_what_a_model_does_not(served, client, most, reason):
    text, options = "[say=a|b|c]", {"include_usage": True, "continuous_usage_stats": True}
    whole = chat(client, "trt", text, max_tokens=most)
    read = len(ids_of_chat(served.tokenizer, asking(text)))
    counts = {"prompt_tokens": read, "completion_tokens": 3, "total_tokens": read + 3}
    assert (whole.usage.to_dict(), whole.choices[0].finish_reason) == (counts, reason)
    chunks = list(chat(client, "trt", text, max_tokens=most, stream=True, stream_options=options))
    assert (chunks[-1].usage, chunks[-2].choices[0].finish_reason) == (whole.usage, reason)
    assert all(chunk.usage.completion_tokens for chunk in chunks)


def test_with_no_tokenizer_the_usage_says_that_it_is_an_estimate(client):
    options = {"include_usage": True}
    *_, end, last = chat(client, "bare", "", max_tokens=5, stream=True, stream_options=options)
    assert (end.choices[0].finish_reason, last.usage.completion_tokens) == ("length", 5)
    assert last.usage.estimated and last.usage.prompt_tokens


def test_token_ids_reach_the_model_as_the_text_that_has_them_or_are_refused(served, client):
    def complete(model, ids):
        return client.completions.create(model=model, prompt=[ids], echo=True, max_tokens=0)

    # This tokenizer has no decoder, so only the text of a single token comes back whole.
    ids = served.tokenizer.encode("<turn>")
    answer = complete("trt", ids)
    assert (answer.choices[0].text, answer.usage.prompt_tokens) == ("<turn>", 2)
    for model, wrong, why in (
        ("trt", ids[1:], r"adds \[1\] to any text"),
        ("trt", [1, 10**6], "has no token 1000000"),
        ("bare", ids, "has no tokenizer.json"),
    ):
        with pytest.raises(openai.BadRequestError, match=f"{why}. Send the prompt as text"):
            complete(model, wrong)


def test_vllms_routes_for_health_and_tokens(served):
    def post(path, **body):
        return requests.post(f"{served.url}/{path}", json=body, timeout=60).json()

    assert requests.get(f"{served.url}/health", timeout=60).status_code == 200
    ids, found = served.tokenizer.encode("Hi"), post("tokenize", model="trt", prompt="Hi")
    assert (found["tokens"], found["count"]) == (ids, 3)
    assert post("detokenize", model="trt", tokens=ids) == {"prompt": served.tokenizer.decode(ids)}
    assert post("tokenize", prompt="Hi")["error"]["param"] == "model"
    assert post("tokenize", model="trt", messages=[])["error"]["param"] == "messages"
