"""What OpenAI's routes refuse for its size, and what the largest requests cost."""

import json
import tracemalloc

import pytest

from sidecar.ports.openai import schema
from sidecar.ports.openai.errors import BadRequest, BodyTooLarge
from sidecar.ports.openai.schema import Chat, Completion, Embedding

HELLO = {"role": "user", "content": "Hello"}
REQUIRED = {Chat: {"messages": [HELLO]}, Completion: {"prompt": "a"}, Embedding: {"input": "a"}}


def body_of(kind, **fields):
    return json.dumps({"model": "m"} | REQUIRED[kind] | fields, separators=(",", ":")).encode()


def refusal_of(kind, body):
    with pytest.raises(BadRequest) as refusal:
        schema.parse(kind, body)
    return refusal.value


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("kind", "field", "item", "limit"),
    [
        (Chat, "stop", "a", 32),
        (Completion, "prompt", "a", 128),
        (Embedding, "input", "a", 2048),
        (Embedding, "input", [1, 2], 2048),
        (Chat, "messages", HELLO, 10_000),
    ],
)
def test_a_list_one_over_its_limit_is_refused_with_that_limit(kind, field, item, limit):
    refusal = refusal_of(kind, body_of(kind, **{field: [item] * (limit + 1)}))
    assert (refusal.param, f"at most {limit:,} " in str(refusal)) == (field, True), refusal
    assert (
        len(getattr(schema.parse(kind, body_of(kind, **{field: [item] * limit})), field)) == limit
    )


@pytest.mark.parametrize("form", [str, lambda word: [word]], ids=["alone", "in a list"])
def test_a_stop_word_has_one_limit_alone_and_in_a_list(form):
    assert "at most 1024 char" in str(refusal_of(Chat, body_of(Chat, stop=form("a" * 400_000))))
    longest = schema.parse(Chat, body_of(Chat, stop=form("a" * 1024)))
    assert longest.sampling() == {"stop": ["a" * 1024]}


@pytest.mark.parametrize(
    ("kind", "field", "item", "count", "limit"),
    [
        (Chat, "messages", 1, 2_000_000, "10,000 messages"),
        (Embedding, "input", "a", 1_000_000, "2,048 inputs"),
        (Embedding, "input", [1], 500_000, "2,048 inputs"),
        (Completion, "prompt", {}, 500_000, "128 prompts"),
        (Completion, "colour", [], 500_000, "65,536 values"),
    ],
)
def test_a_flood_of_values_is_refused_before_they_are_built(kind, field, item, count, limit):
    body = body_of(kind, **{field: [item] * count})
    refusal, cost_bytes = peak_bytes(lambda: refusal_of(kind, body))
    assert (refusal.param, limit in str(refusal)) == (field, True), refusal
    assert cost_bytes < 4 * len(body)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"metadata": json.loads("[" * 100 + "]" * 100)}, "32 levels"),
        ({"metadata": dict.fromkeys(map(str, range(129)), "")}, "at most 128 keys"),
        ({"chat_template_kwargs": dict.fromkeys(map(str, range(129)), 1)}, "at most 128 keys"),
        (dict.fromkeys(map(str, range(129)), 1), "at most 128 keys"),
        ({"model": "m" * 1025}, "at most 1024 char"),
        ({"prompt_cache_key": "k" * 1025}, "at most 1024 char"),
    ],
)
def test_other_limits_are_named(fields, words):
    assert words in str(refusal_of(Chat, body_of(Chat, **fields)))


def test_a_body_over_sixteen_mebibytes_is_refused():
    with pytest.raises(BodyTooLarge, match="16"):
        schema.parse(Completion, body_of(Completion, prompt="a" * 2**24))


@pytest.mark.parametrize("text", ['[{",', '\\"[,', "\\", "[1, 2]"])
def test_what_is_inside_a_string_is_not_counted(text):
    texts = [text * 70_000] * 2
    assert schema.parse(Embedding, body_of(Embedding, input=texts)).input == texts


def test_tokens_to_embed_are_not_counted_and_stay_as_text():
    lists = [list(range(1000, 1512))] * 2047 + [list(range(50_000))]
    body = body_of(Embedding, input=lists)
    asked, cost_bytes = peak_bytes(lambda: schema.parse(Embedding, body))
    assert [json.loads(each.json) for each in asked.input] == lists
    assert cost_bytes < 4 * len(body)


@pytest.mark.parametrize(
    "given",
    ["[]", "[ ]", "[[]]", '""', '[""]', "[1,]", "[,1]", "[1 2]", "[01]", "[-1]", "[1.5]", "7"],
)
def test_what_is_neither_text_nor_tokens_is_not_embedded(given):
    refusal = refusal_of(Embedding, b'{"model": "m", "input": %b}' % given.encode())
    assert str(refusal).startswith(("input takes a text", "The body is not JSON"))


@pytest.mark.parametrize(
    "body", [b"", b"]]", b"[]", b'{"a', b"{},", b'{"model": "\\ud800"}', b"\xff"]
)
def test_a_body_that_is_no_json_object_is_refused(body):
    assert str(refusal_of(Chat, body)).startswith("The body")


@pytest.mark.parametrize(
    ("content", "param"),
    [([{"type": "input_audio"}], "messages[0].content[0].type"), (7, "messages[0].content")],
)
def test_a_flaw_is_named_by_its_place(content, param):
    assert refusal_of(Chat, body_of(Chat, messages=[HELLO | {"content": content}])).param == param


@pytest.mark.parametrize("kind", [Completion, Embedding])
def test_another_requests_field_is_taken_only_if_it_asks_for_nothing(kind):
    idle = {"tools": [], "tool_choice": "none", "store": False, "logit_bias": {}}
    assert schema.parse(kind, body_of(kind, **idle)) == schema.parse(kind, body_of(kind))
    assert refusal_of(kind, body_of(kind, tool_choice="required")).param == "tool_choice"
