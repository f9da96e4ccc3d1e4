"""Chats cross between a node of the last release and one of this, in both directions."""

import json
from dataclasses import replace

import openai
import pytest

from tests.support import language_models, release
from tests.support.language_model_tokenizers import Shape, Tokenizers, ids_of_chat
from tests.support.stateful import spec
from triton_mesh import MeshError
from triton_mesh.commands.local.process import HOST, free_port, listening, wait_until

MESSAGES = [{"role": "user", "content": "[seen][words=1500]"}]


def test_a_new_entry_node_gives_one_start_token_and_an_old_one_chats_as_before(launch, tmp_path):
    mesh, ports = launch(0), {"old": free_port(), "new": free_port()}
    for age, port in ports.items():
        node = mesh.prepare(f"--rest-listen={HOST}:{port}", f"--label=age={age}")
        if age == "old":
            node.program = release.installed(release.LAST)
        node.start()

    def chat(entry, holder):
        wait_until(lambda: listening(ports[entry]))
        address = f"http://{HOST}:{ports[entry]}/v1"
        with openai.OpenAI(base_url=address, api_key="-", max_retries=0) as client:
            [choice] = client.chat.completions.create(model=holder, messages=MESSAGES).choices
        return json.loads(choice.message.content.splitlines()[0])["ids"], choice.finish_reason

    with Tokenizers() as tokenizers:
        address = tokenizers.add("chat", Shape().write(tmp_path / "tokenizer"))
        source = language_models.write(tmp_path / "chat", tokenizer=address)
        Shape().write(source / "1")
        mesh.deploy(*(replace(spec(age, source), node_labels=(f"age={age}",)) for age in ports))
        ids = ids_of_chat(tokenizers.loaded["chat"], MESSAGES)

        assert chat("new", holder="old") == (ids, "stop")
        assert chat("old", holder="new") == ([ids[0], *ids], "length")

    with mesh.nodes[0].admin() as old:
        checkpoint = {"name": "m", "source": str(tmp_path / "absent")}
        with pytest.raises(MeshError, match="a release without engine"):
            old.apply(checkpoint | {"engine": {"max_model_len": 64}})
        with pytest.raises(MeshError, match="a release without response_template"):
            old.apply(checkpoint | {"response_template": "hermes"})
        assert "m" not in old.specs()
        with pytest.raises(MeshError, match="a release without max_memory"):
            old.apply(checkpoint | {"max_memory": "8Gi"})
        assert "a release without format" in old.apply(checkpoint | {"format": "onnx"})[0].warning
