"""The items and the events that the pieces of an answer become."""

import json
from types import SimpleNamespace

import pytest
from grpc import StatusCode

from sidecar.ports.openai.answers import CallDelta, Delta
from sidecar.ports.openai.logprobs import Candidate, Token
from sidecar.ports.openai.responses import request
from sidecar.ports.openai.responses.events import Events
from sidecar.ports.openai.responses.output import Output
from sidecar.ports.openai.responses.response import Response
from sidecar.protocols.calls.errors import CallError
from tests.support.responses import events_of, outline_of

USAGE = {"prompt_tokens": 5, "completion_tokens": 3, "total_tokens": 8}
NAMED = {"type": "function", "name": "f"}
F = NAMED | {"description": "d", "parameters": {"type": "object"}, "strict": True}


def says(text):
    return Delta(0, text, False)


def thinks(text):
    return Delta(0, "", False, reasoning=text)


def calls(*pieces):
    return Delta(0, "", False, calls=tuple(CallDelta(*piece) for piece in pieces))


def streamed(*deltas, reason="stop", error=None, **fields):
    asked = request.parse(json.dumps({"model": "m", "input": "Hi"} | fields).encode())
    answers = SimpleNamespace(id="resp_1", finish_reason=lambda _: reason, usage=lambda: USAGE)
    response, output = Response(asked, answers), Output(asked.chat.top_logprobs)
    events = Events(response)
    written = [*events.opening(), *events.of(output.add(deltas))]
    if error:
        response.fail(error)
    return events_of(b"".join([*written, *events.closing(output)]))


def names_of(events):
    return " ".join(event.type.removeprefix("response.") for event in events).split()


def test_reasoning_text_and_calls_are_items_with_all_their_events():
    events = streamed(
        thinks("Hm"),
        Delta(0, "Let ", False, reasoning="m."),
        says("me see."),
        calls((0, '{"a"', "call_1", "f")),
        calls((0, ": 1}"), (1, "{}", "call_2", "f")),
        reason="tool_calls",
    )

    def item(text, deltas):
        steps = [f"{text}.delta"] * deltas + [f"{text}.done"]
        if text != "function_call_arguments":
            steps = ["content_part.added", *steps, "content_part.done"]
        return ["output_item.added", *steps, "output_item.done"]

    assert names_of(events) == [
        *("created", "in_progress"),
        *item("reasoning_text", 2),
        *item("output_text", 2),
        *item("function_call_arguments", 2),
        *item("function_call_arguments", 1),
        "completed",
    ]
    last = events[-1].response
    assert outline_of(last) == [
        ("reasoning", "completed", "Hmm."),
        ("message", "completed", "Let me see."),
        ("function_call", "completed", '{"a": 1}'),
        ("function_call", "completed", "{}"),
    ]
    assert [call.call_id for call in last.output[2:]] == ["call_1", "call_2"]
    assert [e.item for e in events if e.type == "response.output_item.done"] == last.output
    assert all(last.output[e.output_index].id == e.item_id for e in events if hasattr(e, "item_id"))
    assert (last.usage.input_tokens, last.usage.output_tokens, last.usage.total_tokens) == (5, 3, 8)


CALL = calls((0, "{}", "call_1", "f"))


@pytest.mark.parametrize(
    ("deltas", "texts"),
    [
        ([says("\n"), CALL, says("\n")], ["{}"]),
        ([says("\n"), says("a"), says(" ")], ["\na "]),
        ([says(" "), says("\n")], [" \n"]),
        ([says("a"), CALL, says(" "), says("b")], ["a", "{}", " b"]),
        ([thinks("a")], ["a", ""]),
        ([], [""]),
    ],
)
def test_only_white_space_beside_a_call_is_left_out(deltas, texts):
    assert [text for _, _, text in outline_of(streamed(*deltas)[-1].response)] == texts


@pytest.mark.parametrize(
    ("delta", "kind"), [(says("{"), "message"), (calls((0, "{", "call_1", "f")), "function_call")]
)
def test_an_answer_that_runs_out_of_tokens_is_incomplete_from_its_last_item(delta, kind):
    last = streamed(thinks("a"), delta, reason="length")[-1]
    assert (last.type, last.response.status) == ("response.incomplete", "incomplete")
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert outline_of(last.response) == [("reasoning", "completed", "a"), (kind, "incomplete", "{")]


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (StatusCode.UNAVAILABLE, "server_error"),
        (StatusCode.RESOURCE_EXHAUSTED, "rate_limit_exceeded"),
    ],
)
def test_a_failure_keeps_the_text_so_far_and_reports_no_call_as_done(status, code):
    events = streamed(calls((0, '{"a', "call_1", "f")), error=CallError(status, "it died"))
    assert names_of(events)[-3:] == ["function_call_arguments.delta", "error", "failed"]
    error, response = events[-2], events[-1].response
    assert (error.code, error.message) == (response.error.code, response.error.message)
    assert (response.status, error.code, error.message) == ("failed", code, "it died")
    assert outline_of(response) == [("function_call", "incomplete", '{"a')]


def test_a_message_has_the_logprobs_of_its_own_tokens():
    def with_token(delta, text):
        chosen = Candidate(text, -1.0)
        return delta._replace(logprobs=(Token(chosen, [Candidate("best", -0.5), chosen]),))

    pairs = [(thinks("a"), "a"), (says(""), "</think>"), (says(""), "<"), (says("<é"), "é")]
    events = streamed(*(with_token(*pair) for pair in [*pairs, (says(""), "")]), top_logprobs=1)
    [part] = events[-1].response.output[1].content
    assert [(t.token, t.bytes) for t in part.logprobs] == [("<", [60]), ("é", [195, 169]), ("", [])]
    assert [top.token for top in part.logprobs[0].top_logprobs] == ["best"]
    sent = [t for e in events if e.type == "response.output_text.delta" for t in e.logprobs]
    [done] = [event for event in events if event.type == "response.output_text.done"]
    assert [token.to_dict() for token in sent] == [token.to_dict() for token in done.logprobs]
    assert [token.token for token in sent] == ["<", "é", ""]


def test_so_it_has_when_the_whole_answer_is_parsed_at_once():
    texts = ["<think>", "a", "</think>", *["b"] * 2000, "<tool_call>", "{}", "</tool_call>"]
    held = [says("")._replace(logprobs=(Token(Candidate(text, -1.0), []),)) for text in texts]
    events = streamed(*held, CALL._replace(reasoning="a", text="b" * 2000))
    [part] = events[-1].response.output[1].content
    assert [each.token for each in part.logprobs] == ["b"] * 2000


@pytest.mark.parametrize(
    "fields",
    [
        {"instructions": 'é"\n' * 9999, "temperature": 0.5, "top_p": 0.5, "max_output_tokens": 9},
        {"metadata": {"a": "b"}, "user": "u", "prompt_cache_key": "k", "safety_identifier": "s"},
        {"tools": [F], "tool_choice": NAMED, "parallel_tool_calls": False},
        {"tools": [F], "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [NAMED]}},
        {"text": {"format": {"type": "json_schema", "name": "a", "schema": {}, "strict": True}}},
        {"text": {"format": {"type": "json_object"}}, "reasoning": {"effort": "low"}},
    ],
)
def test_each_response_of_a_stream_repeats_the_settings(fields):
    events = streamed(says("a"), **fields)
    for event in (events[0], events[1], events[-1]):
        written = event.response.model_dump(by_alias=True, exclude_none=True)
        assert {key: written[key] for key in fields} == fields
