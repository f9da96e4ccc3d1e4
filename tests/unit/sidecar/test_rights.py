import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from sidecar.base import local_token
from sidecar.protocols.calls.envelope import Envelope
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.calls.owner_tokens import OwnerTokens
from sidecar.protocols.calls.rights import Rights

LOCAL, REMOTE = "ipv4:127.0.0.1:4000", "ipv4:192.0.2.1:4000"


@pytest.fixture(autouse=True)
def empty_state_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def refusal(check, *arguments):
    try:
        check(*arguments)
    except CallError as error:
        return error.details
    return ""


def load(peer, *headers, authorization=""):
    return Envelope(headers, peer=peer, authorization=authorization)


def test_sidecars_that_start_together_make_one_token_that_only_their_user_can_read():
    with ThreadPoolExecutor(8) as pool:
        [token] = set(pool.map(lambda _: Rights().or_local_token().admin_token, range(8)))
    assert len(token) == 48
    assert local_token.path().read_text() == f"{token}\n"
    assert local_token.path().stat().st_mode & 0o777 == 0o600


def test_a_token_that_others_could_read_is_replaced():
    exposed = local_token.ensure()
    local_token.path().chmod(0o644)
    assert local_token.for_server("127.0.0.1:8033") == ""
    assert local_token.ensure() not in ("", exposed)
    assert local_token.path().stat().st_mode & 0o777 == 0o600


def test_the_token_is_sent_to_this_host_alone():
    token = local_token.ensure()
    for host in ("127.0.0.1", "127.0.1.1", "[::1]", "localhost", "0.0.0.0", socket.gethostname()):
        assert local_token.for_server(f"{host}:8033") == token
    for host in ("192.0.2.1", "mesh.test", "localhost.mesh.test", "127.0.0.1.mesh.test"):
        assert local_token.for_server(f"{host}:8033") == ""


def test_a_sidecar_that_cannot_store_a_token_takes_no_changes_and_says_why(tmp_path):
    (tmp_path / "state").write_text("not a folder")
    rights = Rights().or_local_token()
    for presented in ("", "Bearer "):
        assert "start it with --admin-token" in refusal(rights.require_admin, presented)


def test_a_sidecar_that_is_given_a_token_makes_none_and_takes_no_other():
    assert Rights("sesame").or_local_token() == Rights("sesame")
    assert not local_token.path().exists()
    both = {"authorization": "Bearer caller", local_token.HEADER: local_token.ensure()}
    assert Rights("sesame", "caller").presented(both) == "Bearer caller"
    rights = Rights("", "caller").or_local_token()
    assert refusal(rights.require_admin, rights.presented(both)) == ""


def test_only_the_admin_token_gives_admin_rights():
    rights = Rights("sesame", "caller")
    assert refusal(rights.require_admin, "Bearer sesame") == ""
    for presented in ("", "Bearer ", "Bearer sésame", "Bearer caller"):
        assert "admin token" in refusal(rights.require_admin, presented)


@pytest.mark.parametrize("peer", [LOCAL, "ipv6:%5B::1%5D:4000", "ipv6:[::1]:4000"])
def test_loopback_may_load_and_unload_until_a_token_is_given(peer):
    assert refusal(Rights().or_local_token().require_loader, load(peer)) == ""
    assert "admin token" in refusal(Rights("sesame").require_loader, load(peer))


@pytest.mark.parametrize(
    "call",
    [
        *map(load, (REMOTE, "ipv4:127.0.0.10:4000", "ipv6:[::11]:4000", "")),
        load(LOCAL, ("x-forwarded-for", "192.0.2.1")),
        load(LOCAL, ("origin", "https://other.test")),
    ],
)
def test_others_and_those_who_call_for_others_need_the_token_to_load(call):
    rights = Rights().or_local_token()
    assert "admin token" in refusal(rights.require_loader, call)
    call = replace(call, authorization=f"Bearer {rights.admin_token}")
    assert refusal(rights.require_loader, call) == ""


def test_inference_is_open_until_it_has_a_token():
    assert refusal(Rights("sesame").require_inference, "") == ""
    assert refusal(Rights("sesame", "caller").require_inference, "Bearer sesame") == ""
    assert refusal(Rights("", "caller").require_inference, "Bearer caller") == ""
    assert "needs a token" in refusal(Rights("", "caller").require_inference, "Bearer ")


def test_with_owners_and_a_local_token_an_owner_is_not_the_admin_and_loopback_is_nobody(tmp_path):
    (folder := tmp_path / "owners").mkdir()
    (folder / "ads").write_text("of-ads")
    rights = Rights(owners=OwnerTokens(folder, ("", ""))).or_local_token()
    local = {local_token.HEADER: rights.admin_token}
    assert rights.require_owner(rights.presented(local)) == ""
    both = local | {"authorization": "Bearer of-ads"}
    assert rights.require_owner(rights.presented(both)) == "ads"
    revoked = rights.presented(local | {"authorization": "Bearer revoked"})
    assert "does not know the token" in refusal(rights.require_owner, revoked)
    assert "admin token" in refusal(rights.require_loader, load("ipv4:127.0.0.1:4000"))
