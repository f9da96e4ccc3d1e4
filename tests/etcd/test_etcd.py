"""The etcd client and the view, against a real etcd."""

import asyncio
import signal
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

import pytest
import trustme
from grpc import StatusCode

from mesh.events import audit_log
from mesh.events.audit import Door
from mesh.events.retention import KEPT
from mesh.fleet import Key, Kind, key_of
from mesh.plan.draft import Policy
from mesh.spec import Recipe, Spec, retried
from mesh.state import Failure, Memory, Node, Revision, Status
from sidecar.base.metrics import Metrics
from sidecar.base.tls import Certificates, TlsFiles
from sidecar.planning import Planning
from sidecar.ports.admin.auditor import Auditor
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.calls.rights import Rights
from sidecar.protocols.etcd.client import Compacted, Etcd, EtcdError, LeaseGone
from sidecar.protocols.etcd.member import Credentials
from sidecar.protocols.pb import etcd_pb2
from sidecar.records import codec
from sidecar.records.follower import Follower
from sidecar.records.keys import Keys
from sidecar.records.membership import Membership
from sidecar.records.recorder import Recorder
from sidecar.records.view import View, WritesRefused
from sidecar.records.writer import SPECS_AT_ONCE, Writer
from tests.support.certificates import issue
from tests.support.grpc_proxy import grpc_proxy
from tests.support.harness import etcd_call
from tests.support.tcp_proxy import TcpProxy
from triton_mesh.commands.local.cluster import EtcdServer
from triton_mesh.commands.local.process import HOST, free_port, wait_until

KEYS = Keys("test")


@pytest.fixture
def server(tmp_path):
    server = EtcdServer(tmp_path)
    try:
        server.start()
        yield server
    finally:
        server.kill()


@pytest.fixture
async def etcd(server):
    etcd = Etcd([server.url])
    yield etcd
    await etcd.close()


@asynccontextmanager
async def running(*duties):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(duty.run()) for duty in duties]
        yield
        for task in tasks:
            task.cancel()


async def until(view, condition):
    assert await view.changed.until(condition, timeout_s=30)


async def put(etcd, *names):
    specs = [Spec(name, Recipe("/somewhere")) for name in names]
    return await etcd.commit({KEYS.path(key_of(spec)): codec.encode(spec) for spec in specs})


async def test_a_list_is_paged_at_one_revision(etcd):
    for start in range(0, 600, 100):
        revision = await put(etcd, *(f"m{number:03}" for number in range(start, start + 100)))
    pages = []
    async for at, page in etcd.pages(KEYS.prefix):
        pages.append((at, len(page)))
        await put(etcd, "z-written-meanwhile")
    assert pages == [(revision, 250), (revision, 250), (revision, 100)]


async def test_the_view_resumes_after_a_restart_of_etcd_and_skips_a_dead_endpoint(server, etcd):
    client = Etcd([f"http://127.0.0.1:{free_port()}", server.url])
    follower = Follower(client, KEYS, view := View())
    await put(etcd, "before")
    async with running(follower):
        await until(view, lambda: view.current)
        server.kill()
        await until(view, lambda: not view.current)
        assert set(view.fleet.specs) == {"before"}
        await asyncio.to_thread(server.start)
        await until(view, lambda: view.current)
        await put(client, "after")
        await until(view, lambda: set(view.fleet.specs) == {"before", "after"})
    await client.close()


async def test_the_view_lists_again_after_compaction(server, etcd):
    await put(etcd, "kept", "deleted")
    with TcpProxy(server.port) as proxy:
        client = Etcd([f"http://127.0.0.1:{proxy.port}"])
        follower = Follower(client, KEYS, view := View())
        async with running(follower):
            await until(view, lambda: view.current)
            proxy.flowing.clear()
            await until(view, lambda: not view.current)
            await etcd.commit({KEYS.path(Key(Kind.SPEC, "deleted")): None})
            await put(etcd, "added")
            etcd_call(server, "kv/compaction", {"revision": await put(etcd, "kept")})
            with pytest.raises(Compacted):
                async for _ in etcd.watch(KEYS.prefix, view.revision):
                    pass
            proxy.flowing.set()
            await until(view, lambda: set(view.fleet.specs) == {"kept", "added"})
        await client.close()


