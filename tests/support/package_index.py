"""A package index on loopback, whose wheels the test builds."""

import base64
import hashlib
import io
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from triton_mesh.commands.local import echo


def wheel(name, version, files, needs=(), tag="py3-none-any"):
    info = f"{name}-{version}.dist-info"
    required = "".join(f"Requires-Dist: {each}\n" for each in needs)
    files = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{required}",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        **{path.replace("INFO/", f"{info}/"): text for path, text in files.items()},
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return packed.getvalue()


class PackageIndex:
    def __init__(self, login=""):
        self.files, self.asked, self.login = {}, [], login
        self.status = 0  # If set, it is the answer to everything.
        self.open = threading.Event()  # Requests wait for it.
        self.open.set()

    def add(self, name, version, files=None, needs=(), tag="py3-none-any"):
        """By default the wheel has one module, which knows its version."""
        files = {f"{name}.py": f"VERSION = {version!r}\n"} if files is None else files
        self.files[f"{name}-{version}-{tag}.whl"] = wheel(name, version, files, needs, tag)

    @contextmanager
    def running(self):
        index = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, body = index._answer(self.path, self.headers.get("Authorization", ""))
                self.send_response(status)
                self.send_header("Content-Type", "text/html")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # A client may have been killed.
        login = self.login and f"{self.login}@"
        self.url = f"http://{login}127.0.0.1:{self._server.server_port}/simple"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield self
        finally:
            self.stop()

    def stop(self):
        self.open.set()
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, path, authorization):
        self.asked.append(path)
        self.open.wait()
        if (
            self.login
            and authorization != f"Basic {base64.b64encode(self.login.encode()).decode()}"
        ):
            return 401, b""
        kind, _, name = path.strip("/").partition("/")
        if kind == "files":
            body = self.files.get(name, b"")
        else:
            body = "".join(
                f'<a href="/files/{file}#sha256={hashlib.sha256(data).hexdigest()}">{file}</a>'
                for file, data in self.files.items()
                if file.startswith(f"{name.replace('-', '_')}-")
            ).encode()
        return self.status or (200 if body else 404), body


_REPORTER = """\
import numpy as np
import triton_python_backend_utils as pb
{imports}


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        given = pb.get_input_tensor_by_name(request, "IN").as_numpy()
        who = np.array([str({says})], dtype=object)
        return pb.InferenceResponse([pb.Tensor("OUT", given), pb.Tensor("WHO", who)])
"""


def reporter(folder, requirements, imports="import shade", says="shade.VERSION"):
    """Writes a model for Triton with the echo's tensors, which answers with an expression."""
    echo.write(folder)
    (folder / "1/model.py").write_text(_REPORTER.format(imports=imports, says=says))
    if requirements is not None:
        (folder / "requirements.txt").write_text(requirements)
    return folder
