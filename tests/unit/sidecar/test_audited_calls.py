"""Which admin calls are audited, with what outcome, and what a client's claims can hold."""

import asyncio
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from grpc import StatusCode

from mesh.events.audit import Actor, AuditedCall, Door
from mesh.fleet import key_of
from mesh.owners import ADMIN, Caller
from mesh.spec import Recipe, Spec
from sidecar.ports.admin import service
from sidecar.ports.admin.audited_calls import ACTS, AuditedCalls, listed
from sidecar.ports.admin.auditor import Auditor
from sidecar.protocols.calls import claims
from sidecar.protocols.calls.envelope import host_of, peer_address
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.calls.rights import Rights
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.records import auditing, pages
from sidecar.records.keys import Keys
from sidecar.records.view import View
from sidecar.records.writer import SPECS_AT_ONCE, Writer
from tests.support.memory_etcd import MemoryEtcd

KEYS = Keys("test")


class Scene:
    """A node whose view shows a write only when the test says so."""

    def __init__(self):
        self.view, self.etcd, self.rights = View(), MemoryEtcd(), Rights("root")
        self.view.current = True
        self.auditor = Auditor("a", self.view, self.rights)
        self.writer = Writer(self.etcd, KEYS, self.view)

    def audited(self, **methods):
        return AuditedCalls(SimpleNamespace(**methods), "a", self.auditor, self.rights)

    async def apply(self, specs):
        with self.auditor.recording(self.auditor.call("apply", "Bearer root", "", Door.COMMAND)):
            for start in range(0, len(specs), SPECS_AT_ONCE):
                await self.writer.change(dict(specs[start : start + SPECS_AT_ONCE]), {})

    def show_audit(self):
        for key, entry in self.etcd.history[-1].items():
            if key.startswith(KEYS.audit):
                pages.take_audit(self.view.audit, entry)


@pytest.fixture
def scene():
    return Scene()


@pytest.fixture
def logged(monkeypatch):
    records = []
    monkeypatch.setattr(auditing, "log_each", records.extend)
    return records


def context(token="root", claimed=""):
    headers = (("authorization", f"Bearer {token}"), (claims.HEADER, claimed))
    return SimpleNamespace(invocation_metadata=lambda: headers)


def test_the_claim_of_a_dry_run_does_not_silence_a_refusal(scene, logged):
    def screen(*_):
        raise CallError(StatusCode.PERMISSION_DENIED, "no")

    with pytest.raises(CallError, match="no"):
        scene.audited().screen(screen, "Delete", context("guess", "dry=1&model=m"))
    assert [(r.model, r.detail) for r in logged] == [("m", "claims to be a dry run: no")]


async def test_an_unexpected_error_is_recorded_without_its_text_for_the_asked_owner(scene, logged):
    async def fail(*_):
        raise KeyError("hunter2")

    request = pb.ApplyRequest(specs=[{"name": "new", "owner": "ads"}])
    with pytest.raises(KeyError):
        await scene.audited(Apply=fail).Apply(request, context())
    [record] = logged
    assert (record.refused, record.owner) == ("INTERNAL", "ads") and "hunter2" not in repr(record)


async def test_a_change_that_etcd_has_confirmed_is_logged_as_made_despite_a_cancel(scene, logged):
    applying = asyncio.create_task(scene.apply([("m", Spec("m", Recipe("/m")))]))
    while len(scene.etcd.history) < 3:  # noqa: ASYNC110
        await asyncio.sleep(0)
    assert applying.cancel()
    await asyncio.wait([applying])
    assert [(record.act, record.refused) for record in logged] == [("create", "")]


async def test_a_cancel_before_etcds_answer_is_recorded_even_after_other_changes(scene, logged):
    scene.view.revision = 2**60
    specs = [(name, Spec(name, Recipe("/m"))) for name in map(str, range(SPECS_AT_ONCE + 1))]
    applying = asyncio.create_task(scene.apply(specs))
    while not logged:  # noqa: ASYNC110
        await asyncio.sleep(0)
    assert applying.cancel()
    await asyncio.wait([applying])
    assert [record.refused for record in logged] == [""] * SPECS_AT_ONCE + ["CANCELLED"]


