"""What the worst bodies cost a node: python -m benchmarks.worst_bodies [--sizes 1 10 100]

Each HTTP route that takes a POST gets the bodies that are hardest for it, while a bystander calls
another model on the same node. The sidecar runs under a cap on its memory, set by prlimit(2). The
exit status is 1 if the bystander waits 200 ms, the node's lease lapses, or the sidecar grows by
more than ten times a body. A compressed body counts at its decompressed size.
"""

import argparse
import gzip
import http.client
import math
import re
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.common import report
from mesh.spec import Recipe, Spec
from tests.support import language_models
from tests.support.harness import Mesh, etcd_call
from triton_mesh.commands.local import echo
from triton_mesh.commands.local.cluster import LocalNode
from triton_mesh.commands.local.process import HOST, free_port

MB = 10**6
_MOST_WAIT_S = 0.2
_MOST_GROWTH = 10
_CAP_BYTES = 2 * 2**30  # Of address space, beyond what the sidecar has when it is idle.
_SINK_CONFIG = """\
backend: "python"
input [
  { name: "INT64", data_type: TYPE_INT64, dims: [-1], optional: true },
  { name: "FP32", data_type: TYPE_FP32, dims: [-1], optional: true },
  { name: "BYTES", data_type: TYPE_STRING, dims: [-1], optional: true }
]
output [{ name: "OUT", data_type: TYPE_INT64, dims: [1] }]
instance_group [{ kind: KIND_CPU }]
"""
_SINK_MODEL = """\
import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("OUT", np.zeros(1, np.int64))]) for _ in requests]
"""
# The usual sidecar, but a signal makes it give freed memory back, as it otherwise does every 10 s.
# Without that, one body would reuse the memory of the last, and seem to cost nothing.
_SIDECAR = """\
import ctypes, gc, runpy, signal
signal.signal(signal.SIGUSR2, lambda *_: (gc.collect(), ctypes.CDLL(None).malloc_trim(0)))
runpy.run_module("sidecar", run_name="__main__")
"""
_CLEF = "\U0001d11e"  # One such character makes Python keep a string in four bytes for each.

Body = Callable[[int], bytes]


@dataclass(frozen=True)
class Case:
    path: str
    title: str
    body: Body
    headers: dict[str, str] = field(default_factory=dict)
    on_probes_port: bool = False
    is_sound: bool = False  # If so, it must be served, unless it is past --max-message-size.


def _filled(template: str, unit: str) -> Body:
    """The template with as many units as fit in place of `…`, and one more than that for `#`."""

    def body(size_bytes: int) -> bytes:
        count = size_bytes // len(unit.encode())
        before, after = template.replace("#", str(count + 1)).encode().split("…".encode())
        return b"".join((before, unit.encode() * count, after))

    return body


