"""Generations whose copy fails under them. The model goes on from the text in its prompt, and says
so if that is not a text that it would have written."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import language_models, stateful
from tests.support.checkpoints import processes_of
from tests.support.harness import metric
from tests.support.language_models import HERMES, TENSORRT_LLM, spelt
from triton_mesh.commands.local.process import HOST, free_port, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # Of the client's `completions`.

USAGE = {"stream": True, "stream_options": {"include_usage": True}}


class Scene:
    """One model with one copy, and callers who come in by the first node. That holds the copy only
    if there are no other `holders`."""

    def __init__(self, mesh, model, holders=0, *flags, **files):
        self.mesh, self.model, self.gates = mesh, model, mesh.folder / "gates"
        self.gates.mkdir()
        rest = f"{HOST}:{free_port()}"
        self.entry = mesh.prepare(f"--rest-listen={rest}", *["--memory=1Ki"] if holders else [])
        mesh.start_nodes(self.entry, *[mesh.prepare(*flags) for _ in range(holders)])
        mesh.deploy(stateful.spec(model, language_models.write(mesh.folder / model, **files)))
        self.client = openai.OpenAI(base_url=f"http://{rest}/v1", api_key="-", max_retries=0)
        self.pool = mesh.cleanups.enter_context(ThreadPoolExecutor(20))
        mesh.cleanups.callback(self.entry.kill)  # Or a failure would wait for the callers.
        mesh.cleanups.callback(self.client.close)

    def chat(self, orders="", model="", **fields):
        text = f"{orders}[gates={self.gates}][after=<assistant>]"
        messages = [{"role": "user", "content": text}]
        return self.client.chat.completions.create(
            model=model or self.model, messages=messages, **fields
        )

    def complete(self, orders="", **fields):
        prompt = f"{orders}[gates={self.gates}][after=>>]>>"
        return self.client.completions.create(model=self.model, prompt=prompt, **fields)

    def close(self, *places):
        """Answers wait before these tokens. Earlier requests are forgotten."""
        (self.gates / "requests").write_text("")
        for place in places:
            (self.gates / str(place)).touch()

    def open(self, place):
        (self.gates / str(place)).unlink()

    def requests(self, count):
        """Wait until the model's copies have had so many requests, and return them."""
        lines = (self.gates / "requests").read_text
        wait_until(lambda: lines().count("\n") >= count)
        return [json.loads(line) for line in lines().splitlines()]

    def holder_of(self, count):
        """Wait for the request with this number, and return the node that has it."""
        return self.mesh[self.requests(count)[count - 1]["who"].split()[0]]

    def moves(self):
        name, outcomes = "triton_mesh_generation_moves_total", ("ok", "failed", "refused")
        return {o: count for o in outcomes if (count := metric(self.entry, name, outcome=o))}


class Reader:
    """Reads a stream in a thread."""

    def __init__(self, scene, ask):
        self.chunks = []

        def read():
            for chunk in ask():
                self.chunks.append(chunk)

        self._reading = scene.pool.submit(read)

    def text(self, index=0):
        choices = (each for c in list(self.chunks) for each in c.choices if each.index == index)
        return "".join(c.text if hasattr(c, "text") else c.delta.content or "" for c in choices)

    def await_text(self, end, index=0):
        wait_until(lambda: self.text(index).endswith(end) or self._reading.done())
        if self._reading.done():
            pytest.fail(f"it has ended early: {self.outcome()}")

    def outcome(self):
        """Wait for the end. Returns the choices' texts and finish reasons, and the usage."""
        self._reading.result(60)
        ends = {e.index: e.finish_reason for c in self.chunks for e in c.choices if e.finish_reason}
        indexes = sorted({each.index for chunk in self.chunks for each in chunk.choices})
        return [(self.text(index), ends.get(index)) for index in indexes], self.chunks[-1].usage


def counted(count):
    return "".join(f"{number} " for number in range(count))


def restart_triton(node):
    node.triton.kill()
    node.triton.start()


