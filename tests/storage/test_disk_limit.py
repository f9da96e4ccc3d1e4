"""A model folder stays within `--disk-limit`, although its file system has room."""

import asyncio
import os
import random

import pytest

from sidecar.storage.cache import limit
from sidecar.storage.cache.limit import DiskLimit
from sidecar.storage.errors import DiskFull
from tests.storage.kit import MODEL, write
from tests.support.staging import ModelFolder

MIB = 2**20


def limited(tmp_path, limit_bytes):
    folder = ModelFolder(tmp_path / "models")
    folder.repository.cache.limit = DiskLimit(folder.root, limit_bytes)
    return folder


def source(tmp_path, name):
    write(tmp_path / name, {**MODEL, "1/weights": random.Random(name).randbytes(2 * MIB)})
    return tmp_path / name


async def test_a_download_that_would_pass_the_limit_with_its_copy_does_not_begin(tmp_path):
    folder = limited(tmp_path, 7 * MIB)
    await folder.add("a", source(tmp_path, "a"))
    cached_bytes = folder.cached_bytes()
    with pytest.raises(DiskFull, match=r"--disk-limit of 7 MiB .* needs 2 MiB to fetch it and 2"):
        await folder.add("b", source(tmp_path, "b"))
    assert folder.cached_bytes() == cached_bytes


async def test_copies_of_cached_files_that_are_made_at_once_share_the_room(tmp_path):
    folder, same = limited(tmp_path, 7 * MIB), source(tmp_path, "a")
    await folder.add("a", same)
    added = await asyncio.gather(*(folder.add(m, same) for m in "bcd"), return_exceptions=True)
    assert sum(isinstance(each, DiskFull) for each in added) == 2
    assert await folder.repository.cache.limit.free_bytes() > 0


async def test_files_of_unknown_size_are_stopped_once_they_pass_it(tmp_path, monkeypatch):
    monkeypatch.setattr(limit, "_WATCH_EVERY_S", 0.001)
    cache = limited(tmp_path, MIB).repository.cache
    with pytest.raises(DiskFull, match="too small for m: its files have filled it"):
        async with cache.intake("m", "revision") as intake:
            for number in range(10_000):
                (intake.folder / str(number)).write_bytes(os.urandom(64 * 1024))
                await asyncio.sleep(0.005)
    assert await cache.limit.free_bytes() > 0
