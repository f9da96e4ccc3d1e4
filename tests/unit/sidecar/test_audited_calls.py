"""Which admin calls are audited, and what a client's claims can hold."""

from sidecar.ports.admin.audited_calls import ACTS
from sidecar.protocols.calls import claims
from sidecar.protocols.calls.envelope import host_of, peer_address
from sidecar.protocols.pb import admin_pb2 as pb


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
