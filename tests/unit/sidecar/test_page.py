"""What the status page is told, and who may press Retry, on a fleet that lives in this process."""

import asyncio
import re
import time
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest
from grpc import StatusCode

from mesh.fleet import Key, Kind
from mesh.spec import Recipe
from mesh.state import (
    Failure,
    Intent,
    Memory,
    Phase,
    Revision,
)
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.calls.rights import Rights
from sidecar.protocols.pb.reports_pb2 import TalliesResponse
from tests.support.page_site import GIB, Site


@pytest.fixture
async def serve():
    async with AsyncExitStack() as stack:

        async def serve(**tokens):
            site = Site(Rights(**tokens))
            await stack.enter_async_context(site.server)
            return site

        yield serve


@pytest.fixture
async def site(serve):
    return await serve()


async def test_troubled_models_come_first_and_are_found_by_name_reason_or_state(site):
    site.model("b")
    site.model("a")
    site.model("Slow", "loading", reason="loading on node-1")
    site.model("zed", "failed", reason="the weights are Corrupt on node-1")
    assert await site.names() == ["zed", "Slow", "a", "b"]
    assert await site.names(models="sLO") == ["Slow"]
    assert await site.names(models="node-1 corrupt") == ["zed"]
    assert await site.names(state="ready") == ["a", "b"]
    assert [r["can_retry"] for r in (await site.state())["models"]["rows"]] == [True] + [False] * 3


async def test_a_page_past_either_end_gives_the_nearest_and_nonsense_is_ignored(site):
    for number in range(120):
        site.model(f"m{number:03}")
    assert (await site.names(model_page=1))[0] == "m050"
    assert await site.names(model_page=99) == [f"m{number}" for number in range(100, 120)]
    assert (await site.names(model_page=-1))[0] == "m000"
    for nonsense in ({"model_page": "x"}, {"state": "happy"}, {"sort": "-size"}):
        assert (await site.names(**nonsense))[0] == "m000"


async def test_a_bar_adds_up_to_its_copies_however_many_are_drawn_together(site):
    site.node("a", gpus=(8 * GIB, 8 * GIB))
    site.model("big", on={"a": None}, size=Memory(5 * GIB, (0, 3 * GIB)))
    for number in range(100):
        site.model(f"m{number}", on={"a": Intent.KEEP})
    host, first, second = (await site.state())["nodes"]["rows"][0]["bars"]
    assert host["reserved_bytes"] == sum(s["bytes"] for s in host["segments"]) == 105 * GIB
    assert host["segments"][-1] == {"count": 77, "bytes": 77 * GIB, "look": "ready"}
    assert first["segments"] == []
    [segment] = second["segments"]
    assert segment == {"model": "big", "bytes": 3 * GIB, "look": "loading", "basis": "guessed"}


async def test_troubled_nodes_come_first_and_are_found_by_label(site):
    site.node("a", labels=("gpu=a100",))
    site.node("b", phase=Phase.HANDING_OFF)
    site.node("c", triton_up=False)
    site.node("stuck", needs_restart="Triton is stuck")
    site.node("d")
    site.node("e", phase=Phase.GONE)
    for name in "de":
        site.lose(name)
    rows = (await site.state())["nodes"]["rows"]
    assert [row["id"] for row in rows] == ["d", "c", "b", "stuck", "a"]
    assert rows[3]["needs_restart"] == "Triton is stuck"
    assert rows[0]["badges"] == [["lapsed", "lapsed"]]
    assert [row["id"] for row in (await site.state(nodes="A100"))["nodes"]["rows"]] == ["a"]


async def test_a_drain_says_what_it_waits_for_and_a_rollout_how_far_it_is(site):
    site.node("a", phase=Phase.HANDING_OFF)
    site.node("b")
    site.model("moved", on={"a": Intent.RELEASED, "b": Intent.KEEP})
    site.model("moving", on={"a": Intent.MOVE, "b": None})
    site.model("stuck", on={"a": Intent.KEEP}, reason="no node has room")
    new = Revision("r1", Recipe("new"), "", ())
    revisions = {"serving": replace(new, id="r0"), "target": new, "target_percent": 10}
    site.model("canary", "updating", on={"b": Intent.KEEP}, wanted=2, **revisions)

    state = await site.state()
    drain, rollout = state["work"]["rows"]
    assert (drain["node"], drain["released"], drain["waiting"]) == ("a", 1, 2)
    assert [entry["why"] for entry in drain["waiting_for"]] == ["loading on b", "no node has room"]
    assert (rollout["percent"], rollout["summary"]) == (10, "1 of 2 copies ready")


async def test_it_is_not_live_until_every_peer_has_answered_or_been_found_silent(site):
    site.node("b")
    site.peers["b"].frozen = True
    while (pulse := (await site.state())["pulse"]) != "trouble":
        assert pulse == "checking"
        await asyncio.sleep(0.1)


async def test_a_node_of_the_last_release_answers_and_its_undated_errors_fail_no_model(site):
    site.node("b")
    site.model("m", on={"b": Intent.KEEP})

    async def as_the_last_release(path, *_):
        if not path.endswith("/GetTallies"):
            raise CallError(StatusCode.UNIMPLEMENTED, "")
        tally = {"model": "m", "revision": "r1", "counts": {30: 100}, "errors": 90}
        return TalliesResponse(tallies=[tally]).SerializeToString()

    site.peers["b"].unary = as_the_last_release
    for _ in range(3):
        site.peers["a"].books.note_unserved("m", 0.1)
    while (pulse := (await site.state())["pulse"]) != "live":
        assert pulse == "checking"
        await asyncio.sleep(0.1)
    assert site.survey.traffic.models["m"].requests == 103


