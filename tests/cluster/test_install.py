"""The chart's Jobs and its Services."""

import base64
import re
import shlex

import trustme

from tests.cluster import models
from tests.cluster.release import NAME, eventually, name_of
from tests.support.certificates import issue
from tests.support.release import ROOT


def back_up_and_restore(release, backups):
    """Follows the manual's steps for a restore, with this release's namespace."""
    release.kubectl("create", "job", "backup", f"--from=cronjob/{NAME}-backup")
    release.kubectl("wait", "--for=condition=complete", "--timeout=2m", "job/backup")
    release.kubectl("delete", "job", "backup")
    [written] = backups.glob("*/models-*.yaml")
    assert "name: echo" in written.read_text()

    release.kubectl("exec", f"deployment/{NAME}", "--", "triton-mesh", "delete", "echo")
    section = (ROOT / "docs" / "kubernetes.md").read_text().partition("## Backups\n")[2]
    steps = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1].splitlines()
    said = [release.kubectl(*shlex.split(s.removeprefix("kubectl -n serving "))) for s in steps]
    assert f"Restoring {written.relative_to(backups)}." in "".join(said)


def test_the_jobs_apply_back_up_and_prune_over_mutual_tls_and_leave_nothing(release, tmp_path):
    files = issue(trustme.CA(), tmp_path, f"{NAME}.{release.namespace}.svc")
    paths = {"ca.crt": files.ca, "tls.crt": files.cert, "tls.key": files.key}
    data = {key: base64.b64encode(path.read_bytes()).decode() for key, path in paths.items()}
    release.create(
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "tls"}, "data": data}
    )
    (backups := release.folder / "backups").mkdir()
    claim = release.claim("backups", backups, "ReadWriteOnce")
    release.install(
        {
            "backup": {"enabled": True, "existingClaim": claim, "schedule": "0 0 29 2 *"},
            "replicas": 1,
            "tls": {"secret": "tls", "clientAuth": True},
            "tokens": {"requireForInference": True},
            "models": [models.write(release, "echo")],
            "apply": {"wait": True},
        }
    )
    status = "exec", f"deployment/{NAME}", "--", "triton-mesh", "status"
    assert "echo" in release.kubectl(*status)
    back_up_and_restore(release, backups)
    assert "echo" in release.kubectl(*status)

    release.install({"models": []})
    assert "echo" not in release.kubectl(*status)

    release.run("helm", "uninstall", NAME)
    assert release.read("jobs")["items"] == []


def test_every_service_reaches_the_models_also_over_ipv6(release):
    families = {"ipFamilyPolicy": "SingleStack", "ipFamilies": ["IPv6"]}
    service = families | {"modelMesh": {"enabled": True}}
    release.install({"ipv6": True, "service": service, "models": [models.write(release, "echo")]})
    pods = release.await_pods(2)
    release.await_models("echo")
    assert ":" in release.read("service", NAME)["spec"]["clusterIP"]

    for host in (NAME, f"{NAME}-headless", "modelmesh-serving"):
        with release.callers("balanced=echo", "rest=echo", host=host) as callers:
            assert callers.await_more() == []

    # Clients that balance by themselves learn from DNS that a pod has gone.
    with release.callers("balanced=echo", host="modelmesh-serving") as callers:
        [holder] = release.await_models("echo")
        release.kubectl("delete", "pod", holder)
        assert callers.await_more(lambda who: not who.startswith(holder)) == []
    assert eventually(lambda: {*map(name_of, release.pods())} != {*map(name_of, pods)})
