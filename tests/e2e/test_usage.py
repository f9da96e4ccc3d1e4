"""`usage` has the sum of what clients were told, whatever happens to the nodes meanwhile."""

import json
import queue
import signal
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from datetime import date

import numpy as np
import openai
import pytest
import requests
from tritonclient.grpc import InferInput

from tests.support import language_models, stateful, teams
from tests.support.harness import metric
from tests.support.language_models import HERMES, spelt
from triton_mesh import ErrorCode, MeshError
from triton_mesh.commands.local import traffic
from triton_mesh.commands.local.process import HOST, free_port, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # Of the client's `completions`.

EVER = date(2000, 1, 1)  # A month may end while a test runs.
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CALL = spelt(["<tool_call>", '{"name": "weather", "arguments": {}}', "</tool_call>"])


class Scene:
    """A model of the owner `lab`. Callers come in by the first node, which holds the copy only if
    there are no other `holders`."""

    def __init__(self, take, tmp_path, model, holders=0):
        self.mesh = mesh = take(0, *teams.team_flags(tmp_path, "ads", "lab", "search"))
        self.model, self.gates, self.rest = model, tmp_path / "gates", f"{HOST}:{free_port()}"
        self.gates.mkdir()
        flags = ["--memory=1Ki"] if holders else []
        self.entry = mesh.prepare(f"--rest-listen={self.rest}", *flags)
        others = [mesh.prepare("--drain-timeout=100ms") for _ in range(holders)]
        mesh.start_nodes(self.entry, *others)
        source = language_models.write(tmp_path / model, template=HERMES)
        mesh.deploy(replace(stateful.spec(model, source), owner="lab"))
        self.pool = mesh.cleanups.enter_context(ThreadPoolExecutor(8))
        mesh.cleanups.callback(self.entry.kill)  # Or a failure would wait for the callers.
        self.told = defaultdict(Counter)

    def client(self, owner):
        url, key = f"http://{self.rest}/v1", f"{owner}-token"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=30)

    def prompt(self, orders=""):
        return f"{orders}[gates={self.gates}][after=<assistant>]"

    def chat(self, client, orders="[words=9]", **fields):
        messages = [{"role": "user", "content": self.prompt(orders)}]
        return client.chat.completions.create(model=self.model, messages=messages, **fields)

    def respond(self, client, **fields):
        return client.responses.create(model=self.model, input=self.prompt("[words=9]"), **fields)

    def note(self, owner, usage):
        counts = usage.model_dump()
        self.told[owner].update(
            requests=1,
            read=counts.get("prompt_tokens") or counts["input_tokens"],
            written=counts.get("completion_tokens") or counts.get("output_tokens", 0),
        )

    def hold_streams(self, place):
        """Starts streams, which wait before that token. Returns what lets them finish."""
        (self.gates / str(place)).touch()
        begun = []

        def read(owner, ask, usage_in):
            with self.client(owner) as client:
                events = iter(ask(client))
                begun.append(next(events))
                return owner, usage_in(list(events)[-1])

        streams = [
            ("ads", lambda c: self.chat(c, n=2, **STREAMED), lambda last: last.usage),
            ("search", lambda c: self.chat(c, **STREAMED), lambda last: last.usage),
            ("search", lambda c: self.respond(c, stream=True), lambda last: last.response.usage),
        ]
        readers = [self.pool.submit(read, *each) for each in streams]
        wait_until(lambda: len(begun) == len(streams))

        def finish():
            (self.gates / str(place)).unlink()
            for reader in readers:
                self.note(*reader.result(60))

        return finish

    def usage(self, node, token=teams.ADMIN_TOKEN, **options):
        with teams.client(node, token) as admin:
            return admin.usage(model=self.model, since=EVER, **options)

    def counted(self, node, token=teams.ADMIN_TOKEN):
        return {
            each.caller: Counter(
                requests=each.requests, read=each.input_tokens, written=each.output_tokens
            )
            for each in self.usage(node, token).calls
        }


