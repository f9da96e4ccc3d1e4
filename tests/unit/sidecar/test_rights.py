import pytest

from sidecar.admin.rights import objection


@pytest.mark.parametrize("peer", ["ipv4:127.0.0.1:4000", "ipv6:%5B::1%5D:4000", "ipv6:[::1]:4000"])
def test_without_a_token_loopback_may_make_changes(peer):
    assert objection(peer, "", token="") == ""


@pytest.mark.parametrize(
    "peer", ["ipv4:127.0.0.10:4000", "ipv4:192.0.2.1:4000", "ipv6:[::11]:4000"]
)
def test_without_a_token_no_other_address_may(peer):
    assert "127.0.0.1 and ::1 only" in objection(peer, "Bearer ", token="")


def test_with_a_token_only_the_token_counts():
    assert objection("ipv4:192.0.2.1:4000", "Bearer sesame", token="sesame") == ""
    assert "admin token" in objection("ipv4:127.0.0.1:4000", "Bearer sésame", token="sesame")