async def test_peers_are_asked_only_while_a_page_is_open_and_no_more_for_many_pages(site):
    site.node("b")
    await asyncio.sleep(0)
    assert site.peers["b"].asked == []
    site.peers["b"].frozen = True
    started = time.monotonic()
    await asyncio.gather(*(site.state(models=f"m{number}") for number in range(30)))
    assert 1 <= len(site.peers["b"].asked) <= 1 + time.monotonic() - started


async def test_a_model_that_is_deleted_or_changes_leaves_its_filter(site):
    site.model("m", "failed")
    site.model("n", "failed")
    assert await site.names(state="failed") == ["m", "n"]
    site.model("m")
    site.view.apply([(Key(Kind.SPEC, "n"), None)], 0)
    models = (await site.state(state="failed"))["models"]
    assert (models["rows"], models["count"]) == ([], 1)
    assert [(f["state"], f["count"]) for f in models["filters"]] == [("failed", 0), ("ready", 1)]


async def test_retry_of_a_revision_that_was_rolled_back_is_refused_unless_it_is_meant(serve):
    site, as_admin = await serve(admin_token="a"), {"Authorization": "Bearer a"}
    site.canary("m", "failed", loaded=False, failure=Failure(1, "", "", 0, 0, rolled_back=True))
    assert (await site.press_retry(as_admin), site.retried) == (400, [])
    assert [record.refused for record in site.view.audit.waiting] == ["FAILED_PRECONDITION"]
    assert (await site.press_retry(as_admin, sure=""), site.retried) == (200, ["m"])


async def test_a_large_fleet_gives_a_small_answer_while_models_come_and_go(site):
    for number in range(200):
        site.node(f"n{number}")
    for number in range(20_000):
        site.model(f"m{number:05}", on={f"n{number % 200}": Intent.KEEP})
    site.model("zed", "failed")

    asking, deleted = asyncio.create_task(site.ask("GET", "/page/state")), 0
    while not asking.done():  # One deletion for each turn of the loop that the page leaves free.
        site.view.apply([(Key(Kind.SPEC, f"m{19_999 - deleted:05}"), None)], 0)
        deleted += 1
        await asyncio.sleep(0)
    reply = asking.result()
    assert reply.content_length < 50_000
    assert (await reply.json())["models"]["rows"][0]["name"] == "zed"


async def test_the_files_come_with_a_strict_policy_and_name_no_other_site(serve):
    site = await serve(inference_token="reader")
    paths, fetched = ["/"], set()
    while paths:
        fetched.add(path := paths.pop())
        reply = await site.ask("GET", path)
        assert reply.status == 200
        policy = reply.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        text = await reply.text()
        assert path.endswith(".svg") or "://" not in text
        named = re.findall(r'"(?:page|\.)/([\w.]+)"', text)
        paths += {f"/page/{name}" for name in named} - fetched
    assert {"/page/page.css", "/page/main.js", "/page/dom.js"} <= fetched


@pytest.mark.parametrize(("token", "status"), [("", 401), ("x", 401), ("r", 200), ("a", 200)])
async def test_the_data_needs_the_inference_token_or_the_admins(serve, token, status):
    site = await serve(inference_token="r", admin_token="a")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    assert (await site.ask("GET", "/page/state", headers)).status == status


@pytest.mark.parametrize("host", ["localhost:8090", "10.1.2.3", "[::1]:8090", "A.allowed.test:80"])
async def test_the_data_is_served_under_an_address_and_under_names_that_are_ours(site, host):
    assert (await site.ask("GET", "/page/state", {"Host": host})).status == 200


@pytest.mark.parametrize("host", ["other.test:8090", "localhost.other.test", "allowed.test", "["])
async def test_under_any_other_name_it_is_served_only_with_a_token(serve, host):
    without, guarded = await serve(), await serve(inference_token="r")
    refused = await without.ask("GET", "/page/state", {"Host": host})
    assert (refused.status, "--allow-host" in await refused.text()) == (403, True)
    headers = {"Host": host, "Authorization": "Bearer r"}
    assert (await guarded.ask("GET", "/page/state", headers)).status == 200


async def test_no_preflight_is_granted_and_a_link_cannot_retry(site):
    for method in ("OPTIONS", "GET"):
        assert (await site.ask(method, "/page/retry", model="m")).status == 405


async def test_retry_needs_the_admin_token_also_on_loopback(serve):
    site = await serve(admin_token="a", inference_token="r", uses_local_token=True)
    site.model("m", "failed")
    assert await site.press_retry({"Sec-Fetch-Site": "same-origin"}) == 401
    assert await site.press_retry({"Authorization": "Bearer r"}) == 401
    assert site.retried == []
    assert await site.press_retry({"Authorization": "Bearer a", "Host": "mesh.test"}) == 200
    assert await site.press_retry({"Authorization": "Bearer a"}, model="unknown") == 404
    assert site.retried == ["m"]