def test_usage_has_what_clients_were_told_across_drains_a_restart_and_a_kill(take, tmp_path):
    scene = Scene(take, tmp_path, "billed", holders=2)
    mesh, entry, model = scene.mesh, scene.entry, scene.model
    with scene.client("ads") as ads:
        prompts = {"model": model, "prompt": ["one", "and two"], "n": 3, "max_tokens": 5}
        for usage in (
            scene.chat(ads, n=2).usage,
            scene.chat(ads, CALL, tools=TOOLS).usage,
            list(scene.chat(ads, CALL, tools=TOOLS, **STREAMED))[-1].usage,
            ads.completions.create(**prompts).usage,
            list(ads.completions.create(**prompts, **STREAMED))[-1].usage,
            ads.embeddings.create(model=model, input=["a", "few words"]).usage,
            scene.respond(ads).usage,
            plain := scene.chat(ads).usage,
        ):
            scene.note("ads", usage)
        list(scene.chat(ads, stream=True))  # It is told nothing, and has used as much.
        scene.note("ads", plain)
    [first] = mesh.holders(model)
    assert scene.counted(first) == scene.told

    finish = scene.hold_streams(3)
    [second] = mesh.others(entry, first)
    (scene.gates / "requests").write_text("")
    first.triton.kill()
    wait_until(lambda: (scene.gates / "requests").read_text().count(second.name) == 4)
    finish()
    assert metric(entry, "triton_mesh_generation_moves_total", outcome="ok") == 4
    first.sidecar.signal(signal.SIGTERM)
    assert first.sidecar.wait(60) == 0
    first.kill()
    assert scene.counted(second) == scene.told

    finish = scene.hold_streams(4)
    entry.sidecar.signal(signal.SIGTERM)
    wait_until(lambda: '"exiting"' in entry.sidecar.log.read_text())
    finish()
    assert entry.sidecar.wait(60) == 0
    assert scene.counted(second) == scene.told

    entry.start_sidecar()
    entry.await_ready()
    history = {owner: +counts for owner, counts in scene.told.items()}
    with scene.client("search") as search:
        scene.note("search", scene.chat(search).usage)
    mesh.admin("delete", model)
    assert scene.counted(entry) == scene.counted(entry, "lab-token") == scene.told
    assert scene.counted(entry, "ads-token") == {"ads": scene.told["ads"]}

    [memory] = scene.usage(entry, "lab-token").memory
    assert (memory.owner, memory.gpu_gib_hours) == ("lab", 0) and memory.host_gib_hours > 0
    assert not scene.usage(entry, "ads-token").memory
    with pytest.raises(MeshError) as refused:
        scene.usage(entry, "nobodys-token")
    assert refused.value.code is ErrorCode.PERMISSION_DENIED

    asked = "usage", f"--model={model}", f"--since={EVER}", "--owner=search"
    env = {"TRITON_MESH_ADMIN_TOKEN": teams.ADMIN_TOKEN}
    [line] = json.loads(mesh.cli(*asked, "--json", env=env).stdout)["calls"]
    requests, read, written = map(scene.told["search"].get, ("requests", "read", "written"))
    assert list(line.values()) == ["search", model, "lab", requests, 0, read, written, 0, 0]
    assert mesh.cli(*asked, env=env).stdout.split()[-7:] == list(map(str, line.values()))[:7]

    entry.kill()  # It may not have written its one call.
    left = scene.counted(second)
    assert all(history[owner] <= left[owner] <= scene.told[owner] for owner in scene.told)
    assert scene.usage(second, "lab-token").memory


def test_hang_ups_and_tritons_own_routes_are_charged_and_a_silent_node_is_named(take, tmp_path):
    scene = Scene(take, tmp_path, "hung-up-on")
    mesh, entry, model = scene.mesh, scene.entry, scene.model
    headers = {"authorization": "Bearer search-token"}

    def calls_of(owner):
        return [astuple(each)[3:7] for each in scene.usage(entry, owner=owner).calls]

    with scene.client("ads") as ads:
        read = scene.chat(ads).usage.prompt_tokens
        (scene.gates / "4").touch()
        with scene.chat(ads, stream=True) as stream:
            assert any("3" in chunk.choices[0].delta.content for chunk in stream)
    wait_until(lambda: calls_of("ads") == [(2, 1, 2 * read, 9 + 4)])

    # An owner's answer is streamed from the model even if it is not to the client, who may hang up.
    asked = (scene.gates / "requests").read_text().splitlines()
    assert [json.loads(each)["stream"] for each in asked] == [True, True]

    url, prompt = f"http://{scene.rest}/v2/models/{model}/generate_stream", "[words=5]"
    requests.post(url, json={"text_input": prompt, "stream": True}, headers=headers, timeout=60)
    assert calls_of("search") == [(1, 0, len(prompt), 5)]

    text, streams = InferInput("text_input", [1], "BYTES"), InferInput("stream", [1], "BOOL")
    text.set_data_from_numpy(np.array([prompt.encode()], object))
    streams.set_data_from_numpy(np.array([True]))
    with traffic.client(entry.address) as client:
        replies = queue.SimpleQueue()
        client.start_stream(lambda result, error: replies.put(error), headers=headers)
        client.async_stream_infer(model, [text, streams], enable_empty_final_response=True)
        assert [replies.get(timeout=60) for _ in range(6)] == [None] * 6
    assert calls_of("search") == [(2, 0, 2 * len(prompt), 10)]

    name, labels = "triton_mesh_owner_tokens_total", {"owner": "search", "model": model}
    assert [metric(entry, name, direction="output", **labels) for _ in range(2)] == [0, 10]

    source = language_models.write(tmp_path / "quiet", language_models.TENSORRT_LLM)
    mesh.deploy(stateful.spec("quiet", source))
    url = f"http://{scene.rest}/v2/models/quiet/generate"
    requests.post(url, json={"text_input": "[say=12345678]"}, headers=headers, timeout=60)
    env = {"TRITON_MESH_ADMIN_TOKEN": teams.ADMIN_TOKEN}
    shown = mesh.cli("usage", "--model=quiet", f"--since={EVER}", env=env).stdout
    header, line = shown.splitlines()[1:3]
    assert header.split()[-3:] == ["TOKENS-OUT", "ESTIMATED-IN", "ESTIMATED-OUT"]
    assert line.split()[-6:] == ["1", "0", "0", "0", "4", "2"]

    assert entry.name not in scene.usage(entry).unanswered
    entry.kill()
    assert entry.name in scene.usage(mesh.planner(), token="").unanswered
