"""The status page's routes over records that a test puts in."""

from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer as Server

from mesh.fleet import key_of
from mesh.spec import Recipe, Spec
from mesh.state import (
    Assignment,
    Copy,
    CopyState,
    Intent,
    Memory,
    ModelState,
    Node,
    Status,
)
from sidecar.ports import page
from sidecar.ports.admin.fan_out import Tallies
from sidecar.ports.rest.browsers import Browsers
from sidecar.records.view import Election, View

GIB = 2**30


class Site:
    """It stands in for `Specs` and `FanOut` too."""

    def __init__(self, rights):
        self.view = View()
        self.view.synced = self.view.current = True
        self.view.election = Election("a", 1, 1)
        self.retried, self.figures, self.under_way = [], {}, {}
        app = web.Application()
        browsers = Browsers(["*.allowed.test"])
        app.add_routes(page.routes(self.view, self, self, rights, browsers))
        self.server = Server(app, host="127.0.0.1")

    async def tallies(self, models, timeout_s):
        return Tallies(self.figures, [])

    async def downloads(self, models, timeout_s):
        return self.under_way

    async def retry(self, model, author):
        self.retried.append(model)
        self.model(model, "loading")
        return f"{model} will be tried again"

    def put(self, *records):
        self.view.apply([(key_of(record), record) for record in records], 0)

    def node(self, name, gpus=(), **fields):
        self.put(Node(name, f"{name}:8033", Memory(200 * GIB, gpus), **fields))

    def model(self, name, state="ready", on=None, size=None, **fields):
        """`on` maps each node to the planner's intent, or to None for a copy that still loads."""
        on, size = on or {}, size or Memory(GIB)
        orders = tuple(
            Assignment(node, "r1", 1, intent=intent or Intent.KEEP, ready_at=bool(intent))
            for node, intent in on.items()
        )
        self.put(
            Spec(name, Recipe(name)),
            Status(name, generation=1, state=ModelState(state), assignments=orders, **fields),
            *(
                Copy(
                    name,
                    "r1",
                    node,
                    CopyState("ready" if intent else "loading"),
                    reserved=size,
                    served=bool(intent),
                )
                for node, intent in on.items()
            ),
        )

    async def ask(self, method, path, headers=None, **query):
        async with ClientSession() as client:
            url = self.server.make_url(path)
            async with client.request(method, url, headers=headers, params=query) as reply:
                await reply.read()
                return reply

    async def state(self, **query):
        return await (await self.ask("GET", "/page/state", **query)).json()

    async def names(self, **query):
        return [row["name"] for row in (await self.state(**query))["models"]["rows"]]

    async def press_retry(self, headers, model="m"):
        return (await self.ask("POST", "/page/retry", headers, model=model)).status
