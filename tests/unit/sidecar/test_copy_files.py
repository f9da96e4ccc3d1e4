"""A copy's files are checked against their hashes, whoever else has used or repaired them."""

import pytest

from mesh.state import Copy, CopyState
from sidecar.node.copy_files import CopyFiles
from sidecar.node.fetcher import Fetcher
from sidecar.records.view import View
from sidecar.storage import SourceError
from tests.support.staging import NO_PACKAGES, ModelFolder, rot
from triton_mesh.commands.local import echo

WEIGHTS = b"w" * 5000


@pytest.fixture
def models(tmp_path):
    (echo.write(tmp_path / "helper") / "1/weights").write_bytes(WEIGHTS)
    echo.write(tmp_path / "m")
    return ModelFolder(tmp_path / "models")


async def staged(models, name, source, **fields):
    repository, revision = models.repository, await models.inspect(name, source, **fields)
    hold = repository.sharing.hold(name, revision, ())
    fetcher = Fetcher(View(), repository.cache, models.storage, NO_PACKAGES, None, 10)
    files = CopyFiles(hold, repository, fetcher)
    copy = Copy(name, revision.id, "node", CopyState.STAGING)
    await repository.stage(hold, await files.fetch(copy, lambda: None))
    return files, hold


def spoil_weights(models):
    blobs = models.repository.cache.blobs.root.iterdir()
    rot(next(blob for blob in blobs if blob.read_bytes() == WEIGHTS))


async def test_a_copy_made_from_a_bad_file_fails_though_another_has_since_repaired_it(
    models, tmp_path
):
    await staged(models, "earlier", tmp_path / "helper")
    spoil_weights(models)
    slow, _ = await staged(models, "slow", tmp_path / "helper")
    quick, _ = await staged(models, "quick", tmp_path / "helper")
    assert not await quick.are_sound()
    repaired, _ = await staged(models, "repaired", tmp_path / "helper")
    assert await repaired.are_sound()
    assert not await slow.are_sound()


async def test_a_helper_made_from_a_bad_file_fails_every_copy_that_joins_it(models, tmp_path):
    await staged(models, "earlier", tmp_path / "helper")
    spoil_weights(models)
    first, first_hold = await staged(models, "first", tmp_path / "m", helpers=("helper",))
    assert not await first.are_sound()
    second, second_hold = await staged(models, "second", tmp_path / "m", helpers=("helper",))
    assert not await second.are_sound()
    first_hold.release(), second_hold.release()
    third, _ = await staged(models, "third", tmp_path / "m", helpers=("helper",))
    assert await third.are_sound()
    assert (models.root / "helper/1/weights").read_bytes() == WEIGHTS


async def test_files_are_checked_before_the_load_if_the_last_check_never_ended(models, tmp_path):
    _, crashed = await staged(models, "m", tmp_path / "helper")
    crashed.end()
    spoil_weights(models)
    files, hold = await staged(models, "m", tmp_path / "helper")
    assert (models.root / hold.names["m"] / "1/weights").read_bytes() == WEIGHTS
    assert await files.are_sound()


async def test_triton_is_never_sent_to_an_environment_that_has_gone_bad(models, tmp_path):
    path = "$$TRITON_MODEL_DIRECTORY/1/weights"
    with (tmp_path / "helper/config.pbtxt").open("a") as config:
        config.write(
            f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{path}" }} }}'
        )
    await staged(models, "earlier", tmp_path / "helper")
    spoil_weights(models)
    with pytest.raises(SourceError, match="damaged"):
        await staged(models, "later", tmp_path / "helper")
