import atexit
import gc
import os
import shutil
import tempfile

from hypothesis import HealthCheck, settings

# gRPC reads these as it loads.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

# Otherwise numpy and PyTorch spin on every core, and crawl when another process wants one.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Sidecars keep their admin token there, and the tests leave the user's own alone.
os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="triton-mesh-state-")
atexit.register(shutil.rmtree, os.environ["XDG_STATE_HOME"])

# Hypothesis would fail an example for taking long, which on a busy machine any may.
settings.register_profile("untimed", deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("untimed")

pytest_plugins = ["tests.support.ahead", "tests.support.fixtures", "tests.support.side_by_side"]


def pytest_collection_finish():
    gc.freeze()  # The collector need not walk the libraries and the tests again and again.
