"""How much memory a process uses, and may use: its cgroup's limit, or else the machine's."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from mesh.memory.measure import CAPACITY_SHARE

_LIMIT_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}


def for_models(pid: int | str = "self", proc: Path = Path("/proc")) -> int | None:
    """The share of a process's memory limit that models may take.

    It is None if the process is in another cgroup than this one, and that cgroup cannot be read
    from here, as between two containers that run as different users.
    """
    kind, cgroup = _cgroup_of(proc / str(pid))
    folders = [*_folders(proc / str(pid), kind, cgroup), *_folders(proc / "self", kind, cgroup)]
    if not folders and (kind, cgroup) != _cgroup_of(proc / "self"):
        return None
    limits = [psutil.virtual_memory().total]
    for folder in folders:
        with suppress(FileNotFoundError, ValueError):  # No limit reads "max", or has no file.
            limits.append(int((folder / _LIMIT_FILES[kind]).read_text()))
    return int(min(limits) * CAPACITY_SHARE)


def private_bytes(process: psutil.Process) -> int:
    """Leaves out mapped files, which processes share and the kernel can drop under pressure."""
    memory = process.memory_info()
    return int(memory.rss - memory.shared)


def _cgroup_of(process: Path) -> tuple[str, PurePosixPath]:
    """The kind of file system that has the memory controller, and the process's path in it."""
    paths: dict[str, PurePosixPath] = {}
    with suppress(FileNotFoundError):  # The kernel has no cgroups.
        for line in (process / "cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    if "memory" in paths:
        return "cgroup", paths["memory"]
    return "cgroup2", paths.get("", PurePosixPath("/"))


def _folders(viewer: Path, kind: str, cgroup: PurePosixPath) -> Iterator[Path]:
    """The cgroup's folder and those above it, as far as the process `viewer` has them mounted."""
    with suppress(OSError):  # Only its own user may look into a process's mounts.
        for mount in (viewer / "mountinfo").read_text().splitlines():
            _, _, _, root, mounted_at, *_, mount_kind, _, options = mount.split(" ")
            has_memory = kind == "cgroup2" or "memory" in options.split(",")
            if mount_kind == kind and has_memory and cgroup.is_relative_to(root):
                inside, top = cgroup.relative_to(root), viewer / "root" / mounted_at.lstrip("/")
                if ".." not in inside.parts and top.is_dir():
                    yield from (top / each for each in (inside, *inside.parents))
