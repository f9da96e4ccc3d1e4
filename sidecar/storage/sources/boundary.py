"""Keeps models away from the sidecar's secrets, and inside `--allow-source` and their `sources`.

A path is checked after its links are resolved. The file is then opened by that real path, with no
link followed, so a link that is swapped in after the check makes the read fail.
"""

import errno
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import BinaryIO

from mesh.owner_limits import outside_sources
from mesh.owners import Owner
from sidecar.storage.errors import OverLimit, SourceError, changed, outside
from sidecar.storage.sources.secrets import Secrets, Whereabouts, identity_of

Opener = Callable[[Path], BinaryIO]

_MAX_LINKS = 40  # Linux allows no longer chain of links either.
_IN_SNAPSHOT = re.compile(r"(?P<repository>.*/(models|datasets|spaces)--[^/]+)/snapshots/[^/]+/.+")


class Boundary:
    """Holds the rules for one operation, as secrets and prefixes may be links. It blocks."""

    def __init__(
        self, secrets: Secrets, allowed: Sequence[str], owner: Owner | None = None
    ) -> None:
        self._secrets, self._allowed, self._owner = Whereabouts(secrets), allowed, owner
        self._of_node, self._of_owner = _Folders(allowed), _Folders(owner.sources if owner else ())

    def admit(self, path: Path, real: str = "") -> str:
        """Raises `SourceError`, or returns the real path. A caller that knows it passes it in."""
        real = real or os.path.realpath(path)
        if self._secrets.include(real):
            raise _secret(path)
        if self._owner and not self._of_owner.hold(path, real):
            raise OverLimit(outside_sources(self._owner, str(path), path.is_symlink()))
        if not self._of_node.hold(path, real):
            raise outside(str(path), self._allowed, is_link=path.is_symlink())
        return real

    @contextmanager
    def opener(self) -> Iterator[Opener]:
        """Yields a function that checks and opens files. It keeps the last file's folder open."""
        held, parent, real_folder = "", -1, lru_cache(maxsize=1)(os.path.realpath)

        def open_file(path: Path) -> BinaryIO:
            nonlocal held, parent
            (folder, name), check = os.path.split(path), partial(self._check, path)
            known = "" if path.is_symlink() else posixpath.join(real_folder(folder), name)
            real = self.admit(path, known)
            if posixpath.dirname(real) != held:
                inner = _open_folder(posixpath.dirname(real), check)
                closing.close()
                closing.callback(os.close, inner)
                held, parent = posixpath.dirname(real), inner
            return _open_in(parent, real, check)

        with ExitStack() as closing:
            yield open_file

    def _check(self, path: Path, status: os.stat_result) -> None:
        """Refuses a secret under another name, such as a hard link or a second mount."""
        if identity_of(status) in self._secrets.identities:
            raise _secret(path)


class _Folders:
    """The real places of the paths among some prefixes. No prefixes hold everything."""

    def __init__(self, prefixes: Sequence[str]) -> None:
        paths = (prefix for prefix in prefixes or ["/"] if prefix.startswith("/"))
        self._folders = tuple(f"{os.path.realpath(path).rstrip('/')}/" for path in paths)

    def hold(self, path: Path, real: str) -> bool:
        return self._allows(real) or self._is_hub_blob(path, real)

    def _allows(self, real: str) -> bool:
        return f"{real}/".startswith(self._folders)

    def _is_hub_blob(self, path: Path, real: str) -> bool:
        """Tells whether a path leads through an allowed Hugging Face snapshot to its own blob.

        A snapshot's file is a link to `blobs/<hash>` in its own repository. That may be a link in
        turn, to a store that the whole cache shares.
        """
        chain = _chain(path)
        for at, link in enumerate(chain[:-1]):
            if (snapshot := _IN_SNAPSHOT.fullmatch(link)) and self._allows(link):
                blob, repository = chain[at + 1], snapshot["repository"]
                if posixpath.dirname(blob) == f"{repository}/blobs" and Path(real).is_file():
                    return real == blob or _shares(Path(blob), Path(real))
        return False


def open_without_links(real: str) -> BinaryIO:
    """Opens an absolute path one name at a time, and fails if any of them is a link."""
    parent = _open_folder(posixpath.dirname(real), lambda _: None)
    try:
        return _open_in(parent, real, lambda _: None)
    finally:
        os.close(parent)


def _open_folder(real: str, check: Callable[[os.stat_result], None]) -> int:
    parent = os.open("/", os.O_PATH)
    try:
        for name in filter(None, real.split("/")):
            inner = _open_name(parent, name, os.O_PATH | os.O_DIRECTORY, real)
            os.close(parent)
            parent = inner
            check(os.fstat(parent))
    except BaseException:
        os.close(parent)
        raise
    return parent


def _open_in(parent: int, real: str, check: Callable[[os.stat_result], None]) -> BinaryIO:
    opened = _open_name(parent, posixpath.basename(real), os.O_RDONLY, real)
    try:
        check(os.fstat(opened))
        return os.fdopen(opened, "rb", buffering=0)
    except BaseException:
        os.close(opened)
        raise


def _open_name(parent: int, name: str, flags: int, real: str) -> int:
    try:
        return os.open(name, flags | os.O_NOFOLLOW, dir_fd=parent)
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENOTDIR):  # The name has become a link.
            raise changed(real) from None
        raise


def _chain(path: Path) -> list[str]:
    """Returns the real place of each link on the way from `path` to its file, then the file's."""
    chain: list[str] = []
    while len(chain) <= _MAX_LINKS:
        path = Path(os.path.realpath(path.parent), path.name)
        chain.append(str(path))
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return chain


def _shares(blob: Path, stored: Path) -> bool:
    """Tells whether the cache's shared store lists this blob as a user of the stored file."""
    cache = blob.parents[2]
    if stored == cache / "blobs" / stored.name[:2] / stored.name:
        with suppress(OSError, ValueError):
            return str(blob.relative_to(cache)) in Path(f"{stored}.refs").read_text().splitlines()
    return False


def _secret(path: Path) -> SourceError:
    return SourceError(
        f"{path} is {'a link to' if path.is_symlink() else 'among'} the sidecar's own secrets or "
        "state. No model may have those, whatever --allow-source says. "
        "Remove it from the model, or keep the model's files in a folder of their own.",
        lasting=True,
    )
