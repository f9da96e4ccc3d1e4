"""The default for `--memory`."""

import os
from pathlib import Path

_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SHARE_FOR_MODELS = 0.85  # The rest is for Triton itself, requests and this process.


def available_bytes() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in map(Path, _LIMIT_FILES):
        if path.exists() and (text := path.read_text().strip()).isdecimal():
            limits.append(int(text))
    return int(min(limits) * _SHARE_FOR_MODELS)
