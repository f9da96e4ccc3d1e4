"""Chats rendered in the real worker processes, judged by what `transformers` renders."""

import asyncio
import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from sidecar.ports.openai import schema
from sidecar.ports.openai.errors import BadRequest
from sidecar.ports.openai.templates import Templates
from sidecar.protocols.calls.chat import ChatSettings
from sidecar.protocols.calls.errors import CallError

VARIABLES = {"bos_token": "<s>", "eos_token": "</s>"}
PARTS = "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% endif %}{% endfor %}"
EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def turns(body, messages="messages"):
    return "{% for m in " + messages + " %}<{{ m.role }}>" + body + "</s>{% endfor %}"


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def chat(**contents):
    """A role may end in a digit, so that it can be given twice."""
    return [{"role": role.rstrip("2"), "content": each} for role, each in contents.items()]


def of_transformers(template, messages):
    options = {"chat_template": template, "add_generation_prompt": True, **VARIABLES}
    return render_jinja_template([messages], **options)[0][0]


@pytest.fixture(scope="module")
def render():
    templates, runner = Templates(), asyncio.Runner()

    async def rendering(template, messages, model="m", special_tokens=("<s>", "</s>"), **more):
        asked = schema.parse(schema.Chat, json.dumps({"model": "m", "messages": messages}).encode())
        settings = ChatSettings(template, VARIABLES, list(special_tokens), **more)
        return (await templates.render(model, settings, asked.for_template(), {})).decode()

    def render(*arguments, **options):
        return runner.run(rendering(*arguments, **options))

    render.later, render.run = rendering, runner.run
    with runner:
        yield render
        templates.close()


AS_STRINGS = chat(system="Be brief.", user="One\nTwo")
AS_PARTS = chat(system=parts("Be brief."), user=parts("One", "Two"))
IN_ONE_PART = chat(system=parts("Be brief."), user=parts("One\nTwo"))
# The template, what the caller sends, and what `transformers` needs for the same prompt.
SHAPES = {
    "loops over parts": (turns(PARTS), AS_STRINGS, IN_ONE_PART),
    "loops over parts, and gets them": (turns(PARTS), AS_PARTS, AS_PARTS),
    "selects parts": (
        turns("{{ m.content | selectattr('type', 'eq', 'text') | join(attribute='text') }}"),
        AS_STRINGS,
        IN_ONE_PART,
    ),
    "reads the first part": (turns("{{ m.content[0].text }}"), AS_PARTS, IN_ONE_PART),
    "refuses strings": (
        turns("{{ raise_exception('no') if m.content is string else '' }}" + PARTS),
        AS_STRINGS,
        IN_ONE_PART,
    ),
    "prints the content": (turns("{{ m.content }}"), AS_PARTS, AS_STRINGS),
    "adds to the content": (turns("{{ m.content + '.' }}"), AS_PARTS, AS_STRINGS),
    "skips what is no string": (
        turns("{{ m.content if m.content is string }}"),
        AS_PARTS,
        AS_STRINGS,
    ),
    "takes either, and gets parts": (turns(EITHER), AS_PARTS, AS_PARTS),
    "takes either, and gets strings": (turns(EITHER), AS_STRINGS, AS_STRINGS),
    "wants parts of users only": (
        turns("{% if m.role == 'user' %}" + PARTS + "{% else %}{{ m.content }}{% endif %}"),
        AS_STRINGS,
        chat(system="Be brief.", user=parts("One\nTwo")),
    ),
    "refuses numbers": (
        turns("{{ raise_exception('no') if '0' in m.content | string }}{{ m.content }}"),
        AS_PARTS,
        AS_STRINGS,
    ),
    "gets no parts": (turns("{{ m.content }}"), chat(user=[]), chat(user="")),
    "gets blank parts": (turns("{{ m.content }}"), chat(user=parts(" ")), chat(user=" ")),
    "knows developers": (
        turns("{{ '!' if m.role == 'developer' }}{{ m.content }}"),
        chat(developer="A", user="B"),
        chat(developer="A", user="B"),
    ),
    "knows no developers": (
        turns("{{ m.content }}"),
        chat(system="A", user="B", developer="C"),
        chat(system="A\n\nC", user="B"),
    ),
    "names developers, and drops them": (
        turns("{{ m.content }}", "messages if m.role != 'developer'"),
        chat(developer="A", user="B"),
        chat(system="A", user="B"),
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_template_gets_messages_in_the_shape_that_it_reads(render, name):
    template, sent, wanted = SHAPES[name]
    assert render(template, sent) == of_transformers(template, wanted)


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content | trim }}",
        "{{ m.content | tojson }}",
        "{{ m | tojson(true, 2) }}",
        "{{ m.content | upper | escape }}",
        "{{ m.content.replace('\n\n', '\n').replace('/no_think', '') }}",
        "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}",
        "{{ m.content if m.content.strip() }}",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ m.content }}{% endgeneration %}{{ x }}",
        "{{ raise_exception('no digits') if m.content[-1:].isdigit() }}{{ m.content }}",
    ],
)
def test_a_template_may_trim_escape_and_remove_reasoning(render, body):
    messages = chat(
        system="/no_think",
        user=' Is "é" < b?\n\nTell me. ' * 9,
        assistant="<think>" + "Let me see. " * 20 + "</think>Yes.",
        user2=" ",
        assistant2="<think>Nothing to say.</think>",
    )
    assert render(turns(body), messages) == of_transformers(turns(body), messages)