async def test_a_warm_that_times_out_is_not_also_made(scene, logged, monkeypatch):
    monkeypatch.setattr(service, "_PLANNER_S", 0.001)
    spec = Spec("m", Recipe("/m"), min_copies=0)
    scene.view.apply([(key_of(spec), spec)], 0)
    admin = MagicMock(_view=scene.view, _fleet=scene.view.fleet, _auditor=scene.auditor)
    admin._specs.require.return_value = spec
    admin._serving.waiting_for.return_value = nullcontext()
    audited = scene.audited(Warm=partial(service.Admin.Warm, admin))
    with pytest.raises(CallError):
        await audited.Warm(pb.StatusRequest(models=["m"]), context())
    assert [record.refused for record in logged] == ["UNAVAILABLE"]


@pytest.mark.parametrize("act", ["create", "prune"])
async def test_each_of_2000_models_of_one_call_has_its_record(scene, logged, act):
    names = [f"{'a-long-name-' * 5}{number:04}" for number in range(2000)]
    specs = [Spec(name, Recipe(f"s3://models/{name}"), owner="ads") for name in names]
    if act == "prune":
        scene.view.apply([(key_of(spec), spec) for spec in specs], 0)
    scene.view.revision = 2**60
    await scene.apply([(spec.name, spec if act == "create" else None) for spec in specs])
    scene.show_audit()
    assert not scene.view.audit.surplus()
    assert [name for record in logged for name in record.models or [record.model]] == names
    for name in (*names[::97], names[-1]):
        found = await listed(scene.view, pb.AuditRequest(model=name, limit=10), Caller("ads"))
        assert [(r.model, r.act, r.actor.token) for r in found.records] == [(name, act, "admin")]


async def test_a_question_about_one_model_counts_what_is_left_out_and_shows_no_private_name(scene):
    names = [f"m{number}" for number in range(250)]
    specs = [Spec(name, Recipe("/m"), owner="ads") for name in names]
    scene.view.apply([(key_of(spec), spec) for spec in specs], 0)
    actor = Actor("owner", "web")
    scene.auditor.refused(AuditedCall(actor, "apply", names), CallError(StatusCode.ABORTED, "no"))

    async def asked(model, caller):
        found = await listed(scene.view, pb.AuditRequest(model=model), caller)
        return len(found.records), found.dropped

    for reader in (ADMIN, Caller("ads")):
        assert (await asked("m0", reader), await asked("m249", reader)) == ((1, 50), (0, 50))
    assert await asked("m0", Caller("web")) == await asked("missing", Caller("web")) == (0, 50)


def test_every_call_that_answers_like_a_change_is_audited():
    replies = ("ApplyResponse", "ChangeResponse", "PromoteResponse", "DrainProgress")
    methods = pb.DESCRIPTOR.services_by_name["Admin"].methods
    assert {method.name for method in methods if method.output_type.name in replies} <= set(ACTS)


def test_claims_fit_in_a_header_whatever_the_names():
    def sent(user, request):
        header = claims.written(user, "python", request)
        assert header.isascii() and header.isprintable() and len(header) < 1000
        return claims.read({claims.HEADER: header})

    assert sent("zoë@a&b", pb.ModelRequest(model="m")) == ("zoë@a&b", "python", "m", False)
    assert sent("\udcff", pb.ModelRequest(model="m" * 10**6)).model == ""
    assert sent("me", pb.ApplyRequest(dry_run=True, specs=[{"name": "m"}]))[2:] == ("m", True)
    assert not sent("me", pb.ApplyRequest(dry_run=True, precedes_change=True)).is_dry_run


def test_an_address_is_recorded_without_its_port():
    hosts = ("10.0.0.1", "fd00::1", "::ffff:10.0.0.1")
    assert [host_of(peer_address(host, 80)) for host in hosts] == [*hosts[:2], "10.0.0.1"]
