import asyncio
import inspect
from contextlib import ExitStack
from threading import Thread

import pytest

from sidecar.protocols.calls.rights import Rights
from tests.support import browser
from tests.support.page_site import Site


@pytest.fixture(scope="module")
def chromium():
    """It must not outlast the module, as Playwright keeps an event loop running in this thread."""
    with browser.launched() as launched:
        yield launched


@pytest.fixture
def visit(chromium):
    """`visit(arrange)` gives a site and a tab. `site.do` runs a change on the site's own loop."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()

    def do(change, *arguments, **fields):
        async def called():
            result = change(*arguments, **fields)
            return await result if inspect.isawaitable(result) else result

        return asyncio.run_coroutine_threadsafe(called(), loop).result()

    with ExitStack() as stack:
        stack.callback(loop.call_soon_threadsafe, loop.stop)

        def visit(arrange, viewport=browser.WIDE, token="", query="", **tokens):
            site = do(Site, Rights(**tokens))
            site.do = do
            arrange(site)
            do(site.server.start_server)
            stack.callback(do, site.server.close)
            tab = stack.enter_context(browser.tab_on(chromium, site.server.port, viewport, query))
            if token:
                browser.give_token(tab, token)
            return site, tab

        yield visit
