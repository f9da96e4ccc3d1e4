"""What OpenAI's routes accept in a request, and how they name what they do not."""

import json

import pytest

from sidecar.ports.openai import schema
from sidecar.ports.openai.errors import BadRequest
from sidecar.ports.openai.schema import Chat, Completion

REQUIRED = {Chat: {"messages": [{"role": "user", "content": "Hi"}]}, Completion: {"prompt": "a"}}


def parsed(kind, **fields):
    return schema.parse(kind, json.dumps({"model": "m"} | REQUIRED[kind] | fields).encode())


@pytest.mark.parametrize(
    ("kind", "fields", "words"),
    [
        (Chat, {"temperature": 2.5}, "temperature must be a number from 0 to 2."),
        (Chat, {"temperature": "hot"}, "temperature must be a number from 0 to 2."),
        (Chat, {"top_p": 0}, "top_p must be a number above 0 and at most 1."),
        (Chat, {"presence_penalty": True}, "presence_penalty must be a number from -2 to 2."),
        (Chat, {"max_tokens": 1.5}, "max_tokens must be a whole number from 1 to 2,147,483,647."),
        (Chat, {"n": 0}, "n must be a whole number from 1 to 128."),
        (Chat, {"top_logprobs": 21}, "top_logprobs must be a whole number from 0 to 20."),
        (Chat, {"top_logprobs": 2}, "top_logprobs needs logprobs"),
        (Chat, {"logit_bias": {"7": 101}}, "logit_bias.7 must be a number from -100 to 100."),
        (Chat, {"logit_bias": {"yes": 1}}, "logit_bias must have token ids"),
        (Chat, {"cache_salt": "mine"}, "cache_salt is not supported"),
        (Chat, {"response_format": {"type": "json_schema"}}, "response_format takes a json_schema"),
        (Chat, {"guided_json": "{"}, "guided_json is no JSON schema"),
        (Chat, {"guided_regex": "a" * 2**19}, "guided_regex may have at most 256"),
        (Chat, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex and guided_choice"),
        (Completion, {"max_tokens": 0}, "max_tokens must be at least 1, or 0 with echo."),
        (Completion, {"echo": True, "logprobs": 1}, "echo with logprobs is not supported"),
        (Completion, {"prompt": [-1]}, "prompt takes a text, a list of token ids"),
    ],
)
def test_a_bad_value_is_named_with_what_it_may_be(kind, fields, words):
    with pytest.raises(BadRequest) as refusal:
        parsed(kind, **fields)
    assert str(refusal.value).startswith(words)
    assert refusal.value.param.partition(".")[0] in fields


@pytest.mark.parametrize("kind", [Chat, Completion])
def test_options_that_cannot_change_the_answer_reach_no_model(kind):
    asked = parsed(
        kind,
        store=True,
        service_tier="flex",
        metadata={"run": 1},
        priority=3,
        prediction={"type": "content", "content": "a"},
        prompt_cache_retention="24h",
        logit_bias={"7": 0},
        logprobs=None,
        stop=None,
        use_beam_search=False,
        skip_special_tokens=True,
        stop_token_ids=[],
        response_format={"type": "text"},
        stream_options={"include_obfuscation": True},
    )
    assert (asked.sampling(), asked.guide) == ({}, None)


def test_a_whole_number_may_be_written_as_a_float():
    assert json.dumps(parsed(Chat, top_k=20.0).sampling()) == '{"top_k": 20}'


def test_keys_that_clients_leave_on_parts_are_dropped():
    parts = [
        {"type": "text", "text": "No.", "annotations": [], "id": "lc_1", "index": 0},
        {"type": "text", "text": "Sorry.", "cache_control": {"type": "ephemeral"}},
        {"type": "refusal", "refusal": "I cannot."},
    ]
    [message] = parsed(Chat, messages=[{"role": "assistant", "content": parts}]).for_template()
    assert message["content"] == [
        {"type": "text", "text": t} for t in ("No.", "Sorry.", "I cannot.")
    ]
