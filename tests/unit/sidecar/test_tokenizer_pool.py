import asyncio
from contextlib import suppress

import psutil
import pytest
from grpc import StatusCode
from tokenizers import Tokenizer, decoders, models, processors

from sidecar.node.tokenizer_pool import TokenizerPool
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.pb.peer_pb2 import TokenizeRequest
from triton_mesh.commands.local.process import wait_until


def file():
    """Its settings would cut every text short."""
    tokenizer = Tokenizer(models.BPE({"<s>": 0, "a": 1, "b": 2, "ab": 3}, [("a", "b")]))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.decoder = decoders.Fuse()
    tokenizer.enable_truncation(2)
    return tokenizer.to_str().encode()


class Holder:
    def __init__(self, content):
        self.pool, self.content, self.reads = TokenizerPool(), content, 0

    async def run(self, task, given, model="m"):
        job = TokenizeRequest(model=model, task=task, given=given, add_special_tokens=True)
        return await self.pool.run("revision", job, self.read)

    async def read(self):
        self.reads += 1
        return self.content


def workers():
    found = []
    for process in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            found += [process] * ("tokenizer_worker" in " ".join(process.cmdline()))
    return found


@pytest.fixture
def holder():
    yield Holder(file())
    for process in workers():
        process.kill()


async def test_one_process_counts_and_spells_until_it_dies(holder):
    assert await holder.run("COUNT", b"abbab") == b"4"
    assert await holder.run("SPELL", b"[0,3,2]") == b"abb"
    with pytest.raises(CallError, match="no text into these tokens") as refusal:
        await holder.run("SPELL", b"[0,1,2]")  # The text would be one token.
    assert (refusal.value.code, holder.reads) == (StatusCode.INVALID_ARGUMENT, 1)

    [process] = workers()
    process.kill()
    with pytest.raises(CallError, match="its tokenizer fails"):
        await holder.run("COUNT", b"a")
    assert (await holder.run("ENCODE", b"a"), holder.reads) == (b"[0,1]", 2)


async def test_more_models_than_processes_take_turns(holder):
    counts = await asyncio.gather(*(holder.run("COUNT", b"a", str(n)) for n in range(6)))
    assert counts == [b"2"] * 6
    wait_until(lambda: len(workers()) == 4)  # Those that made room are ended in a thread.


async def test_a_file_that_does_not_load_is_not_read_for_each_request():
    holder = Holder(b"{}")
    for _ in range(2):
        with pytest.raises(CallError, match="does not load") as failure:
            await holder.run("COUNT", b"a")
    assert (failure.value.code, holder.reads) == (StatusCode.FAILED_PRECONDITION, 1)
