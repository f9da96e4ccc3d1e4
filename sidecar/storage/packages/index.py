"""Runs uv to install wheels from the node's index into a folder. No package's code runs."""

import os
import re
import subprocess
import sys
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from uv import find_uv_bin

from mesh import humanize
from mesh.packages import Python, numbers
from sidecar.storage.errors import SourceError, redacted, refusal
from sidecar.storage.packages.requirements import Requirements
from sidecar.storage.threads import Stop

_WATCH_EVERY_S = 0.5
_CAUSE_LENGTH = 420
_GLIBC_MINORS = (17, 28, *range(31, 41))  # uv has a platform for each of these.
# Only these variables reach uv. They say how this machine reaches any server, and name no index.
_PASSED_ON = re.compile(r"(?i)SSL_CERT_(FILE|DIR)|(HTTPS?|ALL|NO)_PROXY")
_LASTING = re.compile(r"No solution found|as a URL dependency|Hash mismatch|Failed to parse")
_DENIED = re.compile(r"401 Unauthorized|403 Forbidden")  # uv goes on as if the index were empty.


@dataclass(frozen=True, slots=True)
class Interpreter:
    """The Python that a model server runs its models' code in."""

    python: Python
    # The server's own packages with their versions, if all of its models share one process.
    shared: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Index:
    url: str = field(repr=False)  # It may hold a password.
    stall_timeout_s: float = 60

    def install(
        self,
        asked: Requirements,
        interpreter: Interpreter,
        work: Path,
        limit_bytes: int,
        stop: Stop,
    ) -> Path:
        """Blocks, and returns the folder of packages, which it makes in the empty folder `work`.
        Packages that are `shared` are only a record there. Raises `SourceError`."""
        python, shared = interpreter.python, interpreter.shared
        held = [f"numpy<{int(python.numpy) + 1}"] if int(python.numpy) else []
        held += filter(None, (_stand_in(work, *each) for each in shared.items()))
        for name, lines in (("wanted", asked.wanted), ("limits", asked.constraints)):
            lines = [_without_shared_hashes(line, shared) for line in lines]
            (work / f"{name}.txt").write_text("\n".join(lines + held * (name == "limits")))
        command = [
            *(find_uv_bin(), "pip", "install", "--quiet", "--color=never", "--system-certs"),
            *("--no-config", "--no-build", "--no-python-downloads", f"--python={sys.executable}"),
            *(f"--python-version={python.version}", f"--python-platform={_platform(python)}"),
            *("--target=packages", "--cache-dir=cache", "--link-mode=hardlink"),
            *("--requirements=wanted.txt", "--constraints=limits.txt"),
            *(["--no-deps"] * asked.is_complete),
        ]
        with (work / "said").open("w+", errors="replace") as said:
            process = subprocess.Popen(
                command,
                cwd=work,
                env=self._environment(work),
                stdin=subprocess.DEVNULL,
                stdout=said,
                stderr=said,
            )
            try:
                _watch(process, asked, work / "cache", limit_bytes, stop)
            finally:
                process.kill()
                process.wait()
            if process.returncode:
                said.seek(0)
                text = said.read(2**16) or f"uv ended with status {process.returncode}"
                raise self._failure(text, asked, interpreter)
        return work / "packages"

    def _environment(self, work: Path) -> dict[str, str]:
        """The address is passed here, as any user can read a process's arguments."""
        return {name: value for name, value in os.environ.items() if _PASSED_ON.fullmatch(name)} | {
            "UV_DEFAULT_INDEX": self.url,
            "HOME": str(work),  # It has no .netrc.
            "TMPDIR": str(work),
            "UV_HTTP_TIMEOUT": str(max(round(self.stall_timeout_s), 1)),
            "UV_HTTP_RETRIES": "1",
            "UV_CONCURRENT_DOWNLOADS": "8",
            "UV_NO_INSTALLER_METADATA": "1",
            "UV_NO_WRAP": "1",
        }

    def _failure(self, text: str, asked: Requirements, interpreter: Interpreter) -> SourceError:
        parts = urlsplit(self.url)
        secrets = [each for each in (parts.password, parts.username) if each]
        # Some indexes take their token as a part of the path.
        secrets += [word for word in parts.path.split("/") if word != "simple"]
        text = re.sub(r"\w+://[^\s`)]+", lambda url: _hidden(url[0], secrets), text)
        cause = re.sub(r"(?m)^\s*(error|cause|hint): ", "", text)
        cause = re.sub(
            r"No solution found .*|, we can conclude that [^\n]*unsatisfiable", "", cause
        )
        cause = ". ".join(filter(None, (line.strip(" .:") for line in cause.splitlines())))
        cause = humanize.shortened(cause, _CAUSE_LENGTH)
        if _DENIED.search(text):
            return SourceError(
                f"the package index refuses this node, which needs the packages of {asked.url}: "
                f"{_DENIED.findall(text)[0]}. Check the login in --package-index."
            )
        start = f"cannot install the packages of {asked.url} for {interpreter.python}: {cause}."
        if not _LASTING.search(text):
            return SourceError(f"{start} Check --package-index, and this node's disk.")
        return refusal(f"{start} {_held(cause, interpreter) or asked.way_out}")


