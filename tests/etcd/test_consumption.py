"""The consumption's keys, against a real etcd."""

import asyncio
import base64
import signal
from collections import Counter
from datetime import date
from functools import partial

import pytest

from mesh.consumption.outbox import Outboxes
from sidecar.protocols.etcd.client import Etcd
from sidecar.protocols.etcd.member import Credentials
from sidecar.records.accountant import Accountant
from sidecar.records.consumption import ConsumptionStore
from sidecar.records.keys import Keys
from sidecar.records.view import View
from tests.support.harness import etcd_call
from triton_mesh.commands.local.cluster import EtcdServer

KEYS = Keys("test")


@pytest.fixture
def server(tmp_path):
    """It has a user who may use only the mesh's prefix."""
    server = EtcdServer(tmp_path)
    bounds = {"key": KEYS.prefix, "range_end": KEYS.prefix[:-1] + b"0"}
    grant = {name: base64.b64encode(key).decode() for name, key in bounds.items()}
    try:
        server.start()
        for name in ("root", "mesh"):
            etcd_call(server, "auth/user/add", {"name": name, "password": "secret"})
            etcd_call(server, "auth/role/add", {"name": name})
            etcd_call(server, "auth/user/grant", {"user": name, "role": name})
        etcd_call(server, "auth/role/grant", {"name": "mesh", "perm": {"permType": 2, **grant}})
        etcd_call(server, "auth/enable", {})
        yield server
    finally:
        server.kill()


async def test_a_limited_user_keeps_figures_through_an_outage_and_no_follower_gets_them(server):
    etcd = Etcd([server.url], Credentials(user="mesh", password="secret"))
    store, outbox, view = ConsumptionStore(etcd, KEYS), Outboxes(0), View()
    view.mesh_id = b"id"
    accountant = Accountant(view, None, store, outbox, partial(asyncio.sleep, 0))
    count = partial(outbox.add, "2026-03-09", ("ads", "m", "lab", False), (1, *[0] * 7))

    async def requests():
        found, outboxes = Counter(), [await accountant.unwritten()]
        await store.read(["2026-03"], outboxes, lambda _, each: found.update(all=each[0]))
        return found["all"]

    count()
    await accountant.write()
    count()
    server.process.signal(signal.SIGSTOP)
    await accountant.leave()  # It gives up, and its write may yet arrive.
    count()
    server.process.signal(signal.SIGCONT)
    assert await requests() == 3
    await accountant.write()
    await store.fold()
    await store.sweep(date(2026, 3, 9))
    assert not outbox.by_kind["calls"].batches and await requests() == 3

    for followed in ((KEYS.prefix, KEYS.usage), (KEYS.usage,)):
        assert not [entry async for _, page in etcd.pages(*followed) for entry in page]
    await etcd.close()
