"""A namespace with the chart installed in it, and the questions that tests ask of it."""

import base64
import http.client
import json
import subprocess
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.cluster import provision
from tests.support.release import ROOT
from triton_mesh import Mesh, MeshError
from triton_mesh.commands.local.process import wait_until

NAME = "triton-mesh"
CHART = ROOT / "deploy" / "chart"


def eventually(condition, timeout_s=120):
    return wait_until(condition, timeout_s, every_s=0.5)


def get(pod, port, path):
    with closing(
        http.client.HTTPConnection(pod["status"]["podIP"], port, timeout=30)
    ) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def metric(pod, name, **labels):
    families = text_string_to_metric_families(get(pod, 8090, "/metrics"))
    samples = [sample for family in families for sample in family.samples]
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def name_of(resource):
    return resource["metadata"]["name"]


def is_ready(pod):
    conditions = pod["status"].get("conditions", ())
    ready = any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
    return ready and "deletionTimestamp" not in pod["metadata"]


def merged(base, more):
    both = {k: merged(base[k], v) for k, v in more.items() if isinstance(base.get(k), dict)}
    return base | more | both


class Release:
    """Its `folder` has the same path here and in its pods, which may write to it."""

    def __init__(self, home, namespace):
        self.namespace, self.folder = namespace, home / namespace
        self.environment = {"PATH": provision.PATH, "HOME": str(home / "client")}
        self.environment["KUBECONFIG"] = str(home / "kubeconfig")
        self.folder.mkdir()
        self._volume = {"name": "shared", "hostPath": {"path": str(self.folder)}}
        self._mount = {"name": "shared", "mountPath": str(self.folder)}
        small = {"requests": {"cpu": "10m", "memory": "10Mi"}}
        self.values = {
            "replicas": 2,
            "drain": {"timeoutSeconds": 8, "lingerSeconds": 2},
            "service": {"rest": True},
            "triton": {
                "image": provision.TRITON,
                "resources": small,
                "volumeMounts": [self._mount],
            },
            "sidecar": {
                "image": provision.SIDECAR,
                "resources": small,
                "volumeMounts": [self._mount],
            },
            "etcd": {"bundled": {"image": provision.TRITON, "resources": small}},
            "pod": {"volumes": [self._volume]},
        }
        self.kubectl("create", "namespace", namespace)
        self._provide_etcds_volume(home / f"{namespace}-etcd")

    def _provide_etcds_volume(self, folder):
        """This cluster has no provisioner. Both of its nodes see the folder."""
        folder.mkdir()
        folder.chmod(0o777)
        spec = {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "4Gi"},
            "hostPath": {"path": str(folder)},
            "claimRef": {"namespace": self.namespace, "name": f"{NAME}-etcd"},
        }
        about = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": folder.name}}
        self.create(about | {"spec": spec})

    def run(self, program, *arguments, stdin=None, check=True):
        command = [program, f"--namespace={self.namespace}", *map(str, arguments)]
        done = subprocess.run(
            command, input=stdin, env=self.environment, capture_output=True, text=True, timeout=400
        )
        assert not (check and done.returncode), f"{command}\n{done.stdout}{done.stderr}"
        return done

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options).stdout

    def create(self, *resources):
        listed = {"apiVersion": "v1", "kind": "List", "items": resources}
        self.kubectl("apply", "--server-side", "--filename=-", stdin=json.dumps(listed))

    def claim(self, name, folder, mode="ReadOnlyMany"):
        """A PersistentVolumeClaim, bound to this folder."""
        volume, size = f"{self.namespace}-{name}", {"storage": "1Gi"}
        access = {"accessModes": [mode]}
        specs = {
            ("PersistentVolume", volume): {"capacity": size, "hostPath": {"path": str(folder)}},
            ("PersistentVolumeClaim", name): {
                "volumeName": volume,
                "resources": {"requests": size},
            },
        }
        for (kind, called), spec in specs.items():
            about = {"apiVersion": "v1", "kind": kind, "metadata": {"name": called}}
            self.create(about | {"spec": access | spec})
        return name

    def read(self, *what):
        return json.loads(self.kubectl("get", *what, "--output=json"))

    def install(self, values, chart=CHART, check=True):
        """Or upgrade. The values are added to those given before."""
        self.values = merged(self.values, values)
        self.share()
        arguments = "upgrade", "--install", NAME, chart, "--values=-"
        return self.run("helm", *arguments, stdin=json.dumps(self.values), check=check)

    def share(self):
        subprocess.run(["chmod", "--recursive", "a+rwX", self.folder], check=True)

    def pods(self, component="node", pool=""):
        """Returns those of every pool, unless one is named."""
        selector = f"app.kubernetes.io/component={component}"
        selector += pool and f",app.kubernetes.io/name={NAME}-{pool}"
        return self.read("pods", f"--selector={selector}")["items"]

    def await_pods(self, count, component="node", timeout_s=120):
        """Until there are just so many, and all are ready."""

        def ready():
            pods = self.pods(component)
            return len(pods) == count and all(map(is_ready, pods)) and pods

        return eventually(ready, timeout_s)

    def admin(self, method, *arguments, **options):
        secret = self.read("secret", f"{NAME}-tokens")["data"]["admin-token"]
        pod = eventually(lambda: next(filter(is_ready, self.pods()), None))
        address, token = f"{pod['status']['podIP']}:8033", base64.b64decode(secret).decode()
        with Mesh(address, token=token) as admin:
            return getattr(admin, method)(*arguments, **options)

    def apply(self, *models):
        command = "exec", "--stdin", f"deployment/{NAME}", "--", "triton-mesh", "apply", "-f", "-"
        self.kubectl(*command, stdin=json.dumps(models))

    def await_models(self, *models, state="ready"):
        """Returns the names of the pods that have ready copies of them."""

        def reports():
            with suppress(MeshError):
                found = self.admin("reports", *models)
                return all(report.state == state for report in found) and found

        return {c.node for r in eventually(reports) for c in r.copies if c.state == "ready"}

    @contextmanager
    def callers(self, *kinds, host=NAME):
        """See `callers.py` for the kinds. Every one has been answered before the block begins."""
        container = {
            "name": "callers",
            "image": provision.SIDECAR,
            "command": ["python", "-c", Path(__file__).with_name("callers.py").read_text()],
            "args": [host, *kinds],
            "readinessProbe": {"tcpSocket": {"port": 8000}, "periodSeconds": 1},
        }
        self.create(
            {
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {
                    "name": "callers",
                    "labels": {"app.kubernetes.io/component": "callers"},
                },
                "spec": {"containers": [container], "terminationGracePeriodSeconds": 0},
            }
        )
        callers = Callers(*self.await_pods(1, "callers"))
        callers.await_more()
        yield callers
        self.kubectl("delete", "pod", "callers")

    def remove(self):
        """At once: an uninstall would leave the pods waiting for somewhere to drain to."""
        self.kubectl(
            "delete", "deployments,statefulsets,cronjobs,jobs", "--all", "--cascade=orphan"
        )
        self.kubectl("delete", "replicasets", "--all", "--cascade=orphan")
        self.kubectl("delete", "pods", "--all", "--grace-period=1")

    def describe(self):
        told = [self.kubectl("get", "pods,events", "--output=wide")]
        for pod in map(name_of, self.read("pods")["items"]):
            told.append(f"--- {pod}\n" + self.kubectl("logs", pod, "--tail=40", check=False))
        return "\n".join(told)


class Callers:
    def __init__(self, pod):
        self._pod = pod

    def tallies(self):
        return json.loads(get(self._pod, 8000, "/"))

    def summary(self):
        return "\n".join(
            f"{kind}: {sum(t['answers'].values())} answered, {len(t['failures'])} failed, "
            f"longest {t['longest_s']:.2f} s"
            for kind, t in self.tallies().items()
        )

    def await_more(self, answered_by=lambda who: True):
        """Until each kind has had some more such answers. Returns the failures so far."""

        def counts():
            answers = (tally["answers"].items() for tally in self.tallies().values())
            return [sum(n for who, n in each if answered_by(who)) for each in answers]

        goals = [count + 10 for count in counts()]
        try:
            eventually(lambda: all(n >= goal for n, goal in zip(counts(), goals, strict=True)))
        except TimeoutError:
            raise AssertionError(str(self.tallies())[:5000]) from None
        return [f"{k}: {each}" for k, tally in self.tallies().items() for each in tally["failures"]]