def _keys(template: str) -> Body:
    def body(size_bytes: int) -> bytes:
        block = b"".join(b'"@%03x":0,' % number for number in range(4096))
        blocks = (block.replace(b"@", b"%03x" % n) for n in range(size_bytes // (11 * 4096)))
        return template.encode().replace("…".encode(), b"".join(blocks))

    return body


def _tensor(datatype: str, unit: str, last: str = "", shape: str = "#") -> Body:
    fields = f'"name":"{datatype}","datatype":"{datatype}","shape":[{shape}]'
    return _filled(f'{{"inputs":[{{{fields},"data":[…{last or unit[:-1]}]}}]}}', unit)


def _one_string(before: str, unit: str, after: str) -> Body:
    return _filled(f'{before}"{_CLEF}…"{after}', unit)


def _gzipped(body: Body) -> Body:
    return lambda size_bytes: gzip.compress(body(size_bytes), 1)


def _in_tiny_chunks(size_bytes: int) -> bytes:
    return b"1\r\n \r\n" * (size_bytes // 6) + b"0\r\n\r\n"


_GZIP, _CHUNKED = {"Content-Encoding": "gzip"}, {"Transfer-Encoding": "chunked"}
_NESTED, _SPACES = _filled('{"a":…', "["), _filled("{…}", " ")
_OBJECTS = _filled('{"a":[…{}]}', "{},")


def _of_infer() -> Iterator[Case]:
    path = "/v2/models/sink/infer"
    string = '{"inputs":[{"name":"BYTES","datatype":"BYTES","shape":[1],"data":['
    for title, body in {
        "zeros, as INT64": _tensor("INT64", "0,"),
        "rows of one number": _tensor("FP32", "[0.25],"),
        "NaN": _tensor("FP32", "NaN,"),
        "short strings": _tensor("BYTES", '"abcdef",'),
        "one string": _one_string(string, "a", "]}]}"),
        "one string of escapes": _one_string(string, "\\u00e9", "]}]}"),
    }.items():
        yield Case(path, title, body, is_sound=True)
    for title, body in {
        "one number": _tensor("FP32", "1", ".0", shape="1"),
        "objects for data": _tensor("FP32", "{},"),
        "dimensions": _filled('{"inputs":[{"shape":[…1]}]}', "1,"),
        "outputs": _filled('{"inputs":[],"outputs":[…{}]}', '{"name":"OUT"},'),
        "parameters": _keys('{"inputs":[],"parameters":{…"a":0}}'),
        "one parameter": _one_string('{"inputs":[],"parameters":{"a":', "a", "}}"),
        "one id": _one_string('{"inputs":[],"id":', "a", "}"),
        "nesting": _NESTED,
        "white space": _SPACES,
    }.items():
        yield Case(path, title, body)
    yield Case(path, "gzip", _gzipped(_SPACES), _GZIP)
    yield Case(path, "chunks of one byte", _in_tiny_chunks, _CHUNKED)
    raw = {"Inference-Header-Content-Length": "0"}
    yield Case("/v2/models/echo/infer", "binary, sent back", bytes, raw, is_sound=True)


def _of_generate() -> Iterator[Case]:
    path = "/v2/models/sink/generate"
    yield Case(path, "zeros, as INT64", _filled('{"INT64":[…0]}', "0,"), is_sound=True)
    yield Case(path, "keys", _keys('{…"a":0}'))
    yield Case(path, "nesting", _NESTED)
    yield Case(f"{path}_stream", "one string", _one_string('{"BYTES":', "a", "}"), is_sound=True)
    yield Case(f"{path}_stream", "objects", _OBJECTS)


def _of_openai() -> Iterator[Case]:
    chat, text, embed = (
        f"/v1/{name}" for name in ("chat/completions", "completions", "embeddings")
    )
    start = '{"model":"llm","max_tokens":1,'
    message = '{"role":"user","content":"a"}'
    one_message = start + '"messages":[{"role":"user","content":'
    yield Case(chat, "numbers for messages", _filled(start + '"messages":[…0]}', "0,"))
    yield Case(chat, "messages", _filled(f'{start}"messages":[…{message}]}}', message + ","))
    yield Case(chat, "one message", _one_string(one_message, "a", "}]}"))
    yield Case(chat, "keys", _keys(start + '…"a":0}'))
    yield Case(chat, "nesting", _NESTED)
    yield Case(text, "prompts", _filled(start + '"prompt":[…"a"]}', '"a",'))
    yield Case(text, "one prompt", _one_string(start + '"prompt":', "a", "}"))
    many = start + '"n":128,'
    yield Case(text, "128 choices", _one_string(many + '"prompt":', "a", "}"))
    yield Case(text, "one stop word", _one_string(start + '"prompt":"a","stop":', "a", "}"))
    responses, given = "/v1/responses", '{"model":"llm","max_output_tokens":1,"stream":true,'
    thought = '{"type":"reasoning","summary":[{"text":"%s"}]}' % ("a" * 1000)
    yield Case(responses, "items", _filled(f'{given}"input":[…{message}]}}', thought + ","))
    yield Case(responses, "one input", _one_string(given + '"input":', "a", "}"))
    given += '"input":"a",'
    yield Case(responses, "metadata", _one_string(given + '"metadata":{"a":', "a", "}}"))
    yield Case(responses, "instructions", _one_string(given + '"instructions":', "a", "}"))
    yield Case(embed, "inputs", _filled('{"model":"llm","input":[…"a"]}', '"a",'))
    yield Case(embed, "tokens", _filled('{"model":"llm","input":[…0]}', "999,"))
    yield Case(embed, "one input", _one_string('{"model":"llm","input":', "a", "}"))


def _of_the_others() -> Iterator[Case]:
    model = "/v2/repository/models/absent"
    yield Case("/v2/repository/index", "objects", _OBJECTS)
    yield Case(f"{model}/load", "one file", _filled('{"parameters":{"file:a":"…"}}', "AAAA"))
    yield Case(f"{model}/unload", "keys", _keys('{"parameters":{…"a":0}}'))
    for path in (  # These read no body.
        "/v2/logging",
        "/v2/trace/setting",
        "/v2/systemsharedmemory/region/r/register",
        "/v2/cudasharedmemory/unregister",
        "/v1/other",
    ):
        yield Case(path, "objects", _OBJECTS)
    yield Case("/page/retry", "gzip", _gzipped(_SPACES), _GZIP, on_probes_port=True)


CASES = (*_of_infer(), *_of_generate(), *_of_openai(), *_of_the_others())


@dataclass(frozen=True)
class Outcome:
    status: str
    took_s: float
    waited_s: float
    growth: float  # In bodies.
    lease_held: bool
    is_answered: bool

    @property
    def missed(self) -> bool:
        within = self.waited_s < _MOST_WAIT_S and self.growth <= _MOST_GROWTH
        return not (within and self.lease_held and self.is_answered)


def _send(case: Case, port: int, body: bytes) -> str:
    with closing(http.client.HTTPConnection(HOST, port, timeout=60)) as connection:
        try:
            connection.request("POST", case.path, body, case.headers)
            reply = connection.getresponse()
            while reply.read(MB):
                pass
        except OSError as error:
            return type(error).__name__
        return str(reply.status)


def _memory_bytes(node: LocalNode, name: str) -> int:
    status = Path(f"/proc/{node.sidecar.pid}/status").read_text()
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", status)[0])


def _leases(mesh: Mesh) -> str:
    return str(etcd_call(mesh.etcd, "lease/leases", {})["leases"])


def _measure(mesh: Mesh, rest_port: int, case: Case, size_bytes: int) -> Outcome:
    [node], body, leases = mesh.nodes, case.body(size_bytes), _leases(mesh)
    psutil.Process(node.sidecar.pid).send_signal(signal.SIGUSR2)
    node.get("/live")
    with mesh.traffic("bystander") as bystander:
        bystander.await_more(2)
        Path(f"/proc/{node.sidecar.pid}/clear_refs").write_text("5")  # Resets the peak.
        before_bytes = _memory_bytes(node, "VmRSS")
        started = time.monotonic()
        status = _send(case, node.http_port if case.on_probes_port else rest_port, body)
        took_s = time.monotonic() - started
        bystander.await_more(2)
    growth = (_memory_bytes(node, "VmHWM") - before_bytes) / size_bytes
    waited_s = math.inf if bystander.failures else bystander.longest_wait_s
    is_answered = status in ("200", "413") if case.is_sound else status.isdigit()
    return Outcome(status, took_s, waited_s, growth, _leases(mesh) == leases, is_answered)


def _deploy(mesh: Mesh) -> None:
    sink = mesh.folder / "sink"
    (sink / "1").mkdir(parents=True)
    (sink / "config.pbtxt").write_text(_SINK_CONFIG)
    (sink / "1" / "model.py").write_text(_SINK_MODEL)
    echoes = echo.write(mesh.folder / "echo")
    llm = language_models.write(mesh.folder / "llm", context=10**9)
    sources = {"sink": sink, "echo": echoes, "bystander": echoes, "llm": llm}
    mesh.deploy(*(Spec(name, Recipe(str(source))) for name, source in sources.items()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 10, 100], metavar="MB")
    parser.add_argument("--only", default="", metavar="REGEX", help="of a route and its body")
    options = parser.parse_args()
    cases = [case for case in CASES if re.search(options.only, f"{case.path} {case.title}")]
    outcomes: dict[tuple[int, int], Outcome] = {}
    port = free_port()
    flags = [f"--rest-listen={HOST}:{port}"]
    with tempfile.TemporaryDirectory() as folder, Mesh(Path(folder), flags) as mesh:
        mesh.etcd.start()
        node = mesh.prepare()
        node.program = (sys.executable, "-c", _SIDECAR)
        node.start()
        _deploy(mesh)
        for case in cases:  # Threads and workers start on first use, whatever the body.
            _send(case, node.http_port if case.on_probes_port else port, case.body(20_000))
        cap_bytes = _memory_bytes(node, "VmSize") + _CAP_BYTES
        psutil.Process(node.sidecar.pid).rlimit(resource.RLIMIT_AS, (cap_bytes, cap_bytes))
        for size_mb in options.sizes:
            for number, case in enumerate(cases):
                if node.sidecar.running:
                    outcome = outcomes[number, size_mb] = _measure(mesh, port, case, size_mb * MB)
                    print(*_row(case, size_mb, outcome), sep=" | ", file=sys.stderr)
        survived = node.sidecar.running and "MemoryError" not in node.sidecar.log.read_text()
    rows = [("route", "body", "MB", "status", "s", "bystander, ms", "growth", "lease", "")]
    rows += [_row(cases[n], size_mb, outcome) for (n, size_mb), outcome in sorted(outcomes.items())]
    report(rows)
    missed = sum(outcome.missed for outcome in outcomes.values())
    verdict = "kept to" if survived else "hit"
    print(f"{missed} of {len(outcomes)} missed. The sidecar {verdict} its cap.")
    return int(bool(missed) or not survived)


def _row(case: Case, size_mb: int, outcome: Outcome) -> tuple[str, ...]:
    return (
        case.path,
        case.title,
        str(size_mb),
        outcome.status,
        f"{outcome.took_s:.2f}",
        f"{outcome.waited_s * 1e3:.0f}",
        f"{outcome.growth:.1f}×",
        "held" if outcome.lease_held else "lapsed",
        "MISSED" if outcome.missed else "",
    )


if __name__ == "__main__":
    raise SystemExit(main())
