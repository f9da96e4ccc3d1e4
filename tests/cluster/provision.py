"""Fetches the cluster's programs and builds its images, once. No registry is used."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support import release
from triton_mesh.commands.local.tools import ToolMissing

# Not the user's own cache: the cluster runs as another user, who must be able to read this.
CACHE = Path("/var/cache/triton-mesh-cluster")
PATH = f"{CACHE}/conda/bin:{CACHE}/debian/usr/bin:{CACHE}/debian/usr/sbin:/usr/sbin:/usr/bin"
TRITON, SIDECAR = "local.test/triton:1", "local.test/triton-mesh:now"
MLSERVER = "local.test/mlserver:1"
LAST_SIDECAR = f"local.test/triton-mesh:{release.LAST}"

_BASE = "local.test/debian:1"
_NEEDED = ("buildah", "debootstrap", "ip", "micromamba", "nft", "nsenter")
_CONDA = ("kubernetes-node", "kubernetes-server", "kubernetes-client", "kubernetes-helm", "coredns")
_DEBIAN = ("containerd", "runc", "containernetworking-plugins", "etcd-server")
_IN_BASE = "python3-venv,python3-pip,python-is-python3,libpython3.11,libxml2,curl,etcd-server"
_IN_IMAGE = (
    "deploy/Dockerfile",
    "pyproject.toml",
    "constraints.txt",
    "mesh",
    "sidecar",
    "triton_mesh",
)
_MLSERVER = release.ROOT / "deploy/mlserver.Dockerfile"
_PINS = release.ROOT / "tests/support/classical-constraints.txt"
_FOR_PIP = ("/etc/ssl/certs", "/etc/pip.conf")  # So that a build uses this machine's mirror.


def provision():
    if os.geteuid():
        raise ToolMissing("it takes root to build images, and to give the cluster its user ids")
    if missing := [name for name in _NEEDED if not shutil.which(name)]:
        raise ToolMissing(f"not on PATH: {', '.join(missing)}. See .ci/run for their packages.")
    CACHE.mkdir(exist_ok=True)
    dockerfile = Path(__file__).with_name("triton.Dockerfile")
    _once("conda", _CONDA, _install_conda)
    _once("debian", _DEBIAN, _unpack_debian)
    _once("base", _IN_BASE, _bootstrap_base)
    _once("triton", (_IN_BASE, dockerfile.read_text()), lambda: _build(TRITON, dockerfile))
    _once("mlserver", (_IN_BASE, _MLSERVER.read_text(), _PINS.read_text()), _build_mlserver)
    _once("last", (_IN_BASE, release.LAST), _build_last_release)
    source = (release.ROOT / name for name in _IN_IMAGE)
    files = sorted(
        f for s in source for f in (s, *s.rglob("*")) if f.is_file() and f.suffix != ".pyc"
    )
    contents = [_IN_BASE, *((file, file.read_bytes()) for file in files)]
    _once("now", contents, lambda: _build(SIDECAR, release.ROOT / "deploy/Dockerfile"))


def export_images(archive, *images):
    with tempfile.TemporaryDirectory(dir=archive.parent) as layout:
        for image in images:
            _buildah("push", "--quiet", "--disable-compression", image, f"oci:{layout}:{image}")
        _run("tar", "--create", "--file", archive, "index.json", "oci-layout", "blobs", cwd=layout)


def _once(name, inputs, make):
    """Again only when its inputs have changed."""
    done, digest = CACHE / f"{name}.done", hashlib.sha256(repr(inputs).encode()).hexdigest()
    if not done.exists() or done.read_text() != digest:
        print(f"Making {name} in {CACHE}", flush=True)
        make()
        done.write_text(digest)


def _install_conda():
    channel = "--override-channels", "--channel=conda-forge"
    _run(
        "micromamba",
        "create",
        "--yes",
        "--always-copy",
        f"--prefix={CACHE}/conda",
        *channel,
        *_CONDA,
    )


def _unpack_debian():
    with tempfile.TemporaryDirectory() as folder:
        _run("apt-get", "download", *_DEBIAN, cwd=folder)
        for package in Path(folder).iterdir():
            _run("dpkg", "--extract", package, CACHE / "debian")


def _bootstrap_base():
    query = "--format=$(REPO_URI)", "Origin: Debian", "Codename: bookworm"
    mirror = _run("apt-get", "indextargets", *query).split()[0]
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        root = Path(folder, "root")
        _run("debootstrap", "--variant=minbase", f"--include={_IN_BASE}", "bookworm", root, mirror)
        for unused in ("var/cache/apt", "var/lib/apt", "usr/share/doc", "usr/share/locale", "dev"):
            shutil.rmtree(root / unused)
        container = _buildah("from", "scratch").strip()
        _buildah("add", "--quiet", container, root, "/")
        _buildah("config", "--env=PATH=/usr/sbin:/usr/bin", container)
        _buildah("commit", "--quiet", "--rm", container, _BASE)


def _build_last_release():
    with tempfile.TemporaryDirectory() as folder:
        source = release.checked_out(release.LAST, Path(folder))
        _build(LAST_SIDECAR, source / "deploy/Dockerfile", source)


def _build_mlserver():
    """It has one format, as each run of the suite unpacks the image."""
    arguments = "--build-arg=FORMATS=sklearn", "--build-arg=PACKAGES=--constraint=/tmp/pins.txt"
    _build(MLSERVER, _MLSERVER, more=(*arguments, f"--volume={_PINS}:/tmp/pins.txt:ro"))


def _build(image, dockerfile, context=release.ROOT, more=()):
    volumes = [f"--volume={path}:{path}:ro" for path in _FOR_PIP if Path(path).exists()]
    options = "--isolation=chroot", "--pull-never", f"--build-arg=BASE={_BASE}", *volumes
    _buildah("build", *options, *more, f"--file={dockerfile}", f"--tag={image}", context)
    _buildah("rmi", "--prune")


def _buildah(*arguments):
    return _run("buildah", f"--root={CACHE}/images", f"--runroot={CACHE}/run", *arguments)


def _run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout
