"""Finds etcd and the model servers, or installs them into the user's cache without root."""

import fcntl
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

# NVIDIA's wheel holds the real server with its Python backend. With numpy 2, that backend
# returns empty tensors and no error.
_TRITON_WHEEL = "nvidia-pytriton==0.7.0"
_NUMPY = "numpy<2"
_TRITON_PYTHONS = ("3.12", "3.11", "3.10")
# The backend's Python ignores PYTHONUNBUFFERED.
_PRINT_AT_ONCE = "import sys; sys.stdout.reconfigure(line_buffering=True)\n"
# Otherwise glibc keeps most of what a backend inside Triton's process frees at an unload.
_FREE_AT_ONCE = {"MALLOC_MMAP_THRESHOLD_": os.environ.get("MALLOC_MMAP_THRESHOLD_", "131072")}
_NUMPY_VERSION = "import numpy; print(numpy.__version__)"
MLSERVER_PACKAGES = (
    "mlserver==1.7.1",
    "uvloop==0.21.0",  # MLServer's workers crash with a later one.
    # These have only pre-releases, among which pip finds no match by itself.
    "opentelemetry-instrumentation-fastapi==0.67b1",
    "opentelemetry-instrumentation-grpc==0.67b1",
)
MLSERVER_RUNTIMES = {
    name: f"mlserver-{name}==1.7.1" for name in ("sklearn", "xgboost", "lightgbm", "mlflow")
}
_PIPS_OWN_INDEX = "https://pypi.org/simple"
_DESCRIBE = "import sysconfig as s; print(s.get_python_version(), s.get_config_var('LIBDIR'))"


class _Python(NamedTuple):
    path: str
    version: str
    library_folder: str


class ToolMissing(Exception):
    """A program is missing. The message says what to install."""


@dataclass(frozen=True, slots=True)
class TritonProgram:
    command: tuple[str, ...]
    backends: Path
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class MLServerProgram:
    home: Path  # Its Python environment.
    workers: int = 1


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "triton-mesh"


def etcd() -> str:
    return program("etcd", debian="etcd-server", conda="etcd")


def program(name: str, debian: str = "", conda: str = "") -> str:
    """Finds a program on PATH, or else installs the Debian or conda-forge package named."""
    if found := shutil.which(name):
        return found
    home = cache() / name
    ways: list[Callable[[], object]] = []
    if debian and shutil.which("apt-get") and shutil.which("dpkg"):
        ways.append(lambda: _unpack_debian(debian, home, name))
    if conda and (tool := next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)):
        create = [tool, "create", "-y", "-p", str(home), "--override-channels", "-c", "conda-forge"]
        ways.append(lambda: _run([*create, conda]))
    advice = f"{name} is not on PATH. Install it (Debian: {debian or '-'}; conda: {conda or '-'})."
    _install(home, name, ways, advice)
    return str(_find(home, name))


def triton(packages: Sequence[str] = (), python_env: Path | None = None) -> TritonProgram:
    """`packages` is what pip installs for all Python models, unless they run in `python_env`.

    Each such set has an environment of its own, so no later run sees it. `python_env`, and a Triton
    on PATH, are taken as they are.
    """
    if python_env and not (python_env / "bin" / "python3").exists():
        raise ToolMissing(f"{python_env} is not a Python environment: it has no bin/python3.")
    if found := shutil.which("tritonserver"):
        backends = Path(found).resolve().parent.parent / "backends"
        path = _path_of(python_env) if python_env else {}
        return TritonProgram((found,), backends, path | _FREE_AT_ONCE)
    advice = "Put tritonserver on PATH, or run this inside NVIDIA's Triton image."
    if why_not := _unsupported():
        raise ToolMissing(f"Triton cannot be installed here: {why_not}. {advice}")
    python = _python_for_triton(python_env)
    if python is None:
        where = f"in {python_env}" if python_env else "on PATH"
        why_not = f"its Python backend needs {_NUMPY}, and so Python 3.10 to 3.12 {where}"
        raise ToolMissing(f"Triton cannot be installed here: {why_not}. {advice}")
    home = cache() / f"triton-python{python.version}"
    _install(home, "Triton (55 MB)", [partial(_install_triton, python, home)], advice)
    if python_env:
        if not _run([python.path, "-c", _NUMPY_VERSION], check=False).startswith("1."):
            raise ToolMissing(f"This Triton's Python backend needs {_NUMPY} in {python_env}.")
    else:
        advice, python_env = f"They must work with {_NUMPY}.", home
        if packages:
            python_env = python_environment("Packages", (*packages, _NUMPY), advice)
        if not (hook := _site_packages(python, python_env) / "line_buffering.pth").exists():
            hook.write_text(_PRINT_AT_ONCE)
    server = _server_folder(python, home)
    libraries = [python.library_folder, os.environ.get("LD_LIBRARY_PATH")]
    return TritonProgram(
        (str(server / "bin" / "tritonserver"), f"--backend-directory={server / 'backends'}"),
        server / "backends",
        _path_of(python_env) | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries))},
    )


