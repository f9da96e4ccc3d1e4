"""Only the runtimes, the settings and the local cluster know which servers there are."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
MAY_KNOW = ("sidecar/runtimes/", "sidecar/app/settings.py", "triton_mesh/commands/local/")


def test_no_other_module_names_mlserver():
    files = (
        file for top in ("mesh", "sidecar", "triton_mesh") for file in (ROOT / top).rglob("*.py")
    )
    naming = [
        str(file.relative_to(ROOT)) for file in files if "mlserver" in file.read_text().lower()
    ]
    assert naming
    assert [name for name in naming if not name.startswith(MAY_KNOW)] == []