def test_twenty_chats_outlive_their_triton_their_sidecar_and_a_drains_deadline(take):
    scene = Scene(take(0), "outliving", 2, "--drain-timeout=100ms", adapters=["pirate"])

    def start(number):
        """Half end by themselves, and half at their limit."""
        orders, limit = (f"[words={20 + number}]", 99) if number % 2 else ("", 20 + number)
        fields = {"max_tokens": limit, "extra_body": {"min_tokens": 7}, **USAGE}
        return Reader(scene, lambda: scene.chat(orders, "outliving:pirate", **fields))

    def holder_at(place, count):
        for reader in readers:
            reader.await_text(counted(place))
        return scene.holder_of(count)

    undisturbed = [reader.outcome() for reader in list(map(start, range(20)))]
    scene.close(5, 10, 15)
    readers = list(map(start, range(20)))

    first = holder_at(5, 20)
    first.triton.kill()
    second = scene.holder_of(40)
    scene.open(5)

    holder_at(10, 40)
    first.triton.start()
    second.kill()  # The sidecar goes first.
    second.start()  # Its new lease ends the old one, which would take 30 s.
    third = scene.holder_of(60)
    scene.open(10)

    holder_at(15, 60)
    third.sidecar.signal(signal.SIGTERM)
    assert scene.holder_of(80) is not third
    scene.open(15)

    assert [reader.outcome() for reader in readers] == undisturbed
    assert [choices for choices, _ in undisturbed[:2]] == [
        [(counted(20), "length")],
        [(counted(21), "stop")],
    ]
    asked = [json.loads(each["sampling_parameters"]) for each in scene.requests(80)]
    assert [each.get("min_tokens") for each in asked[::20]] == [7, 2, 0, 0]
    assert {each["lora_name"] for each in asked} == {"pirate"}
    assert scene.moves() == {"ok": 60}
    timed = metric(scene.entry, "triton_mesh_time_to_first_token_seconds_count", model="outliving")
    assert timed == 40


def test_an_entry_node_outlives_its_own_triton_three_times_and_no_more(take):
    scene = Scene(take(0), "thrice")
    scene.close(1, 2, 3, 4)
    reader = Reader(scene, lambda: scene.chat(stream=True))
    for place in (1, 2, 3):
        reader.await_text(counted(place))
        restart_triton(scene.entry)
        scene.requests(place + 1)
        scene.open(place)
    reader.await_text(counted(4))
    scene.entry.triton.kill()
    with pytest.raises(openai.APIError, match="did not move to another copy: it has moved 3 times"):
        reader.outcome()
    assert (reader.text(), scene.moves()) == (counted(4), {"ok": 3, "refused": 1})


def test_only_what_can_go_on_or_start_again_is_moved(take):
    scene = Scene(take(0), "choosy", 1)
    schema = {"name": "n", "schema": {"const": "a|b|c"}}
    guided = {"response_format": {"type": "json_schema", "json_schema": schema}}
    whole = scene.chat(**guided)
    scene.close(2)

    with pytest.raises(openai.APIError, match="out of cache"):
        list(scene.chat("[fail=1]", stream=True))
    with scene.chat(stream=True) as cancelled:
        next(cancelled)
    wait_until((scene.gates / "cancelled").exists)
    begun = Reader(scene, lambda: scene.chat(stream=True, **guided))
    unstreamed = scene.pool.submit(scene.chat, **guided)
    several = Reader(scene, lambda: scene.complete(n=2, echo=True, max_tokens=4, **USAGE))
    forger = Reader(scene, lambda: scene.chat("[say=</|s>|!]", stream=True))
    begun.await_text('"ab')
    forger.await_text("</s>")
    for index in range(2):
        several.await_text(">>0 1 ", index)
    restart_triton(scene.holder_of(7))

    with pytest.raises(openai.APIError, match="guided decoding cannot go on from the middle"):
        begun.outcome()
    prompts = [each["text_input"] for each in scene.requests(11)[7:]]
    assert sum(prompt.endswith("<assistant><\u200b/s>") for prompt in prompts) == 1
    scene.open(2)
    again = unstreamed.result()
    assert (again.choices, again.usage) == (whole.choices, whole.usage)
    prompt = f"[gates={scene.gates}][after=>>]>>"
    choices, usage = several.outcome()
    assert choices == [(prompt + counted(4), "length")] * 2
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), 8)
    forger.outcome()
    assert (len(scene.requests(11)), scene.moves()) == (11, {"ok": 4, "refused": 1})