def mlserver(formats: Iterable[str], packages: Sequence[str] = ()) -> MLServerProgram:
    """Installs MLServer for these formats, with the `packages` that pip is to add.

    Each such set has an environment of its own, as MLServer imports every format that it has.
    """
    advice = "Make an environment that has MLServer, and name it with --python-env."
    runtimes = (MLSERVER_RUNTIMES[name] for name in sorted({*formats} & MLSERVER_RUNTIMES.keys()))
    asked = (*MLSERVER_PACKAGES, *runtimes, *packages)
    return MLServerProgram(python_environment("MLServer", asked, advice))


def python_environment(name: str, packages: Sequence[str], advice: str) -> Path:
    """Returns the folder of an environment that has only what pip installs for `packages`."""
    if (python := _python_for_triton(None)) is None:  # MLServer takes the same versions.
        raise ToolMissing(f"{name} needs Python 3.10 to 3.12 on PATH. {advice}")
    home = cache() / f"{name.lower()}-python{python.version}-{_digest_of(packages)[:12]}"

    def install() -> None:
        _run([python.path, "-m", "venv", str(home)])
        _pip(home, *packages)

    _install(home, name, [install], advice)
    return home


def package_index() -> str:
    """Returns the index that pip would use on this machine, or "" if that is none or not known.

    The public index is never a guess, as a private package's name may be taken there.
    """
    try:
        listed = _run([sys.executable, "-P", "-m", "pip", "config", "list"])
    except ToolMissing:
        return os.environ.get("PIP_INDEX_URL", "")
    if re.search(r"(?mi)^(:env:|install|global)\.no-index='(1|on|true|yes)'$", listed):
        return ""
    urls = dict(re.findall(r"(?m)^(\S+)\.index-url='(.+)'$", listed))
    return urls.get(":env:") or urls.get("install") or urls.get("global") or _PIPS_OWN_INDEX


def mlserver_in(python_env: Path) -> MLServerProgram:
    if not (python_env / "bin" / "mlserver").exists():
        packages = " ".join((*MLSERVER_PACKAGES, MLSERVER_RUNTIMES["sklearn"]))
        raise ToolMissing(
            f"{python_env} has no MLServer, which a model needs. Install it there with the package "
            f"for that model's format, as in: pip install {packages}"
        )
    return MLServerProgram(python_env.absolute())


def with_backends(program: TritonProgram, backends: Path, links: Path) -> TritonProgram:
    """Gives Triton the backends in `backends`, by way of a new folder of `links`.

    Triton keeps its own Python backend, which matches its Python and runs only where it lies.
    """
    others = [
        folder.absolute()
        for folder in backends.glob("*/")
        if (folder / f"libtriton_{folder.name}.so").exists() or (folder / "model.py").exists()
    ]
    if not others:
        raise ToolMissing(
            f"{backends} holds no Triton backend. Name the folder that has one folder for each, "
            "such as onnxruntime/libtriton_onnxruntime.so or vllm/model.py."
        )
    shutil.rmtree(links, ignore_errors=True)
    links.mkdir(parents=True)
    for name, folder in {f.name: f for f in (*others, program.backends / "python")}.items():
        (links / name).symlink_to(folder)
    command = [word for word in program.command if not word.startswith("--backend-directory=")]
    environment = {**program.environment, **_FREE_AT_ONCE}
    return TritonProgram((*command, f"--backend-directory={links}"), links, environment)


def _digest_of(packages: Sequence[str]) -> str:
    """A requirements file among pip's arguments counts by its content."""
    asked = [Path(word).read_bytes() if Path(word).is_file() else word for word in packages]
    return hashlib.sha256(repr(asked).encode()).hexdigest()


def _path_of(python_env: Path) -> dict[str, str]:
    """The Python backend takes its packages from the first Python on PATH."""
    return {"PATH": f"{python_env.absolute() / 'bin'}{os.pathsep}{os.getenv('PATH', os.defpath)}"}


def _unsupported() -> str:
    libc, libc_version = platform.libc_ver()
    if sys.platform != "linux" or libc != "glibc":
        return "NVIDIA builds it for Linux with glibc only"
    if tuple(map(int, libc_version.split(".")[:2])) < (2, 35):
        return f"it needs glibc 2.35, and this is {libc_version}"
    return ""


