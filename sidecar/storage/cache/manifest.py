"""A manifest lists a revision's files by their hashes, at their paths in a Triton repository."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from posixpath import normpath
from typing import NamedTuple

from mesh import packages
from sidecar.storage.files import BY_CONTENT, behind_link, digest_of, leaves_folder

_FORMAT = 1
_WITH_PACKAGES = 2  # Release 0.1.0 must refuse such files, as it would load them without these.
_ENCODED_AT_ONCE = 2000
SHA256 = re.compile(r"[0-9a-f]{64}")


class StoredFile(NamedTuple):
    sha256: str
    size_bytes: int
    executable: bool = False
    origin: str = ""  # See `Store.origin`.


@dataclass(frozen=True, slots=True)
class Manifest:
    digest: str  # The digest of the revision.
    files: Mapping[str, StoredFile]
    links: Mapping[str, str]  # The target of each link.
    folders: tuple[str, ...]

    def blobs(self) -> dict[str, int]:
        """Returns the size of each distinct file, by its hash."""
        return {entry.sha256: entry.size_bytes for entry in self.files.values()}

    def digest_under(self, tops: Collection[str]) -> str:
        """Hashes the content at these paths. Unlike a source's digest, it uses no store's tags."""
        prefixes = tuple(f"{top}/" for top in tops)

        def inside(path: str) -> bool:
            return path.startswith(prefixes) or path in tops

        files = (f"{n}\0{e.sha256}\0{e.executable}" for n, e in self.files.items() if inside(n))
        links = (f"{name}\0{target}" for name, target in self.links.items() if inside(name))
        return digest_of(sorted((*files, *links)))

    def bytes_under(self, tops: Collection[str]) -> int:
        prefixes, files = tuple(f"{top}/" for top in tops), self.files.items()
        return sum(entry.size_bytes for name, entry in files if f"{name}/".startswith(prefixes))

    def encoded(self) -> bytes:
        """Encodes in pieces, as one call for 100,000 files would hold up the event loop."""
        names = list(self.files)
        groups = (
            names[at : at + _ENCODED_AT_ONCE] for at in range(0, len(names), _ENCODED_AT_ONCE)
        )
        files = ", ".join(json.dumps({n: self.files[n] for n in group})[1:-1] for group in groups)
        digest, links, folders = map(json.dumps, (self.digest, self.links, self.folders))
        version = _WITH_PACKAGES if packages.python_in(self.digest) else _FORMAT
        return f"[{version}, {digest}, {{{files}}}, {links}, {folders}]".encode()

    @classmethod
    def decoded(cls, data: bytes) -> "Manifest":
        """Raises `ValueError` if the manifest is damaged, or a path in it leaves the folder."""
        try:
            version, digest, listed, links, folders = json.loads(data, parse_int=_number)
            files = {name: StoredFile(*entry) for name, entry in listed.items()}
            paths = (*files, *links, *links.values(), *folders)
            sound = version in (_FORMAT, _WITH_PACKAGES) and all(map(_is_sound, files.values()))
            sound = sound and not any(leaves_folder(path) for path in paths)
            made = (*files, *folders, *(name.rpartition("/")[0] for name in links))
            if not sound or (links and any(behind_link(normpath(path), links) for path in made)):
                raise ValueError
        except (TypeError, AttributeError, ValueError):
            raise ValueError("the manifest is corrupt") from None
        return cls(digest, files, links, tuple(folders))


def _number(digits: str) -> int:
    """Gives other threads a turn for each file. The JSON parser does so only in Python calls."""
    return int(digits)


def _is_sound(entry: StoredFile) -> bool:
    agrees = not entry.origin.startswith(BY_CONTENT) or entry.origin == BY_CONTENT + entry.sha256
    return agrees and entry.size_bytes >= 0 and SHA256.fullmatch(entry.sha256) is not None
