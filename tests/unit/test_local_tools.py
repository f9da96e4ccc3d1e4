"""The Triton that `dev` runs, given other backends or another Python environment."""

import pytest

from triton_mesh.commands.local import tools
from triton_mesh.commands.local.tools import ToolMissing, TritonProgram


def test_triton_gains_a_folders_backends_and_keeps_its_own_python_backend(tmp_path):
    given, links = tmp_path / "given", tmp_path / "links"
    files = "onnxruntime/libtriton_onnxruntime.so vllm/model.py python/libtriton_python.so notes/a"
    for name in files.split():
        (given / name).parent.mkdir(parents=True)
        (given / name).touch()
    own = TritonProgram(("triton", "--backend-directory=own"), tmp_path / "own")
    for _ in range(2):  # As with `--state`.
        program = tools.with_backends(own, given, links)
    assert program.command == ("triton", f"--backend-directory={links}")
    assert "MALLOC_MMAP_THRESHOLD_" in program.environment
    assert {link.name: link.readlink().parent.name for link in links.iterdir()} == {
        "onnxruntime": "given",
        "vllm": "given",
        "python": "own",
    }
    with pytest.raises(ToolMissing, match="holds no Triton backend"):
        tools.with_backends(own, given / "onnxruntime", links)


def test_a_folder_that_is_no_python_environment_is_refused(tmp_path):
    with pytest.raises(ToolMissing, match="has no bin/python3"):
        tools.triton(python_env=tmp_path)


@pytest.mark.parametrize(
    ("variables", "has_pip", "index"),
    [
        ({"PIP_INDEX_URL": "http://127.0.0.1:1/own"}, True, "http://127.0.0.1:1/own"),
        ({"PIP_INDEX_URL": "http://127.0.0.1:1/own"}, False, "http://127.0.0.1:1/own"),
        ({"PIP_NO_INDEX": "1"}, True, ""),
        ({}, False, ""),
    ],
)
def test_dev_never_guesses_at_the_public_index(monkeypatch, variables, has_pip, index):
    monkeypatch.delenv("PIP_INDEX_URL", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if not has_pip:
        monkeypatch.setattr("sys.executable", "false")
    assert tools.package_index() == index
