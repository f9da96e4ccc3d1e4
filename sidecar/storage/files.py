"""Describes the files of a source in the same terms for every kind of store."""

import hashlib
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from sidecar.storage.errors import SourceError, refusal

BLOCK_BYTES = 2**20
MAX_FILES = 200_000
MAX_DEPTH = 100
BY_CONTENT = "sha256:"  # This starts a tag or an origin that is the hash of the content.
UNPACKED = "unpacked"  # This is the tag of a file that has come out of an archive onto this disk.
START_BYTES = 1024  # This much of a file is enough to tell its kind.


@dataclass(frozen=True, slots=True)
class File:
    path: str  # The path in the file's store.
    size_bytes: int
    tag: str  # A hash, an ETag or a time, which changes whenever the content does.
    executable: bool = False
    content: bytes | None = None  # Only a generated file, which is in no store, has this.
    modified_at: int | None = None  # Only a file whose ETag is a placeholder has this.


@dataclass(frozen=True, slots=True)
class Layer:
    blob: File
    path: str  # The file or folder that it holds, if its manifest says so.
    is_tar: bool


@dataclass(frozen=True, slots=True)
class Layered(File):
    """An archive that is made of a registry's layers, the lowest first."""

    layers: tuple[Layer, ...] = ()
    top: str = ""  # An image has the model in this folder.


@dataclass(frozen=True, slots=True)
class Tree:
    """The listing of a folder, by paths relative to it."""

    files: Mapping[str, File]
    folders: frozenset[str] = field(default_factory=frozenset)  # Only empty ones matter.
    # The target of each link that stays inside. `files` also lists what lies behind these links.
    links: Mapping[str, str] = field(default_factory=dict)

    def versions(self) -> set[int]:
        tops = {name.partition("/")[0] for name in self.files if "/" in name}
        tops |= {name.partition("/")[0] for name in self.folders}
        return {int(top) for top in tops if is_version(top)}

    def below(self, path: str) -> "Tree | None":
        """Returns the files in one of its folders, if there are any."""
        prefix = f"{path}/" if path else ""
        files = {n.removeprefix(prefix): f for n, f in self.files.items() if n.startswith(prefix)}
        return Tree(files) if files else None

    def real_name(self, name: str) -> str:
        """Returns the name with every link in it resolved."""
        for link in with_parents(name) if self.links else ():
            if link in self.links:
                return self.real_name(self.links[link] + name.removeprefix(link))
        return name

    def size_bytes(self) -> int:
        return sum({self.real_name(name): f.size_bytes for name, f in self.files.items()}.values())

    def digest(self) -> str:
        """Hashes the listing. Empty folders count only as versions, as copying often drops them."""
        files = (f"{name}\0{f.size_bytes}\0{f.tag}" for name, f in sorted(self.files.items()))
        return digest_of((*files, *map(str, sorted(self.versions()))))


def sha256_of(blocks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


def hash_in(origin: str) -> str:
    """Returns the SHA-256 that an origin is, or "" if it is of another kind."""
    return origin.removeprefix(BY_CONTENT) if origin.startswith(BY_CONTENT) else ""


def digest_of(items: Iterable[str]) -> str:
    return sha256_of(item.encode(errors="surrogateescape") + b"\0\0" for item in items)[:32]


def is_version(name: str) -> bool:
    # Triton passes over a number with a leading zero.
    return name.isascii() and name.isdigit() and len(name) < 19 and name == str(int(name))


def is_clutter(name: str, keeps_history: bool = False) -> bool:
    """Tells whether a name is left out of models: Python's caches, macOS's metadata, the insides
    of a Kubernetes volume, and a clone's history, which revisions of release 0.1.0 include."""
    if name in (".git", ".hg", ".svn"):
        return not keeps_history
    return name in ("__pycache__", "__MACOSX", ".DS_Store") or name.startswith(("..", "._"))


def has_clutter(path: str, keeps_history: bool = False) -> bool:
    return any(is_clutter(name, keeps_history) for name in path.split("/"))


def leaves_folder(name: str) -> bool:
    return name.startswith("/") or ".." in name.split("/") or "\0" in name


def behind_link(name: str, links: Container[str]) -> bool:
    return bool(links) and any(path in links for path in with_parents(name))


def with_parents(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition("/")[0]


def too_deep(where: str) -> SourceError:
    return refusal(f"{where} has folders over {MAX_DEPTH} deep. Flatten them.")


def too_many_files(where: str) -> SourceError:
    return SourceError(
        f"{where} holds more than {MAX_FILES:,} files and folders. "
        "Point the source at one model's folder."
    )
