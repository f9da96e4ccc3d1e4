"""Headless Chromium, driven over its DevTools pipe: JSON messages that each end in a zero byte."""

import base64
import itertools
import json
import os
import select
import shutil
from contextlib import suppress
from subprocess import TimeoutExpired

from sidecar.local.process import HOST, Process, wait_until
from sidecar.local.tools import ToolMissing

_TIMEOUT_S = 30
_FLAGS = (
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--hide-scrollbars",
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}",
)


class Browser:
    """One tab. `complaints` gathers its uncaught errors and its breaches of the page's policy."""

    def __init__(self, folder):
        program = shutil.which("chromium")
        if program is None:
            raise ToolMissing("This test needs a browser. Put chromium on PATH.")
        folder.mkdir()
        for name in ("commands", "replies"):
            os.mkfifo(folder / name)
        self._commands = os.open(folder / "commands", os.O_RDWR)
        self._replies = os.open(folder / "replies", os.O_RDWR)
        flags = [*_FLAGS, f"--user-data-dir={folder / 'profile'}"]
        if os.geteuid() == 0:  # Chromium will not start its sandbox as root.
            flags.append("--no-sandbox")
        command = ["/bin/sh", "-c", 'exec "$@" 3<commands 4>replies', "sh", program, *flags]
        homes = {"XDG_CONFIG_HOME": str(folder), "XDG_CACHE_HOME": str(folder)}
        self._process = Process("Chromium", command, folder / "chromium.log", homes)
        self._ids, self._unread, self._tab = itertools.count(1), b"", {}
        self.complaints = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._send("Browser.close", {})
        with suppress(TimeoutExpired):
            self._process.wait(5)
        self._process.kill()
        os.close(self._commands)
        os.close(self._replies)

    def open(self, port, width=1200, height=720):
        if not self._tab:
            target = self.call("Target.createTarget", url="about:blank")
            self._tab = self.call("Target.attachToTarget", flatten=True, **target)
            self.call("Runtime.enable")
            self.call("Log.enable")
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **screen)
        self.call("Page.navigate", url=f"http://{HOST}:{port}/")

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def text(self, selector):
        """Of all the visible elements that match."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(
            f"{found}.filter(e => e.checkVisibility()).map(e => e.innerText).join('\\n')"
        )

    def await_text(self, selector, expected):
        try:
            wait_until(lambda: expected in self.text(selector), _TIMEOUT_S, every_s=0.1)
        except TimeoutError:
            shown = f"{self.text('body')}\n{self.complaints}"
            raise AssertionError(f"{selector} never had {expected!r}:\n{shown}") from None

    def click(self, selector):
        """With the mouse, so that a covered or disabled element is not pressed."""
        box = self.evaluate(
            f"{{ const element = document.querySelector({json.dumps(selector)});"
            "element.scrollIntoView({block: 'nearest'}); element.getBoundingClientRect().toJSON() }"
        )
        at = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **at)

    def type(self, selector, text):
        self.click(selector)
        self.call("Input.insertText", text=text)

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))

    def call(self, method, **parameters):
        sent = self._send(method, parameters, **self._tab)
        while (message := self._receive()).get("id") != sent:
            event = message.get("params", {})
            if "exceptionDetails" in event or event.get("entry", {}).get("source") == "security":
                self.complaints.append(event)
        assert "error" not in message, (method, message)
        return message["result"]

    def _send(self, method, parameters, **address):
        message = {"id": next(self._ids), "method": method, "params": parameters, **address}
        os.write(self._commands, json.dumps(message).encode() + b"\0")
        return message["id"]

    def _receive(self):
        while b"\0" not in self._unread:
            self._process.await_ready(
                lambda: select.select([self._replies], [], [], 0.5)[0], _TIMEOUT_S
            )
            self._unread += os.read(self._replies, 2**20)
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
