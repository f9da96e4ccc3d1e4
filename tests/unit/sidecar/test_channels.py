import asyncio

import grpc
import pytest

from sidecar.base import channels


class Stream:
    def __init__(self):
        self.message = asyncio.Future()
        self.being_read = asyncio.Event()

    async def read(self):
        self.being_read.set()
        return await self.message


@pytest.mark.parametrize(("arrives", "read"), [(b"a", b"a"), (b"", b""), (grpc.aio.EOF, None)])
async def test_a_read_gives_the_message_or_none_at_the_end(arrives, read):
    stream = Stream()
    stream.message.set_result(arrives)
    assert await channels.read(stream) == read


async def test_a_read_raises_what_ended_the_call():
    stream = Stream()
    stream.message.set_exception(grpc.RpcError())
    with pytest.raises(grpc.RpcError):
        await channels.read(stream)


async def test_a_read_outlives_its_cancelled_caller_since_grpcio_would_leak_the_message():
    stream = Stream()
    caller = asyncio.create_task(channels.read(stream))
    await stream.being_read.wait()
    caller.cancel()
    with pytest.raises(asyncio.CancelledError):
        await caller
    assert not stream.message.cancelled()
    stream.message.set_result(b"late")
