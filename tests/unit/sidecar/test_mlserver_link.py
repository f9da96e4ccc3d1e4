"""How an HTTP request to MLServer ends when that is down, dies or hangs."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import pytest

from sidecar.base.address import Address
from sidecar.protocols.calls import passed_http, wire
from sidecar.protocols.calls.call import Call
from sidecar.protocols.calls.errors import CallError, Lost, Refused
from sidecar.protocols.calls.outcomes import awaited
from sidecar.protocols.grpc.endpoint import Flusher
from sidecar.protocols.pb.peer_pb2 import HttpRequest
from sidecar.runtimes.mlserver.link import MLServerLink
from sidecar.runtimes.mlserver.streams import UnaryStream


@asynccontextmanager
async def silent_server():
    """Yields a link to it, the server, and a queue of the connections that have sent a request."""
    connections = asyncio.Queue()

    async def accept(reader, writer):
        await reader.readuntil(b"{}")
        connections.put_nowait((reader, writer))

    server = await asyncio.start_server(accept, "127.0.0.1", 0)
    port = server.sockets[0].getsockname()[1]
    workers = SimpleNamespace(facts=SimpleNamespace(http_port=port))
    link = MLServerLink(Flusher(), Address("127.0.0.1", port), 1024, workers, None)
    try:
        yield link, server, connections
    finally:
        await link.close()
        server.close()


def post(link, version=""):
    payload = HttpRequest(model="m", version=version, body=b"{}").SerializeToString()
    send = partial(link.send, Call(passed_http.INFER, "m", payload), (), wire.name_field("m__1"))
    return asyncio.create_task(awaited(send))


async def test_a_request_is_lost_in_a_server_that_hangs_or_dies_and_refused_by_one_that_is_down():
    async with silent_server() as (link, server, connections):
        request, (reader, _writer) = post(link), await connections.get()
        await link.sever()
        with pytest.raises(Lost):
            await request
        assert await reader.read() == b""

        request, (_, writer) = post(link), await connections.get()
        writer.close()
        with pytest.raises(Lost):
            await request

        server.close()
        with pytest.raises(Refused):
            await post(link)


async def test_a_reply_is_bounded_and_a_version_cannot_name_another_route():
    async with silent_server() as (link, _, connections):
        request, (_, writer) = post(link), await connections.get()
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1025\r\n\r\n")
        with pytest.raises(CallError, match="--max-message-size"):
            await request
        with pytest.raises(CallError, match="Not Found"):
            await post(link, "1/docs")


@pytest.mark.parametrize(("requests", "kind"), [(1, Refused), (3, Lost)])
async def test_a_stream_is_refused_only_if_none_of_its_requests_can_have_run(requests, kind):
    async def unary(_method, payload, *_):
        if payload == wire.name_field("0"):
            raise Refused("it takes no more requests")
        return b""

    ended = asyncio.get_running_loop().create_future()
    stream = UnaryStream(SimpleNamespace(unary=unary), (), SimpleNamespace(ended=ended.set_result))
    for number in range(requests):
        stream.write([wire.name_field(str(number))])
    assert type(await ended) is kind
