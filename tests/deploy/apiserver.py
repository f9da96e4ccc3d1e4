"""A real kube-apiserver on loopback, with no controller or kubelet behind it."""

import http.client
import json
import secrets
import ssl
from contextlib import closing, contextmanager, suppress

import trustme

from tests.deploy.chart import NAMESPACE
from tests.support import provision
from tests.support.certificates import issue
from triton_mesh.commands.local.cluster import EtcdServer
from triton_mesh.commands.local.process import HOST, Process, free_port, wait_until

_OTHERS = {
    "PodMonitor": "monitoring.coreos.com",
    "PrometheusRule": "monitoring.coreos.com",
    "PeerAuthentication": "security.istio.io",
}


def collection(manifest):
    version, kind = manifest["apiVersion"], manifest["kind"].lower()
    plural = f"{kind[:-1]}ies" if kind.endswith("y") else f"{kind}s"
    scope = "" if kind == "customresourcedefinition" else f"/namespaces/{NAMESPACE}"
    return f"/{'api' if version == 'v1' else 'apis'}/{version}{scope}/{plural}"


class ApiServer:
    def __init__(self, folder):
        self.kubeconfig = folder / "kubeconfig"
        self._folder, self._port, self._token = folder, free_port(), secrets.token_hex()
        self._tls = issue(trustme.CA(), folder / "tls", HOST)

    @contextmanager
    def running(self):
        self._program = provision.program("kube-apiserver")
        self._etcd, self._process = EtcdServer(self._folder / "etcd"), None
        try:
            self._etcd.start()
            self.start()
            self._prepare()
            yield self
        finally:
            self.kill()
            self._etcd.kill()

    def start(self):
        self._process = Process("kube-apiserver", self._command(), self._folder / "log")
        self._process.await_ready(self._is_ready)

    def kill(self):
        if self._process:
            self._process.kill()

    def call(self, method, path, body=None):
        """The status, the text and the warnings."""
        trust = ssl.create_default_context(cafile=self._tls.ca)
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        with closing(http.client.HTTPSConnection(HOST, self._port, timeout=30, context=trust)) as c:
            c.request(method, path, body and json.dumps(body), headers)
            reply = c.getresponse()
            return reply.status, reply.read().decode(), reply.headers.get_all("Warning", [])

    def create(self, manifest):
        wait_until(lambda: self.call("GET", collection(manifest))[0] == 200)
        self._create(collection(manifest), manifest)

    def objections(self, manifest):
        """Errors and warnings from a server-side dry run, in which an unknown field is an error."""
        path = f"{collection(manifest)}?dryRun=All&fieldValidation=Strict"
        status, text, warnings = self.call("POST", path, manifest)
        return warnings if status == 201 else [text]

    def as_in_a_pod(self, folder):
        """Writes the token and the authority's certificate, and returns a pod's variables."""
        (folder / "token").write_text(self._token)
        (folder / "ca.crt").write_bytes(self._tls.ca.read_bytes())
        return {"KUBERNETES_SERVICE_HOST": HOST, "KUBERNETES_SERVICE_PORT": str(self._port)}

    def _command(self):
        (tokens := self._folder / "tokens.csv").write_text(f"{self._token},me,me,system:masters\n")
        return [
            self._program,
            f"--etcd-servers={self._etcd.url}",
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            f"--secure-port={self._port}",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={self._tls.cert}",
            f"--tls-private-key-file={self._tls.key}",
            f"--token-auth-file={tokens}",
            f"--service-account-key-file={self._tls.key}",
            f"--service-account-signing-key-file={self._tls.key}",
            f"--service-account-issuer=https://{HOST}:{self._port}",
            "--service-cluster-ip-range=10.96.0.0/24",
        ]

    def _is_ready(self):
        with suppress(OSError):
            return self.call("GET", "/readyz")[0] == 200

    def _prepare(self):
        strictest = {"pod-security.kubernetes.io/warn": "restricted"}
        self._create("/api/v1/namespaces", {"metadata": {"name": NAMESPACE, "labels": strictest}})
        for kind, group in _OTHERS.items():
            self._define(kind, group)
        cluster = {
            "server": f"https://{HOST}:{self._port}",
            "certificate-authority": str(self._tls.ca),
        }
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def _define(self, kind, group):
        """Stands in for a type of the Prometheus operator's or Istio's, and takes any spec."""
        plural = f"{kind.lower()}s"
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1", "served": True, "storage": True}
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{**version, "schema": {"openAPIV3Schema": schema}}],
        }
        self._create(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
            {"metadata": {"name": f"{plural}.{group}"}, "spec": spec},
        )
        wait_until(lambda: self.call("GET", f"/apis/{group}/v1/{plural}")[0] == 200)

    def _create(self, path, body):
        status, text, _ = self.call("POST", path, body)
        assert status == 201, text
