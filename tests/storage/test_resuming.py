"""Downloads that are refused, cut, cancelled or restarted. The servers count the bytes."""

import asyncio
import json
import math
import random
import shutil
import threading
import time
from collections import Counter, namedtuple
from dataclasses import replace
from email.utils import formatdate
from pathlib import Path

import aiohttp.web
import huggingface_hub
import pytest

from mesh.files import UNFINISHED
from mesh.fleet import key_of
from mesh.spec import Recipe, Spec
from mesh.state import Copy, CopyState, Fault, Inspection, Status
from sidecar.node import file_server
from sidecar.node.fetcher import Fetcher
from sidecar.node.inspector import Inspector
from sidecar.records.view import View
from sidecar.storage import SourceError
from sidecar.storage.cache import room
from sidecar.storage.sources import retries
from sidecar.storage.sources.hub import HubStore
from sidecar.storage.sources.partial_file import PIECE_BYTES
from sidecar.storage.sources.remote import CHUNK_BYTES
from tests.storage.kit import MODEL, Valve, content, giving, refusal, tarred, under, write
from tests.support.flaky_stores import FlakyHub, FlakyWeb
from tests.support.staging import NO_PACKAGES, ModelFolder, rot

MIB = 2**20
WEIGHTS = random.Random(0).randbytes(4 * MIB + 1)
OTHER = WEIGHTS[::-1]
CUT = len(WEIGHTS) * 9 // 10
LARGE = WEIGHTS * 18  # It has three pieces.
FILES = {**MODEL, "1/first": OTHER[:MIB], "1/weights": WEIGHTS}
DATE = "Thu, 01 Jan 2026 00:00:00 GMT"


class Sidecar:
    """A node's disk and its fetcher. A second one on the same folder is the node restarted."""

    def __init__(self, folder, stall_timeout_s=5.0, **options):
        self.models = ModelFolder(
            folder / "models",
            config_dir=folder / "keys",
            stall_timeout_s=stall_timeout_s,
            **options,
        )
        self.cache, self._view = self.models.repository.cache, View()
        self._fetcher = Fetcher(self._view, self.cache, self.models.storage, NO_PACKAGES, None, 10)

    def meets(self, record):
        self._view.apply([(key_of(record), record)], 0)

    async def inspect(self, source, key=""):
        return await self.models.inspect("m", source, storage_key=key)

    async def fetch(self, revision):
        copy = Copy("m", revision.id, "node", CopyState.STAGING)
        files = (await self._fetcher.fetch(copy, revision, lambda: None)).manifest.files
        return {n: self.cache.blobs.path(entry.sha256).read_bytes() for n, entry in files.items()}

    async def brings(self, revision, files):
        """Unlike a comparison in an `assert`, this prints no megabytes when it is false."""
        return await self.fetch(revision) == files

    async def find(self, source):
        inspector = Inspector(
            "node", self._view.fleet, self.models.storage, self.cache, NO_PACKAGES
        )
        return await inspector.inspect("m", Inspection("node", 1, Recipe(source), ""))

    async def tidy(self, held=False, wanted=True, budget_bytes=0):
        await self.cache.tidy(lambda _: held, lambda _: wanted, budget_bytes)

    def stored_bytes(self):
        return sum(map(len, content(self.models.root).values()))


def add_key(folder, name, key):
    (folder / "keys").mkdir(exist_ok=True)
    (folder / "keys" / name).write_text(json.dumps(key))


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """Notes each pause between tries, and moves their clock on by it without waiting."""
    taken = []

    async def sleep(pause_s):
        taken.append(pause_s)

    monkeypatch.setattr(retries, "sleep", sleep)
    monkeypatch.setattr(retries, "monotonic", lambda: sum(taken))
    return taken


@pytest.fixture
def web():
    with FlakyWeb({"net.plan": WEIGHTS}) as server:
        yield server


@pytest.fixture
def hub(tmp_path):
    with FlakyHub(FILES) as server:
        key = {"type": "hf", "endpoint_url": server.url, "token": "hunter2"}
        add_key(tmp_path, "default_hf", key)
        yield server


