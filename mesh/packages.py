"""How a revision records the packages that were installed for it, and which nodes can load them.

The node that inspects a source installs them, so all copies get one resolution. The revision's
digest then reads `<source>+<python>+<installed>`, and each part that has packages `sees` a folder
of them. A planner of release 0.1.0 keeps both of those, though it drops `Part.packages`. A node of
that release finds no such digest at the source, and so fails the load.
"""

from dataclasses import replace
from typing import NamedTuple

from mesh import backends
from mesh.state import Node, Part, Revision

FOLDER = ".packages"  # It lies beside the parts' folders, none of which may begin with a dot.


class Python(NamedTuple):
    """What decides the wheels that a model server can load."""

    version: str  # As in 3.12.3.
    machine: str
    glibc: str
    numpy: str = "0"  # The newest major version that the server's tensors work with, if any.

    @classmethod
    def of(cls, tag: str) -> "Python":
        return cls(*tag.split("-")[: len(cls._fields)])

    @property
    def tag(self) -> str:
        return "-".join(self)

    def __str__(self) -> str:
        numpy = f", numpy {self.numpy}" if self.numpy != "0" else ""
        return f"Python {self.version} ({self.machine}, glibc {self.glibc}{numpy})"

    def loads(self, built_for: "Python") -> bool:
        return (
            numbers(self.version)[:2] == numbers(built_for.version)[:2]
            and self.machine == built_for.machine
            and numbers(self.glibc) >= numbers(built_for.glibc)
            and int(self.numpy) >= int(built_for.numpy)
        )


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def digest_with(source: str, python: Python, installed: str) -> str:
    return f"{source}+{python.tag}+{installed}"


def pending(source: str) -> str:
    """Returns the digest of files whose packages have not been installed. They cannot be loaded."""
    return f"{source}++"


def is_pending(digest: str) -> bool:
    return digest.endswith("++")


def source_digest(digest: str) -> str:
    return digest.partition("+")[0]


def python_in(digest: str) -> Python | None:
    """Returns the Python that a revision's packages were installed for, if it has any."""
    tag = digest.partition("+")[2].partition("+")[0]
    return Python.of(tag) if tag else None


def folder_of(part: str) -> str:
    return f"{FOLDER}/{part}"


def has_own(part: Part) -> bool:
    return folder_of(part.name) in part.sees


def pins(revision: Revision) -> list[str]:
    return sorted({pin for part in filter(has_own, revision.parts) for pin in part.packages})


def is_installed(path: str) -> bool:
    """Tells whether a path among a revision's files is that of a package, and not the source's."""
    return path.startswith(f"{FOLDER}/")


def as_at_source(revision: Revision) -> Revision:
    """Returns the revision without its packages, to be compared with its source."""
    parts = (
        replace(part, sees=tuple(path for path in part.sees if not is_installed(path)))
        for part in revision.parts
    )
    return replace(revision, digest=source_digest(revision.digest), parts=tuple(parts))


def is_too_old(node: Node, revision: Revision) -> bool:
    return not node.loads_packages and source_digest(revision.digest) != revision.digest


def has_other_python(node: Node, revision: Revision) -> bool:
    """A node asks its server only when a model has packages. Until then it is tried."""
    built_for = python_in(revision.digest) if node.python else None
    return built_for is not None and not Python.of(node.python).loads(built_for)


def has_python_for(node: Node, parts: tuple[Part, ...]) -> bool:
    """Tells whether the node's server is of the kind that would run these parts' code."""
    if backends.of(parts[0]).in_workers:
        return bool(node.processes)
    return not node.processes and (not node.formats or "python" in node.formats)
