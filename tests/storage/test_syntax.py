"""What a dry run finds in a model's Python code."""

import asyncio
import json
import shutil
import sys

import pytest

from mesh.spec import Recipe
from sidecar.storage import SourceError, Storage

BROKEN = "import json\n\ndef execute(:\n"
NEWER = {
    "type Pair = tuple[int, int]": (3, 12),
    "def first[T](items: list[T]) -> T: ...": (3, 12),
    'print(f"{names["a"]}")': (3, 12),
    "print(f\"{'\\n'.join(names)}\")": (3, 12),
    'print(f"{\n    names\n}")': (3, 12),
    'query = t"{name}"': (3, 14),
    "try: pass\nexcept KeyError, OSError: pass": (3, 14),
}


def checked(tmp_path, files, archive=False):
    folder = tmp_path / "m"
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    source = shutil.make_archive(folder, "gztar", tmp_path, "m") if archive else str(folder)
    inspection = Storage(tmp_path / "scratch").inspect("m", Recipe(source), check_syntax=True)
    return asyncio.run(inspection).warnings


@pytest.mark.parametrize("archive", [False, True])
def test_a_syntax_error_is_refused_with_its_file_and_line(tmp_path, archive):
    with pytest.raises(SourceError, match=r"1/model\.py, line 3 has a syntax error") as raised:
        checked(tmp_path, {"1/model.py": BROKEN}, archive)
    assert raised.value.problem.lasting


@pytest.mark.parametrize(
    "code", ["return 1", "if x:\n\ty\n        z", 'print(f"{x}"', 'print "a"', b"'\xff'", b"a\0"]
)
def test_every_kind_of_mistake_is_found(tmp_path, code):
    with pytest.raises(SourceError, match="has a syntax error"):
        checked(tmp_path, {"1/model.py": code})


def test_the_modules_that_the_model_imports_count_and_no_others(tmp_path):
    files = {
        "1/model.py": "from lib import good\ntry:\n    import optional\nexcept Exception: pass",
        "1/lib/good.py": b"# coding: latin-1\nname = '\xe9'",
        **dict.fromkeys(("1/optional.py", "1/train.py", "0/model.py"), BROKEN),
    }
    assert checked(tmp_path, files) == []
    with pytest.raises(SourceError, match=r"1/lib/bad\.py, line 3"):
        checked(tmp_path, {"1/lib/good.py": "from .bad import x", "1/lib/bad.py": BROKEN})


def test_the_module_that_a_models_settings_name_is_checked(tmp_path):
    settings = json.dumps({"implementation": "own.Model"})
    with pytest.raises(SourceError, match=r"own\.py, line 3"):
        checked(tmp_path, {"model-settings.json": settings, "own.py": BROKEN})


def test_the_code_is_never_run(tmp_path):
    assert checked(tmp_path, {"1/model.py": f"open({str(tmp_path / 'ran')!r}, 'w')"}) == []
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("code", NEWER)
def test_the_syntax_of_a_later_python_gets_only_a_warning(tmp_path, code):
    needed = "Python {}.{} or later".format(*NEWER[code])
    warnings = checked(tmp_path, {"1/model.py": code})
    assert [needed in each for each in warnings] == [True] * (sys.version_info < NEWER[code])


@pytest.mark.parametrize("code", ["x = 1\n" * 200_000, "x = " + "-" * 100_000 + "1"], ids=len)
def test_code_that_cannot_be_checked_gets_a_warning(tmp_path, code):
    [warning] = checked(tmp_path, {"1/model.py": code})
    assert warning.endswith("too large to check its syntax")
