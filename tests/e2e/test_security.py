"""A mesh with mutual TLS, both tokens and a fence around its sources."""

import http.client
import socket
import ssl
from contextlib import closing
from dataclasses import replace

import grpc
import pytest
import trustme
from tritonclient.grpc import service_pb2, service_pb2_grpc

from mesh.spec import Recipe, RetryPolicy
from sidecar.base import channels
from sidecar.base.tls import Certificates
from sidecar.protocols.pb import admin_pb2
from tests.support.certificates import issue
from tests.support.harness import cli
from tests.support.stateful import outputs, request
from triton_mesh import Mesh
from triton_mesh.commands.local.process import HOST, free_port, wait_until

NAME = "mesh.test"
READ_ONLY = {
    "Export",
    "GetStatus",
    "WatchStatus",
    "WatchModels",
    "ListNodes",
    "ListOwners",
    "ListEvents",
    "Explain",
}
ADMIN = admin_pb2.DESCRIPTOR.services_by_name["Admin"]
CHANGING = [f"/{ADMIN.full_name}/{m.name}" for m in ADMIN.methods if m.name not in READ_ONLY] + [
    f"/inference.GRPCInferenceService/RepositoryModel{verb}" for verb in ("Load", "Unload")
]


class Secured:
    def __init__(self, mesh):
        self.mesh, self.authority = mesh, trustme.CA()
        self.files = issue(self.authority, mesh.folder / "node-certificates")
        self.client = replace(issue(self.authority, mesh.folder / "client"), server_name=NAME)
        flags = [f"--tls-{part}={getattr(self.files, part)}" for part in ("ca", "cert", "key")]
        flags += ["--tls-client-auth", f"--tls-server-name={NAME}"]
        flags += ["--admin-token=admin", "--inference-token=caller"]
        flags += [f"--allow-source={mesh.folder / 'sources'}"]
        self.rest_port = free_port()
        self.entry = mesh.add(*flags, "--memory=1Ki", f"--rest-listen={HOST}:{self.rest_port}")
        self.holder = mesh.add(*flags)

    def settle(self, spec):
        with Mesh(self.entry.address, token="admin", tls=self.client) as admin:
            admin.store([spec])
            wait_until(lambda: admin.reports(spec.name)[0].state in ("ready", "failed"))
            return admin.reports(spec.name)[0]

    def channel(self, files=None):
        return channels.connect_blocking(self.entry.address, Certificates(files or self.client))

    def infer(self, token="caller", files=None):
        with self.channel(files) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            return outputs(stub.ModelInfer(request("m", 3), metadata=bearer(token), timeout=30))

    def context(self):
        context = ssl.create_default_context(cafile=self.client.ca)
        context.load_cert_chain(self.client.cert, self.client.key)
        context.set_alpn_protocols(["h2", "http/1.1"])
        return context

    def rest(self, method, path, token):
        with closing(http.client.HTTPConnection(HOST, self.rest_port, timeout=30)) as connection:
            connection.connect()
            connection.sock = self.context().wrap_socket(connection.sock, server_hostname=NAME)
            connection.request(method, path, headers=dict(bearer(token)))
            return connection.getresponse().status


def bearer(token):
    return [("authorization", f"Bearer {token}")] if token else []


def code_of(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    return raised.value.code().name


@pytest.fixture(scope="module")
def secured(launch_shared):
    secured = Secured(launch_shared(0))
    assert secured.settle(secured.mesh.controlled("m").spec()).state == "ready"
    return secured


def test_inference_crosses_peers_with_a_token_and_a_certificate(secured):
    assert secured.infer("caller") == secured.infer("admin") == (3, f"{secured.holder.name} v1")
    with secured.channel() as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        [reply] = stub.ModelStreamInfer(iter([request("m", 4)]), metadata=bearer("caller"))
        assert outputs(reply.infer_response)[0] == 4
        assert stub.ServerLive(service_pb2.ServerLiveRequest()).live
        assert code_of(list, stub.ModelStreamInfer(iter([]))) == "UNAUTHENTICATED"
        assert code_of(channel.unary_unary(f"/{ADMIN.full_name}/Export"), b"") == "UNAUTHENTICATED"
    assert code_of(secured.infer, "") == code_of(secured.infer, "guess") == "UNAUTHENTICATED"
    assert secured.rest("GET", "/v2/models/m", "caller") == 200
    assert secured.rest("GET", "/v2/models/m", "") == 401


@pytest.mark.parametrize("method", CHANGING)
def test_every_changing_call_needs_the_admin_token_and_a_certificate(secured, method, tmp_path):
    def call(channel, token):
        with channel:
            return list(channel.unary_stream(method)(b"", metadata=bearer(token), timeout=30))

    assert code_of(call, secured.channel(), "caller") == "PERMISSION_DENIED"
    for token in ("", "guess"):
        assert code_of(call, secured.channel(), token) in ("PERMISSION_DENIED", "UNAUTHENTICATED")
    foreign = issue(trustme.CA(), tmp_path)
    for channel in (
        grpc.insecure_channel(secured.entry.address),
        secured.channel(replace(secured.client, cert=None, key=None)),
        secured.channel(replace(secured.client, cert=foreign.cert, key=foreign.key)),
    ):
        assert code_of(call, channel, "admin") == "UNAVAILABLE"


def test_rest_and_the_cli_need_the_same(secured):
    assert secured.rest("POST", "/v2/repository/models/m/unload", "caller") == 403
    assert secured.rest("POST", "/v2/repository/models/m/load", "admin") == 200
    files = secured.client
    env = {"SERVER": secured.entry.address, "TLS_SERVER_NAME": NAME, "INFERENCE_TOKEN": "caller"}
    env |= {"TLS_CA": files.ca, "TLS_CERT": files.cert, "TLS_KEY": files.key}
    env = {f"TRITON_MESH_{name}": str(value) for name, value in env.items()}
    assert "ready" in cli("status", env=env).stdout
    assert "admin token" in cli("delete", "m", env=env).stderr


def test_models_come_only_from_the_allowed_prefixes(secured):
    folder, controlled = secured.mesh.folder, secured.mesh.controlled("stray")
    outside = controlled.write(at=folder / "sources-but-not-ours" / "stray")
    (folder / "sources" / "link").symlink_to(outside)
    spec = controlled.spec(retry=RetryPolicy(attempts=1))
    for recipe in (
        Recipe(str(outside)),
        Recipe(str(folder / "sources" / "link")),
        Recipe(f"{folder}/sources/../sources-but-not-ours/stray"),
        Recipe(str(controlled.write(at=folder / "sources")), helpers=("sources-but-not-ours",)),
    ):
        assert "--allow-source" in secured.settle(replace(spec, recipe=recipe)).reason
    assert controlled.journal("loads") == []


def test_renewed_certificates_are_used_without_a_restart(secured):
    def presented(port):
        plain = socket.create_connection((HOST, port))
        with secured.context().wrap_socket(plain, server_hostname=NAME) as connection:
            return connection.getpeercert(binary_form=True)

    ports = (secured.entry.port, secured.rest_port)
    [old] = set(map(presented, ports))
    secured.files.key.write_text("half of a renewal")
    assert set(map(presented, ports)) == {old}

    authority = trustme.CA()  # A new authority too, so that the old certificates are of no use.
    for folder in (secured.files.ca.parent, secured.client.ca.parent):
        issue(authority, folder)
    assert set(map(presented, ports)) == {ssl.PEM_cert_to_DER_cert(secured.files.cert.read_text())}
    secured.holder.sidecar.kill()
    secured.holder.start_sidecar()
    assert secured.infer()[0] == 3
