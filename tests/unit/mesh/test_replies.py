"""What a reply's reader promises beyond the recorded outputs."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh.traffic.replies import choosing, parser
from mesh.traffic.replies.choosing import Demand, format_of
from mesh.traffic.replies.families import FAMILIES, family_of
from mesh.traffic.replies.reader import Reader, Reading
from tests.support.replies import Reply, read

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": CITY}}]
HERMES = Reading(FAMILIES["hermes"], TOOLS)
OSLO = ("f", {"city": "Oslo"})
JSON = '{"name": "f", "arguments": {"city": "Oslo"}}'
CALL = f"<tool_call>{JSON}</tool_call>"


def read_both_ways(reading, text):
    whole = read(reading, [text])
    assert read(reading, text) == whole
    return whole


def jobs_for(reading, pieces):
    jobs = []
    reply = read(reading, pieces, lambda job: jobs.append(job) or parser.parse(job))
    return reply, jobs


@pytest.mark.parametrize("family", FAMILIES)
def test_plain_text_needs_no_parser_and_keeps_its_spaces(family):
    text = '\n If a < b, use <b>{"x": [1]}</b>. \n'
    assert jobs_for(Reading(FAMILIES[family], TOOLS), text) == (Reply(text=text), [])


def test_text_and_reasoning_are_passed_on_at_once_and_a_call_once_it_is_whole():
    reader, taken = Reader(HERMES), []
    for piece in ["<think>", "\nHm", ".\n", "</think>", "\n\nSo", " <", "3 ", CALL[:-1], ">", "\n"]:
        reader.add(piece)
        if job := reader.job(is_last=False):
            reader.accept(job, parser.parse(job))
        reasoning, text, calls = reader.take()
        taken.append(reasoning + text + "".join(call.name for call in calls))
    assert taken == ["", "Hm", ".", "", "So", "", " <3", "", "", "f"]


@pytest.mark.parametrize("filler", ["word ", "</tool_call> "])
def test_the_parser_reads_a_long_argument_only_a_few_times_over(filler):
    pieces = ['<tool_call>{"name": "f", "arguments": {"city": "', *[filler] * 5000, '"}}']
    reply, jobs = jobs_for(HERMES, [*pieces, "</tool_call>"])
    assert reply.calls == [("f", {"city": filler * 5000})]
    assert sum(len(job.text) for job in jobs) < 7 * len(filler) * 5000


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "f"}',
        '{"name": "", "arguments": {}}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "arguments": {"x": NaN}}',
        '{"name": "f", "arguments": {"x": ' + "[" * 5000 + "]" * 5000 + "}}",
        "[]",
    ],
    ids=range(6),
)
def test_a_malformed_call_is_text_and_the_next_still_counts(body):
    bad = f"<tool_call>{body}</tool_call>"
    assert read_both_ways(HERMES, bad + CALL) == Reply(text=bad, calls=[OSLO])


def test_arguments_can_always_be_encoded():
    reader = Reader(HERMES)
    reader.add(CALL.replace("Oslo", "\\ud83d é"))
    reader.accept(job := reader.job(is_last=True), parser.parse(job))
    assert reader.take()[2][0].arguments.encode() == '{"city": "\\ud83d é"}'.encode()


def test_a_parser_that_fails_loses_no_text():
    reader = Reader(HERMES)
    reader.add("Look: " + CALL[:30])
    assert reader.job(is_last=False)
    reader.give_up()
    reader.add(CALL[30:] + CALL + "<|im_end|>")
    assert reader.job(is_last=True) is None
    reader.end()
    assert reader.take() == ("", "Look: " + CALL * 2, [])


def test_an_endless_call_is_not_held_for_ever():
    reader = Reader(HERMES)
    for piece in ['<tool_call>{"', *["x" * 2**19] * 4]:
        reader.add(piece)
    assert len(reader.take()[1]) == 13 + 2**21


@pytest.mark.parametrize(
    ("family", "text", "reply"),
    [
        ("hermes", "Hi<|im_end|>", Reply(text="Hi")),
        ("hermes", CALL + "<|im_end|>", Reply(calls=[OSLO])),
        ("hermes", "Write <think> tags.", Reply(text="Write <think> tags.")),
        ("mistral", "[THINK]Hm</s>", Reply("Hm")),
        ("mistral", "<s>old</s> new</s>", Reply(text="<s>old</s> new")),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"city": "Oslo"} Ok.</s>', Reply("", "Ok.", [OSLO])),
        ("llama", f"{JSON}; {JSON}<|eom_id|>", Reply(calls=[OSLO, OSLO])),
        ("llama", '{"name": "Ada", "age": 3}', Reply(text='{"name": "Ada", "age": 3}')),
        ("llama", f"Send {JSON}", Reply(text=f"Send {JSON}")),
    ],
)
def test_a_marker_counts_only_in_its_place(family, text, reply):
    assert read_both_ways(Reading(FAMILIES[family], TOOLS), text) == reply


@settings(max_examples=300, deadline=None)
@given(st.sampled_from(sorted(FAMILIES)), st.data())
def test_no_word_is_lost_among_markers_in_any_order(family, data):
    form = FAMILIES[family]
    others = st.sampled_from([*form.markers(), *form.end_tokens, '"', "{", "}", "\n", " § "])
    pieces = data.draw(st.lists(others, min_size=1, max_size=12))
    reply = read(Reading(form, TOOLS), pieces)
    assert str(reply).count("§") == pieces.count(" § ")


def guided(demand, family="hermes", region=0):
    return Reading(choosing.under(demand, FAMILIES[family], TOOLS), TOOLS, region, is_guided=True)


@pytest.mark.parametrize("thought", ["", "Hm"])
@pytest.mark.parametrize(
    ("demand", "text", "reply"),
    [
        (Demand.NAMED, '{"city": "Oslo"}', Reply(calls=[OSLO])),
        (Demand.NAMED, '{"city": "Os', Reply(text='{"city": "Os')),
        (Demand.REQUIRED, f"[{JSON}, {JSON}]", Reply(calls=[OSLO, OSLO])),
        (Demand.CALL_OR_ANSWER, JSON, Reply(calls=[OSLO])),
        (Demand.CALL_OR_ANSWER, '{"name": "Ada"}', Reply(text='{"name": "Ada"}')),
        (Demand.CALL_OR_ANSWER, f'{{"x": {JSON}}}', Reply(text=f'{{"x": {JSON}}}')),
        (Demand.CALL_OR_ANSWER, "42", Reply(text="42")),
    ],
)
def test_a_guided_reply_may_or_may_not_reason_after_an_opening_prompt(thought, demand, text, reply):
    written = f"{thought}</think>\n{text}" if thought else text
    assert read_both_ways(guided(demand, region=1), written) == reply._replace(reasoning=thought)


def test_the_schema_of_several_tools_keeps_their_references_apart():
    def tool(name, kind):
        parameters = {"properties": {"x": {"$ref": "#/$defs/X"}}, "$defs": {"X": {"type": kind}}}
        return {"function": {"name": name, "parameters": parameters}}

    tools = [tool("a", "string"), tool("b", "integer"), {"function": {"name": "c"}}]
    schema = choosing.schema_for(Demand.REQUIRED, tools, is_parallel=False, answer={})

    def allows(*calls):
        listed = [{"name": name, "parameters": arguments} for name, arguments in calls]
        return jsonschema.Draft202012Validator(schema).is_valid(listed)

    assert allows(("a", {"x": "1"})) and allows(("b", {"x": 1})) and allows(("c", {}))
    assert not (allows(("a", {"x": 1})) or allows(("c", {"x": 1})) or allows(("d", {})))
    assert not (allows() or allows(("c", {}), ("c", {})))


OWN = {
    "start_anchor": "<bot>",
    "fields": {
        "thinking": {"open": "<hm>", "close_pattern": r"</hm>\s*"},
        "source": {"open": "<cite>", "close": "</cite>"},
        "tool_calls": {
            "open_pattern": r"\s*(?:CALL|RUN) (?P<name>\w+)",
            "close_pattern": r";<\|end\|>|\n",
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


def test_a_models_own_template_is_read_like_a_family():
    reading = Reading(format_of(json.dumps(OWN), "", "<|end|>"), TOOLS)
    assert set(reading.format.markers()) == {
        *("<hm>", "</hm>", "<cite>", "</cite>", "CALL", "RUN", ";<|end|>", "\n", "<bot>")
    }
    text = '<hm>Hm</hm><bot>See <cite>this</cite>.RUN f{"city": "Oslo"};'
    for ending in ("", "<|end|>"):
        assert read_both_ways(reading, text + ending) == Reply("Hm", "See this.", [OSLO])
    assert read_both_ways(reading, 'CALL f{"ci') == Reply(text='CALL f{"ci')


@pytest.mark.parametrize(
    ("prompt", "region"),
    [("<bot><hm>\n", 1), ("<bot><hm></hm>\n", 0), ("<hm><bot>", 0), ("a caller's <hm>", 0)],
)
def test_a_prompt_opens_reasoning_only_after_its_last_anchor(prompt, region):
    reading = Reading(format_of(json.dumps(OWN), ""))
    job = reading.job_for_prompt(parser.reply_in(prompt, reading.format.template))
    assert parser.parse(job).region == region


@pytest.mark.parametrize("pattern", [r"(?i)call", r"C?ALL", r"(?:do)?CALL", r"[A-Z]+:", r"x|\d"])
def test_the_parser_sees_all_text_if_a_pattern_has_no_literal_start(pattern):
    fields = {"tool_calls": {"open_pattern": pattern, "content": "json"}}
    assert "" in format_of(json.dumps({"start_anchor": "<bot>", "fields": fields}), "").markers()


def test_without_tools_only_a_model_that_reasons_is_read():
    def markers(chat_template):
        return set(format_of("", chat_template).without_tools().markers())

    assert markers("<tool_call> arguments") == markers("[TOOL_CALLS]") == markers("") == set()
    assert markers("<tool_call> arguments </think>") == {"<think>", "</think>"}
    assert family_of("<tool_call><function=x><parameter=y> arguments") == "qwen-xml"


def test_special_tokens_are_asked_for_unless_the_markers_are_ordinary_ones():
    thinks = FAMILIES["think"]
    assert not thinks.needs_special_tokens(["<|im_end|>"])
    assert thinks.needs_special_tokens(["<think>"]) and FAMILIES["mistral"].needs_special_tokens([])
    assert FAMILIES["mistral"].is_lost_without(["[TOOL_CALLS]"])
    assert not FAMILIES["llama"].is_lost_without(["<|python_tag|>", "<|python_start|>"])
