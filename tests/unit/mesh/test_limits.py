"""The rules that a node applies as requests arrive: limits, shadows, and sequence starts."""

import pytest

from mesh.owners import Caller
from mesh.traffic import arrival
from mesh.traffic.affinity import Affinity
from mesh.traffic.limits import Claim, RequestLimits, StreamLimit, UnreadReplies, Uploads
from mesh.traffic.request import Head
from mesh.traffic.routing import Holder, Route
from mesh.traffic.sequences import Step
from mesh.traffic.shadows import ShadowPolicy
from mesh.traffic.shares import Sharer
from mesh.traffic.starts import Announcement

MIB = 2**20
A, B, C = (Holder(node, f"{node}:1", "r1") for node in "abc")


class NoRoom(Exception):
    pass


@pytest.fixture
def limits():
    return RequestLimits.of(8, 8 * MIB, 2, MIB, NoRoom)


def test_one_model_gets_half_of_the_requests_and_a_refusal_holds_nothing(limits):
    claims = [Claim(limits.in_flight, "hot", 1) for _ in range(4)]
    with pytest.raises(NoRoom, match=r"4 requests in flight.* hot \(--max-requests\)"):
        Claim(limits.in_flight, "hot", 1)
    with pytest.raises(NoRoom, match="--max-requests-size"):
        Claim(limits.in_flight, "large", 8 * MIB)
    claims.append(Claim(limits.in_flight, "other", 1))
    for claim in claims * 2:
        claim.release()
    assert (limits.in_flight.requests.total, limits.in_flight.bytes.total) == (0, 0)


def test_a_request_that_waits_for_a_load_gives_up_its_room_in_flight(limits):
    Claim(limits.in_flight, "m", 1).move_to(limits.waiting)
    assert (limits.in_flight.requests.total, limits.waiting.requests.total) == (0, 1)
    with pytest.raises(NoRoom, match="--max-waiting"):
        limits.claim_on_stream("m", 1, Route(()))
    limits.claim_on_stream("m", 1, Route((A,)))
    assert limits.in_flight.requests.total == 1


def test_a_busy_node_refuses_shadows_and_flows_first(limits):
    limits.claim_for_peer("m", 1, shadow=True)
    assert arrival.may_flow(Route((A,)), limits.in_flight)
    limits.claim_for_peer("m", 1, shadow=False)
    assert limits.in_flight.requests.held("m") == 1
    assert not arrival.may_flow(Route((A,)), limits.in_flight)
    with pytest.raises(NoRoom, match="shadow"):
        limits.claim_for_peer("m", 1, shadow=True)


def test_a_models_streams_take_half_and_clients_streams_may_take_the_rest():
    streams = StreamLimit(4, NoRoom)
    streams.open(1, "m")
    streams.open(2, "m")
    with pytest.raises(NoRoom, match="no more room for m"):
        streams.open(3, "m")
    streams.open(3)
    streams.open(4)
    with pytest.raises(NoRoom, match="4 streams"):
        streams.open(5)


def test_an_upload_that_is_alone_or_small_is_not_held_to_its_connections_share():
    assert Uploads(MIB).grow("peer", 0, 5 * MIB)
    uploads = Uploads(8 * MIB)
    assert uploads.grow("peer", 0, 5 * MIB)
    assert not uploads.grow("peer", 0, MIB)
    assert uploads.grow("peer", 0, 1000)


def test_unread_replies_stop_only_the_connection_that_does_not_read():
    replies = UnreadReplies(MIB)
    replies.take("slow", MIB)
    for allows in (replies.allows_flow, replies.allows_request, replies.allows_reply):
        assert (allows("slow"), allows("other")) == (False, True)


def test_shadows_are_sampled_and_shed_past_32_for_each_copy(limits):
    policy = ShadowPolicy(limits.in_flight, lambda: 0.5)
    route = Route((A,), shadows=(B,), shadow_percent=51)
    assert policy.samples(route, "")
    assert not policy.samples(route, "serving")
    assert not policy.samples(Route((A,), shadows=(B,), shadow_percent=50), "")
    assert [policy.begin("m", route, 1) for _ in range(33)] == [B] * 32 + [None]
    policy.end("m", 1)
    assert (policy.begin("m", route, 1), limits.in_flight.bytes.total) == (B, 32)


def test_each_other_copy_is_told_of_a_start_once_and_only_while_it_matters():
    announcement = Announcement("a", "m", 7, now=10, idle_s=5)
    [order] = announcement.tell([A, B, B])
    assert [each.holder for each in announcement.tell([A, B, C])] == [C]
    assert announcement.tell([B, C]) == []
    assert order.is_due(Route((B,)), 14)
    assert not order.is_due(Route((B,)), 15)
    assert not order.is_due(Route((C,)), 14)


def test_a_key_comes_before_the_prompt_and_an_empty_one_turns_affinity_off():
    route = Route((A, B), takes_text=True)
    found = [arrival.affinity_of(key, route, b"text", bytes) for key in ("key", None, "")]
    assert found == [Affinity(b"key"), Affinity(b"text", is_prompt=True), None]


def test_a_copy_that_lacks_the_version_names_those_that_have_it_unless_it_has_the_sequence():
    old, new = A._replace(versions=(1,)), B._replace(versions=(2,))
    route = Route((old, new))
    assert arrival.better_copies(route, "a", "r1", Head(2)) == (new,)
    assert not arrival.better_copies(route, "a", "r1", Head(1))
    assert not arrival.better_copies(route, "a", "r1", Head(2, Step(7, False, False)))


def taken_until_refused(take):
    for count in range(10_000):
        try:
            take(count)
        except NoRoom as refusal:
            return count, str(refusal)
    raise AssertionError("it was never refused")


@pytest.mark.parametrize(("models", "most"), [(1, 32), (1000, 56)])
@pytest.mark.parametrize("bound", ["requests", "requests-size", "waiting", "streams"])
def test_an_owner_that_fills_a_limit_is_refused_while_another_is_admitted(bound, models, most):
    limits = RequestLimits.of(64 if bound == "requests" else 999, 64 * MIB, 64, MIB, NoRoom, True)
    streams = StreamLimit(64, NoRoom, by_caller=True)

    def take(number, owner="ads"):
        model, caller = f"m{number % models}", Caller(owner)
        if bound == "streams":
            return streams.open((number, owner), model, caller)
        claim = Claim(limits.in_flight, model, MIB if bound == "requests-size" else 1, caller)
        return claim.move_to(limits.waiting) if bound == "waiting" else None

    take(0, "search")
    count, why = taken_until_refused(take)
    assert most - 1 <= count <= most
    assert f"from ads, which has {count}" in why
    assert why.endswith(f"(--max-{bound})")
    assert "search" not in why
    take(0, "other")


def test_one_owners_client_streams_and_uploads_leave_room_for_another():
    streams = StreamLimit(64, NoRoom, by_caller=True)
    assert taken_until_refused(lambda number: streams.open(number, "", Caller("ads")))[0] == 56
    streams.open("one more", "", Caller("search"))
    uploads = Uploads(64 * MIB)
    assert sum(uploads.grow(Sharer("ads", str(number)), 0, MIB) for number in range(99)) == 56
    assert "from ads, which has 56" in uploads.why_full(Sharer("ads", "0"))
    assert uploads.grow(Sharer("search", "0"), 0, MIB), "it may come on the same peer's connection"
    for number in range(56):
        uploads.give_back(Sharer("ads", str(number)), MIB)
    assert (uploads.held_by("ads"), uploads.total) == (0, MIB)