Case = namedtuple("Case", "server source files size_bytes")


@pytest.fixture(params=["web", "hub"])
def case(request):
    """A source whose server cuts the connection at 90% of the large files' bytes."""
    server = request.getfixturevalue(request.param)
    if request.param == "web":
        case = Case(server, f"{server.url}/net.plan", {"m/1/model.plan": WEIGHTS}, len(WEIGHTS))
    else:
        case = Case(server.cdn, "hf://org/name", under("m", FILES), len(WEIGHTS) + MIB)
    case.server.breaks_at_bytes = case.size_bytes * 9 // 10
    return case


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def fail_at_the_cut(sidecar, server, revision):
    server.on_break = server.go_down
    with pytest.raises(SourceError, match="503") as caught:
        await sidecar.fetch(revision)
    server.is_down = False
    return caught.value.problem


async def test_a_download_cut_at_90_percent_fetches_only_the_rest(tmp_path, case):
    sidecar = Sidecar(tmp_path)
    assert await sidecar.brings(await sidecar.inspect(case.source), case.files)
    assert case.server.sent_bytes == case.size_bytes
    assert sidecar.stored_bytes() < case.size_bytes + 2000  # Nothing partial is left.


@pytest.mark.parametrize("restarts", [False, True])
async def test_the_try_after_a_failed_one_fetches_only_the_rest(tmp_path, case, restarts):
    sidecar = Sidecar(tmp_path)
    revision = await sidecar.inspect(case.source)
    assert (await fail_at_the_cut(sidecar, case.server, revision)).resumable
    sidecar = Sidecar(tmp_path) if restarts else sidecar
    await sidecar.tidy(held=True)
    assert await sidecar.brings(revision, case.files)
    assert case.server.sent_bytes == case.size_bytes


async def test_fetching_the_serving_revision_leaves_the_new_ones_download_alone(tmp_path, case):
    sidecar = Sidecar(tmp_path)
    old = await sidecar.inspect(write(tmp_path / "old", {"1/model.py": b"# old"}))
    new = await sidecar.inspect(case.source)
    sidecar.meets(Spec("m", new.recipe))
    sidecar.meets(Status("m", serving=old, target=new))
    await fail_at_the_cut(sidecar, case.server, new)
    assert await sidecar.fetch(old)
    assert await sidecar.brings(new, case.files)
    assert case.server.sent_bytes == case.size_bytes


async def test_a_cancelled_download_shows_its_progress_and_is_kept(tmp_path, case):
    sidecar, released = Sidecar(tmp_path, stall_timeout_s=60), threading.Event()
    case.server.on_break = released.wait
    revision = await sidecar.inspect(case.source)
    fetch = asyncio.create_task(sidecar.fetch(revision))
    await until(lambda: sidecar.cache.under_way)
    [shown] = sidecar.cache.under_way
    await until(lambda: shown.done_bytes > case.size_bytes * 0.9 - CHUNK_BYTES)
    assert shown.done_bytes < shown.total_bytes == sum(map(len, case.files.values()))
    fetch.cancel()
    await asyncio.wait([fetch])
    released.set()
    assert await Sidecar(tmp_path).brings(revision, case.files)
    assert case.server.sent_bytes < case.size_bytes + CHUNK_BYTES


async def test_a_connection_that_falls_silent_is_replaced(tmp_path, case):
    released = threading.Event()
    case.server.on_break = released.wait
    revision = await Sidecar(tmp_path).inspect(case.source)
    assert await Sidecar(tmp_path, stall_timeout_s=1).brings(revision, case.files)
    released.set()
    assert case.server.sent_bytes == case.size_bytes


async def test_a_server_that_ignores_ranges_sends_the_file_again(tmp_path, case):
    sidecar, case.server.has_ranges = Sidecar(tmp_path), False
    assert await sidecar.brings(await sidecar.inspect(case.source), case.files)


async def test_a_partial_file_that_the_disk_has_spoilt_is_fetched_again(tmp_path, case):
    sidecar = Sidecar(tmp_path)
    revision = await sidecar.inspect(case.source)
    await fail_at_the_cut(sidecar, case.server, revision)
    rot(max(tmp_path.rglob("unfinished/m/*"), key=lambda path: path.stat().st_size))
    assert await Sidecar(tmp_path).brings(revision, case.files)


