"""Images in a chat: their URLs, their limits, and their places in a prompt."""

import base64
import io
import json

import PIL.Image
import pytest
from jinja2 import Template

from mesh.traffic import chats
from sidecar.ports.openai import images, schema
from sidecar.ports.openai.errors import BadRequest

TEXT = {"type": "text", "text": "What is it?"}
EITHER = (
    "{% for m in messages %}[{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ PART }}{% endfor %}{% endif %}]{% endfor %}"
)
SEEING = EITHER.replace("PART", "'<image>' if p.type == 'image' else p.text")


def url_of(form="PNG", mode="RGB", size=(300, 70), **options):
    PIL.Image.new(mode, size).save(file := io.BytesIO(), form, **options)
    return f"data:image/{form.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "high"}}


def chat(*contents, role="user"):
    messages = [{"role": role, "content": content} for content in contents]
    return schema.parse(schema.Chat, json.dumps({"model": "m", "messages": messages}).encode())


def prompt_of(template, *contents):
    def render(messages, _):
        try:
            return Template(template).render(messages=messages)
        except TypeError as error:
            raise chats.TemplateFailed from error

    return chats.prompt_of(chat(*contents).for_template(), template, render)


@pytest.mark.parametrize(
    "options",
    [
        {"form": "PNG"},
        {"form": "GIF"},
        {"form": "JPEG", "icc_profile": bytes(100_000)},
        {"form": "JPEG", "progressive": True},
        {"form": "WEBP"},
        {"form": "WEBP", "lossless": True},
        {"form": "WEBP", "mode": "RGBA"},
    ],
)
def test_an_images_size_is_read_from_its_header(options):
    url = url_of(**options)
    assert images.of_url(url) == (url.partition(",")[2].encode(), 300 * 70)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("https://example.invalid/cat.png", "the mesh fetches no URL"),
        ("data:image/png;base64,a cat!!!", "is not in base64"),
        ("data:image/png;base64,", "is not a PNG"),
        ("data:image/jpeg;base64,/9j/", "is not a PNG"),
        (url_of("BMP", size=(1, 1)), "is not a PNG"),
    ],
)
def test_any_other_url_is_refused_by_its_place(url, words):
    with pytest.raises(BadRequest, match=words) as refusal:
        chat([TEXT, part(url)])
    assert refusal.value.param == "messages[0].content[1].image_url.url"


def test_the_number_of_images_and_their_pixels_are_limited():
    large = part(url_of(mode="1", size=(5000, 10_000)))
    assert len(chat([large], [large]).images) == 2
    for content in ([large] * 3, [part(url_of())] * 65):
        with pytest.raises(BadRequest, match="at most 64 images, with 100,000,000 pixels"):
            chat(content)
    with pytest.raises(BadRequest, match="only the roles user and tool"):
        chat([large], role="system")


def test_the_template_writes_a_token_at_each_images_place():
    image = part(url_of())
    prompt = prompt_of(SEEING, "Hi", [image, TEXT, image, image], [image])
    assert prompt == "[Hi][<image>What is it?<image><image>][<image>]"


@pytest.mark.parametrize(
    "template",
    [
        EITHER.replace("PART", "p.text"),
        EITHER.replace("PART", "'<image>' if p.type == 'image' and loop.first else p.text"),
        "{% for m in messages %}{{ m.content }}{% endfor %}",
        "{% for m in messages %}{{ m.content | tojson }}{% endfor %}",
        "{% for m in messages %}{{ '>' + m.content }}{% endfor %}",
    ],
    ids=["skips", "takes one", "prints", "dumps", "fails"],
)
def test_a_template_that_has_no_place_for_an_image_is_found_out(template):
    with pytest.raises(chats.ImageLost) as lost:
        prompt_of(template, "Hi", [part(url_of()), part(url_of()), TEXT])
    assert lost.value.number == 1
