"""What the mesh reads in a model's files, judged by what `transformers` does with them."""

import hashlib
import json
from types import SimpleNamespace

import pytest
from tokenizers import processors

from mesh.spec import Recipe
from mesh.state import Part, Revision
from mesh.traffic import prompts
from sidecar.node import chat_settings
from sidecar.ports.openai import template_worker
from sidecar.protocols.calls.chat import ChatSettings
from sidecar.storage.cache.manifest import Manifest, StoredFile
from tests.support.language_model_tokenizers import (
    TURNS,
    VOCABULARY,
    Shape,
    adding,
    ids_of_chat,
    load,
)

MESSAGES = [{"role": "user", "content": "Hi there"}]
SAID = "{{ messages[0].content }}"
START, END, SPACE = (VOCABULARY[token] for token in ("<s>", "</s>", "▁"))
LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
AS_OBJECT = {"__type": "AddedToken", "content": "<s>", "normalized": False}
EQUAL = {
    "adds one": Shape(),
    "adds none": Shape(processors.ByteLevel()),
    "no post-processor": Shape(None),
    "in a sequence": Shape(processors.Sequence([processors.ByteLevel(), adding("<s> $A")])),
    "two start tokens": Shape(adding("<s> <turn> $A")),
    "spelt out": Shape(template="<s>" + TURNS),
    "spelt out and not named": Shape(template="<s>" + TURNS, config={}),
    "written twice": Shape(template="<s><s>" + TURNS),
    "neither has one": Shape(None, TURNS),
    "an object": Shape(config={"bos_token": AS_OBJECT}),
    "only in the map": Shape(config={}, tokens_map={"bos_token": {"content": "<s>"}}),
    "the map overrides": Shape(config={"bos_token": None}, tokens_map={"bos_token": "<s>"}),
    "the map is outdated": Shape(
        config={"bos_token": "<s>", "added_tokens_decoder": {}}, tokens_map={"bos_token": "<unk>"}
    ),
    "the class's default": Shape(config=LLAMA),
    "a flag that is ignored": Shape(config=LLAMA | {"add_bos_token": False}),
    "a flag that adds nothing": Shape(None, config=LLAMA | {"add_bos_token": True}),
    "an end token too": Shape(adding("<s> $A </s>"), "<s>" + TURNS + "</s>"),
    "RoBERTa's": Shape(
        processors.RobertaProcessing(("</s>", END), ("<s>", START)), f"<s>{SAID}</s>"
    ),
    "it swallows spaces": Shape(template="<s> \n" + TURNS, start_strips=True),
    "a space before each text": Shape(template="<s>[INST]" + TURNS, prefix_space="always"),
    "a first space, written": Shape(template="<s> [INST]" + TURNS, prefix_space="first"),
    "a first space, then a token": Shape(prefix_space="first"),
}
# No text makes these give the template's ids. Each has what it makes of those instead.
UNEQUAL = {
    "the template has no start": (Shape(template=TURNS), lambda ids: [START, *ids]),
    "the template has no end": (Shape(adding("<s> $A </s>")), lambda ids: [*ids, END]),
    "a first space, not written": (
        Shape(template="<s>[INST]" + SAID, prefix_space="first"),
        lambda ids: [START, SPACE, *ids[1:]],
    ),
    "a space before the start": (
        Shape(template="\n<s>" + SAID),
        lambda ids: [START, ids[0], *ids[2:]],
    ),
}


def reply_for(folder, backend="python", steps=(), adapters=(), **fields):
    """`folder` holds the model `m`, and its steps."""
    hashes = {p: hashlib.sha256(p.read_bytes()).hexdigest() for p in folder.rglob("*.*")}
    paths = {sha256: path for path, sha256 in hashes.items()}
    files = {str(p.relative_to(folder)): StoredFile(h, p.stat().st_size) for p, h in hashes.items()}
    parts = Part("m", backend=backend, adapters=adapters), *map(Part, steps)
    revision, manifest = (
        Revision("r", Recipe("/m", **fields), "", parts),
        Manifest("", files, {}, ()),
    )
    blobs = SimpleNamespace(open=lambda sha256: paths[sha256].open("rb"))
    return json.dumps(chat_settings.read(revision, manifest, blobs))


def settings_of(folder, **options):
    return ChatSettings.from_peer(reply_for(folder, **options))


def with_files(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def render(settings):
    job = settings._asdict() | {"messages": MESSAGES, "callers_variables": {}}
    return template_worker._render(job | {"tools": [], "needs_tools": False}, 10**6)


def computed_and_wanted(shape, folder):
    tokenizer, settings = load(shape.write(folder / "m/1")), settings_of(folder)
    added = settings.start_tokens, settings.end_tokens, settings.start_takes_spaces
    prompt = prompts.without_added(render(settings)[1].encode(), *added).decode()
    return tokenizer.encode(prompt), ids_of_chat(tokenizer, MESSAGES)


@pytest.mark.parametrize("name", EQUAL)
def test_the_prompt_is_tokenized_to_the_ids_of_apply_chat_template(name, tmp_path):
    computed, wanted = computed_and_wanted(EQUAL[name], tmp_path)
    assert computed == wanted


@pytest.mark.parametrize("name", UNEQUAL)
def test_where_no_text_gives_those_ids_there_is_still_one_start_token(name, tmp_path):
    shape, changed = UNEQUAL[name]
    computed, wanted = computed_and_wanted(shape, tmp_path)
    assert computed == changed(wanted)
    assert computed.count(START) == 1


def test_a_post_processor_is_found_after_a_large_vocabulary(tmp_path):
    path = Shape().write(tmp_path / "m") / "tokenizer.json"
    whole = json.loads(path.read_text())
    whole["model"]["vocab"] |= {f"{n:0100}": n for n in range(100_000)} | {"post_processor": 1}
    path.write_text(json.dumps(whole, sort_keys=True))
    settings = settings_of(tmp_path)
    assert (settings.start_tokens, settings.doubtful_start) == (["<s>"], "")


@pytest.mark.parametrize(
    ("name", "doubtful"),
    [("adds one", ""), ("the class's default", ""), ("a flag that adds nothing", "<s>")],
)
def test_the_start_is_in_doubt_where_releases_of_transformers_disagree(name, doubtful, tmp_path):
    EQUAL[name].write(tmp_path / "m")
    assert settings_of(tmp_path).doubtful_start == doubtful


@pytest.mark.parametrize(
    ("config", "guess", "doubtful"),
    [
        ({"bos_token": "<s>", "add_bos_token": True}, ["<s>"], "<s>"),
        (LLAMA, ["<s>"], "<s>"),
        (LLAMA | {"add_bos_token": False}, [], "<s>"),
        ({"bos_token": "<|im_start|>", "tokenizer_class": "GPT2Tokenizer"}, [], "<|im_start|>"),
        ({"chat_template": "<|begin_of_text|>"}, ["<|begin_of_text|>"], "<|begin_of_text|>"),
        ({"chat_template": "<|im_start|>"}, [], ""),
    ],
)
def test_without_tokenizer_json_the_start_is_a_guess(config, guess, doubtful, tmp_path):
    settings = settings_of(with_files(tmp_path, {"m/tokenizer_config.json": config}))
    assert (settings.start_tokens, settings.doubtful_start) == (guess, doubtful)


def test_a_template_alone_leaves_the_start_to_the_model_and_cannot_name_the_end(tmp_path):
    def rendered(template):
        return render(settings_of(with_files(tmp_path, {"m/chat_template.jinja": template})))

    assert rendered("{{ bos_token }}" + SAID) == ("done", "Hi there")
    outcome, cause = rendered("Hi{{ eos_token }}")
    assert (outcome, "tokenizer_config.json" in cause) == ("failed", True)


@pytest.mark.parametrize(("value", "start"), [("False", []), ("${add_special_tokens}", ["<s>"])])
def test_tensorrt_llms_preprocessing_can_be_told_to_add_nothing(value, start, tmp_path):
    Shape().write(tmp_path / "pre/1")
    config = f'parameters {{ key: "add_special_tokens" value {{ string_value: "{value}" }} }}'
    with_files(tmp_path, {"pre/config.pbtxt": config})
    assert settings_of(tmp_path, steps=["pre"]).start_tokens == start


CONFIG, JINJA = "tokenizer_config.json", "chat_template.jinja"
RIGHT, WRONG = {"chat_template": "right"}, {"chat_template": "wrong"}
# The files of a tokenizer's folder, whose template `transformers` reads as "right".
OF_TOKENIZERS = {
    "the file beats the config": {CONFIG: WRONG, JINJA: "right"},
    "a default among the additional": {
        JINJA: "wrong",
        "additional_chat_templates/default.jinja": "right",
    },
    "others among the additional": {JINJA: "right", "additional_chat_templates/rag.jinja": "wrong"},
    "a list": {CONFIG: {"chat_template": [{"name": "default", "template": "right"}]}},
    "an object": {CONFIG: {"chat_template": {"rag": "wrong", "default": "right"}}},
    "a processor's file, and no processor": {CONFIG: RIGHT, "chat_template.json": WRONG},
    "an adapter's subfolder": {CONFIG: RIGHT, f"lora/{JINJA}": "wrong"},
    "a checkpoint's subfolder": {CONFIG: RIGHT, f"checkpoint-500/{JINJA}": "wrong"},
}


@pytest.mark.parametrize("name", OF_TOKENIZERS)
def test_the_template_is_the_one_that_transformers_loads(name, tmp_path):
    folder = with_files(Shape().write(tmp_path / "m/1/weights"), OF_TOKENIZERS[name])
    assert settings_of(tmp_path).template == load(folder).get_chat_template() == "right"


PROCESSOR = {f"m/{CONFIG}": WRONG, "m/preprocessor_config.json": {}}
BESIDE = {f"m/1/a/{CONFIG}": WRONG, f"m/1/a/{JINJA}": "wrong", f"m/1/base/{CONFIG}": RIGHT}
TOKENIZER_DIR = 'parameters { key: "tokenizer_dir" value { string_value: "/models/m/1/base/" } }'
OF_MODELS = {
    "a processor's file": PROCESSOR | {"m/chat_template.json": RIGHT, f"m/{JINJA}": "wrong"},
    "a processor's config": PROCESSOR
    | {"m/processor_config.json": RIGHT, "m/chat_template.json": WRONG},
    "a processor's jinja": PROCESSOR | {f"m/{JINJA}": "right"},
    "only a processor's file": {f"m/{CONFIG}": {}, "m/chat_template.json": RIGHT},
    "an adapter beside": BESIDE | {"m/1/a/adapter_config.json": {}},
    "a trainer's folder beside": BESIDE | {"m/1/a/trainer_state.json": {}},
    "a checkpoint beside": {f"m/checkpoint-5/{CONFIG}": WRONG, f"m/final/{CONFIG}": RIGHT},
    "only an adapter": {f"m/1/a/{CONFIG}": RIGHT, "m/1/a/adapter_config.json": {}},
    "named by vLLM's model": BESIDE | {"m/1/model.json": {"model": "./base"}},
    "named by its tokenizer": BESIDE | {"m/1/model.json": {"model": "a", "tokenizer": "base"}},
    "named by TensorRT-LLM": BESIDE | {"m/config.pbtxt": TOKENIZER_DIR},
    "an earlier version's": {f"m/1/{JINJA}": "wrong", f"m/2/{CONFIG}": RIGHT},
    "above the weights": {
        f"m/{JINJA}": "right",
        f"m/1/w/{CONFIG}": WRONG,
        f"m/1/w/{JINJA}": "wrong",
    },
    "in the version's folder": {f"m/1/{JINJA}": "right", f"m/{CONFIG}": WRONG},
    "in a folder of its own": {f"m/templates/{JINJA}": "right", f"m/1/w/{CONFIG}": {}},
}


@pytest.mark.parametrize("name", OF_MODELS)
def test_the_template_comes_from_the_models_own_folder(name, tmp_path):
    assert settings_of(with_files(tmp_path, OF_MODELS[name])).template == "right"


def test_a_model_does_not_borrow_the_template_or_the_tokens_of_its_adapter(tmp_path):
    adapter = {
        "adapter_config.json": {},
        JINJA: "wrong",
        "special_tokens_map.json": {"x_token": "x"},
    }
    with_files(tmp_path / "m/1/pirate", adapter | {CONFIG: WRONG})
    assert settings_of(tmp_path, adapters=("pirate",))[:2] == ("", {})
    assert settings_of(with_files(tmp_path, {f"m/1/weights/{CONFIG}": {}}))[:2] == ("", {})


WEIGHTS = {"m/1/weights/config.json": {"max_position_embeddings": 4096}}


@pytest.mark.parametrize(
    ("backend", "files", "context"),
    [
        ("python", WEIGHTS, (4096, False)),
        ("python", WEIGHTS | {"m/config.json": "not JSON"}, (4096, False)),
        ("python", {"m/config.json": {"text_config": {"n_positions": 99}}}, (99, False)),
        ("python", {"m/tokenizer_config.json": {"model_max_length": 512}}, (512, False)),
        ("python", {"m/tokenizer_config.json": {"model_max_length": 10**30}}, (0, False)),
        ("vllm", WEIGHTS, (0, True)),
        ("vllm", WEIGHTS | {"m/1/model.json": {"max_model_len": 9000}}, (9000, True)),
        ("vllm", {"m/1/model.json": {"max_model_len": "32k"}}, (0, True)),
        ("tensorrtllm", {"m/1/config.json": {"build_config": {"max_seq_len": 70}}}, (70, True)),
    ],
)
def test_the_context_comes_from_the_models_files(backend, files, context, tmp_path):
    settings = settings_of(with_files(tmp_path, files), backend=backend)
    assert (settings.context_tokens, settings.is_engine) == context


def test_an_answer_gets_all_that_the_context_is_sure_to_hold():
    assert prompts.answer_tokens(8192, "é".encode() * 1000, stops_when_full=True) == 8192
    assert 6150 < prompts.answer_tokens(8192, "é".encode() * 1000, stops_when_full=False) < 6192
    assert prompts.answer_tokens(8192, b"word " * 2000, stops_when_full=False) == 1024
    assert prompts.answer_tokens(0, b"", stops_when_full=False) == prompts.UNLIMITED_TOKENS


def test_settings_cross_the_hop_to_and_from_earlier_releases(tmp_path):
    Shape().write(tmp_path / "m")
    template, variables, special_tokens = json.loads(reply_for(tmp_path))
    assert (variables["bos_token"], "<turn>" in special_tokens) == ("<s>", True)
    earlier = json.dumps([template, {"bos_token": "<s>"}, special_tokens])
    assert ChatSettings.from_peer(earlier) == ChatSettings(
        *json.loads(earlier), doubtful_start="<s>"
    )


def test_a_start_token_that_takes_spaces_takes_those_of_any_script():
    spaces = " \u3000\n" * 5000
    prompt = f"<s>{spaces}é ".encode()
    assert prompts.without_added(prompt, ["<s>"], [], start_takes_spaces=True).decode() == "é "
    assert prompts.without_added(prompt, ["<s>"], []).decode() == f"{spaces}é "


def test_the_response_template_is_the_named_one_or_else_the_tokenizers(tmp_path):
    own, named = {"fields": {"a": {}}}, {"fields": {"b": {}}}
    with_files(tmp_path, {"m/tokenizer_config.json": {"response_template": own}, "m/r.json": named})

    def found(name):
        return settings_of(tmp_path, response_template=name).response_template

    assert [found(""), found("r.json"), found("glm")] == [*map(json.dumps, (own, named)), "glm"]
    with pytest.raises(ValueError, match=r"its response_template, x\.json, is not among"):
        found("x.json")


@pytest.mark.parametrize(
    "files",
    [
        {"m/tokenizer_config.json": {"chat_template": {"default": "a", "tool_use": "b"}}},
        {"m/chat_template.jinja": "a", "m/additional_chat_templates/tool_use.jinja": "b"},
    ],
)
def test_a_template_for_tools_comes_with_the_default_one(tmp_path, files):
    settings = settings_of(with_files(tmp_path, files))
    assert (settings.template, settings.tools_template) == ("a", "b")
