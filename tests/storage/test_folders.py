import os

import pytest

from mesh.spec import Recipe
from mesh.state import Device, Fault, Group, Role
from tests.storage.kit import MODEL, Node, ensemble, refusal, under, write


async def test_a_folder_arrives_byte_for_byte_under_the_models_name(node, tmp_path):
    files = {
        **MODEL,
        "config.pbtxt": b'name: "other"\r\nbackend: "python" newer: 1\r\n',
        "1/e": b"",
    }
    source = write(tmp_path / "a b", files)
    assert await node.files(source) == under("m", files)
    assert await node.files((tmp_path / "a b").as_uri() + "/") == under("m", files)


async def test_an_executable_stays_executable(node, tmp_path):
    source = write(tmp_path / "a", {**MODEL, "stub": b"#!"})
    (tmp_path / "a/stub").chmod(0o755)
    assert os.access(await node.fetch(await node.inspect(source)) / "m/stub", os.X_OK)


async def test_nodes_with_equal_files_agree_on_the_digest(node, tmp_path):
    here = await node.inspect(write(tmp_path / "a"))
    there = write(tmp_path / "b", {**MODEL, "1/__pycache__/model.pyc": b"x"})
    assert await Node(tmp_path).storage.digest(Recipe(there)) == here.digest


async def test_a_kubernetes_volume_reads_as_its_files(node, tmp_path):
    volume = tmp_path / "volume"
    write(volume / "..2026_01_01")
    (volume / "..data").symlink_to("..2026_01_01")
    for name in ("1", "config.pbtxt"):
        (volume / name).symlink_to(f"..data/{name}")
    assert await node.files(volume) == under("m")


async def test_loops_broken_links_and_pipes_are_passed_over(node, tmp_path):
    source = write(tmp_path / "a")
    for name, target in (("up", ".."), ("self", "self"), ("broken", "nowhere")):
        (tmp_path / "a/1" / name).symlink_to(target)
    os.mkfifo(tmp_path / "a/pipe")
    assert await node.files(source) == under("m")


async def test_a_path_that_this_node_lacks_is_left_to_another(node, tmp_path):
    revision = await node.inspect(write(tmp_path / "a"))
    (tmp_path / "a").rename(tmp_path / "unmounted")
    assert str(tmp_path / "a") in await refusal(node.fetch(revision), Fault.UNREADABLE)
    (tmp_path / "a").mkdir()  # A mount point with nothing on it.
    await refusal(node.inspect(tmp_path / "a"), Fault.UNREADABLE)


async def test_a_change_that_keeps_size_and_time_is_still_seen(node, tmp_path):
    revision = await node.inspect(write(tmp_path / "a"))
    file = tmp_path / "a/1/model.py"
    before = file.stat()
    file.write_bytes(MODEL["1/model.py"].upper())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    await refusal(node.fetch(revision), Fault.CHANGED)


async def test_a_known_digest_is_returned_without_parts(node, tmp_path):
    revision = await node.inspect(write(tmp_path / "a"))
    again = await node.storage.inspect("m", revision.recipe, revision.digest)
    assert (again.digest, again.parts) == (revision.digest, ())


@pytest.mark.parametrize(
    ("policy", "versions", "weights"),
    [
        ("", 1, 10),
        ("version_policy { all {} }", 3, 300),
        ("version_policy { latest { num_versions: 2 } }", 2, 20),
        ("version_policy { specific { versions: [1, 10] } }", 2, 300),
    ],
)
async def test_the_size_is_shared_files_and_the_largest_loaded_version(
    node, tmp_path, policy, versions, weights
):
    config = f"{policy} instance_group {{ count: 3 kind: KIND_CPU }}".encode()
    files = {f"{v}/model.onnx": bytes(size) for v, size in ((1, 300), (2, 20), (10, 10))}
    source = write(tmp_path / "a", {**files, "config.pbtxt": config, "labels.txt": bytes(7)})
    (part,) = (await node.inspect(source)).parts
    assert (part.name, part.role, part.backend) == ("m", Role.MAIN, "onnxruntime")
    assert (part.versions, part.size_bytes) == (versions, len(config) + 7 + weights)
    assert part.groups == (Group(Device.CPU, 3),)


