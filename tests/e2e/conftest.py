from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.registries import Registry
from tests.support.s3 import S3Server


@pytest.fixture(scope="session", autouse=True)
def _s3_starting(request):
    """The server takes up to 20 s to start, so it does so while the earlier tests run."""
    wanted = any("s3" in item.fixturenames for item in request.session.items)
    with ExitStack() as stack, ThreadPoolExecutor(1) as thread:
        yield thread.submit(stack.enter_context, S3Server()) if wanted else None


@pytest.fixture(scope="session")
def s3(_s3_starting):
    server = _s3_starting.result()
    server.make_bucket("models")
    return server


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")).running() as registry:
        yield registry
