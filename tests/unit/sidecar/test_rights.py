import pytest

from sidecar.calls.errors import CallError
from sidecar.calls.rights import Rights

LOCAL, REMOTE = "ipv4:127.0.0.1:4000", "ipv4:192.0.2.1:4000"


def refusal(check, *arguments):
    try:
        check(*arguments)
    except CallError as error:
        return error.details
    return ""


@pytest.mark.parametrize("peer", [LOCAL, "ipv6:%5B::1%5D:4000", "ipv6:[::1]:4000"])
def test_without_a_token_loopback_may_make_changes(peer):
    assert refusal(Rights().require_admin, peer, "") == ""


@pytest.mark.parametrize("peer", [REMOTE, "ipv4:127.0.0.10:4000", "ipv6:[::11]:4000", ""])
def test_without_a_token_no_other_address_may(peer):
    assert "127.0.0.1 and ::1 only" in refusal(Rights().require_admin, peer, "Bearer ")


def test_with_an_admin_token_only_that_token_counts():
    rights = Rights("sesame", "caller")
    assert refusal(rights.require_admin, REMOTE, "Bearer sesame") == ""
    for presented in ("", "Bearer sésame", "Bearer caller"):
        assert "admin token" in refusal(rights.require_admin, LOCAL, presented)


def test_inference_is_open_until_it_has_a_token():
    assert refusal(Rights("sesame").require_inference, "") == ""
    assert refusal(Rights("sesame", "caller").require_inference, "Bearer sesame") == ""
    assert refusal(Rights("", "caller").require_inference, "Bearer caller") == ""
    assert "needs a token" in refusal(Rights("", "caller").require_inference, "Bearer ")