@pytest.mark.parametrize(
    ("name", "place", "backend"),
    [
        ("stocks.onnx", "model.onnx", "onnxruntime"),
        ("net.PLAN", "model.plan", "tensorrt"),
        ("net.pt", "model.pt", "pytorch"),
        ("echo.py", "model.py", "python"),
    ],
)
async def test_a_bare_file_is_laid_out_as_triton_expects(node, tmp_path, name, place, backend):
    write(tmp_path, {name: b"weights"})
    assert (await node.inspect(tmp_path / name)).parts[0].backend == backend
    assert await node.files(tmp_path / name) == {f"m/1/{place}": b"weights"}


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"config.pbtxt": b"", "model.py": b""}, "has no version folder"),
        ({"config.pbtxt": b"", "01/model.py": b""}, "has no version folder"),
        (under("inner"), "looks like a repository"),
        ({"1/weights.bin": b""}, "has no config.pbtxt"),
        ({**MODEL, "config.pbtxt": b"\nmax_batch_size 8"}, "config.pbtxt, line 2: expected ':'"),
        ({**MODEL, "config.pbtxt": b"version_policy {specific {versions: 7}}"}, "version folder 7"),
        (ensemble("absent"), "the step absent is not at"),
        (ensemble("../outside"), "is no folder's name"),
        (ensemble("a"), "calls itself: a -> a"),
        (ensemble("m"), "a step of its own name"),
        (ensemble(), "without steps"),
    ],
)
async def test_what_triton_would_refuse_without_a_cause_is_named(node, tmp_path, files, why):
    write(tmp_path / "m")
    source = write(tmp_path / "a", files)
    assert why in await refusal(node.inspect(source))
    assert await node.storage.digest(Recipe(source))


async def test_an_ensemble_brings_its_steps_and_theirs(node, tmp_path):
    folders = {"all": ensemble("inner", "pre"), "inner": ensemble("pre", "net")}
    for name, files in {**folders, "pre": MODEL, "net": MODEL, "unused": MODEL}.items():
        write(tmp_path / name, files)
    revision = await node.inspect(tmp_path / "all")
    assert [(p.name, p.role, p.backend) for p in revision.parts] == [
        ("m", Role.MAIN, "ensemble"),
        ("pre", Role.STEP, "python"),
        ("net", Role.STEP, "python"),
        ("inner", Role.STEP, "ensemble"),
    ]
    assert (await node.fetch(revision) / "m/1").is_dir()
    write(tmp_path / "net", {"1/model.py": b"changed"})
    await refusal(node.fetch(revision), Fault.CHANGED)


async def test_a_helpers_digest_depends_only_on_its_files(node, tmp_path):
    write(tmp_path / "x", under("a") | under("tokenizer"))
    write(tmp_path / "y", under("b", ensemble("tokenizer")) | under("tokenizer"))
    one = await node.inspect(tmp_path / "x/a", "", "tokenizer")
    other = await node.inspect(tmp_path / "y/b", "", "tokenizer")
    assert one.helpers == other.helpers != ()
    assert [part.role for part in other.parts] == [Role.MAIN, Role.HELPER]


@pytest.mark.parametrize("name", ["secret__0123abcd", "secret__0123abcd__step"])
async def test_no_helper_or_step_of_one_can_stand_for_a_loaded_copy(node, tmp_path, name):
    write(tmp_path, under("a") | under("calls", ensemble(name)) | under(name))
    for helper in (name, "calls"):
        assert "as copies do" in await refusal(node.inspect(tmp_path / "a", "", helper))


async def test_a_folder_over_the_limit_is_refused(tmp_path):
    node = Node(tmp_path, max_unpacked_bytes=10)
    assert "--max-model-size" in await refusal(node.inspect(write(tmp_path / "a")))


async def test_a_repository_lists_its_model_folders_only(node, tmp_path):
    others = {"README": b"x", "docs/a.md": b"x", ".git/1/x": b"x"}
    files = under("a") | under("e", ensemble("a")) | {"b/1/model.onnx": b"x"} | others
    root = write(tmp_path / "repository", files)
    assert await node.storage.list_models(root) == [(n, f"{root}/{n}", []) for n in "abe"]
    assert "one model" in await refusal(node.storage.list_models(f"{root}/a"))
    await refusal(node.storage.list_models(f"{root}/absent"), Fault.UNREADABLE)