async def test_cuts_never_end_a_download_that_gains_but_do_end_one_that_does_not(tmp_path, web):
    def cut_after(size_bytes):
        web.breaks_at_bytes = web.sent_bytes + size_bytes

    sidecar = Sidecar(tmp_path)
    web.on_break, web.breaks_at_bytes = lambda: cut_after(50_000), 0
    revision = await sidecar.inspect(f"{web.url}/net.plan")
    assert await sidecar.brings(revision, {"m/1/model.plan": WEIGHTS})
    assert web.sent_bytes == len(WEIGHTS)
    web.has_ranges = False
    assert "cannot be read" in await refusal(Sidecar(tmp_path / "other").fetch(revision))


@pytest.mark.parametrize("heeds_if_range", [True, False])
@pytest.mark.parametrize("validator", ["strong", "date", "none"])
async def test_two_versions_of_a_file_are_never_spliced(tmp_path, web, heeds_if_range, validator):
    sidecar, source, web.heeds_if_range = Sidecar(tmp_path), f"{web.url}/net.plan", heeds_if_range
    if validator != "strong":
        dates = {True: {"Last-Modified": DATE}, False: {"Last-Modified": formatdate(usegmt=True)}}
        web.validator = lambda content: dates[content is WEIGHTS] if validator == "date" else {}
    revision = await sidecar.inspect(source)
    # Without a validator, the file is first read whole to be identified.
    web.breaks_at_bytes = web.sent_bytes + CUT + len(WEIGHTS) * (validator == "none")
    web.on_break = lambda: web.files.update({"net.plan": OTHER})
    await refusal(sidecar.fetch(revision), Fault.CHANGED)
    assert sidecar.stored_bytes() == 0
    assert await sidecar.brings(await sidecar.inspect(source), {"m/1/model.plan": OTHER})


async def test_a_file_with_a_weak_etag_is_never_put_together_from_parts(tmp_path, web):
    sidecar, web.heeds_if_range = Sidecar(tmp_path), False
    web.validator, web.breaks_at_bytes = lambda _: {"ETag": 'W/"1"'}, CUT
    web.on_break = lambda: web.files.update({"net.plan": OTHER})
    revision = await sidecar.inspect(f"{web.url}/net.plan")
    assert await sidecar.brings(revision, {"m/1/model.plan": OTHER})


async def test_an_archive_that_breaks_in_its_inspection_goes_on_after_a_restart(tmp_path, web):
    packed = web.files["m.tgz"] = tarred(FILES)
    web.breaks_at_bytes, web.on_break = len(packed) * 9 // 10, web.go_down
    assert (await Sidecar(tmp_path).find(f"{web.url}/m.tgz")).problem.resumable
    sidecar, web.is_down = Sidecar(tmp_path), False
    assert (await sidecar.find(f"{web.url}/m.tgz")).parts
    assert (web.sent_bytes, sidecar.stored_bytes()) == (len(packed), 0)


async def test_an_archive_that_proves_damaged_is_not_kept(tmp_path, web):
    sidecar, web.files["m.tgz"] = Sidecar(tmp_path), tarred(FILES)[:CUT]
    assert "damaged" in (await sidecar.find(f"{web.url}/m.tgz")).problem.cause
    assert sidecar.stored_bytes() == 0


async def test_a_new_revision_takes_over_what_is_unchanged_and_drops_the_rest(tmp_path, hub):
    sidecar, hub.cdn.breaks_at_bytes = Sidecar(tmp_path), CUT
    hub.files["1/first"] = OTHER[:200_000]  # A small file comes before the large ones.
    await fail_at_the_cut(sidecar, hub.cdn, await sidecar.inspect("hf://org/name"))
    hub.files["1/weights"], before = OTHER[:-1], hub.cdn.sent_bytes
    assert await sidecar.brings(await sidecar.inspect("hf://org/name"), under("m", hub.files))
    assert hub.cdn.sent_bytes - before == len(OTHER) - 1
    assert sidecar.stored_bytes() < 200_000 + len(OTHER) + 2000


