"""What the entry pipeline charges, and what a scrape shows of it."""

import struct
from dataclasses import replace
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, Gauge
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2 as pb

from mesh.consumption.outbox import Outboxes
from mesh.owners import ADMIN, ANYONE, Caller, Owner
from mesh.spec import Recipe, Spec
from sidecar.front.consuming import Consuming
from sidecar.front.entry import Admission
from sidecar.front.reported_tokens import ReportedTokens
from sidecar.ports.openai.answers import Answers
from sidecar.ports.openai.engines import Output, Prompt
from sidecar.ports.probes.scrape import Scrape
from sidecar.protocols.calls.envelope import Envelope
from sidecar.protocols.calls.errors import CallError, no_room
from tests.support.entry import entry_to


class Node:
    def __init__(self):
        self.entry, self.outbox = entry_to(None, 1000, 1000), Outboxes(0)
        self.fleet, self.registry = self.entry.fleet, CollectorRegistry()
        self.fleet.specs["m"] = Spec("m", Recipe("m"), owner="lab")
        self.consuming = Consuming(self.fleet, self.entry.counter, {}, self.outbox)
        machine, runtime = SimpleNamespace(copies={}), SimpleNamespace(metrics=None)
        self._scrape = Scrape(self.registry, self.fleet, machine, runtime, self.consuming.series)

    def call(self, owner="ads", model="m", **fields):
        envelope = Envelope(**{"method": "ModelInfer", **fields})
        admission = Admission(self.entry, envelope, caller=Caller(owner))
        admission.received(b"", model)
        return admission

    async def charged(self):
        await self.consuming.settle()
        batches = self.outbox.by_kind["calls"].batches
        return [(*line, *each[:4]) for b in batches for line, each in b.sheet.items()]

    async def scraped(self, reader):
        await self.consuming.settle()
        families = text_string_to_metric_families((await self._scrape.text(reader)).decode())
        return [sample for family in families for sample in family.samples]


async def test_only_a_clients_inference_on_a_known_model_is_charged():
    node = Node()
    for fields in ({}, {"hop": "r1"}, {"method": "ModelConfig"}, {"model": "unknown"}):
        node.call(**fields).close()
    node.call().close(no_room("full"))
    assert await node.charged() == [("ads", "m", "lab", False, 2, 1, 0, 0)]


async def test_a_call_goes_to_the_owner_that_its_model_had_when_it_came():
    node = Node()
    first = node.call()
    node.fleet.specs["m"] = replace(node.fleet.specs["m"], owner="search")
    second = node.call()
    del node.fleet.specs["m"]
    first.close()
    second.close()
    assert [line[2] for line in await node.charged()] == ["lab", "search"]


async def test_a_private_model_is_in_no_strangers_lines_or_scrape():
    node = Node()
    node.fleet.owners["lab"] = Owner("lab", private=True)
    with pytest.raises(CallError):
        node.call("ads")
    node.call("lab").close()
    assert await node.charged() == [("lab", "m", "lab", True, 1, 0, 0, 0)]
    await node.scraped(ADMIN)
    for reader, names in ((ANYONE, ["(private)"] * 2), (Caller("lab"), ["lab", "m"])):
        [labels] = [each.labels for each in await node.scraped(reader) if each.value]
        assert [labels["owner"], labels["model"]] == names


async def test_owners_series_take_only_the_room_that_a_scrape_has_left():
    node = Node()
    others = Gauge("others", "They fill the scrape.", ["number"], registry=node.registry)
    for number in range(9900):
        others.labels(number)
    for number in range(200):
        node.call(f"owner-{number}").close()
    await node.scraped(ADMIN)
    samples = await node.scraped(ADMIN)
    assert 9990 < len(samples) < 10_000
    assert sum(sample.value for sample in samples) == 200


@pytest.mark.parametrize(("written", "charged"), [(2, 4), (-2, 0), (2**62, 2**33)])
async def test_a_prompt_that_replies_repeat_counts_once_and_no_count_is_absurd(written, charged):
    node, reply = Node(), pb.ModelStreamInferResponse()
    for name, count in (("num_input_tokens", 7), ("num_output_tokens", written)):
        reply.infer_response.outputs.add(name=name, datatype="INT64")
        reply.infer_response.raw_output_contents.append(count.to_bytes(8, "little", signed=True))
    tokens = ReportedTokens(node.call())
    for message in (reply.SerializeToString(), b"\xffnum_output_tokens", reply.SerializeToString()):
        tokens.note(message)
    assert await node.charged() == [("ads", "m", "lab", False, 0, 0, 7, charged)]


def reply_of(*texts, **counts):
    reply = pb.ModelStreamInferResponse()
    response = reply.infer_response
    response.outputs.add(name="text_output", datatype="BYTES")
    response.raw_output_contents.append(b"".join(struct.pack("<I", len(t)) + t for t in texts))
    for name, each in counts.items():
        response.outputs.add(name=f"num_{name}_tokens", datatype="UINT32")
        response.raw_output_contents.append(struct.pack(f"<{len(each)}I", *each))
    return reply.SerializeToString()


PROMPT = b"p" * 40


@pytest.mark.parametrize(
    ("replies", "charged"),
    [
        ([reply_of(b"a", b"b", b"c", input=[7], output=[10, 200, 300])], (7, 510, 0, 0)),
        ([reply_of(b"text", output=[3])], (0, 3, 10, 0)),
        ([reply_of(b"text", input=[7])], (7, 0, 0, 1)),
        ([reply_of(PROMPT + b"a" * 8, PROMPT + b"b" * 12)], (0, 0, 10, 5)),
        ([reply_of(b"%5d" % number) for number in range(8)], (0, 0, 10, 10)),
        ([reply_of(b"word" * number) for number in range(1, 9)], (0, 0, 10, 8)),
        ([pb.ModelStreamInferResponse(error_message="text_output").SerializeToString()], None),
    ],
    ids=["choices", "only output", "only input", "echo", "stream", "accumulating", "error"],
)
async def test_tokens_that_a_model_does_not_report_are_estimated_apart(replies, charged):
    node = Node()
    tokens = ReportedTokens(node.call())
    tokens.expect(PROMPT)
    for reply in replies:
        tokens.note(reply)
    await node.consuming.settle()
    found = [each for b in node.outbox.by_kind["calls"].batches for each in b.sheet.values()]
    assert [each[2:4] + each[6:] for each in found] == ([charged] if charged else [])


def test_an_answer_that_is_cut_short_is_charged_for_prompts_that_its_model_has_not_counted():
    answers = Answers("id", SimpleNamespace(n=2, stream=True), [None, None])
    answers.prompts = dict.fromkeys(range(4), Prompt(b"x" * 40, 16))
    assert answers.consumed(caller_has_gone=False) == (0, 0, 0, 0)
    answers._choices[1].add(Output(b"word", None, None, None))
    assert answers.consumed(caller_has_gone=False) == (0, 0, 10, 1)
    assert answers.consumed(caller_has_gone=True) == (0, 0, 20, 1)
    answers._choices[3].add(Output(b"two words", None, 7, 2))
    assert answers.consumed(caller_has_gone=True) == (7, 2, 10, 1)
