"""What an inspection reads of a model's GPUs, and how its staged files are rewritten for others."""

import json

import pytest

from mesh.state import Engine
from sidecar.protocols import pbtxt
from sidecar.runtimes.repository import Repository
from sidecar.runtimes.triton.staging import TritonStaging
from sidecar.storage import SourceError
from tests.support.staging import ModelFolder

TWO_GROUPS = """backend: "onnxruntime"  # a comment
instance_group [ { name: "fast" count: 2, gpus: [0, 1] from_a_later_release: 1 },
                 < kind: KIND_CPU; count: 3 > ]
max_batch_size: 4  # and no last newline"""
TENSORRT_LLM = """backend: "%s" max_batch_size: 64
instance_group [{ count: 2 kind: KIND_CPU }]
parameters [{ key: "a" value: { string_value: "b" } },
            { key: "gpu_device_ids", value: { string_value: "%s" } }]"""


class Staging:
    def __init__(self, folder):
        self.source, self.models = folder / "source", ModelFolder(folder / "models")
        (self.source / "1").mkdir(parents=True)

    async def inspect(self, text, gpus=None, name="model.onnx", content=""):
        if text:
            (self.source / "config.pbtxt").write_text(text)
        (self.source / "1" / name).write_text(content)
        self.revision = await self.models.inspect("m", self.source, gpus=gpus)
        return self.revision.parts[0]

    async def on(self, *gpus):
        hold = await self.models.stage("m", self.revision, gpus)
        hold.end()
        self.folder = hold.folder
        return pbtxt.parsed((self.folder / "config.pbtxt").read_bytes())


@pytest.fixture
def staging(tmp_path):
    return Staging(tmp_path)


def groups(settings):
    kinds = settings.instance_group[0].Kind
    return [(kinds.Name(g.kind), g.count, list(g.gpus)) for g in settings.instance_group]


async def test_groups_get_the_chosen_gpus_again_and_again_and_keep_all_else(staging):
    await staging.inspect(TWO_GROUPS, gpus=1)
    for gpu in (3, 0):
        settings = await staging.on(gpu)
        assert groups(settings) == [("KIND_GPU", 2, [gpu]), ("KIND_CPU", 3, [])]
    assert (settings.max_batch_size, settings.instance_group[0].name) == (4, "fast")
    assert "from_a_later_release: 1" in (staging.folder / "config.pbtxt").read_text()

    restarted = Repository(staging.models.root, TritonStaging)
    restarted.open()
    assert restarted.staged["m", staging.revision.id].gpus == (0,)


async def test_a_model_without_the_field_is_left_as_it_is(staging):
    await staging.inspect(TWO_GROUPS)
    await staging.on()
    assert (staging.folder / "config.pbtxt").read_text() == TWO_GROUPS


async def test_a_model_without_a_config_gets_one(staging):
    await staging.inspect("", gpus=2)
    assert groups(await staging.on(1, 2)) == [("KIND_GPU", 0, [1, 2])]


@pytest.mark.parametrize("backend", ["tensorrtllm", "python"])
async def test_tensorrt_llm_is_read_and_told_by_its_parameter(staging, backend):
    part = await staging.inspect(TENSORRT_LLM % (backend, "0, 1; 2, 3"), gpus=4)
    assert part.engine == Engine((0, 1, 2, 3), width=2, batch=64)
    settings = await staging.on(3, 4, 6, 7)
    told = {key: value.string_value for key, value in settings.parameters.items()}
    assert told == {"a": "b", "gpu_device_ids": "3,4;6,7"}
    assert groups(settings) == [("KIND_CPU", 2, [])]


async def test_vllm_is_told_by_kind_gpu_unless_it_has_the_first(staging):
    arguments = json.dumps({"model": "x", "gpu_memory_utilization": 0.4, "max_num_seqs": 16})
    text = 'backend: "vllm" instance_group [{ count: 1 kind: KIND_MODEL }]'
    part = await staging.inspect(text, name="model.json", content=arguments)
    assert part.engine == Engine((0,), 1, 0.4, 16)
    assert groups(await staging.on(2)) == [("KIND_GPU", 1, [2])]
    assert groups(await staging.on(0)) == [("KIND_MODEL", 1, [])]


@pytest.mark.parametrize(
    ("content", "cause"),
    [("{", "Invalid JSON"), ('{"gpu_memory_utilization": 90}', "gpu_memory_utilization: Input")],
)
async def test_a_model_json_that_vllm_would_refuse_is_named(staging, content, cause):
    with pytest.raises(SourceError, match=f"1/model.json, {cause}"):
        await staging.inspect('backend: "vllm"', name="model.json", content=content)


async def test_a_python_model_is_started_through_a_launcher_that_knows_its_file(staging):
    text = 'backend: "python" default_model_filename: "run.py" instance_group { kind: KIND_MODEL }'
    await staging.inspect(text, gpus=1, name="run.py")
    assert (await staging.on(5)).default_model_filename == "run.py"
    launcher = (staging.folder / "1" / "run.py").read_text()
    assert "chosen := [5]" in launcher and "'triton_mesh_run.py'" in launcher


async def test_files_are_shared_with_the_group_of_a_folder_that_is(staging):
    staging.models.root.chmod(0o2775)
    await staging.inspect(TWO_GROUPS)
    await staging.on()
    assert {p.stat().st_mode & 0o060 for p in (staging.folder, *staging.folder.rglob("*"))} == {
        0o060
    }
