"""Runs a rendered chart's pods as local processes, as the kubelet would run their containers.

Only addresses and folders are swapped. A pod's address is a loopback address other than
127.0.0.1, so a probe or hook sent to it misses whatever is bound to 127.0.0.1, as in a cluster.
"""

import base64
import http.client
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from sidecar.local import tools
from sidecar.local.process import Process, free_port
from tests.deploy.chart import DEPLOY, find
from tests.support.harness import needing

_PORTS = (2379, 2380, 8000, 8001, 8002, 8008, 8033, 8090)
_ENTRYPOINT = json.loads(re.search(r"ENTRYPOINT (.*)", (DEPLOY / "Dockerfile").read_text())[1])


class Kubelet:
    """Nothing that it starts outlives its `with` block."""

    def __init__(self, folder, manifests):
        self.folder, self.manifests, self.pods = folder, manifests, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pod in self.pods:
            pod.kill()
        for log in sorted(self.folder.glob("*/*.log")):
            print(f"--- {log}\n{log.read_text()[-4000:]}")  # Shown if the test fails.

    def schedule(self, kind):
        """A pod of the chart's one workload of this kind, with an address and not yet started."""
        number = len(self.pods) + 1
        template = find(self.manifests, kind)["spec"]["template"]
        self.pods.append(Pod(self, f"{kind.lower()}-{number}", f"127.0.0.{number + 1}", template))
        return self.pods[-1]

    def files(self, kind, name):
        data = find(self.manifests, kind, name)["data"]
        return {k: base64.b64decode(v).decode() if kind == "Secret" else v for k, v in data.items()}

    def endpoints(self):
        """Each Service's NAME:PORT, and the address in the first pod that it selects."""
        found = {}
        for service in (m for m in self.manifests if m["kind"] == "Service"):
            for pod in self.pods:
                if service["spec"]["selector"].items() <= pod.labels.items():
                    for port in service["spec"]["ports"]:
                        target = pod.address(_number(port["targetPort"], *pod.spec["containers"]))
                        found.setdefault(f"{service['metadata']['name']}:{port['port']}", target)
        return found