def check_size(asked: Requirements, size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise refusal(
            f"the packages of {asked.url} take more than the {humanize.size(max(limit_bytes, 0))} "
            "that --max-model-size leaves for them. Raise it if that is meant, and retry the model."
        )


def _watch(
    process: subprocess.Popen[bytes], asked: Requirements, cache: Path, limit_bytes: int, stop: Stop
) -> None:
    """Waits for uv. What it has unpacked counts as progress, and against the limit."""
    seen_bytes = 0
    while True:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_WATCH_EVERY_S)
            return
        size_bytes = 0
        for parent, _, names in os.walk(cache):
            stop.check()
            with suppress(FileNotFoundError):  # uv has moved it.
                size_bytes += sum(os.lstat(f"{parent}/{name}").st_size for name in names)
        stop.check(max(size_bytes - seen_bytes, 0))
        seen_bytes = max(size_bytes, seen_bytes)
        check_size(asked, size_bytes, limit_bytes)


def _platform(python: Python) -> str:
    _, minor = numbers(python.glibc)[:2]
    known = max((each for each in _GLIBC_MINORS if each <= minor), default=_GLIBC_MINORS[0])
    return f"{python.machine}-manylinux_2_{known}"


def _stand_in(work: Path, name: str, version: str) -> str:
    """Returns a constraint that makes uv take an empty wheel for a package that the server has.
    The index then need not have that version, and nothing is downloaded for it."""
    try:
        stem = f"{name.replace('-', '_')}-{Version(version)}"
    except InvalidVersion:
        return ""
    with zipfile.ZipFile(path := work / f"{stem}-py3-none-any.whl", "w") as wheel:
        about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        wheel.writestr(f"{stem}.dist-info/METADATA", about)
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    return f"{name} @ {path.as_uri()}"


def _without_shared_hashes(line: str, shared: Mapping[str, str]) -> str:
    bare = line.partition(" --hash=")[0]
    return bare if shared and canonicalize_name(Requirement(bare).name) in shared else line


def _hidden(url: str, secrets: list[str]) -> str:
    return redacted(url, (*secrets, *map(unquote, secrets)))


def _held(cause: str, interpreter: Interpreter) -> str:
    """Explains a limit that uv quotes, and that is the server's and not the model's."""
    shared, numpy = interpreter.shared, int(interpreter.python.numpy)
    named = dict.fromkeys(re.findall(r"([\w.-]+)[=<>!~]", cause))
    if has := [f"{name} {shared[name]}" for name in named if name in shared]:
        return (
            f"All models of this server share one process, which has {', '.join(has[:3])}. Allow "
            "that version, or serve the model from nodes that have its own."
        )
    if numpy and f"numpy<{numpy + 1}" in cause:
        return (
            f"This server's tensors need numpy {numpy}, and may come back empty with a later one. "
            f"Allow numpy<{numpy + 1}, or use a server that has the later one."
        )
    return ""
