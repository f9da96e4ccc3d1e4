"""A loopback TCP proxy that can hold back what a server sends, or drop everything."""

import socket
import threading
from contextlib import suppress

from sidecar.local.process import HOST, free_port


class TcpProxy:
    def __init__(self, port):
        self.port, self.upstream = free_port(), port
        self.flowing = threading.Event()
        self.flowing.set()
        self._whole = threading.Event()
        self._whole.set()
        self._listener = socket.create_server((HOST, self.port))
        self._sockets = [self._listener]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def cut(self):
        """Nothing gets through, and nothing is refused either."""
        self._whole.clear()

    def restore(self):
        self._whole.set()

    def __exit__(self, *_):
        self.flowing.set()
        self.restore()
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    far = socket.create_connection((HOST, self.upstream))
                except OSError:
                    near.close()
                    continue
                self._sockets += [near, far]
                for ends in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, holdable):
        with suppress(OSError):
            while data := source.recv(65536):
                self._whole.wait()
                if holdable:
                    self.flowing.wait()
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
