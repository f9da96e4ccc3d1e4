import ssl
from contextlib import suppress

import pytest
import trustme

from sidecar.base.tls import Certificates
from tests.support.certificates import issue


def shake_hands(client_context, server_context, session=None):
    """In memory. Returns the session that the client could resume."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context.wrap_bio(down, up, server_hostname="mesh.test", session=session)
    server = server_context.wrap_bio(up, down, server_side=True)
    for end in (client, server) * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    server.write(b"in")
    assert client.read() == b"in"
    return client.session


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_client_of_a_replaced_authority_cannot_resume_its_way_in(tmp_path, version):
    old = trustme.CA()
    server = Certificates(issue(old, tmp_path / "node")).for_http(True, "h2")
    files, client = issue(old, tmp_path / "client"), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.load_cert_chain(files.cert, files.key)
    client.check_hostname, client.verify_mode = False, ssl.CERT_NONE
    client.maximum_version = version
    session = shake_hands(client, server)

    issue(trustme.CA(), tmp_path / "node")
    with pytest.raises(ssl.SSLError, match=r"CERTIFICATE_VERIFY_FAILED|DID_NOT_RETURN"):
        shake_hands(client, server, session)