async def test_a_deposed_planner_can_write_nothing(etcd):
    follower, status = Follower(etcd, KEYS, view := View()), Status("m")
    async with running(follower):
        await until(view, lambda: view.current)
        lease = await etcd.grant(60)
        fence = await etcd.commit({KEYS.election: b"first"}, [(KEYS.election, 0)], lease)
        assert await etcd.commit({KEYS.election: b"rival"}, [(KEYS.election, 0)]) is None
        assert await Writer(etcd, KEYS, view).commit({key_of(status): status}, {}, fence)
        await etcd.revoke(lease)
        assert await etcd.commit({KEYS.election: b"second"}, [(KEYS.election, 0)])
        assert not await Writer(etcd, KEYS, view).commit(
            {key_of(status): replace(status, wanted=9)}, {}, fence
        )
        assert view.fleet.statuses["m"] == status
        with pytest.raises(LeaseGone):
            await etcd.renew(lease, timeout_s=5)


async def test_a_plan_that_etcd_always_refuses_is_counted_and_holds_up_no_other(etcd):
    follower, metrics = Follower(etcd, KEYS, view := View()), Metrics()
    membership = Membership(etcd, KEYS, follower, Node("a", "127.0.0.1:1", Memory(1)), ttl_s=60)
    names = [f"m{number}" for number in range(20)]
    await put(etcd, *names)
    # Its status would name the source twice, which is more than etcd takes in a request.
    huge = Spec("m10-huge", Recipe("x" * 900_000))
    await etcd.commit({KEYS.path(key_of(huge)): codec.encode(huge)})
    stored = Status(huge.name, previous=Revision("r", huge.recipe, "d", ()))
    await etcd.commit({KEYS.path(key_of(stored)): codec.encode(stored)})

    def failures():
        return metrics.registry.get_sample_value("triton_mesh_plan_failures_total")

    async with running(
        follower, membership, Planning(etcd, KEYS, view, membership, Policy(), metrics)
    ):
        await until(view, lambda: all(name in view.fleet.statuses for name in names))
        await asyncio.to_thread(wait_until, lambda: failures() >= 3)
        await etcd.commit(
            {KEYS.path(key_of(huge)): codec.encode(replace(huge, recipe=Recipe("x")))}
        )
        await until(view, lambda: view.fleet.statuses[huge.name].inspection)


async def test_a_plan_that_raises_is_counted_and_its_model_is_not_forgotten(etcd):
    follower, metrics = Follower(etcd, KEYS, view := View()), Metrics()
    membership = Membership(etcd, KEYS, follower, Node("a", "127.0.0.1:1", Memory(1)), ttl_s=60)
    spec, no_date = Spec("odd", Recipe("x")), 1e30
    status = Status(spec.name, generation=1, failure=Failure(10, "", "a", no_date, no_date))
    await etcd.commit({KEYS.path(key_of(each)): codec.encode(each) for each in (spec, status)})
    await put(etcd, "sound")

    def failures():
        return metrics.registry.get_sample_value("triton_mesh_plan_failures_total")

    async with running(
        follower, membership, Planning(etcd, KEYS, view, membership, Policy(), metrics)
    ):
        await until(view, lambda: "sound" in view.fleet.statuses)
        await asyncio.to_thread(wait_until, lambda: failures() >= 3)
        await etcd.commit({KEYS.path(key_of(spec)): codec.encode(retried(spec))})
        await until(view, lambda: view.fleet.statuses[spec.name].inspection)


