"""Runs `agent_programs.py` in an environment with pins of its own, and writes a model for it."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support import language_models
from triton_mesh.commands.local import tools

_HERE = Path(__file__).parent
_PINS = _HERE / "agent-requirements.txt"
_QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_MODE": "PRODUCTION",  # Otherwise it reads a .env file from any folder above it.
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "true",
}
# A library that still looks for another host ends the process, so the tests fail.
_ON_LOOPBACK = """
import os, runpy, sys

def check(event, arguments):
    hosts = {"socket.getaddrinfo": lambda: arguments[0], "socket.connect": lambda: arguments[1][0]}
    if event in hosts and hosts[event]() not in ("127.0.0.1", b"127.0.0.1"):
        print("A library has tried to reach", arguments, file=sys.stderr, flush=True)
        os._exit(1)

sys.addaudithook(check)
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def python():
    advice = f"The tests of agents need the packages in {_PINS}."
    return tools.python_environment("agents", ["--requirement", str(_PINS)], advice) / "bin/python"


def write_model(folder, engine=language_models.VLLM, **parameters):
    template = (_HERE / "agent_template.jinja").read_text()
    version = language_models.write(folder, engine, template=template, **parameters) / "1"
    (version / "model.py").rename(version / "language_model.py")
    shutil.copy(_HERE / "agent_model.py", version / "model.py")
    return folder


@contextmanager
def programs(folder):
    """Yields a function that runs one. The imports take seconds, and go on in the background."""
    command = [python(), "-c", _ON_LOOPBACK, _HERE / "agent_programs.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment, log = _QUIET | {"HOME": str(folder)}, folder / "agents.log"

    def run(name, url, model):
        print(json.dumps([name, url, model]), file=process.stdin, flush=True)
        result = json.loads(process.stdout.readline() or "{}") or {"error": log.read_text()}
        assert "error" not in result, result["error"]
        return result

    with (
        log.open("w") as errors,
        subprocess.Popen(command, cwd=folder, env=environment, stderr=errors, **pipes) as process,
    ):
        try:
            yield run
        finally:
            process.kill()
