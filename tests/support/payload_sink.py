"""An HTTP server on loopback that keeps the CloudEvents that it is sent."""

import json
import threading
from contextlib import contextmanager, suppress
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from triton_mesh.commands.local.process import HOST, wait_until


class Event(NamedTuple):
    path: str
    headers: Message
    body: bytes

    @property
    def kind(self):
        return self.headers["Ce-Type"].removeprefix("org.kubeflow.serving.inference.")

    @property
    def json(self):
        return json.loads(self.body)


class PayloadSink(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__((HOST, 0), _Handler)
        self.events, self.status, self.gate = [], 200, threading.Event()
        self.gate.set()  # While it is clear, an event is kept and gets no answer.
        self.address = f"{HOST}:{self.server_port}"

    @contextmanager
    def running(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield self
        finally:
            self.gate.set()
            self.shutdown()
            self.server_close()

    def of(self, model):
        return [each for each in self.events if each.headers["Ce-Inferenceservicename"] == model]

    def await_events(self, model, count):
        wait_until(lambda: len(self.of(model)) >= count)
        return self.of(model)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.events.append(Event(self.path, self.headers, body))
        self.server.gate.wait()
        with suppress(ConnectionError):
            self.send_response(self.server.status)
            self.send_header("Content-Length", "0")
            self.end_headers()

    def log_message(self, *_):
        pass
