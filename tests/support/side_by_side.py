"""A pytest plugin that runs tests at the same time, in threads, on the one cluster that is up.

It is for tests that mostly wait, and knows two kinds:

- Tests that use `take` run last, a few at a time, each on nodes of its own in the `Pool`.
- A module's tests that are marked `side_by_side` run all at once, on the module's nodes.

Such a test may use parameters, `tmp_path`, and fixtures that outlast it. Each is reported under
its own name, but its duration is only how long pytest had still to wait for it.
"""

import inspect
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

import pytest

_AT_ONCE_IN_THE_POOL = 6
_OUTCOME = pytest.StashKey[Future]()


def pytest_configure(config):
    config.addinivalue_line("markers", "side_by_side: runs at once with its module's other ones")
    # pytest sets and deletes a variable for each test, which breaks a thread that is copying the
    # environment for a new process.
    pytest.MonkeyPatch().setattr("_pytest.runner._update_current_test_var", lambda *_: None)


def _group(item):
    if "take" in item.fixturenames:
        return item.session
    return item.parent if item.get_closest_marker("side_by_side") else None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Keep each group together, and start no cluster while a module's or the pool's is up.

    The modules that prepare something come late, which gives them the time for it.
    """
    places, firsts = {}, {}
    preparing = {item.module for item in items if "prepared" in item.fixturenames}
    for number, item in enumerate(items):
        phase = ("take" in item.fixturenames) - ("launch" in item.fixturenames)
        is_late = phase < 1 and item.module in preparing
        places[item] = phase, is_late, firsts.setdefault(_group(item) or item, number)
    items.sort(key=places.get)


@pytest.fixture(autouse=True)
def _start_the_group(request, tmp_path_factory):
    """The first test of a group starts them all."""
    group = _group(request.node)
    if group is None or _OUTCOME in request.node.stash:
        return

    def argument(item, name, folder):
        given = {"tmp_path": folder, **(item.callspec.params if hasattr(item, "callspec") else {})}
        return given[name] if name in given else request.getfixturevalue(name)

    items = [item for item in request.session.items if _group(item) is group]
    threads = ThreadPoolExecutor(_AT_ONCE_IN_THE_POOL if group is request.session else len(items))
    group.addfinalizer(lambda: threads.shutdown(wait=False, cancel_futures=True))
    for item in items:
        folder = tmp_path_factory.mktemp(item.originalname[:30])
        names = inspect.signature(item.obj).parameters
        arguments = {name: argument(item, name, folder) for name in names}
        item.stash[_OUTCOME] = threads.submit(_run, item, arguments, folder)


def _run(item, arguments, folder):
    with ExitStack() as stack:
        if pool := arguments.get("take"):
            arguments["take"] = stack.enter_context(pool.lend(folder))
        item.obj(**arguments)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if _OUTCOME not in pyfuncitem.stash:
        return None
    pyfuncitem.stash[_OUTCOME].result()
    return True
