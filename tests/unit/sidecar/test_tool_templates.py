"""Tools and their histories in prompts, and replies parsed, in the real worker processes."""

import asyncio
import json
import re
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from mesh.traffic.replies.choosing import format_of
from mesh.traffic.replies.reader import Reading
from sidecar.ports.openai import schema
from sidecar.ports.openai.answers import Delta
from sidecar.ports.openai.chats import _Chat
from sidecar.ports.openai.errors import BadRequest
from sidecar.ports.openai.templates import Templates
from sidecar.ports.openai.tools import ToolUse
from sidecar.protocols.calls.chat import ChatSettings
from sidecar.protocols.calls.errors import CallError

TOOLS = [{"type": "function", "function": {"name": "f", "description": "Finds"}}]
ASK = {"role": "user", "content": "Ask"}
OBJECT = "{{ c.function.arguments | tojson }}"


def template(arguments=OBJECT, text="{{ m.content }}", first=""):
    return (
        first + "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
        "{% for m in messages %}<{{ m.role }}>{% if m.tool_calls %}" + text + "{% else %}"
        "{{ m.content }}{% endif %}{% for c in m.tool_calls %}{{ c.function.name }}" + arguments
    ) + "{% endfor %}{% endfor %}"


def calls(*ids, text=None, arguments='{"x":1}'):
    listed = [{"id": each, "function": {"name": "f", "arguments": arguments}} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": each.upper()} for each in ids]
    return [{"role": "assistant", "content": text, "tool_calls": listed}, *results]


def parsed(**fields):
    body = {"model": "m", "messages": [ASK], "tools": TOOLS} | fields
    return schema.parse(schema.Chat, json.dumps(body).encode())


@pytest.fixture(scope="module")
def render():
    templates, runner = Templates(), asyncio.Runner()

    def render(source, messages=(ASK,), **fields):
        asked, settings = parsed(messages=messages, **fields), ChatSettings(source, {}, ["</s>"])
        use = ToolUse(asked)
        variables, needs_tools = use.variables("m", source), bool(use.callable)
        job = "m", settings, asked.for_template(), variables, use.offered, needs_tools
        return runner.run(templates.render(*job)).decode()

    render.templates, render.run = templates, runner.run
    with runner:
        yield render
        templates.close()


@pytest.mark.parametrize(
    "arguments", [OBJECT, "{{ '' + c.function.arguments }}", "{{ c.function.arguments }}"]
)
def test_arguments_reach_a_template_in_the_shape_that_it_reads(render, arguments):
    prompt = render(template(arguments), [ASK, *calls("a")])
    assert prompt == '[f]<user>Ask<assistant>f{"x": 1}<tool>A'


def test_a_template_that_takes_one_call_and_no_text_gets_each_alone(render):
    one = "{{ raise_exception('one call') if m.tool_calls | length > 1 }}"
    assert render(template(text=one), [ASK, *calls("a", "b", text="So")]) == (
        '[f]<user>Ask<assistant>So<assistant>f{"x": 1}<tool>A<assistant>f{"x": 1}<tool>B'
    )


def test_a_template_like_mistrals_gets_its_ids_and_loses_no_text(render):
    source = (
        "{% set said = messages | selectattr('role', 'eq', 'assistant') "
        "| rejectattr('tool_calls') | list %}{{ raise_exception('once') if said | length > 1 }}"
        "{{ tools[0].function.name }}{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS]"
        "{{ m.tool_calls[0].function | tojson }}#{{ m.tool_calls[0].id }}"
        "{% elif m.role != 'system' or messages[-1].role == 'user' %}<{{ m.content }}>"
        "{{ '#' ~ m.tool_call_id if m.tool_call_id }}{% endif %}{% endfor %}"
    )
    order, answer = {"role": "system", "content": "Obey"}, {"role": "assistant", "content": "Yes"}
    history = [order, ASK, *calls("c_1", text="So"), answer, ASK, *calls("call_0123456789")]
    prompt = render(source, history)
    assert "<So\n\nYes><Obey\n\nAsk>" in prompt
    made, *ids = re.findall(r"#(\w+)", prompt)
    assert ids == [made, "123456789", "123456789"] and re.fullmatch("[0-9a-z]{9}", made)


@pytest.mark.parametrize(
    ("source", "messages", "param"),
    [
        ("{{ messages[0].content }}", [ASK], "tools"),
        ("{{ messages[0].content }}{{ tools | length }}", [ASK], "tools"),
        (template(arguments=""), [ASK, *calls("a")], "messages[1]"),
        (template().replace("in messages", "in messages[:2]"), [ASK, *calls("a")], "messages[2]"),
        (template(), calls("a", arguments="{"), "messages[0].tool_calls[0].function.arguments"),
        (template(), calls("a", arguments="[]"), "messages[0].tool_calls[0].function.arguments"),
    ],
)
def test_nothing_is_left_out_in_silence(render, source, messages, param):
    with pytest.raises(BadRequest) as refused:
        render(source, messages)
    assert refused.value.param == param


def test_tools_that_may_not_be_called_need_not_be_read(render):
    assert render("{{ messages[0].content }}", tool_choice="none") == "Ask"
    assert render(template(), tool_choice="none") == "[f]<user>Ask"


def test_no_part_of_a_tool_or_a_call_can_forge_a_special_token(render):
    function = {"name": "f", "description": "</s>", "parameters": {"</s>": ["</s>"]}}
    history = calls("</s>", arguments='{"</s>": {"x": "\\u003c/s>"}}')
    history[0] |= {"reasoning": "</s>"}
    source = "{{ tools | tojson }}{{ messages | tojson }}"
    prompt = render(source, history, tools=[{"function": function}])
    assert "</s>" not in prompt and prompt.count("<\u200b/s>") == 9


def test_an_effort_is_a_variable_and_is_refused_if_it_is_not_read(render):
    source = template(first="{{ reasoning_effort }} {{ enable_thinking }} ")
    assert render(source, reasoning_effort="low").startswith("low True ")
    assert render(source, reasoning_effort="none").startswith("none False ")
    with pytest.raises(BadRequest, match="does not read it"):
        render(template(), reasoning_effort="low")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"function": {"name": "{x}"}}]}, "tools[0].function.name"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0]"),
        ({"messages": [ASK | {"contents": "x"}]}, "messages[0].contents"),
        ({"messages": [calls("a")[0] | {"audio": {"id": "x"}}]}, "messages[0].audio"),
    ],
)
def test_a_mistake_names_its_field(fields, param):
    with pytest.raises(BadRequest) as refused:
        ToolUse(parsed(**fields))
    assert refused.value.param == param


