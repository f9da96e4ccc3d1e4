"""The model folder: a cache by content within a budget, and the folders that are made from it."""

import os
import shutil
import tarfile
import zipfile
from dataclasses import replace

import pytest

from mesh.state import Status, copy_name
from sidecar.local import echo
from sidecar.records import codec
from sidecar.storage.manifest import Entry, Manifest
from sidecar.triton import config
from tests.support import stateful
from tests.support.staging import ModelFolder

MIB = 2**20


@pytest.fixture
def models(tmp_path):
    return ModelFolder(tmp_path / "models")


def weighty(folder, fill=b"w"):
    (echo.write(folder) / "1" / "weights").write_bytes(fill * 2 * MIB)
    return folder


def with_config(folder, text):
    with (folder / "config.pbtxt").open("a") as file:
        file.write(text)
    return folder


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'


async def test_the_files_used_last_are_kept_within_the_budget_and_across_a_restart(
    models, tmp_path
):
    holds = {}
    for model in ("loaded", "oldest", "older", "recent", "deleted"):
        holds[model] = await models.add(model, weighty(tmp_path / model, bytes([len(holds)])))
    holds["twin"] = await models.add("twin", tmp_path / "loaded")  # It costs nothing.
    for model in holds.keys() - {"loaded"}:
        holds[model].end()

    await models.repository.tidy(
        held=lambda slot: slot[0] == "loaded",
        wanted=lambda slot: slot[0] != "deleted",
        budget_bytes=5 * MIB,
    )
    assert list(models.root.glob("*__*")) == [holds["loaded"].folder]
    assert models.disk_bytes() // MIB == 6
    cache = ModelFolder(models.root).repository.cache
    kept = {model for model, hold in holds.items() if cache.manifest((model, hold.revision.id))}
    assert kept == {"loaded", "older", "recent", "twin"}


async def test_a_model_that_writes_to_its_folder_changes_no_later_copy(models, tmp_path):
    first = await models.add("first", weighty(tmp_path / "source"))
    second = await models.add("second", tmp_path / "source")
    assert models.disk_bytes() // MIB == 2

    weights, code = first.folder / "1" / "weights", first.folder / "1" / "model.py"
    assert not weights.stat().st_mode & 0o222
    code.write_text("spoilt")
    weights.chmod(0o644)  # As root need not.
    with weights.open("r+b") as file:
        file.write(b"spoilt")
    assert (second.folder / "1" / "model.py").read_text() != "spoilt"
    third = await models.add("third", tmp_path / "source")
    assert (third.folder / "1" / "weights").read_bytes() == b"w" * 2 * MIB


@pytest.mark.parametrize("packing", ["folder", "tar", "zip"])
async def test_links_inside_a_model_stay_links_and_count_once(models, tmp_path, packing):
    source = echo.write(tmp_path / "m")
    for folder in ("blobs", "snapshots/abc"):
        (source / "1" / "hf" / folder).mkdir(parents=True)
    (source / "1/hf/blobs/f00").write_bytes(bytes(4 * MIB))
    (source / "1/hf/snapshots/abc/model.bin").symlink_to("../../blobs/f00")
    (source / "1/latest").symlink_to("hf/snapshots/abc")
    if packing == "tar":
        with tarfile.open(tmp_path / "m.tar", "w") as tar:
            tar.add(source, "m")
    elif packing == "zip":
        with zipfile.ZipFile(tmp_path / "m.zip", "w") as packed:
            for path in (path for path in source.rglob("*") if path.is_file() or path.is_symlink()):
                entry = zipfile.ZipInfo(str(path.relative_to(tmp_path)))
                entry.external_attr = path.lstat().st_mode << 16
                packed.writestr(
                    entry, str(path.readlink()) if path.is_symlink() else path.read_bytes()
                )

    hold = await models.add("m", source if packing == "folder" else f"{source}.{packing}")
    assert hold.revision.parts[0].size_bytes // MIB == models.disk_bytes() // MIB == 4
    link = hold.folder / "1/latest/model.bin"
    assert link.is_symlink() and link.resolve() == hold.folder / "1/hf/blobs/f00"


async def test_an_environment_beside_the_model_is_brought_sized_and_has_one_real_path(
    models, tmp_path
):
    (tmp_path / "envs").mkdir()
    (tmp_path / "envs" / "py.tar.gz").write_bytes(bytes(MIB))
    (tmp_path / "envs" / "unused.tar.gz").write_bytes(b"no")
    source = echo.write(tmp_path / "m")
    with_config(
        source, parameter("EXECUTION_ENV_PATH", "$$TRITON_MODEL_DIRECTORY/../envs/py.tar.gz")
    )
    holds = [await models.add("m", source, reload=number) for number in range(2)]

    (real,) = {(hold.folder / "../envs/py.tar.gz").resolve() for hold in holds}
    assert real.stat().st_size == holds[0].revision.parts[0].size_bytes // MIB * MIB == MIB
    assert not (holds[0].folder / "../envs/unused.tar.gz").exists()