@pytest.mark.parametrize(
    ("held", "wanted", "budget_bytes", "is_kept"),
    [(True, True, 0, True), (False, True, 9 * MIB, True), (False, True, MIB, False),
     (False, False, 9 * MIB, False)],
)  # fmt: skip
async def test_an_unfinished_download_is_kept_like_a_revision(
    tmp_path, case, held, wanted, budget_bytes, is_kept
):
    sidecar = Sidecar(tmp_path)
    await fail_at_the_cut(sidecar, case.server, await sidecar.inspect(case.source))
    slot, sidecar = ("m", UNFINISHED), Sidecar(tmp_path)
    await sidecar.cache.tidy(
        lambda asked: held and asked == slot, lambda asked: wanted and asked == slot, budget_bytes
    )
    assert sidecar.stored_bytes() >= CUT if is_kept else sidecar.stored_bytes() == 0


async def test_two_downloads_of_one_file_at_once_do_not_share_its_partial_file(tmp_path, case):
    sidecar = Sidecar(tmp_path)
    revision = await sidecar.inspect(case.source)
    assert all(await asyncio.gather(*(sidecar.brings(revision, case.files) for _ in range(3))))
    assert not list(tmp_path.rglob("unfinished/*"))


@pytest.mark.parametrize("reflinks", [False, True])
async def test_a_disk_that_is_too_small_says_so_before_the_download(
    tmp_path, web, monkeypatch, reflinks
):
    def leave_free(size_bytes):
        usage = shutil.disk_usage(tmp_path)._replace(free=size_bytes)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    monkeypatch.setattr(room, "_has_reflinks", lambda _: reflinks)
    sidecar = Sidecar(tmp_path)
    revision = await sidecar.inspect(f"{web.url}/net.plan")
    leave_free(3 * MIB)
    cause = await refusal(sidecar.fetch(revision))
    assert "it has 3 MiB free, and needs 4 MiB to fetch it" in cause
    assert ("and 4 MiB for the copy that Triton loads" in cause) != reflinks
    assert web.sent_bytes == 0

    leave_free(9 * MIB)
    web.breaks_at_bytes = CUT
    await fail_at_the_cut(sidecar, web, revision)
    leave_free(MIB if reflinks else 5 * MIB)  # What has come needs no more room.
    assert await sidecar.brings(revision, {"m/1/model.plan": WEIGHTS})


@pytest.mark.parametrize(
    ("headers", "wait_s"),
    [
        ({"RateLimit": '"api";r=0;t=240'}, 241),
        ({"Retry-After": "200"}, 200),
        ({"RateLimit": '"api";r=4;t=240'}, 0),
    ],
)
async def test_the_hubs_429_is_waited_out_in_a_listing_and_in_a_download(
    tmp_path, hub, pauses, headers, wait_s
):
    sidecar = Sidecar(tmp_path)
    hub.refusals += [(429, headers), (502, {})]
    revision = await sidecar.inspect("hf://org/name")
    hub.cdn.refusals += [(429, headers)]
    assert await sidecar.brings(revision, under("m", FILES))
    assert [int(pause_s) for pause_s in pauses] == [wait_s, 0, wait_s]


async def test_retry_after_may_be_a_date_and_one_past_the_deadline_fails_at_once(
    tmp_path, web, pauses
):
    sidecar, source = Sidecar(tmp_path), f"{web.url}/net.plan"
    web.refusals += [(503, {"Retry-After": formatdate(time.time() + 600, usegmt=True)})]
    await sidecar.inspect(source)
    web.refusals += [(429, {"Retry-After": "3600"})]
    cause = await refusal(sidecar.inspect(source))
    assert "429 Too Many Requests, and a wait of 60 min" in cause
    assert pauses == [pytest.approx(600, abs=60)]