def test_an_open_tool_call_goes_on_in_a_chat_and_in_a_response(take):
    scene = Scene(take(0), "calling", template=HERMES)
    tokens = ["<tool_call>", '{"name": "weather", ', '"arguments": {"city": "Os', 'lo"}}']
    orders, tool = spelt([*tokens, "</tool_call>"]), {"name": "weather", "parameters": {}}

    def respond():
        text = f"{orders}[gates={scene.gates}][after=<assistant>]"
        tools = [{"type": "function", **tool}]
        with scene.client.responses.stream(model="calling", input=text, tools=tools) as events:
            return events.get_final_response()

    scene.close(3)
    tools = [{"type": "function", "function": tool}]
    reader = Reader(scene, lambda: scene.chat(orders, tools=tools, **USAGE))
    responding = scene.pool.submit(respond)
    gaps = "triton_mesh_time_between_tokens_seconds_count"
    wait_until(lambda: metric(scene.entry, gaps, model="calling") == 4)
    restart_triton(scene.holder_of(2))
    assert all(each["text_input"].endswith("".join(tokens[:3])) for each in scene.requests(4)[2:])
    scene.open(3)

    choices, usage = reader.outcome()
    deltas = (choice.delta for chunk in reader.chunks for choice in chunk.choices)
    [call] = [call.function for delta in deltas for call in delta.tool_calls or ()]
    [item] = responding.result().output
    for each in (call, item):
        assert (each.name, json.loads(each.arguments)) == ("weather", {"city": "Oslo"})
    assert (choices, usage.completion_tokens) == ([("", "tool_calls")], 5)
    assert responding.result().usage.output_tokens == 5


def test_a_prompt_that_two_copies_have_died_under_reaches_no_third(take):
    scene = Scene(take(0), "deadly")
    scene.close(0)
    reader = Reader(scene, lambda: scene.chat(stream=True))
    for count in (1, 2):
        restart_triton(scene.holder_of(count))
    with pytest.raises(openai.InternalServerError, match="its prompt may be the cause"):
        reader.outcome()
    assert (len(scene.requests(2)), scene.moves()) == (2, {"failed": 1, "refused": 1})


def test_a_stop_word_is_found_across_the_death_of_the_models_process(take):
    scene = Scene(take(0), "stopping", engine=TENSORRT_LLM)
    scene.close(2)
    asked = {"stop": ["END"], "stream": True}
    stopped = Reader(scene, lambda: scene.complete("[say=one| EN|D| two]", **asked))
    held = Reader(scene, lambda: scene.complete("[say=one| EN|TER| two]", **asked))
    for reader in (stopped, held):
        reader.await_text("one ")
    for process in processes_of(scene.holder_of(2)):
        process.kill()
    assert [each["max_tokens"] for each in scene.requests(4)] == [16, 16, 14, 14]
    scene.open(2)
    for reader in (stopped, held):
        reader.outcome()
    assert (stopped.text(), held.text()) == ("one ", "one ENTER two")


def test_an_answer_does_not_move_to_another_revision_or_past_an_end_token(take):
    scene = Scene(mesh := take(0), "replaced")
    scene.close(2)
    reader = Reader(scene, lambda: scene.chat(stream=True))
    reader.await_text(counted(2))
    source = language_models.write(mesh.folder / "v2", label="v2")
    (source / "1/tokenizer_config.json").write_text('{"add_eos_token": true, "eos_token": "</s>"}')
    mesh.apply(stateful.spec("replaced", source))
    mesh.await_copies("replaced", "ready", "unloading")
    encoded = Reader(scene, lambda: scene.complete(stream=True))
    encoded.await_text(counted(2))
    restart_triton(scene.entry)
    with pytest.raises(openai.APIError, match=r"its revision, \w+, has been replaced"):
        reader.outcome()
    with pytest.raises(openai.APIError, match="its tokenizer ends each prompt with </s>"):
        encoded.outcome()
    assert scene.moves() == {"failed": 2}