async def test_the_planner_keeps_the_event_log_within_its_budget(etcd):
    follower = Follower(etcd, KEYS, view := View())
    membership = Membership(etcd, KEYS, follower, Node("a", "127.0.0.1:1", Memory(1)), ttl_s=60)
    planning, writer = (
        Planning(etcd, KEYS, view, membership, Policy(), Metrics()),
        Writer(etcd, KEYS, view),
    )
    await etcd.commit({KEYS.events + b"create/corrupt": b"\xff\xff"})
    async with running(follower, membership, planning, Recorder(view, membership, writer)):
        await until(view, lambda: view.events.stored("join"))
        names = [f"m{number}" for number in range(SPECS_AT_ONCE)]
        for _ in range(2 * KEPT // SPECS_AT_ONCE):
            assert await writer.change({name: Spec(name, Recipe("/m")) for name in names}, {})
            assert await writer.change(dict.fromkeys(names), {})
        await until(view, lambda: len(view.events.stored("delete")) < KEPT + SPECS_AT_ONCE)
        assert len(view.events.stored("delete")) >= KEPT
        assert view.events.stored("join") and not view.stored.corrupt


async def test_audit_records_wait_for_etcd_and_stay_within_their_budget(server, etcd, monkeypatch):
    monkeypatch.setattr(audit_log, "ACCOUNT_BYTES", 2000)
    follower = Follower(etcd, KEYS, view := View())
    membership = Membership(etcd, KEYS, follower, Node("a", "127.0.0.1:1", Memory(1)), ttl_s=60)
    planning = Planning(etcd, KEYS, view, membership, Policy(), Metrics())
    writer, auditor = Writer(etcd, KEYS, view), Auditor("a", view, Rights("root"))

    def call(token):
        return auditor.call("apply", f"Bearer {token}", "127.0.0.1", Door.COMMAND)

    def records():
        return [record for page in view.audit.pages() for record in page]

    server.kill()
    async with running(follower, membership, planning, Recorder(view, membership, writer)):
        auditor.refused(call("guess"), CallError(StatusCode.PERMISSION_DENIED, "no"))
        await asyncio.to_thread(server.start)
        await until(view, lambda: view.audit.page_names())
        with auditor.recording(call("root")):
            for number in range(60):
                assert await writer.change({"m": Spec("m", Recipe(f"/{number}"))}, {})
            names = [f"m{number}" for number in range(SPECS_AT_ONCE)]
            assert await writer.change({n: Spec(n, Recipe("/m"), owner=n) for n in names}, {})
        await until(view, lambda: len(records()) < SPECS_AT_ONCE + 30)
        assert sum(record.count for record in records()) == 1 + 60 + SPECS_AT_ONCE
        assert [record.actor.token for record in records() if record.refused] == ["wrong"]


async def test_a_node_whose_lease_is_lost_registers_again(etcd):
    follower, node = Follower(etcd, KEYS, view := View()), Node("a", "127.0.0.1:1", Memory(1))
    membership = Membership(etcd, KEYS, follower, node, ttl_s=2)
    async with running(follower, membership):
        assert await membership.changed.until(lambda: membership.lease, timeout_s=30)
        await until(view, lambda: view.fleet.nodes)
        await etcd.revoke(membership.lease)
        await until(view, lambda: view.fleet.lapse_times and view.fleet.nodes == {"a": node})


async def test_an_illegible_record_is_left_alone(etcd):
    follower, key = Follower(etcd, KEYS, view := View()), Key(Kind.SPEC, "m")
    await put(etcd, "m")
    async with running(follower):
        await until(view, lambda: view.current)
        await etcd.commit({KEYS.path(key): b"\xff\xff", KEYS.prefix + b"from/the/future": b""})
        await until(view, lambda: not view.stored.readable("m"))
        assert "m" in view.fleet.specs


async def test_etcd_is_reached_by_name_over_tls_with_a_client_certificate(tmp_path):
    authority, server, port = trustme.CA(), EtcdServer(tmp_path / "etcd"), free_port()
    ours, theirs = (issue(authority, tmp_path / side, "localhost") for side in ("ours", "theirs"))
    try:
        server.start(
            f"--listen-client-urls={server.url},https://127.0.0.1:{port}",
            f"--cert-file={theirs.cert}",
            f"--key-file={theirs.key}",
            f"--trusted-ca-file={theirs.ca}",
            "--client-cert-auth",
        )
        url = f"https://localhost:{port}"
        anonymous = Etcd([url], Credentials(Certificates(TlsFiles(ca=ours.ca))))
        with pytest.raises(EtcdError):
            await put(anonymous, "m")
        known = Etcd([url], Credentials(Certificates(ours)))
        assert await put(known, "m")
        await asyncio.gather(anonymous.close(), known.close())
    finally:
        server.kill()


async def test_a_login_is_renewed_when_its_token_is_refused(server):
    root = {"name": "root", "password": "secret"}
    etcd_call(server, "auth/user/add", root)
    etcd_call(server, "auth/role/add", {"name": "root"})
    etcd_call(server, "auth/user/grant", {"user": "root", "role": "root"})
    etcd_call(server, "auth/enable", {})
    wrong = Etcd([server.url], Credentials(user="root", password="guess"))
    with pytest.raises(EtcdError, match="invalid user ID or password"):
        await put(wrong, "m")

    client = Etcd([server.url], Credentials(user="root", password="secret"))
    follower = Follower(client, KEYS, view := View())
    async with running(follower):
        await put(client, "before")
        token = etcd_call(server, "auth/authenticate", root)["token"]
        etcd_call(server, "auth/user/changepw", root, token)  # Ends every token of that user.
        await put(client, "after")
        await until(view, lambda: set(view.fleet.specs) == {"before", "after"})
    await asyncio.gather(wrong.close(), client.close())


async def test_the_view_moves_on_from_a_frozen_member_and_notices_a_lost_quorum(tmp_path):
    members = [EtcdServer(tmp_path / f"etcd-{number}") for number in range(3)]
    try:
        for member in members:
            member.members = members
            member.spawn("--heartbeat-interval=50", "--election-timeout=500")
        for member in members:
            member.await_ready()
        client, writer = Etcd([member.url for member in members]), Etcd([members[2].url])
        follower = Follower(client, KEYS, view := View())
        async with running(follower):
            await until(view, lambda: view.current)
            members[0].process.signal(signal.SIGSTOP)
            await until(view, lambda: not view.current)
            await until(view, lambda: view.current)
            await put(writer, "m")
            await until(view, lambda: "m" in view.fleet.specs)
            members[2].kill()
            await until(view, lambda: not view.current)
        await asyncio.gather(client.close(), writer.close())
    finally:
        for member in members:
            member.kill()


async def test_a_watch_on_a_quiet_etcd_stands_where_one_that_starts_ahead_gets_no_progress(server):
    """Later releases of etcd do that, and a proxy plays them."""
    prods = asyncio.Queue()
    loop, revision = asyncio.get_running_loop(), 0

    def intercept(method, requests, context, forward):
        def heard():
            starts_at = 0
            for raw in requests:
                request = etcd_pb2.WatchRequest.FromString(raw)
                starts_at = starts_at or request.create_request.start_revision
                if request.HasField("progress_request"):
                    loop.call_soon_threadsafe(prods.put_nowait, None)
                    if starts_at > revision:
                        continue
                yield raw

        return forward(heard() if method == "Watch" else requests)

    with grpc_proxy(f"{HOST}:{server.port}", intercept) as address:
        etcd = Etcd([f"http://{address}"])
        revision = await etcd.commit({b"/mesh/seen": b"1"})
        async with aclosing(etcd.watch(b"/mesh/", revision)) as batches:
            assert not await anext(batches)
            batch = asyncio.ensure_future(anext(batches))
            for _ in range(2):  # It asks again only once it has had an answer.
                prod = asyncio.ensure_future(prods.get())
                await asyncio.wait([batch, prod], return_when=asyncio.FIRST_COMPLETED)
            await etcd.commit({b"/mesh/new": b"2"})
            assert [event.kv.key for event in await batch] == [b"/mesh/new"]
        await etcd.close()


async def test_a_node_that_always_has_more_to_write_notices_that_etcd_is_back(etcd, monkeypatch):
    monkeypatch.setattr("sidecar.records.membership.GIVE_UP_AFTER_S", 0)
    follower, node = Follower(etcd, KEYS, view := View()), Node("a", "127.0.0.1:1", Memory(1))
    membership, causes, commit = Membership(etcd, KEYS, follower, node, ttl_s=60), [], etcd.commit
    view.subscribe(WritesRefused, lambda notice: causes.append(notice.cause))

    async def busily(*arguments, **options):
        membership.describe(replace(node, reused_bytes=membership.node.reused_bytes + 1))
        if not causes:
            raise EtcdError("Deadline Exceeded")
        return await commit(*arguments, **options)

    async with running(follower, membership):
        assert await membership.changed.until(lambda: membership.lease, timeout_s=30)
        monkeypatch.setattr(etcd, "commit", busily)
        membership.describe(replace(node, reused_bytes=1))
        await until(view, lambda: len(causes) == 2)
    assert causes == ["etcd takes no writes (Deadline Exceeded)", ""]