class Pod:
    def __init__(self, kubelet, name, ip, template):
        self.name, self.ip, self.folder = name, ip, kubelet.folder / name
        self.labels, self.spec = template["metadata"]["labels"], template["spec"]
        self.containers = {container["name"]: container for container in self.spec["containers"]}
        self.processes = {}
        self._kubelet = kubelet
        self._ports = {port: free_port() for port in _PORTS}
        self._shm_prefix = f"triton_mesh_{secrets.token_hex(6)}_"
        for volume in self.spec["volumes"]:
            self._mount(volume)

    def address(self, port):
        return f"{self.ip}:{self._ports[port]}"

    def get(self, port, path, timeout_s=5):
        """The status is 0 if nothing answers."""
        connection = http.client.HTTPConnection(self.address(port), timeout=timeout_s)
        with closing(connection), suppress(OSError, http.client.HTTPException):
            connection.request("GET", path)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()
        return 0, ""

    def start(self, *only):
        for name in only or self.containers:
            container = self.containers[name]
            environment = self._environment(container)
            ours = container["image"].startswith("triton-mesh:")
            words = [*container.get("command", _ENTRYPOINT * ours), *container.get("args", ())]
            words = [_expand(self._swap(word, container), environment) for word in words]
            command, needs = self._installed(words)
            log = self.folder / f"{name}.log"
            self.processes[name] = Process(name, command, log, {**environment, **needs})

    def passes(self, name, probe):
        container = self.containers[name]
        if probe not in container:
            return True
        return self._handle(container, container[probe], container[probe].get("timeoutSeconds", 1))

    def await_probes(self):
        probes = ("startupProbe", "livenessProbe", "readinessProbe")
        for name, process in self.processes.items():
            process.await_ready(lambda name=name: all(self.passes(name, p) for p in probes), 30)

    def delete(self):
        """Stops all containers at once. Returns their exit statuses."""
        deadline = time.monotonic() + self.spec["terminationGracePeriodSeconds"]
        with ThreadPoolExecutor() as pool:
            stops = {name: pool.submit(self._stop, name, deadline) for name in self.processes}
        return {name: stop.result() for name, stop in stops.items()}

    def kill(self):
        for process in self.processes.values():
            process.kill()
        for region in Path("/dev/shm").glob(f"{self._shm_prefix}*"):
            region.unlink(missing_ok=True)

    def _stop(self, name, deadline):
        """The hook, whatever comes of it; then SIGTERM; then SIGKILL when the grace is spent."""
        container, process = self.containers[name], self.processes[name]
        if hook := container.get("lifecycle", {}).get("preStop"):
            self._handle(container, hook, deadline - time.monotonic())
        process.signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            return process.wait(max(deadline - time.monotonic(), 2))
        process.signal(signal.SIGKILL)
        return process.wait()

    def _handle(self, container, handler, timeout_s):
        if request := handler.get("httpGet"):
            status, _ = self.get(_number(request["port"], container), request["path"], timeout_s)
            return 200 <= status < 400
        words = map(self._reach_wildcards, handler["exec"]["command"])
        command = [self._swap(word, container) for word in words]
        curl = Path(needing(tools.program, "curl", conda="curl"))
        path = {"PATH": os.pathsep.join((str(curl.parent), os.environ["PATH"]))}
        done = subprocess.run(command, capture_output=True, timeout=timeout_s, env=path)
        return done.returncode == 0

    def _reach_wildcards(self, text):
        """In a pod, 127.0.0.1 reaches what listens on 0.0.0.0, which here is the pod's address."""
        for port in re.findall(r"0\.0\.0\.0:(\d+)", json.dumps(self.spec)):
            text = text.replace(f"127.0.0.1:{port}", f"0.0.0.0:{port}")
        return text

    def _mount(self, volume):
        (folder := self.folder / volume["name"]).mkdir(parents=True)
        files = {}
        if "secret" in volume:
            files = self._kubelet.files("Secret", volume["secret"]["secretName"])
        elif "configMap" in volume:
            files = self._kubelet.files("ConfigMap", volume["configMap"]["name"])
        for name, text in files.items():
            (folder / name).write_text(text)

    def _environment(self, container):
        fields, found = {"metadata.name": self.name, "status.podIP": self.ip}, {}
        for variable in container.get("env", ()):
            match variable:
                case {"value": text}:
                    value = _expand(self._swap(text, container), found)
                case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                    value = fields[path]
                case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                    value = self._kubelet.files("Secret", name)[key]
                case _:
                    raise NotImplementedError(variable)
            found[variable["name"]] = value
        return found

    def _swap(self, text, container):
        swaps = {
            **self._kubelet.endpoints(),
            **{m["mountPath"]: str(self.folder / m["name"]) for m in container["volumeMounts"]},
            **{str(port): str(local) for port, local in self._ports.items()},
            "0.0.0.0": self.ip,
        }
        whole = rf"(?<![\w.-])({'|'.join(map(re.escape, swaps))})(?![\w.-])"
        return re.sub(whole, lambda match: swaps[match[1]], text)

    def _installed(self, command):
        """What an image would provide: the program, and the environment that it needs."""
        program, *arguments = command
        if "tritonserver" in command:
            at = command.index("tritonserver")
            triton = needing(tools.triton)
            own_shm = f"--backend-config=python,shm-region-prefix-name={self._shm_prefix}"
            return [*command[:at], *triton.command, own_shm, *command[at + 1 :]], triton.environment
        if program == "etcd":
            program = needing(tools.etcd)
        path = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
        return [program, *arguments], {"PATH": path}


def _number(port, *containers):
    named = {p["name"]: p["containerPort"] for c in containers for p in c.get("ports", ())}
    return named[port] if isinstance(port, str) else port


def _expand(text, environment):
    return re.sub(r"\$\((\w+)\)", lambda match: environment.get(match[1], match[0]), text)