@pytest.mark.parametrize("status", [401, 403, 404])
async def test_a_permanent_refusal_is_not_repeated(tmp_path, hub, web, pauses, status):
    add_key(tmp_path, "default_s3", {"endpoint_url": web.url, "anonymous": True})
    sources = {"hf://org/name": hub, f"{web.url}/net.plan": web, "s3://b/m": web}
    for source, server in sources.items():
        server.refusals += [(status, {})] * 9
        await refusal(Sidecar(tmp_path).inspect(source))
    assert (len(hub.requests), pauses) == (1, [])


async def test_an_expired_signature_is_renewed_and_the_token_stays_with_the_hub(tmp_path, hub):
    sidecar, hub.stale_signatures, hub.cdn.breaks_at_bytes = Sidecar(tmp_path), 1, CUT
    revision = await sidecar.inspect("hf://org/name")
    assert await sidecar.brings(revision, under("m", FILES))
    assert {headers["Authorization"] for *_, headers in hub.requests} == {"Bearer hunter2"}
    assert {headers["Authorization"] for *_, headers in hub.cdn.requests} == {None}
    hub.stale_signatures, hub.files["1/first"] = 99, WEIGHTS[:MIB]
    assert "403" in await refusal(sidecar.fetch(await sidecar.inspect("hf://org/name")))


async def test_a_hubs_large_file_comes_in_ranges(tmp_path, hub, monkeypatch):
    monkeypatch.setattr(HubStore, "_span_bytes", PIECE_BYTES)
    sidecar, hub.files = Sidecar(tmp_path), {**MODEL, "1/weights": LARGE}
    assert await sidecar.brings(await sidecar.inspect("hf://org/name"), under("m", hub.files))
    assert len({headers["Range"] for *_, headers in hub.cdn.requests}) == 3


async def test_a_repository_outside_allow_source_is_not_even_listed(tmp_path, hub):
    fenced = Sidecar(tmp_path, allowed=["hf://other"])
    assert "--allow-source" in await refusal(fenced.inspect("hf://org/name"))
    assert not hub.requests
    assert "no revision v9" in await refusal(Sidecar(tmp_path).inspect("hf://org/name@v9"))
    assert "private or gated" in await refusal(Sidecar(tmp_path).inspect("hf://org/other"))


def test_the_hubs_own_client_takes_the_stand_in_for_a_hub(tmp_path, hub):
    api = huggingface_hub.HfApi(endpoint=hub.url, token=False)
    commit = api.model_info("org/name").sha
    assert [f.path for f in api.list_repo_tree("org/name", revision=commit)] == list(FILES)
    path = api.hf_hub_download("org/name", "1/first", revision=commit, cache_dir=tmp_path)
    assert Path(path).read_bytes() == FILES["1/first"]