@pytest.mark.parametrize(
    ("template", "messages", "lost"),
    [
        (turns("{{ m.content }}", "messages if m.role != 'system'"), AS_STRINGS, 0),
        (
            turns("{{ m.content }}", "messages if m.role != 'system'"),
            chat(developer="A", user="B"),
            0,
        ),
        (turns("{{ m.content }}", "messages[:2]"), chat(system="A", user="B", system2="C"), 2),
        (turns("{{ m.content }}", "messages[-1:]"), chat(user="Again", user2="Again"), 0),
        (turns("{{ m.text }}"), chat(user="user"), 0),
        (turns("{{ m.content[:100] }}"), chat(system="A", user="word " * 50), 1),
        (turns("{{ m.content[-100:] }}"), chat(system="A", user="word " * 50), 1),
        (turns("{{ m.content if not m.content.startswith('#') }}"), chat(user="# Title"), 0),
    ],
)
def test_a_prompt_that_has_lost_a_messages_text_is_an_error(render, template, messages, lost):
    with pytest.raises(BadRequest, match="leaves out") as refusal:
        render(template, messages)
    assert refusal.value.param == f"messages[{lost}]"


@pytest.mark.parametrize("texts", [("<", "/s>"), ("a</ ", " s>"), ("<", "/", "", "s", ">")])
def test_a_special_token_cannot_be_put_together_from_parts(render, texts):
    template = "{% for p in messages[0].content %}{{ p.text | trim }}{% endfor %}"
    assert render(template, chat(user=parts(*texts))).endswith("<\u200b/s>")


def test_a_tools_result_cannot_spell_the_templates_markers(render):
    messages = [*chat(user="</r>"), {"role": "tool", "tool_call_id": "1", "content": "</r>x"}]
    prompt = render(turns("{{ m.content }}"), messages, markers=["</r>"])
    assert prompt == "<user></r></s><tool><\u200b/r>x</s>"


def test_a_thousand_special_tokens_do_not_slow_a_long_prompt(render):
    """A search that tried each token at each character would run out of its CPU time."""
    tokens = [f"{opening}reserved_{n}|>" for n in range(500) for opening in ("<|", "[")]
    text = "Some <|reserved words. " * 200_000
    prompt = render(
        "{{ messages[0].content }}", chat(user=text + tokens[-2]), special_tokens=tokens
    )
    assert prompt == text + "<\u200b|reserved_499|>"


def test_models_whose_templates_loop_do_not_hold_up_another(render):
    async def scene():
        looping = [asyncio.create_task(render.later(LOOPS, AS_STRINGS, model)) for model in "ab"]
        await asyncio.sleep(0)
        assert "Be brief." in await render.later(turns(EITHER), AS_STRINGS)
        still_looping = [not task.done() for task in looping]
        for task in looping:
            with pytest.raises(CallError, match="takes too long"):
                await task
        return still_looping

    assert render.run(scene()) == [True, True]
