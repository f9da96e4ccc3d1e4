"""A real OCI registry and a real MLflow server, on loopback and with a password."""

import hashlib
import json
from contextlib import contextmanager, suppress
from urllib.parse import quote

import requests

from tests.support import classical
from tests.support.provision import program
from triton_mesh.commands.local.process import HOST, Process, free_port, listening

USER, PASSWORD = "puller", "correct-horse-battery"
_BCRYPTED = "$2b$04$IpmO2Jy.q2yGfXRxg7xSLu3ShXdZrG.Y3FWKUIlizYdj1pHR3.e7e"  # Of that password.
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
IMAGE_CONFIG = "application/vnd.oci.image.config.v1+json"


class _Server:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.address = f"{HOST}:{self.port}"
        self.url = f"http://{self.address}"
        self._session = requests.Session()
        self._session.auth, self._session.trust_env = (USER, PASSWORD), False
        folder.mkdir(parents=True, exist_ok=True)

    def _call(self, method, address, **options):
        reply = self._session.request(method, address, timeout=60, **options)
        assert reply.ok, reply.text
        return reply

    @contextmanager
    def _running(self, name, command, environment):
        self.process = Process(name, command, self.folder / f"{self.port}.log", environment)
        try:
            yield self
        finally:
            self._session.close()
            self.process.kill()


class Registry(_Server):
    """Debian's docker-registry. Two of them in one folder hold the same artifacts."""

    @contextmanager
    def running(self, auth=None, **http):
        (logins := self.folder / "htpasswd").write_text(f"{USER}:{_BCRYPTED}\n")
        settings = {
            "version": "0.1",
            "storage": {
                "filesystem": {"rootdirectory": str(self.folder)},
                "delete": {"enabled": True},
            },
            "http": {"addr": self.address, **http},
            "auth": auth or {"htpasswd": {"realm": "models", "path": str(logins)}},
        }
        (config := self.folder / f"{self.port}.yaml").write_text(json.dumps(settings))
        command = [program("docker-registry"), "serve", str(config)]
        with self._running("docker-registry", command, {}):
            self.process.await_ready(lambda: listening(self.port))
            yield self

    def key(self):
        return {"type": "oci", "url": self.url, "username": USER, "password": PASSWORD}

    def source(self, reference):
        return f"oci://{self.address}/{reference}"

    def push(self, reference, layers, config="application/vnd.cncf.model.config.v1+json"):
        """Each layer is its type, content and annotations. Returns the manifest's descriptor."""
        name = reference.partition(":")[0]
        blobs = [
            self._blob(name, kind, data) | {"annotations": notes} for kind, data, notes in layers
        ]
        config = self._blob(name, config, b'{"rootfs": {"type": "layers"}}')
        return self.put(reference, {"mediaType": MANIFEST, "config": config, "layers": blobs})

    def put(self, reference, manifest):
        name, _, tag = reference.partition(":")
        body, kind = json.dumps({"schemaVersion": 2, **manifest}).encode(), manifest["mediaType"]
        address = f"{self.url}/v2/{name}/manifests/{tag or 'latest'}"
        self._call("PUT", address, data=body, headers={"Content-Type": kind})
        return _descriptor(kind, body)

    def delete(self, name, digest):
        self._call("DELETE", f"{self.url}/v2/{name}/manifests/{digest}")

    def stored(self, digest):
        """Returns the file in which the registry keeps a layer or a manifest."""
        sha256 = digest.removeprefix("sha256:")
        return self.folder / "docker/registry/v2/blobs/sha256" / sha256[:2] / sha256 / "data"

    def _blob(self, name, kind, data):
        described = _descriptor(kind, data)
        place = self._call("POST", f"{self.url}/v2/{name}/blobs/uploads/").headers["Location"]
        self._call("PUT", place, params={"digest": described["digest"]}, data=data)
        return described


def raw_layers(files):
    kind = "application/vnd.cncf.model.weight.v1.raw"
    return [(kind, data, {"org.cncf.model.filepath": name}) for name, data in files.items()]


def _descriptor(kind, data):
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    return {"mediaType": kind, "digest": digest, "size": len(data)}


class Mlflow(_Server):
    """`mlflow server` with its basic-auth app. It takes several seconds to start, so share one."""

    def running(self):
        """The server is only starting, until `await_ready` returns."""
        (settings := self.folder / "auth.ini").write_text(
            f"[mlflow]\ndefault_permission = READ\ndatabase_uri = sqlite:///{self.folder}/auth.db\n"
            f"admin_username = {USER}\nadmin_password = {PASSWORD}\nauth_cache_ttl_seconds = 600\n"
        )
        programs = classical.program(mlflow=True).home / "bin"
        command = [str(programs / "mlflow"), "server", "--app-name=basic-auth", "--workers=1"]
        command += [f"--host={HOST}", f"--port={self.port}"]
        command += [f"--backend-store-uri=sqlite:///{self.folder}/mlflow.db"]
        environment = {
            "HOME": str(self.folder),
            "MLFLOW_ALLOWED_HOST_ADDRESSED_ARTIFACT_SCHEMES": "http",  # Earlier servers allow it.
            "MLFLOW_AUTH_CONFIG_PATH": str(settings),
            "MLFLOW_FLASK_SERVER_SECRET_KEY": "for-tests",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            **classical.QUIET,
        }
        return self._running("MLflow", command, environment)

    def await_ready(self):
        def is_ready():
            with suppress(requests.ConnectionError):
                return self._session.get(f"{self.url}/health", timeout=60).ok

        self.process.await_ready(is_ready, 180)

    def key(self):
        return {"type": "mlflow", "url": self.url, "username": USER, "password": PASSWORD}

    def ask(self, route, method="POST", **fields):
        return self._call(method, f"{self.url}/api/2.0/mlflow/{route}", json=fields).json()

    def upload(self, place, files):
        top = f"{self.url}/api/2.0/mlflow-artifacts/artifacts"
        for name, data in files.items():
            path = quote(f"{place.removeprefix('mlflow-artifacts:')}/{name}")
            self._call("PUT", top + path, data=data)

    def log(self, files, **fields):
        """Makes a logged model, as MLflow 3's `log_model` does, and returns its description."""
        fields = {"experiment_id": "0", "name": "model", **fields}
        info = self.ask("logged-models", **fields)["model"]["info"]
        self.upload(info["artifact_uri"], files)
        return info

    def register(self, name, source, alias="", **fields):
        """Returns the number of the new version."""
        self._session.post(
            f"{self.url}/api/2.0/mlflow/registered-models/create", json={"name": name}
        )
        made = self.ask("model-versions/create", name=name, source=source, **fields)
        version = made["model_version"]["version"]
        if alias:
            self.ask("registered-models/alias", name=name, alias=alias, version=version)
        return version
