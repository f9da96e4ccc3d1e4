"""A pytest plugin that does a module's slow set-up in the background, while earlier tests run.

The set-up is the module's `prepare(folder)`. It may train, download or start a server, but
it starts no sidecar. If it yields, what it has started lasts until the module's tests are over.
"""

import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest


def _prepare(module, folder, stack):
    if inspect.isgeneratorfunction(module.prepare):
        return stack.enter_context(contextmanager(module.prepare)(folder))
    return module.prepare(folder)


@pytest.fixture(scope="session", autouse=True)
def _preparing(request, tmp_path_factory):
    items = (item for item in request.session.items if "prepared" in item.fixturenames)
    with ExitStack() as session:
        stacks = {item.module: ExitStack() for item in items}
        for stack in stacks.values():
            session.push(stack)
        thread = ThreadPoolExecutor(1)
        session.callback(thread.shutdown, cancel_futures=True)
        yield {
            module: (thread.submit(_prepare, module, tmp_path_factory.mktemp("ahead"), it), it)
            for module, it in stacks.items()
        }


@pytest.fixture(scope="module")
def prepared(request, _preparing):
    """What the module's `prepare` has returned or yielded."""
    outcome, stack = _preparing[request.module]
    with stack:
        yield outcome.result()
