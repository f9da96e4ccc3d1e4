import os
from pathlib import Path

import pytest

from mesh.plan.draft import Policy
from sidecar.app import sidecar
from sidecar.app.settings import Settings
from sidecar.base import flags
from triton_mesh.commands import cli

GIVEN = {"model-dir": "models", "listen": "127.0.0.1:9", "triton": "[::1]:1"}


def test_defaults_follow_from_other_settings():
    settings = flags.read(Settings, GIVEN)
    assert (settings.advertise, str(settings.triton_metrics)) == (None, "[::1]:8002")
    assert (settings.model_dir, settings.policy) == (Path.cwd() / "models", Policy())
    assert (settings.gpu_memory_bytes, settings.tls, settings.rest_listen) == (None, None, None)


@pytest.mark.parametrize(
    ("limit", "cache", "gibibytes"),
    [("", "", 10), ("100Gi", "", 10), ("10Gi", "", 2), ("10Gi", "8Gi", 8), ("10Gi", "0", 0)],
)
def test_a_disk_limit_lowers_only_the_default_of_the_cache(limit, cache, gibibytes):
    settings = flags.read(Settings, GIVEN | {"disk-limit": limit, "disk-cache": cache})
    assert settings.disk_cache_bytes == gibibytes * 2**30


@pytest.mark.parametrize(
    ("written", "label", "labels"),
    [("east\n", "a=1", ("a=1", "zone=east")), ("east", "zone=own", ("zone=own",)), ("", "", ())],
)
def test_a_zone_file_gives_the_default_of_the_label(tmp_path, written, label, labels):
    given = GIVEN | {"zone-file": tmp_path / "zone", "label": label}
    with pytest.raises(flags.SettingError, match=r"cannot read .*zone: No such file"):
        flags.read(Settings, given)
    (tmp_path / "zone").write_text(written)
    assert flags.read(Settings, given).labels == labels


def test_the_command_line_and_the_environment_reach_the_settings(monkeypatch):
    served = []
    monkeypatch.setattr(sidecar, "serve", lambda settings: served.append(settings) or 7)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # `run` adds to it.
    monkeypatch.setenv("TRITON_MESH_RESTART_TRITON", "true")
    given = "--model-dir=m --access-log=0.25 --label=a=1 --label=b=2,a=3 --max-loads=9"
    assert cli.execute(["run", *given.split()]) == 7
    [settings] = served
    assert (settings.access_log, settings.labels, settings.max_loads) == (0.25, ("a=3", "b=2"), 9)
    assert (settings.restart_triton, settings.tls_client_auth) == (True, False)


@pytest.mark.parametrize(
    ("flag", "value", "why"),
    [
        ("max-loads", 0, "more than zero"),
        ("max-loads", "many", "not a whole number"),
        ("access-log", "1.5", "from 0 to 1"),
        ("access-log", "nan", "from 0 to 1"),
        ("memory", "0", "more than zero"),
        ("max-wait", "soon", "not a duration"),
        ("listen", "", "not HOST:PORT"),
        ("log-level", "loud", "choose from debug"),
        ("label", "a=b,c", "not KEY=VALUE"),
        ("allow-host", "http://mesh.test", "not a name like"),
        ("tls-client-auth", True, "needs --tls-ca"),
        ("etcd-user", "root", "goes with --etcd-password"),
    ],
)
def test_a_wrong_value_is_refused_with_its_flag(flag, value, why):
    with pytest.raises(flags.SettingError, match=why) as raised:
        flags.read(Settings, GIVEN | {flag: value})
    assert raised.value.flag == flag
