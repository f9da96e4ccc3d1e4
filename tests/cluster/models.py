"""The models of `stateful_model.py` for pods. Each answers with its pod's name and its label.
There is a scikit-learn model too."""

from tests.support import stateful

_IN_A_POD = """
import os


class TritonPythonModel(TritonPythonModel):
    def initialize(self, args):
        time.sleep(float(Path({load_time!r}).read_text()))
        super().initialize(args)
        self.who = Path("/etc/hostname").read_text().strip() + self.who
        self.weights = b"x" * {weights_bytes}

    def snoop(self, request):
        \"\"\"Says which of the sidecar's files in /proc it could read, and prints a variable.\"\"\"
        print("printed with", os.environ.get("GREETING"), flush=True)
        lines = Path("/proc").glob("[0-9]*/cmdline")
        [sidecar] = [each.parent for each in lines if b"--node-id" in read(each)]
        names = "cmdline", "environ", "root/etc/passwd"
        return self.reply(given(request), " ".join(n for n in names if read(sidecar / n)))


def read(path):
    try:
        return path.read_bytes()
    except OSError:
        return b""
"""

_TRAIN = """
import joblib, sys
from sklearn.linear_model import LinearRegression
for version in (1, 2):
    model = LinearRegression().fit([[0], [1]], [[0, version], [1, version]])
    joblib.dump(model, f"{sys.argv[1]}/v{version}.joblib")
"""


def write(release, name, act="echo", label="v1", weights_bytes=0):
    """Returns its entry for a model file."""
    folder = stateful.write(release.folder / "sources" / label / name, act, label)
    set_load_time(release, name, 0)
    with (folder / "1" / "model.py").open("a") as code:
        load_time = str(release.folder / f"{name}.seconds")
        code.write(_IN_A_POD.format(load_time=load_time, weights_bytes=weights_bytes))
    release.share()
    return {"name": name, "source": str(folder), "copies": 1}


def write_sklearn(release, name, pod):
    """Trains two versions in MLServer's container. Each predicts its input and its version."""
    release.kubectl("exec", pod, "-c", "mlserver", "--", "python", "-c", _TRAIN, release.folder)
    return [{"name": name, "source": f"{release.folder}/v{n}.joblib", "copies": 1} for n in (1, 2)]


def set_load_time(release, name, seconds):
    (release.folder / f"{name}.seconds").write_text(str(seconds))
