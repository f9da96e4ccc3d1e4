"""Whose a call is, when a peer is believed, and what the entry does with a private model."""

from dataclasses import replace

import pytest
from grpc import StatusCode
from tritonclient.grpc import service_pb2 as pb

from mesh.fleet import Key, Kind, key_of
from mesh.notices import OwnerChanged, SpecChanged
from mesh.owners import ADMIN, ANYONE, Caller, Owner
from mesh.spec import Recipe, Spec
from mesh.state import Memory, Node, Phase
from mesh.traffic.limits import RequestLimits
from mesh.traffic.routing import Holder
from sidecar.front.counting import RequestCounter
from sidecar.front.entry import Entry
from sidecar.front.peers import Peers
from sidecar.front.shutdown import GracefulShutdown
from sidecar.ports.admin.watched import Watched
from sidecar.protocols.calls.call import Call
from sidecar.protocols.calls.envelope import CALLER, HOP, KEY, Envelope
from sidecar.protocols.calls.errors import CallError, NotOpen, Refused, no_room
from sidecar.protocols.calls.owner_tokens import OwnerTokens
from sidecar.protocols.calls.rights import Rights
from sidecar.records.view import View
from sidecar.runtimes.names import for_client

ADS = Caller("ads")
HOLDER = Node("b", "b:1", Memory(0), transfer_key="key", sets_up_engines=True)
GUARDED = replace(HOLDER, has_owner_tokens=True)
RECORDS = Owner("ads", private=True), Spec("secret", Recipe("s"), owner="ads")


@pytest.fixture
def rights(tmp_path):
    (tmp_path / "ads").write_text("ads-token")
    return Rights("root", owners=OwnerTokens(tmp_path, ()), peer_key="key")


def put(view, *records):
    view.apply([(key_of(record), record) for record in records], 0)


def view_of(*records):
    view = View()
    view.synced = True
    put(view, *records)
    return view


def entry_of(view, rights):
    bounds = RequestLimits.of(9, 999, 9, 999, no_room).in_flight
    parts = RequestCounter(view), GracefulShutdown(0, draining=lambda: False), bounds
    return Entry(None, view, rights, *parts, message_bytes=999, streams=9)


def forwarded(caller, *known, method="ModelInfer"):
    """Returns the envelope that a node makes for node b, if its view has these records."""
    peers = Peers(None, Rights(), view_of(*known).fleet)
    sent = dict(peers.metadata(Holder("b", "b:1", "r1"), caller))
    vouched = {"key": sent.get(KEY, ""), "on_behalf_of": sent.get(CALLER, "")}
    return Envelope(method=method, hop=sent[HOP], **vouched)


def outcome(entry, envelope, model="secret"):
    try:
        with entry.admit(envelope) as admission:
            message = pb.ModelInferRequest(model_name=model).SerializeToString()
            return admission.received(message).caller
    except CallError as error:
        return error


@pytest.mark.parametrize("caller", [ANYONE, ADMIN, ADS, Caller("admin"), Caller("%2Fadmin é")])
def test_a_peer_with_the_key_is_believed_about_the_caller(rights, caller):
    assert rights.caller_of(forwarded(caller, GUARDED)) == caller


@pytest.mark.parametrize("fields", [{"hop": "r1"}, {"hop": "r1", "key": "kéy"}, {"key": "key"}])
def test_anyone_else_is_who_its_token_says(rights, fields):
    envelope = Envelope(on_behalf_of="/admin", **fields)
    assert rights.caller_of(envelope) == ANYONE
    assert rights.caller_of(replace(envelope, authorization="Bearer ads-token")) == ADS
    assert not Rights().is_peer(Envelope(hop="r1"))


def test_a_call_that_names_no_caller_has_the_fewest_rights():
    assert Call("ModelInfer", "m", b"").caller == ANYONE


