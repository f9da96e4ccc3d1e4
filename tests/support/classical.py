"""Real MLServers, and small models that are trained in their environment."""

import json
import shutil
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil
from tritonclient.utils import InferenceServerException

from mesh.spec import Recipe, Spec
from triton_mesh.commands.local import tools, traffic
from triton_mesh.commands.local.cluster import MLServer

_PINS = Path(__file__).with_name("classical-constraints.txt")
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


def program(workers=1, mlflow=False):
    """Each worker takes a few seconds longer to start with MLflow, so that is only on request."""
    formats = ["sklearn", "xgboost", "lightgbm", *["mlflow"] * mlflow]
    packages = ["--constraint", str(_PINS), *["mlflow[auth]"] * mlflow]
    return replace(tools.mlserver(formats, packages), workers=workers)


def train(folder, code, mlflow=False, **environment):
    """Runs Python `code` in the folder. Importing the libraries takes seconds, so do it once."""
    folder.mkdir(parents=True, exist_ok=True)
    python = program(mlflow=mlflow).home / "bin" / "python"
    variables = {"HOME": str(folder), **QUIET, **environment}
    done = subprocess.run([python, "-c", code], cwd=folder, env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return folder


class WorkerModel:
    """A model with code of its own, `worker_model.py`. Every one has modules of the same names."""

    def __init__(self, folder, name, who=""):
        self.name, self.source = name, folder / "sources" / f"{name}-{who or name}"
        self.controls = self.source.with_name(f"{self.source.name}-controls")
        for made in (self.source / "late", self.controls):
            made.mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("worker_model.py"), self.source / "models.py")
        for module in ("greeting.py", "late/words.py"):
            (self.source / module).write_text(f"WHO = {who or name!r}\n")
        extra = {"controls": str(self.controls)}
        settings = {"implementation": "models.Echo", "parameters": {"extra": extra}}
        (self.source / "model-settings.json").write_text(json.dumps(settings))

    def spec(self, **fields):
        return Spec(self.name, Recipe(str(self.source)), **fields)

    @contextmanager
    def told(self, control):
        (self.controls / control).touch()
        try:
            yield
        finally:
            (self.controls / control).unlink()

    def has_entered(self, step):
        return (self.controls / f"entered-{step}").exists()


def workers_of(node):
    children = psutil.Process(node.server.process.pid).children()
    return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


class _Started(MLServer):
    def start(self):
        if not (hasattr(self, "process") and self.process.running):
            super().start()


@contextmanager
def started(folder, workers=1, mlflow=False):
    """An empty MLServer, for `Mesh.prepare_beside`. It takes seconds to start."""
    server = _Started(program(workers, mlflow), folder)
    try:
        server.start()
        yield server
    finally:
        server.kill()


@contextmanager
def plain(folder, models, workers=1, mlflow=False):
    """An MLServer with no mesh, on a folder of models that each have a `model-settings.json`."""
    server = MLServer(program(workers, mlflow), folder)
    server.models = models
    try:
        server.start(load_at_startup=True)
        server.process.await_ready(lambda: _loaded(server))
        yield server
    finally:
        server.kill()


def _loaded(server):
    with traffic.client(server.address) as client, suppress(InferenceServerException):
        return all(
            model.state == "State.READY" for model in client.get_model_repository_index().models
        )
