"""The guide to chats, with a real language model."""

import json
import re
from pathlib import Path

import numpy as np
import openai
import pytest
from tritonclient.grpc import service_pb2 as pb

from tests.support.guides import Guide
from tests.support.language_model_tokenizers import ids_of_chat, load
from tests.support.stateful import Connection
from triton_mesh.commands.local.process import listening
from triton_mesh.commands.local.traffic import client

MESSAGES = [
    {"role": "system", "content": "Answer {{ briefly }}."},
    {"role": "user", "content": "Wie heißt die Hauptstadt? 🥞"},
    {"role": "assistant", "content": " Of which country?\n"},
    {"role": "user", "content": "Of France."},
]


def text_from_triton(address, prompt, **sampling):
    with client(address) as triton:
        [copy] = [m.name for m in triton.get_model_repository_index().models if m.state == "READY"]
    request = pb.ModelInferRequest(model_name=copy)
    for name, text in (("text_input", prompt), ("sampling_parameters", json.dumps(sampling))):
        request.inputs.add(name=name, datatype="BYTES", shape=[1])
        request.raw_input_contents.append(np.uint32(len(text.encode())).tobytes() + text.encode())
    request.outputs.add(name="text_output")
    with Connection(address) as connection:
        [reply] = connection.stub.ModelStreamInfer(iter([request]), timeout=100)
    return reply.infer_response.raw_output_contents[0][4:].decode()


def prepare(folder):
    guide = Guide("chat.md", folder)
    guide.set_up()  # It downloads the weights.
    return guide


@pytest.mark.timeout(600)
def test_an_agent_outlives_its_node_and_its_model_answers_as_in_triton(prepared, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # Threads that spin crawl on a busy machine.
    guide = prepared
    with guide.dev(auto_complete=False) as dev:
        assert "http://127.0.0.1:8008/v1" in dev.log.read_text()
        guide.step()
        call, result, answer = guide.step().splitlines()
        assert call == 'model: get_weather({"city": "Lisbon", "country": "Portugal"})'
        assert (result, "rain" in answer) == ("tool:  Lisbon: 14 °C, heavy rain", True)
        assert 'generation_moves_total{outcome="ok"} 1.0' in guide.step()

        holders = re.findall(r"^node-[23] .* http://\S+:(\d+) .* (\S+)$", dev.log.read_text(), re.M)
        [logs] = [logs for port, logs in holders if listening(int(port))]
        started = Path(logs, "triton.log").read_text()
        triton = re.search(r"Started GRPCInferenceService at ([\d.:]+)", started)[1]
        tokenizer = load(guide.folder / "examples/chat/granite/1/weights")
        greedy = {"temperature": 0, "max_tokens": 4}
        with openai.OpenAI(base_url="http://127.0.0.1:8008/v1", api_key="-", max_retries=0) as ai:
            for chat in (MESSAGES, MESSAGES[-1:]):
                ids = ids_of_chat(tokenizer, chat)
                prompt = tokenizer.decode(ids)
                answer = ai.chat.completions.create(model="granite", messages=chat, **greedy)
                direct = text_from_triton(triton, prompt, **greedy)
                assert direct == prompt + answer.choices[0].message.content
                assert answer.usage.prompt_tokens == len(ids)