async def test_a_transfer_from_a_peer_shows_its_progress_and_outlasts_a_restart(tmp_path):
    holder, heir = ModelFolder(tmp_path / "holder"), Sidecar(tmp_path)
    revision = (
        await holder.add("m", write(tmp_path / "m", {**FILES, "1/weights": LARGE}))
    ).revision
    shutil.rmtree(tmp_path / "m")
    async with giving(holder, Counter()) as node, Valve(int(node.address.split(":")[1])) as valve:
        node = replace(node, address=valve.endpoint.removeprefix("http://"))
        revision, valve.budget_bytes = replace(revision, kept_on=(node.id,)), len(LARGE) * 0.9
        heir.meets(node)
        fetch = asyncio.create_task(heir.fetch(revision))
        await valve.shut.wait()
        [shown] = heir.cache.under_way
        await until(lambda: shown.done_bytes > valve.budget_bytes - 3 * file_server.CHUNK_BYTES)
        assert (shown.peer, shown.total_bytes // MIB) == (node.id, 73)
        fetch.cancel()
        await asyncio.wait([fetch])
        heir, valve.budget_bytes = Sidecar(tmp_path), math.inf
        heir.meets(node)
        assert await heir.brings(revision, under("m", {**FILES, "1/weights": LARGE}))
    assert valve.passed_bytes < 1.1 * len(LARGE)


@pytest.fixture
async def valve(tmp_path, s3):
    """It stands before the bucket of a real S3 server, which holds the model `resumed`."""
    for name, data in under("resumed", {**FILES, "1/weights": LARGE}).items():
        s3.put("models", name, data)
    async with Valve(s3.port) as valve:
        key = s3.storage_config("models") | {"endpoint_url": valve.endpoint}
        add_key(tmp_path, "default_s3", key)
        yield valve


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_download_from_s3_cut_at_90_percent_fetches_only_the_rest(
    tmp_path, valve, restarts
):
    sidecar, size_bytes = Sidecar(tmp_path), len(LARGE) + MIB
    revision = await sidecar.inspect("s3://models/resumed")
    valve.cuts_at_bytes, valve.stays_down = size_bytes * 9 // 10, restarts
    if restarts:
        assert "cannot be read" in await refusal(sidecar.fetch(revision))
        sidecar, valve.is_down = Sidecar(tmp_path), False
    assert await sidecar.brings(revision, under("m", {**FILES, "1/weights": LARGE}))
    assert valve.cuts == 1
    # If obstore gives up, it drops the chunk that each connection was filling.
    lost_bytes = 4 * CHUNK_BYTES if restarts else 0
    assert valve.passed_bytes - size_bytes < 50_000 + lost_bytes  # Listings and headers take some.


async def test_an_object_that_is_replaced_at_the_cut_is_never_spliced(tmp_path, s3, valve):
    sidecar = Sidecar(tmp_path)
    s3.put("models", "replaced.plan", WEIGHTS)
    revision = await sidecar.inspect("s3://models/replaced.plan")
    valve.cuts_at_bytes = valve.passed_bytes + CUT
    valve.on_cut = lambda: s3.put("models", "replaced.plan", OTHER)
    await refusal(sidecar.fetch(revision), Fault.CHANGED)
    assert sidecar.stored_bytes() == 0


@pytest.mark.parametrize(
    ("scheme", "key"),
    [("s3", {}), ("gs", {"type": "gcs"}), ("az", {"type": "azure", "account_name": "a"})],
)
@pytest.mark.parametrize("has_ranges", [True, False])
async def test_each_kind_of_bucket_outlasts_busy_replies_and_a_cut(
    tmp_path, web, scheme, key, has_ranges
):
    add_key(tmp_path, "k", key | {"endpoint_url": web.url, "anonymous": True})
    sidecar, etag, web.has_ranges = Sidecar(tmp_path), web.validator, has_ranges
    web.files, web.validator = {"b/net.plan": WEIGHTS}, lambda c: etag(c) | {"Last-Modified": DATE}
    web.refusals += [(429, {}), (503, {}), (500, {}), (429, {})]
    revision = await sidecar.inspect(f"{scheme}://b/net.plan", "k")
    web.sent_bytes, web.breaks_at_bytes = 0, CUT
    assert await sidecar.brings(revision, {"m/1/model.plan": WEIGHTS})
    assert web.sent_bytes == len(WEIGHTS) or not has_ranges


async def test_an_etag_that_a_store_gives_to_every_file_stands_for_none_of_them(tmp_path, serve):
    files, etag, second = {"1/model.py": WEIGHTS, "1/shard": OTHER}, f"{'0' * 32}-1", 0

    async def answer(request):
        if name := request.path.removeprefix("/b").removeprefix("/m/"):
            return aiohttp.web.Response(body=files[name], headers={"ETag": etag})
        found = "".join(
            f"<Contents><Key>m/{name}</Key><Size>{len(data)}</Size><ETag>{etag}</ETag>"
            f"<LastModified>2026-01-01T00:00:0{second}Z</LastModified></Contents>"
            for name, data in files.items()
        )
        return aiohttp.web.Response(text=f"<ListBucketResult>{found}</ListBucketResult>")

    add_key(tmp_path, "default_s3", {"endpoint_url": await serve(answer), "anonymous": True})
    sidecar = Sidecar(tmp_path)
    revision = await sidecar.inspect("s3://b/m")
    assert await sidecar.brings(revision, under("m", files))
    files["1/shard"], second = WEIGHTS, 1
    assert await sidecar.brings(replace(revision, id="reloaded"), under("m", files))
