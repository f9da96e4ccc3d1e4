"""XGBoost before 3.1 loads a later one's model without an error, and loses its intercept."""

import runpy
from pathlib import Path

import pytest

from sidecar.runtimes import mlserver

# The launcher's package imports MLServer, which this module does not need.
misread = runpy.run_path(str(Path(mlserver.__file__).parent / "launcher/origins.py"))["misread"]
# As XGBoost 3.2.0 and 2.1.2 write them.
NEW = {"json": b'"base_score":"[1.19E2]",', "ubj": b"base_scoreSL\0\0\0\0\0\0\0\x08[1.19E2]L"}
OLD = {"json": b'"base_score":"5E-1",', "ubj": b"base_scoreSL\0\0\0\0\0\0\0\x045E-1L"}


@pytest.mark.parametrize(
    ("name", "encoding"), [("model.json", "json"), ("model.bst", "ubj"), ("model.joblib", "ubj")]
)
def test_only_a_new_model_on_an_old_xgboost_is_refused(tmp_path, name, encoding):
    (tmp_path / "empty.json").touch()
    (tmp_path / name).write_bytes(NEW[encoding])
    refused = [v for v in ("", "2.1.2", "3.0.2", "3.1.0", "3.10.0") if misread(tmp_path, v)]
    assert refused == ["2.1.2", "3.0.2"]
    (tmp_path / name).write_bytes(OLD[encoding])
    assert misread(tmp_path, "2.1.2") == ""
