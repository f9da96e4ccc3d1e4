"""Tokens that can change only one owner's models: a folder with a file for each owner."""

import hashlib
import time
from pathlib import Path

from sidecar.base.log import ThrottledLog

_REREAD_S = 2.0


class OwnerTokens:
    """Reads the folder. A file holds one token a line, so a new token can be added before the old
    one goes."""

    def __init__(self, folder: Path, reserved: tuple[str, ...]) -> None:
        """Raises `ValueError` if the folder cannot be used. No owner's may be `reserved`."""
        self.folder, self._reserved = folder, reserved
        self._trouble = ThrottledLog("the owners' tokens")
        self._owners, flaw = self._read()
        self._read_at = time.monotonic()
        if flaw:
            raise ValueError(flaw)

    def owner_of(self, authorization: str) -> str:
        """Returns the owner whose token this is, or an empty string."""
        return self._current().get(_digest(authorization), "")

    def owners(self) -> set[str]:
        return set(self._current().values()) - {""}

    def _current(self) -> dict[bytes, str]:
        if time.monotonic() > self._read_at + _REREAD_S:
            self._read_at = time.monotonic()
            self._owners, flaw = self._read()
            self._trouble.report(flaw) if flaw else self._trouble.clear()
        return self._owners

    def _read(self) -> tuple[dict[bytes, str], str]:
        """Returns the owners by token, and any flaw. A token that is shared or not ASCII gives no
        rights."""
        owners, flaw = {_digest(f"Bearer {token}"): "" for token in self._reserved}, ""
        try:
            # Kubernetes keeps a Secret's own files under names that begin with dots.
            for file in sorted(self.folder.iterdir()):
                if file.name.startswith(".") or not file.is_file():
                    continue
                for token in file.read_text(errors="replace").split():
                    digest = _digest(f"Bearer {token}")
                    if not token.isascii() or owners.setdefault(digest, file.name) != file.name:
                        owners[digest] = ""
                        flaw = f"a token of {file.name} is not ASCII, or is also another's"
        except OSError as error:
            return {}, f"cannot read {error.filename}: {error.strerror}"
        return owners, flaw


def _digest(authorization: str) -> bytes:
    """Tokens are looked up by hash, so that the time of a lookup reveals nothing about them."""
    return hashlib.sha256(authorization.encode(errors="replace")).digest()
