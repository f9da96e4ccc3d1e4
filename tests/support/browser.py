"""The system's Chromium, driven by Playwright."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.provision import program
from triton_mesh.commands.local.process import HOST

WIDE, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 844}
_NAMES = f"MAP *.test {HOST}, MAP * ~NOTFOUND, EXCLUDE {HOST}"
_FLAGS = ("--disable-gpu", f"--host-resolver-rules={_NAMES}")

expect.set_options(timeout=30_000)


@contextmanager
def launched():
    """Names under `.test` lead to loopback, as a site's own DNS could make them."""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program("chromium"), args=_FLAGS) as browser,
    ):
        yield browser


def give_token(tab, token):
    tab.locator("#token").fill(token)
    tab.locator("#token-submit").click()


@contextmanager
def tab_on(browser, port, viewport=WIDE, query=""):
    """A tab on the status page. An uncaught error or a breach of its policy fails the test."""
    complaints = []

    def note(message):
        if "Content Security Policy" in message.text or "TrustedHTML" in message.text:
            complaints.append(message.text)

    with browser.new_page(viewport=viewport, has_touch=viewport is PHONE) as tab:
        tab.on("pageerror", lambda error: complaints.append(error))
        tab.on("console", note)
        tab.goto(f"http://{HOST}:{port}/{query}")
        yield tab
    assert complaints == []


@contextmanager
def opened(port):
    with launched() as browser, tab_on(browser, port) as tab:
        yield tab