async def test_tensorrt_llms_literal_paths_lead_to_what_has_come_with_it(models, tmp_path):
    source = tmp_path / "tensorrt_llm"
    for name in ("tensorrt_llm/1/config.json", "tokenizer/tokenizer.json"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("{}")
    with_config(source, 'backend: "tensorrtllm"\n')
    with_config(source, parameter("gpt_model_path", "/triton_model_repo/tensorrt_llm/1"))
    with_config(source, parameter("tokenizer_dir", "$$TRITON_MODEL_DIRECTORY/../tokenizer"))
    with_config(source, parameter("encoder_model_path", "/mounted/encoder"))

    hold = await models.add("tensorrt_llm", source)
    given = config.parsed((hold.folder / "config.pbtxt").read_bytes()).parameters
    paths = {key: tmp_path / value.string_value for key, value in given.items()}
    assert (paths["gpt_model_path"] / "config.json").samefile(hold.folder / "1/config.json")
    assert (paths["tokenizer_dir"] / "tokenizer.json").samefile(
        hold.folder / "../tokenizer/tokenizer.json"
    )
    assert str(paths["encoder_model_path"]) == "/mounted/encoder"


async def test_a_step_is_shared_unless_it_has_changed_its_folder_or_may_be_broken(models, tmp_path):
    def add(name):
        source = tmp_path / name
        return models.add(name, stateful.ensemble(source, name, "same").recipe.source)

    first, second = await add("first"), await add("second")
    assert [first.names[step] == second.names[step] for step in ("preprocess", "core")] == [
        True
    ] * 2

    (models.root / first.names["core"] / "1" / "log").write_text("written")
    first.parts["core"].staged_at -= 1  # A file's time is coarser than the clock.
    third = await add("third")
    assert [third.names[step] == first.names[step] for step in ("preprocess", "core")] == [
        True,
        False,
    ]
    second.spoil()
    assert (await add("fourth")).names["preprocess"] != first.names["preprocess"]


async def test_steps_are_equal_by_their_content_and_not_by_their_stores_tags(models, tmp_path):
    holds = []
    for name in ("english", "german"):
        source = stateful.ensemble(tmp_path / name, name, label=name).recipe.source
        revision = await models.inspect(name, source)
        parts = tuple(replace(part, digest="the same time of day") for part in revision.parts)
        holds.append(await models.stage(name, replace(revision, parts=parts)))
    assert holds[0].names["core"] != holds[1].names["core"]


@pytest.mark.parametrize("changed", [False, True], ids=["as staged", "written to"])
async def test_a_folder_that_the_first_release_has_staged_is_taken_into_the_cache(
    tmp_path, changed
):
    models = ModelFolder(tmp_path / "models")
    revision = await models.inspect("m", with_config(weighty(tmp_path / "source"), 'name: "m"'))
    name = copy_name("m", revision.id)
    staged = shutil.move(tmp_path / "source", models.root / name) / "config.pbtxt"
    staged.write_bytes(config.renamed(staged.read_bytes(), name, {}))
    record = models.root / ".triton-mesh" / "copies" / name
    record.write_bytes(codec.encode(Status("m", target=revision)))
    if changed:
        os.utime(staged, (record.stat().st_mtime + 1,) * 2)

    repository = ModelFolder(models.root).repository
    await repository.tidy(lambda _: False, lambda _: True, budget_bytes=5 * MIB)
    assert not staged.exists()
    if changed:
        assert repository.cache.manifest(("m", revision.id)) is None
        return
    hold = repository.sharing.hold("m", revision, ())
    await repository.stage(hold, repository.cache.manifest(("m", revision.id)))
    assert config.parsed(staged.read_bytes()).name == name
    assert (staged.parent / "1" / "weights").read_bytes() == b"w" * 2 * MIB


@pytest.mark.parametrize(
    ("files", "links"),
    [
        ({"../out": Entry("0" * 64, 1)}, {}),
        ({"m/a": Entry("../../out", 1)}, {}),
        ({"m/a": Entry("0" * 64, 1, origin="sha256:" + "1" * 64)}, {}),
        ({}, {"m/a": "../out"}),
        ({"m/a/b": Entry("0" * 64, 1)}, {"m/a": "m/c"}),
    ],
)
def test_a_manifest_that_leads_outside_is_refused(files, links):
    with pytest.raises(ValueError, match="corrupt"):
        Manifest.decoded(Manifest("digest", files, links, ()).encoded())
