"""Which requirements a model has, and which of their lines are refused."""

import pytest

from mesh.spec import Recipe
from sidecar.storage import SourceError, Storage
from tests.storage.kit import MODEL, ensemble, tarred, under, write

SETTINGS = {"model-settings.json": b'{"implementation": "models.M"}', "models.py": b""}


@pytest.fixture
def inspect(tmp_path):
    async def inspect(files, source="m", flag=True, **fields):
        write(tmp_path / "r", files)
        storage = Storage(tmp_path / "scratch", reads_requirements=flag)
        return (await storage.inspect("m", Recipe(f"{tmp_path}/r/{source}", **fields))).requirements

    return inspect


def model(requirements, files=MODEL, name="m"):
    return under(name, {**files, "requirements.txt": requirements})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_file_is_read_as_pip_reads_it(inspect, encoding):
    text = (
        "# Größen\r\n\r\n--prefer-binary\r\n  Shade [dark] >= 1.0 , <3  # why\r\n"
        'tint==2; python_version >= "3.8" \\\r\n\t--hash=sha256:ab \\\r\n --hash sha256:cd\r\n'
        "-r more/base.txt\r\n--constraint=pins.txt\r\nlast \\"
    )
    others = {"more/base.txt": b"base\n-r ../requirements.txt", "pins.txt": b"deep<2"}
    [asked] = (await inspect(model(text.encode(encoding)) | under("m", others))).values()
    assert asked.wanted == [
        "Shade[dark]<3,>=1.0",
        'tint==2; python_version >= "3.8" --hash=sha256:ab --hash=sha256:cd',
        "last",
        "base",
    ]
    assert asked.constraints == ["deep<2"]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--index-url http://127.0.0.1:1/simple", "only the node's --package-index"),
        ("--extra-index-url=http://127.0.0.1:1/simple", "only the node's --package-index"),
        ("-ihttp://127.0.0.1:1/simple", "only the node's --package-index"),
        ("-f wheels", "only the node's --package-index"),
        ("-e .", "editable"),
        ("--no-binary :all:", "an option"),
        ("--pre", "pre-release"),
        ("shade @ http://127.0.0.1:1/shade.whl", "a URL"),
        ("shade@wheels", "a URL"),
        ("git+http://127.0.0.1:1/shade.git", "a URL"),
        ("./wheels/shade", "a path"),
        (".", "a path"),
        ("shade-1.0-py3-none-any.whl", "a file"),
        ("shade-1.0.tar.gz", "a file"),
        ("-r ../common.txt", "outside the model's folder"),
        ("-c /etc/pins.txt", "outside the model's folder"),
        ("-r http://127.0.0.1:1/r.txt", "outside the model's folder"),
        ("-r absent.txt", "not in the model's folder"),
        ('shade; os_name == "${UV_DEFAULT_INDEX}"', "a variable"),
        ("shade --config-settings=a=b", "no requirement"),
        ("shade=1.0", "no requirement"),
    ],
)
async def test_a_line_that_leads_elsewhere_is_refused_with_its_place(inspect, line, reason):
    with pytest.raises(SourceError) as caught:
        await inspect(model(f"tint\n\n{line}\n".encode()) | {"common.txt": b"shade"})
    assert f"m/requirements.txt, line 3: `{line}` " in str(caught.value)
    assert reason in str(caught.value)
    assert caught.value.problem.lasting


async def test_a_refused_line_is_quoted_without_its_password(inspect):
    with pytest.raises(SourceError, match="line 1") as caught:
        await inspect(model(b"-i http://me:" + b"secret" * 40 + b"@127.0.0.1:1/simple"))
    assert "secret" not in str(caught.value)


ENVIRONMENT = b'backend: "python" parameters { key: "EXECUTION_ENV_PATH" value {} }'


@pytest.mark.parametrize(
    "files",
    [
        {"config.pbtxt": b'backend: "onnxruntime"', "1/model.onnx": b"\x08"},
        {"config.pbtxt": b'backend: "vllm"', "1/model.json": b'{"model": "a"}'},
        {"MLmodel": b"flavors: {}"},
        {**MODEL, "config.pbtxt": ENVIRONMENT},
    ],
)
async def test_the_file_is_not_even_read_where_nothing_would_be_installed(inspect, files):
    assert await inspect(model(b"-e .", files)) == {}


async def test_nor_is_it_read_without_an_index(inspect):
    assert await inspect(model(b"-e ."), flag=False) == {}


async def test_a_file_of_comments_asks_for_nothing(inspect):
    assert await inspect(model(b"# none\n")) == {}


@pytest.mark.parametrize(
    ("files", "source"),
    [
        (model(b"shade", {"model.py": MODEL["1/model.py"]}), "m"),
        (under("m", {**MODEL, "1/requirements.txt": b"shade"}), "m"),
        (model(b"shade", {**MODEL, "2/model.py": b"", "1/requirements.txt": b"old"}), "m"),
        (model(b"shade", SETTINGS), "m"),
        ({"m.tar.gz": tarred(model(b"shade"))}, "m.tar.gz"),
    ],
)
async def test_it_is_found_in_each_layout(inspect, files, source):
    assert (await inspect(files, source))["m"].wanted == ["shade"]


async def test_steps_and_helpers_have_their_own_and_shared_code_adds_to_its_users(inspect):
    user = {**MODEL, "1/model.py": b"import common"}
    files = model(b"unused", ensemble("a", "b")) | model(b"shade==1", user, "a")
    files |= model(b"shade==2", name="b") | model(b"tint", name="called")
    files |= model(b"hue", {"words.py": b""}, "common")
    found = await inspect(files, helpers=("called", "common"))
    assert {name: asked.wanted for name, asked in found.items()} == {
        "a": ["shade==1", "hue"],
        "b": ["shade==2"],
        "called": ["tint"],
    }
