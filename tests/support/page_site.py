"""The status page's routes over records that a test puts in."""

import asyncio
import math
from dataclasses import replace

from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer as Server

from mesh.fleet import Key, Kind, key_of
from mesh.spec import Recipe, Spec
from mesh.state import (
    Assignment,
    Copy,
    CopyState,
    Intent,
    Memory,
    ModelState,
    Node,
    Revision,
    Status,
)
from sidecar.app.parts import AppPart, running
from sidecar.ports import page
from sidecar.ports.admin.auditor import Auditor
from sidecar.ports.rest.browsers import Browsers
from sidecar.records.view import Election, View
from tests.support.made_up_peers import MadeUpPeers

GIB = 2**30
OLD, NEW, R1 = (Revision(id_, Recipe(id_), "", ()) for id_ in ("0ld0ld00", "ca7a2100", "r1"))
_SERVING = {"target": R1, "proven": True, "wanted": 1}


class Site:
    """A mesh with the one node "a". It stands in for `Specs` too. `peers` has each node's end."""

    def __init__(self, rights):
        self.view = view = View()
        view.synced = view.current = True
        view.election, view.confirmed_at = Election("a", 1, 1), math.inf
        self.peers, self.retried = MadeUpPeers(view), []
        self.awake = asyncio.Event()  # While it is clear, the site is frozen.
        self.awake.set()
        self.node("a")
        self.survey = page.Survey(view.fleet, self.peers["a"].fan_out)

        @web.middleware
        async def unless_frozen(request, handler):
            await self.awake.wait()
            return await handler(request)

        async def surveying(_):
            async with running([AppPart(self.survey.run)]):
                yield

        app = web.Application(middlewares=[unless_frozen])
        app.cleanup_ctx.append(surveying)
        browsers = Browsers(["*.allowed.test"])
        auditor = Auditor("a", view, rights)
        app.add_routes(page.routes(view, self, self.survey, rights, browsers, auditor))
        self.server = Server(app, host="127.0.0.1")

    async def retry(self, model, author):
        self.retried.append(model)
        self.model(model, "loading")
        return f"{model} will be tried again"

    def put(self, *records):
        self.view.apply([(key_of(record), record) for record in records], 0)

    def node(self, name, gpus=(), **fields):
        self.peers.put(Node(name, "", Memory(200 * GIB, gpus), **fields))

    def lose(self, node):
        """Its lease has ended, and has taken its copies' records along."""
        copies = map(key_of, self.view.fleet.ledger(node).copies.values())
        self.view.apply([(key, None) for key in (Key(Kind.NODE, node=node), *copies)], 0)

    def canary(self, name, state="updating", reason="", loaded=True, errors=30, **fields):
        """The old revision is on node a, and the new one on b. Each has had 100 calls."""
        revisions = {"a": OLD.id, "b": NEW.id} if loaded else {"a": OLD.id}
        orders = tuple(Assignment(node, id_, 1, ready_at=1) for node, id_ in revisions.items())
        status = Status(name, "", 1, ModelState(state), reason, serving=OLD, target=NEW, wanted=2)
        self.node("b")
        self.put(
            Spec(name, Recipe(name), canary_percent=10),
            replace(status, assignments=orders, target_percent=10 * loaded, **fields),
            *(
                Copy(name, r, node, CopyState.READY, 1, served=True)
                for node, r in revisions.items()
            ),
        )
        self.peers["a"].ran(name, OLD.id, 100)
        if loaded:
            self.peers["b"].ran(name, NEW.id, 100, 0.054, errors)

    def model(self, name, state="ready", on=None, size=None, owner="", **fields):
        """`on` maps each node to the planner's intent, or to None for a copy that still loads."""
        if state == "ready":
            on, fields = {"a": Intent.KEEP} if on is None else on, {**_SERVING, **fields}
        on, size = on or {}, size or Memory(GIB)
        orders = tuple(
            Assignment(node, "r1", 1, intent=intent or Intent.KEEP, ready_at=bool(intent))
            for node, intent in on.items()
        )
        self.put(
            Spec(name, Recipe(name), owner=owner),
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

    async def press_retry(self, headers, model="m", **query):
        return (await self.ask("POST", "/page/retry", headers, model=model, **query)).status