def test_the_caller_is_named_only_in_a_mesh_with_owners_whatever_the_sender_s_flags():
    assert not forwarded(ADS, HOLDER).key
    assert forwarded(ADS, GUARDED).key == forwarded(ADS, HOLDER, Owner("ads")).key == "key"


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("known", [(), (replace(GUARDED, transfer_key="before a restart"),)])
def test_a_peer_whose_view_is_behind_is_refused_and_may_try_again(rights, has_tokens, known):
    entry = entry_of(view_of(*RECORDS), rights if has_tokens else Rights(peer_key="key"))
    assert isinstance(outcome(entry, forwarded(ADS, *known)), Refused)
    assert outcome(entry, forwarded(ADS, GUARDED)) == ADS


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("method", ["ModelInfer", "ModelConfig", "Tokenize"])
def test_a_node_that_has_yet_to_read_the_mesh_serves_only_what_it_knows_to_be_public(
    rights, has_tokens, method
):
    view, envelope = View(), forwarded(ANYONE, method=method)
    entry = entry_of(view, rights if has_tokens else Rights(peer_key="key"))
    view.fleet.known_public = frozenset()
    assert isinstance(outcome(entry, envelope, "open"), Refused)
    view.fleet.known_public = frozenset({"open"})
    assert outcome(entry, envelope, "open") == ANYONE
    assert isinstance(outcome(entry, envelope), Refused)


def test_a_node_serves_no_copy_whose_records_it_and_etcd_have_lost():
    assert isinstance(outcome(entry_of(view_of(), Rights()), forwarded(ANYONE)), NotOpen)


@pytest.mark.parametrize("method", ["ModelInfer", "ModelConfig", "Tokenize", "ForgetSequence"])
def test_a_holder_refuses_a_stranger_whom_a_peer_has_let_in_and_names_no_copy(rights, method):
    entry = entry_of(view_of(*RECORDS), rights)
    envelope = forwarded(ANYONE, GUARDED, method=method)
    private, unknown = outcome(entry, envelope), outcome(entry, envelope, "absent")
    assert isinstance(private, NotOpen)
    assert not private.holders
    assert private.details.replace("secret", "absent") == unknown.details


def test_a_request_without_a_key_is_served_only_while_a_node_of_the_last_release_may_send_one(
    rights,
):
    old, keyless = replace(HOLDER, id="old", sets_up_engines=False), forwarded(ANYONE)
    view = view_of(*RECORDS, Spec("open", Recipe("o")), old)
    entry = entry_of(view, rights)
    assert outcome(entry, keyless, "open") == ANYONE
    assert isinstance(outcome(entry, keyless), NotOpen)
    view.apply([(Key(Kind.NODE, node="old"), None)], 0)  # It may only be cut off from etcd.
    assert outcome(entry, keyless, "open") == ANYONE
    put(view, replace(old, phase=Phase.GONE))
    assert isinstance(outcome(entry, keyless, "open"), Refused)


def test_a_stranger_s_request_is_not_counted_against_the_private_model(rights):
    entry = entry_of(view_of(*RECORDS), rights)
    assert outcome(entry, Envelope(method="ModelInfer")).code is StatusCode.NOT_FOUND
    assert "secret" not in repr([family.samples for family in entry.counter.collect()])


async def test_a_watch_loses_a_model_that_turns_private_or_whose_token_goes_and_hears_no_more():
    view = view_of(Owner("ads"), RECORDS[1])
    stranger, owner = Watched(view.fleet, ANYONE, ()), Watched(view.fleet, ADS, ())
    view.subscribe(OwnerChanged, stranger.note_owner)
    view.subscribe(SpecChanged, stranger.note_model)
    assert await stranger.due(ANYONE) == await owner.due(ADS) == ["secret"]
    put(view, RECORDS[0])
    assert await stranger.due(ANYONE) == await owner.due(ANYONE) == ["secret"]
    put(view, replace(RECORDS[1], min_copies=2), replace(RECORDS[1], name="new"))
    view.apply([(Key(Kind.SPEC, "new"), None)], 0)
    assert await stranger.due(ANYONE) == []
    put(view, Owner("ads"))
    assert await stranger.due(ANYONE) == ["secret"]


def test_a_part_that_is_shared_with_another_model_has_its_own_name_in_a_message():
    names = {"all": "all__0000000a", "pre": "secret__0000000b", "post": "secret__0000000b__x"}
    text = "in ensemble 'all__0000000a', 'secret__0000000b_0' and 'secret__0000000b__x' failed"
    assert (
        for_client(text, "all", "0000000a", names) == "in ensemble 'all', 'pre_0' and 'post' failed"
    )