def _python_for_triton(python_env: Path | None) -> _Python | None:
    """Returns the first that Triton supports: the environment's, or else this or one on PATH."""
    usual = (sys.executable, *(shutil.which(f"python{version}") for version in _TRITON_PYTHONS))
    for path in [str(python_env / "bin" / "python3")] if python_env else filter(None, usual):
        version, _, libraries = _run([path, "-c", _DESCRIBE], check=False).strip().partition(" ")
        if version in _TRITON_PYTHONS:
            return _Python(path, version, libraries)
    return None


def _site_packages(python: _Python, home: Path) -> Path:
    return home / "lib" / f"python{python.version}" / "site-packages"


def _server_folder(python: _Python, home: Path) -> Path:
    return _site_packages(python, home) / "pytriton" / "tritonserver"


def _install_triton(python: _Python, home: Path) -> None:
    _run([python.path, "-m", "venv", str(home)])
    _pip(home, "--no-deps", _TRITON_WHEEL, _NUMPY)
    server = _server_folder(python, home)
    stub = server / "python_backend_stubs" / python.version / "triton_python_backend_stub"
    installed_stub = Path(shutil.copy(stub, server / "backends" / "python"))
    for path in (installed_stub, server / "bin" / "tritonserver"):
        path.chmod(0o755)
    # The wheel's own Python package is not used, and its unmet requirements would alarm pip.
    for record in server.parent.parent.glob("nvidia_pytriton-*.dist-info"):
        shutil.rmtree(record)
    library = f"libpython{python.version}.so.1.0"
    if not Path(python.library_folder, library).exists():
        if f"{library} => not found" in _run(["ldd", str(installed_stub)]):
            raise ToolMissing(f"its Python backend needs {library} (libpython{python.version})")


def _pip(home: Path, *arguments: str) -> None:
    _run([str(home / "bin" / "python"), "-m", "pip", "install", "--quiet", *arguments])


def _find(home: Path, name: str) -> Path:
    return next(p for d in ("bin", "usr/bin", "usr/sbin") if (p := home / d / name).exists())


def _unpack_debian(package: str, home: Path, name: str) -> None:
    """Unpacks a package and the libraries that this machine lacks, and writes a launcher."""
    with tempfile.TemporaryDirectory() as scratch:
        (lists := Path(scratch, "lists", "partial")).mkdir(parents=True)
        apt = ["apt-get", "-q", "-o", f"Dir::State::Lists={lists.parent}"]
        apt += ["-o", f"Dir::Cache={scratch}", "-o", "Debug::NoLocking=1"]
        _run([*apt, "-o", "APT::Update::Post-Invoke::=", "update"], check=False)
        plan = _run(
            [*apt, "install", "--simulate", "--no-install-recommends", package], check=False
        )
        absent = re.findall(r"^Inst (lib\S+) \(", plan, re.MULTILINE)  # Upgrades have a "[".
        _run([*apt, "download", package, *absent], cwd=scratch)
        for archive in Path(scratch).glob("*.deb"):
            _run(["dpkg", "-x", str(archive), str(home)])
    if folders := sorted({str(library.parent) for library in home.rglob("lib*.so.*")}):
        path, real = shlex.quote(os.pathsep.join(folders)), shlex.quote(str(_find(home, name)))
        (launcher := home / "bin" / name).parent.mkdir(exist_ok=True)
        launcher.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={path} exec {real} "$@"\n')
        launcher.chmod(0o755)


def _install(home: Path, what: str, ways: Sequence[Callable[[], object]], advice: str) -> None:
    """Try each way until one works. An install that was cut short is started again."""
    done, console, causes = home / ".installed", Console(stderr=True), []
    with _locked():
        for way in () if done.exists() else ways:
            shutil.rmtree(home, ignore_errors=True)
            console.print(f"Installing {what} into {cache()} (once)", markup=False, soft_wrap=True)
            try:
                with console.status("downloading and unpacking"):
                    way()
            except (ToolMissing, OSError) as error:
                causes.append(f"Installing {what} failed: {error}")
                continue
            home.mkdir(parents=True, exist_ok=True)
            done.touch()
            break
    if not done.exists():
        raise ToolMissing("\n".join((*causes, advice)))


@contextmanager
def _locked() -> Iterator[None]:
    try:
        cache().mkdir(parents=True, exist_ok=True)
        lock = (cache() / ".lock").open("w")
    except OSError as error:
        raise ToolMissing(f"cannot write to {cache()}: {error}. Set XDG_CACHE_HOME.") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _run(command: list[str], cwd: str | None = None, check: bool = True) -> str:
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    if check and result.returncode:
        raise ToolMissing("\n".join((result.stderr or result.stdout).strip().splitlines()[-5:]))
    return result.stdout
