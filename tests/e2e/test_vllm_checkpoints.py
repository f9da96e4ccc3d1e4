"""A checkpoint with no config, on a stand-in for vLLM. `tests/backends` has the real one."""

import itertools
import json

import openai
import pytest

from tests.storage.kit import write
from tests.support import checkpoints
from tests.support.checkpoints import engine_of, has_ended, processes_of
from tests.support.harness import Mesh
from triton_mesh.commands.local.process import HOST, free_port, wait_until


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    backends = checkpoints.stand_in_backends(folder / "stand-ins")
    with Mesh(folder, auto_complete=True, backends=backends).checked() as mesh:
        rest = f"{HOST}:{free_port()}"
        mesh.start_etcd()
        entry = mesh.prepare(f"--rest-listen={rest}", "--memory=1Mi")
        _, mesh.holder = mesh.start_nodes(entry, mesh.prepare("--memory=4Gi"))
        source = write(folder / "checkpoint", checkpoints.FILES)
        mesh.admin("apply", {"name": "chat", "source": source, "engine": {"max_model_len": 4096}})
        mesh.await_state("chat", "ready")
        options = {"base_url": f"http://{rest}/v1", "api_key": "none", "max_retries": 0}
        with openai.OpenAI(**options) as mesh.client:
            yield mesh


def chat(mesh, text, **options):
    messages = [{"role": "user", "content": text}]
    return mesh.client.chat.completions.create(model="chat", messages=messages, **options)


def test_it_chats_with_the_users_arguments_and_a_cache_of_the_size_that_was_reserved(mesh):
    answer = chat(mesh, "[seen]")
    arguments = json.loads(answer.choices[0].message.content)["engine"]
    assert (arguments["max_model_len"], answer.usage.completion_tokens) == (4096, 1)
    assert (arguments["block_size"], arguments["num_gpu_blocks_override"]) == (128, 129)
    assert "from its weights and its context" in mesh.cli("explain", "chat").stdout


def test_an_error_that_quotes_a_dead_engine_is_only_an_error(mesh):
    engine = engine_of(mesh.holder)
    with pytest.raises(openai.BadRequestError, match="unhealthy vLLM engine"):
        chat(
            mesh, "[fail=0] [error=Model is unavailable due to unhealthy vLLM engine]", stream=True
        )
    assert chat(mesh, "[say=well]").choices[0].message.content == "well"
    assert engine_of(mesh.holder) == engine


def test_a_request_that_finds_the_engine_dead_goes_to_its_replacement(mesh):
    before = processes_of(mesh.holder)
    (engine := engine_of(mesh.holder)).kill()
    wait_until(lambda: has_ended(engine))
    assert chat(mesh, "[say=replaced]").choices[0].message.content == "replaced"
    wait_until(lambda: all(map(has_ended, before)))
    assert "vLLM's engine has died" in mesh.cli("logs", "chat").stdout


def test_answers_inside_an_engine_that_dies_go_on_in_its_replacement(mesh, tmp_path):
    """The engine has reported tokens whose text it holds back, and which are written again."""
    orders = f"[after=<assistant>][gates={tmp_path}]"
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    cases = [{"stop": ["12 13"]}, {"stop": ["never"], "max_tokens": 11}, {"max_tokens": 11}]

    def outcome(chunks):
        *chunks, last = chunks
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return text, chunks[-1].choices[0].finish_reason, last.usage

    expected = [outcome(chat(mesh, orders, **streamed, **case)) for case in cases]
    (gate := tmp_path / "8").touch()
    streams = [chat(mesh, orders, **streamed, **case) for case in cases]
    begun = [list(itertools.islice(chunks, 7)) for chunks in streams]
    (engine := engine_of(mesh.holder)).kill()
    wait_until(lambda: has_ended(engine))
    gate.unlink()
    assert [outcome([*one, *rest]) for one, rest in zip(begun, streams, strict=True)] == expected
    assert expected[0][:2] == ("0 1 2 3 4 5 6 7 8 9 10 11 ", "stop")
