"""A real two-node cluster in a sandbox: the control plane, DNS, and on each node containerd, the
kubelet and kube-proxy. It has IPv4 and IPv6. It enforces neither limits nor network policies."""

import json
import os
import secrets
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import trustme

from tests.cluster import provision
from tests.cluster.provision import CACHE
from tests.cluster.sandbox import FIRST_UID, sandbox
from tests.support.certificates import issue

GATEWAY = "10.77.0.1"  # The control plane's address, and that of the tests.
NODES = ("node1", "node2")
WITH_MLSERVER = NODES[1]  # Only this node gets that image, which is slow to unpack.
_PODS, _SERVICES = ("10.88.0.0/16", "fd88::/32"), ("10.96.0.0/16", "fd96::/112")


@contextmanager
def running():
    """Yields the control plane's host. Its folder has `kubeconfig` and every log."""
    with tempfile.TemporaryDirectory(prefix="triton-mesh-", dir="/var/tmp") as name:
        folder = Path(name)
        _write_credentials(folder)
        for path in (folder, *folder.rglob("*")):
            os.chown(path, FIRST_UID, FIRST_UID)
        environment = {"PATH": provision.PATH, "HOME": name, "KUBECONFIG": f"{name}/kubeconfig"}
        with sandbox(folder, environment) as host, ThreadPoolExecutor() as pool:
            exporting = pool.submit(_export_images, folder)
            _start_control_plane(host)
            exporting.result()
            list(pool.map(lambda name: _start_node(host, name), NODES))
            for archive in folder.glob("*.tar"):
                archive.unlink()
            nodes = " ".join(f"node/{name}" for name in NODES)
            _until(host, f"kubectl wait --for=condition=Ready {nodes}")
            yield host


def _export_images(folder):
    usual = provision.TRITON, provision.SIDECAR, provision.LAST_SIDECAR
    provision.export_images(folder / "images.tar", *usual)
    provision.export_images(folder / "mlserver.tar", provision.MLSERVER)


def _until(host, command):
    host.run(f"timeout 240 sh -c 'until {command}; do sleep 0.5; done'")


def _write_credentials(folder):
    tls, token = issue(trustme.CA(), folder / "tls", GATEWAY, "10.96.0.1"), secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    cluster = {"server": f"https://{GATEWAY}:6443", "certificate-authority": str(tls.ca)}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))


def _start_control_plane(host):
    host.run(f"""
        ip link set lo up
        ip link add lan type bridge
        ip address add {GATEWAY}/24 dev lan
        ip link set lan up
    """)
    host.start("etcd", "--data-dir=etcd", "--unsafe-no-fsync")
    host.start(
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--advertise-address={GATEWAY}",
        f"--service-cluster-ip-range={','.join(_SERVICES)}",
        "--tls-cert-file=tls/cert.pem",
        "--tls-private-key-file=tls/key.pem",
        "--service-account-key-file=tls/key.pem",
        "--service-account-signing-key-file=tls/key.pem",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--kubelet-preferred-address-types=InternalIP",
    )
    _until(host, "kubectl get --raw /readyz")
    alone = "--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"
    keys = "--service-account-private-key-file=tls/key.pem", "--root-ca-file=tls/ca.pem"
    host.start("kube-controller-manager", *alone, *keys)
    host.start("kube-scheduler", *alone)
    zone = "kubernetes cluster.local {\n kubeconfig kubeconfig\n ttl 1\n}"
    (host.folder / "Corefile").write_text(f".:53 {{\n bind {GATEWAY}\n {zone}\n}}\n")
    host.start("coredns")


def _start_node(control, name):
    node, own = control.add_host(name), NODES.index(name) + 1
    other = len(NODES) + 1 - own
    node.run(f"""
        for path in /var/lib /var/log /opt /usr/libexec; do
            mkdir -p root$path
            mount --bind root$path $path
        done
        mount -t tmpfs tmpfs /run
        mount --make-rshared /
        sysctl net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
        sysctl net.ipv6.conf.default.accept_dad=0
        sysctl net.bridge.bridge-nf-call-iptables=1 net.bridge.bridge-nf-call-ip6tables=1
        ip link set lo up
        ip link add eth0 up type veth peer name {name} netns 1
        nsenter --net=/proc/1/ns/net ip link set {name} master lan up
        ip address add 10.77.0.1{own}/24 dev eth0
        ip address add fd77::1{own}/64 dev eth0 nodad
        ip route add 10.88.{other}.0/24 via 10.77.0.1{other}
        ip route add fd88:0:{other}::/64 via fd77::1{other}
        for range in {" ".join(_SERVICES)}; do ip route add $range dev eth0; done
        mkdir cni
    """)
    control.run(f"ip route add 10.88.{own}.0/24 via 10.77.0.1{own}")
    _start_containerd(node, own)
    (node.folder / "kubelet.json").write_text(json.dumps(_KUBELET))
    kubeconfig = f"--kubeconfig={control.folder}/kubeconfig"
    addresses = f"--node-ip=10.77.0.1{own},fd77::1{own}"
    node.start("kubelet", kubeconfig, "--config=kubelet.json", addresses)
    conntrack = "max-per-core", "tcp-timeout-established", "tcp-timeout-close-wait"
    node.start(
        "kube-proxy",
        kubeconfig,
        "--proxy-mode=nftables",
        f"--cluster-cidr={','.join(_PODS)}",
        *(f"--conntrack-{setting}=0" for setting in conntrack),  # They are the machine's.
    )


def _start_containerd(node, number):
    addresses = {
        "type": "host-local",
        "ranges": [[{"subnet": f"10.88.{number}.0/24"}], [{"subnet": f"fd88:0:{number}::/64"}]],
        "routes": [{"dst": each} for each in (*_PODS, *_SERVICES, "10.77.0.0/24", "fd77::/64")],
    }
    bridge = {"type": "bridge", "isGateway": True, "hairpinMode": True, "ipam": addresses}
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
    (node.folder / "cni" / "pods.conflist").write_text(json.dumps(network))
    (runc := node.folder / "runc").write_text('#!/bin/sh\nexec runc --rootless=true "$@"\n')
    runc.chmod(0o755)
    (node.folder / "containerd.toml").write_text(f"""
        version = 2
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{provision.TRITON}"
        cni.bin_dir = "{CACHE}/debian/usr/lib/cni"
        cni.conf_dir = "{node.folder}/cni"
        disable_apparmor = true
        disable_cgroup = true
        disable_hugetlb_controller = true
        restrict_oom_score_adj = true
        containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
        containerd.runtimes.runc.options.BinaryName = "{runc}"
    """)
    node.start("containerd", "--config=containerd.toml")
    _until(node, "ctr version")
    node.run("ctr --namespace k8s.io images import ../images.tar")
    if node.folder.name == WITH_MLSERVER:
        node.run("ctr --namespace k8s.io images import ../mlserver.tar")


_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "clusterDNS": [GATEWAY],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    # It has no cgroups, and the disk is not its own.
    "featureGates": {"KubeletInUserNamespace": True},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "localStorageCapacityIsolation": False,
    "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
    "imageGCHighThresholdPercent": 100,
}