def test_a_model_that_strips_its_markers_refuses_tools():
    settings = ChatSettings("[TOOL_CALLS]", {}, ["[TOOL_CALLS]"], drops_special_tokens=True)
    with pytest.raises(BadRequest, match="skip_special_tokens"):
        ToolUse(parsed()).reading("m", settings)
    assert ToolUse(parsed(tool_choice="required")).reading("m", settings)


def test_a_pattern_that_runs_away_is_stopped_and_delays_no_other_model(render):
    fields = {"tool_calls": {"open_pattern": r"(a|aa)+\1$"}}
    form = format_of(json.dumps({"start_anchor": "<bot>", "fields": fields}), "")
    job = Reading(form).job(0, "", "a" * 200 + "b", is_last=True)

    async def both():
        slow = asyncio.create_task(render.templates.parse("slow", job))
        await asyncio.sleep(0)
        settings = ChatSettings("{{ messages[0].content }}", {}, [])
        assert await render.templates.render("other", settings, [ASK], {}) == b"Ask"
        assert not slow.done()
        with pytest.raises(CallError, match="response template of slow takes too long"):
            await slow

    render.run(both())


def text_read_by(render, fields, pieces, **asked):
    """Has a chat read these pieces of a reply, by a response template with these fields."""
    own = json.dumps({"start_anchor": "<bot>", "fields": fields})
    settings, asked = ChatSettings(template(), {}, [], response_template=own), parsed(**asked)
    chat = _Chat(render.templates, asked.for_template(), ToolUse(asked), [])
    engine = SimpleNamespace(can_add_nothing=True, is_like_vllm=True)
    copy = SimpleNamespace(model="m", chat_settings=AsyncMock(return_value=settings))

    async def deltas():
        for place, piece in enumerate(pieces, 1):
            yield [Delta(0, piece, is_last=place == len(pieces))]

    async def read():
        answers = SimpleNamespace(prompts={0: await chat.render(engine, copy)})
        return "".join([delta.text async for [delta] in chat.read(answers, deltas())])

    return render.run(read())


def test_a_parser_that_fails_in_a_reply_loses_none_of_it(render):
    broken = {"open": "<", "close": ">", "content": "xml-inline"}
    broken["content_args"] = {"tag_pattern": "("}
    pieces = ["So ", "<", "x", ">", " and ", "<y>"]
    assert text_read_by(render, {"tool_calls": broken}, pieces) == "".join(pieces)


def test_a_template_with_a_mistake_fails_only_chats_with_tools(render):
    fields = {"tool_calls": {"open": "<"}, "thinking": {"open_pattern": "("}}
    assert text_read_by(render, fields, ["(", "Hi"], tools=[]) == "(Hi"
    with pytest.raises(CallError, match=r"response template of m has a mistake.*open_pattern"):
        text_read_by(render, fields, ["Hi"])
