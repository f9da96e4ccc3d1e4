"""The chat that a request to the Responses API becomes, and the fields that its errors name."""

import json

import pytest

from sidecar.ports.openai import schema
from sidecar.ports.openai.errors import BadRequest, BodyTooLarge
from sidecar.ports.openai.responses import request

USER = {"role": "user", "content": "Hi"}
F, G = ({"type": "function", "name": name} for name in "fg")
IMAGE = "data:image/gif;base64,R0lGODlhAQABAA=="


def parsed(**fields):
    return request.parse(json.dumps({"model": "m", "input": "Hi"} | fields).encode())


def chat_of(**fields):
    return schema.validated(schema.Chat, {"model": "m", "messages": [USER]} | fields)


def refusal_of(**fields):
    with pytest.raises(BadRequest) as refusal:
        parsed(**fields)
    return refusal.value


def call(call_id, **more):
    return {"type": "function_call", "call_id": call_id, "name": "f", "arguments": "{}"} | more


def chats_call(call_id):
    return {"id": call_id, "type": "function", "function": {"name": "f", "arguments": "{}"}}


def text(kind, words):
    return [{"type": kind, "text": words}]


def with_part(part):
    return {"input": [{"role": "user", "content": [*text("input_text", "a"), part]}]}


def test_the_items_of_one_turn_become_one_message_whatever_clients_leave_on_them():
    left = {"id": "x", "status": "completed", "provider_data": {}, "parsed_arguments": None}
    said = [{"type": "output_text", "text": "Wait.", "annotations": [], "parsed": {"a": 1}}]
    given = [
        USER | {"type": "message"},
        {"type": "reasoning", "summary": [], "content": text("reasoning_text", "Hm.")} | left,
        {"type": "message", "role": "assistant", "content": said, "phase": None} | left,
        call("a", **left),
        {"role": "assistant", "content": "And."},
        call("b"),
        {"type": "function_call_output", "call_id": "a", "output": "1"} | left,
        {"type": "function_call_output", "call_id": "b", "output": text("input_text", "2")},
        {"type": "reasoning", "summary": text("summary_text", "So.")},
        {"role": "assistant", "content": "3"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        USER,
        {"type": "reasoning", "summary": [], "encrypted_content": "another provider's"},
    ]
    turn = {"reasoning": "Hm.", "tool_calls": [chats_call("a"), chats_call("b")]}
    messages = [
        {"role": "system", "content": "Add."},
        USER,
        {"role": "assistant", "content": text("text", "Wait.") + text("text", "And.")} | turn,
        {"role": "tool", "tool_call_id": "a", "content": "1"},
        {"role": "tool", "tool_call_id": "b", "content": text("text", "2")},
        {"role": "assistant", "content": "3", "reasoning": "So."},
        {"role": "assistant", "content": text("text", "No.")},
        USER,
    ]
    assert parsed(instructions="Add.", input=given).chat == chat_of(messages=messages)


def test_instructions_beside_a_system_message_are_a_developers_which_templates_can_join():
    chat = parsed(instructions="a", input=[{"role": "system", "content": "b"}, USER]).chat
    assert [message.role for message in chat.messages] == ["developer", "system", "user"]


@pytest.mark.parametrize(
    ("own", "chats"),
    [
        ({"max_output_tokens": 5, "seed": 1}, {"max_completion_tokens": 5, "seed": 1}),
        ({"reasoning": {"effort": "low", "summary": "auto"}}, {"reasoning_effort": "low"}),
        ({"include": ["message.output_text.logprobs"]}, {"logprobs": True}),
        ({"top_logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
        (
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"b": None}}}},
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": {"b": None}},
                }
            },
        ),
        (
            {"tools": [F | {"parameters": None, "strict": None}], "tool_choice": F},
            {"tools": [{"function": {"name": "f"}}], "tool_choice": {"function": {"name": "f"}}},
        ),
        (
            {
                "tools": [F, G],
                "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [G]},
            },
            {"tools": [{"function": {"name": "g"}}], "tool_choice": "required"},
        ),
        (
            with_part({"type": "input_image", "image_url": IMAGE, "detail": "auto"}),
            {
                "messages": [
                    USER
                    | {
                        "content": [
                            *text("text", "a"),
                            {"type": "image_url", "image_url": {"url": IMAGE}},
                        ]
                    }
                ]
            },
        ),
        ({"store": False, "background": False, "previous_response_id": None, "text": None}, {}),
        ({"include": ["reasoning.encrypted_content"], "truncation": "auto", "tools": []}, {}),
    ],
)
def test_a_field_becomes_the_chats(own, chats):
    assert parsed(**own).chat.__dict__ == chat_of(**chats).__dict__


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        ({"conversation": {"id": "c"}}, "conversation", "stores nothing"),
        ({"store": True}, "store", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"prompt": {"id": "p"}}, "prompt", "instructions"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type", "item_reference"),
        ({"input": [{"id": "a"}]}, "input[0].type", "item_reference"),
        ({"input": [USER, {"type": "web_search_call"}]}, "input[1].type", "web_search_call"),
        ({"tools": [F, {"type": "web_search"}]}, "tools[1].type", "web_search"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "file_search"),
        (with_part({"type": "input_file"}), "input[0].content[1].type", "input_file"),
        (
            with_part({"type": "input_image", "file_id": "f"}),
            "input[0].content[1].file_id",
            "data:",
        ),
        ({"messages": [USER]}, "messages", "Use input"),
        ({"max_tokens": 1}, "max_tokens", "Use max_output_tokens"),
        ({"n": 2}, "n", "one answer"),
        ({"colour": "red"}, "colour", "not supported"),
        ({"input": None}, "input", "required"),
        ({"input": []}, "input", "at least 1"),
        ({"input": {"a": 1}}, "input", "a text or a list"),
        ({"input": [1]}, "input[0]", "object"),
        ({"input": [USER] * 10_001}, "input", "10,000"),
        ({"input": [{"role": "tool", "content": ""}]}, "input[0].role", "assistant"),
        ({"input": [{"role": "user", "content": 1}]}, "input[0].content", "a list of parts"),
        ({"input": [USER, call("a"), call("b", name="f" * 1025)]}, "input[2].name", "1024"),
        ({"input": [USER, call("a" * 1025)], "instructions": "a"}, "input[1].call_id", "1024"),
        (
            {"input": [{"type": "function_call_output", "call_id": "", "output": ""}]},
            "input[0].call_id",
            "at least 1",
        ),
        (
            with_part({"type": "input_image", "image_url": "https://example.invalid/a.png"}),
            "input[0].content[1].image_url",
            "data:",
        ),
        ({"max_output_tokens": 0}, "max_output_tokens", "from 1"),
        ({"temperature": 3}, "temperature", "from 0 to 2"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort", "medium"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "not supported"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format.type", "json_schema"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"title": "a" * 2**18}}}},
            "text.format",
            "at most",
        ),
        ({"tools": [F, G | {"name": "a b"}]}, "tools[1].name", "letters"),
        (
            {"tools": [{"type": "function", "function": {"name": "f"}}]},
            "tools[0].function",
            "beside",
        ),
        ({"tools": [F], "tool_choice": G}, "tool_choice", "not in tools"),
        ({"tools": [F], "tool_choice": G | {"name": "a b"}}, "tool_choice", "not in tools"),
        ({"tool_choice": {"type": "allowed_tools", "tools": [G]}}, "tool_choice", "not in tools"),
        ({"tool_choice": "any"}, "tool_choice", '"name"'),
    ],
)
def test_an_error_names_the_field_that_was_sent(fields, param, words):
    refusal = refusal_of(**fields)
    assert (refusal.param, words in str(refusal)) == (param, True), refusal
    assert str(refusal).startswith(param.removesuffix(".type")), refusal


@pytest.mark.parametrize(
    ("chats", "own"),
    [
        ("It drops text of messages[0], so", "It drops text of instructions, so"),
        ("messages[2].tool_calls[1].function.arguments must", "input[2].arguments must"),
        ("min_tokens must be up to max_tokens.", "min_tokens must be up to max_output_tokens."),
        ("m cannot honour logprobs: no", "m cannot honour top_logprobs: no"),
        ("my-logprobs says: messages must alternate", "my-logprobs says: messages must alternate"),
    ],
)
def test_so_does_an_error_that_comes_from_the_models_copy(chats, own):
    names = parsed(instructions="a", input=[USER, call("a"), call("b")], top_logprobs=1).names
    assert str(names.restated(BadRequest(chats))) == own


def test_a_body_has_the_limits_of_a_chats():
    assert str(refusal_of(input=[0] * 70_000)) == "The body may have at most 65,536 values."
    assert isinstance(refusal_of(input="a" * 2**24), BodyTooLarge)
    with pytest.raises(BadRequest, match="The body must be an object"):
        request.parse(b"[]")
